"""Transfers to and from one replica. TensorFlow's strategies have neither.

A broadcast in a group of two is a send. Each replica has such a group with the next, and values
pass along that ring, so a reduction and a broadcast together move as much as one all-reduce.
"""

import itertools
from typing import Any

import tensorflow as tf

from tfga.compat.coordination import get_replica_id, get_worker_count
from tfga.compat.devices import place_on_host
from tfga.errors import RunError

# TensorFlow's own group keys count up from 1. The group of all workers is followed by the pairs.
_WORKERS_GROUP_KEY = 1 << 28
_READ_TIMEOUT_SECONDS = 600
# Workers take the same keys, since they trace the same functions in the same order.
_ring_indices, _broadcast_keys = itertools.count(), itertools.count()
_KEYS_PER_RING = 1 << 17


def _send_tensor(value: tf.Tensor, **group: Any) -> tf.Tensor:
    is_bfloat16 = value.dtype == tf.bfloat16  # The ops lack it.
    sent = tf.bitcast(value, tf.float16) if is_bfloat16 else value
    return tf.raw_ops.CollectiveBcastSendV2(input=sent, communication_hint="ring", **group)


def _receive_tensor(shape: Any, dtype: tf.DType, **group: Any) -> tf.Tensor:
    sent_dtype = tf.float16 if dtype == tf.bfloat16 else dtype
    value = tf.raw_ops.CollectiveBcastRecvV2(
        shape=tf.constant(list(shape), tf.int64), T=sent_dtype, communication_hint="ring", **group
    )
    return tf.bitcast(value, dtype) if dtype == tf.bfloat16 else value


class Ring:
    """For the calling replica, in a graph. Every replica must make the same calls."""

    def __init__(self) -> None:
        context = tf.distribute.get_replica_context()
        self._replica_id, self._count = (
            get_replica_id(context.strategy),
            context.num_replicas_in_sync,
        )
        # A process's replicas share the counter. This also traces them up to the same point.
        first_key = context.merge_call(lambda _: next(_ring_indices) * _KEYS_PER_RING)
        self._keys = itertools.count(first_key)

    def _get_link(self, sender: int, key: int) -> dict[str, int]:
        group_key = _WORKERS_GROUP_KEY + 1 + sender % self._count
        return {"group_size": 2, "group_key": group_key, "instance_key": key}

    def pass_value(self, value: tf.Tensor, first_id: int, is_reduction: bool) -> tf.Tensor:
        """Sends the value of replica `first_id` once around. In a reduction each adds its own.

        Returns what the calling replica has passed on, or at the end, kept.
        """
        key, position = next(self._keys), (self._replica_id - first_id) % self._count
        if position > 0:
            with tf.control_dependencies([value]):  # It allocates its result as it starts.
                received = _receive_tensor(
                    value.shape, value.dtype, **self._get_link(self._replica_id - 1, key)
                )
            value = received + value if is_reduction else received
        if position < self._count - 1:
            with tf.control_dependencies(
                [_send_tensor(value, **self._get_link(self._replica_id, key))]
            ):
                value = tf.identity(value)
        return value


class WorkerBroadcast:
    """Gives all workers a value of one shape, which one of them has."""

    def __init__(self, strategy: tf.distribute.Strategy, shape: Any, dtype: tf.DType) -> None:
        self._shape, self._dtype = shape, dtype
        self._group = {
            "group_size": get_worker_count(strategy),
            "group_key": _WORKERS_GROUP_KEY,
            "instance_key": next(_broadcast_keys),
            "timeout_seconds": _READ_TIMEOUT_SECONDS,
        }

    def __call__(self, value: tf.Tensor | None) -> tf.Tensor:
        if self._group["group_size"] == 1:
            return value
        try:
            with place_on_host():
                if value is None:
                    return _receive_tensor(self._shape, self._dtype, **self._group)
                with tf.control_dependencies([_send_tensor(value, **self._group)]):
                    return tf.identity(value)
        except tf.errors.DeadlineExceededError as error:
            raise RunError(
                "With shard_optimizer=True, all workers must save the model or read its "
                f"optimizer's state together. One has not, for {_READ_TIMEOUT_SECONDS} s."
            ) from error
