"""Host-side collectives: small objects and errors, exchanged between workers."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfga.compat.coordination import get_worker_count, get_worker_index
from tfga.errors import InputError, RunError

T = TypeVar("T")


class Cluster:
    """This process's view of the workers. All must call each method at the same point."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.worker_count = get_worker_count(strategy)
        self.worker_index = get_worker_index(strategy)
        self.is_chief = self.worker_index == 0
        self.replica_count = strategy.num_replicas_in_sync
        self.local_replica_count = self.replica_count // self.worker_count

        def gather_bytes(values: tf.Tensor) -> tf.Tensor:
            return tf.distribute.get_replica_context().all_gather(tf.identity(values), 0)

        self._gather_bytes = tf.function(
            lambda values: self.run_on_replicas(lambda: gather_bytes(values)),
            input_signature=[tf.TensorSpec([None], tf.int64)],
            autograph=False,
        )

    def run_on_replicas(self, function: Callable[[], T]) -> T:
        """Runs `function` on every replica, and returns the result of this worker's first."""
        return self.strategy.experimental_local_results(self.strategy.run(function))[0]

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every worker's `value`, which JSON must be able to encode, with the chief's first."""
        if self.worker_count == 1:
            return [value]
        line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8)
        lines = self._gather_bytes(line.astype(np.int64)).numpy().astype(np.uint8).tobytes()
        return [json.loads(line) for line in lines.splitlines()[:: self.local_replica_count]]

    def is_true_on_any(self, condition: Any) -> bool:
        return any(self.all_gather_object(bool(condition)))

    def is_true_on_all(self, condition: Any) -> bool:
        return all(self.all_gather_object(bool(condition)))

    def run_with_error_broadcast(self, action: Callable[[], T]) -> T:
        """Runs `action`. If it fails on one worker it fails on all, so none is left waiting."""
        try:
            result = action()
        except (InputError, RunError) as error:
            self.all_gather_object([isinstance(error, InputError), str(error)])
            raise
        for index, failure in enumerate(self.all_gather_object(None)):
            if failure:
                is_input_error, message = failure
                raise (InputError if is_input_error else RunError)(f"Worker {index}: {message}")
        return result

    def run_on_chief(self, action: Callable[[], Any]) -> None:
        self.run_with_error_broadcast(action if self.is_chief else lambda: None)

    def check_settings_are_equal(self, settings: dict[str, Any]) -> None:
        chief, *others = self.all_gather_object(settings)
        for index, other in enumerate(others, 1):
            for name in sorted(chief | other):
                if chief.get(name) != other.get(name):
                    raise InputError(
                        f"The workers disagree on {name}: the chief has {chief.get(name)}, and "
                        f"worker {index} has {other.get(name)}."
                    )
