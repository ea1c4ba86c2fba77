"""Random draws as a function of the seeds and of a micro-batch's position in the run."""

import collections
import contextlib
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import tensorflow as tf

from tfga.compat import random_ops
from tfga.compat.variables import create_replica_local_zeros, get_replica_component
from tfga.errors import InputError

# A generator counts up from the key as it draws, so consecutive positions must give distant keys.
_KEY_STRIDE, _KEY_RANGE = 1_327_217_885, 2**31 - 1
_STREAM_STRIDE = 7919
_NESTED_COUNTER_COUNT, _NESTED_COUNTER_OFFSET = 16, 2**20


class RandomState:
    """Seeds traced code so that replicas differ, a second pass repeats the first, and a resumed run
    has nothing to restore.

    Args:
        uses_global_seed: False where workers must draw alike, whatever seed each has set.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        device: str | None = None,
        uses_global_seed: bool = True,
    ) -> None:
        self._uses_global_seed = uses_global_seed
        # A draw in a loop or a nested function runs many times per trace, so it counts in these.
        self.counters = create_replica_local_zeros(
            strategy, [_NESTED_COUNTER_COUNT], tf.int64, device
        )

    @contextlib.contextmanager
    def seed_random_ops(self, position: tf.Tensor, replica: int) -> Iterator["SeedSequence"]:
        key = tf.cast(position, tf.int64) % _KEY_RANGE * _KEY_STRIDE % _KEY_RANGE
        counters = get_replica_component(self.counters, replica)
        counters.assign(tf.fill(counters.shape, key + _NESTED_COUNTER_OFFSET), read_value=False)
        global_seed = random_ops.get_global_seed() if self._uses_global_seed else None
        sequence = SeedSequence(key, counters, global_seed or 0)
        with (
            random_ops.separate_nested_traces((self, replica)),
            random_ops.make_random_ops_stateless(sequence),
        ):
            yield sequence


class SeedSequence:
    """The seeds of one trace. Set `is_backward_pass` before computing gradients."""

    def __init__(self, key: tf.Tensor, counters: tf.Variable, global_seed: int) -> None:
        self._key, self._counters, self._global_seed = key, counters, global_seed
        self._graph = tf.compat.v1.get_default_graph()
        self._draw_counts: collections.Counter[Hashable] = collections.Counter()
        # By graph, so that whether a nested function was cached changes no other draw.
        self._indices: dict[tf.Graph, dict[Hashable, int]] = collections.defaultdict(
            lambda: collections.defaultdict(itertools.count().__next__)
        )
        self.is_backward_pass = False

    def get_next_seed(self, owner: Hashable, stream: Any) -> tf.Tensor:
        if self.is_backward_pass:
            raise InputError(
                "The backward pass draws random numbers, as `tf.recompute_grad` around dropout "
                "does, and they would differ from those of the forward pass. Use "
                "`Tuning(recompute=True)` instead."
            )
        graph, owner = tf.compat.v1.get_default_graph(), object() if owner is None else owner
        index = self._indices[graph][owner]
        if graph is self._graph:
            counter = self._key + self._draw_counts[owner]
            self._draw_counts[owner] += 1
        else:
            index %= _NESTED_COUNTER_COUNT
            increment = tf.one_hot(index, _NESTED_COUNTER_COUNT, dtype=tf.int64)
            counter = self._counters.assign_add(increment)[index]
        if stream is None:
            stream = (self._global_seed + _STREAM_STRIDE * index) % _KEY_RANGE
        elif isinstance(stream, int):
            stream = (self._global_seed * _KEY_STRIDE + stream + 1) % _KEY_RANGE
        return tf.stack([tf.cast(stream, tf.int32), tf.cast(counter % _KEY_RANGE, tf.int32)])
