"""This process's index among the workers, and what they do together beside the collective ops."""

import contextlib
import threading

import tensorflow as tf
from tensorflow.python.eager import context

from tfga.compat.patching import patch_method
from tfga.compat.private_api import get_private_attribute
from tfga.compat.variables import get_replica_index


def get_worker_count(strategy: tf.distribute.Strategy) -> int:
    replicas = strategy.num_replicas_in_sync
    return 1 if replicas == 1 else replicas // len(strategy.extended.worker_devices)


def get_worker_index(strategy: tf.distribute.Strategy) -> int:
    """The chief is 0."""
    is_multi_worker = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return get_private_attribute(strategy.extended, "_id_in_cluster") if is_multi_worker else 0


def get_replica_id(strategy: tf.distribute.Strategy, replica: int | None = None) -> int:
    """The index among all workers' replicas of a local one, by default of the calling one."""
    local_count = len(strategy.extended.worker_devices)
    local_index = get_replica_index() if replica is None else replica
    return get_worker_index(strategy) * local_count + local_index


def skip_initial_broadcast(
    strategy: tf.distribute.Strategy,
) -> contextlib.AbstractContextManager[None]:
    """Has each worker initialize new variables by itself, and not receive the chief's values."""
    if get_worker_count(strategy) == 1:
        return contextlib.nullcontext()
    name = "_get_variable_creator_initial_value"
    local_method = get_private_attribute(super(type(strategy.extended), strategy.extended), name)
    return patch_method(strategy.extended, name, lambda _, *a, **k: local_method(*a, **k))


def wait_at_barrier(name: str, timeout_seconds: int) -> None:
    """Waits until every worker has called this with `name`, one is lost, or the timeout expires."""
    barrier = get_private_attribute(context.context(), "wait_at_barrier")

    def call_barrier() -> None:
        with contextlib.suppress(tf.errors.OpError):
            barrier(name, 1000 * timeout_seconds)

    # The chief enforces the barrier's timeout, and may be frozen.
    waiting = threading.Thread(target=call_barrier, daemon=True)
    waiting.start()
    waiting.join(timeout_seconds)
