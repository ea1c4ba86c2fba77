"""Recording the sums that a value of the whole batch can be computed from afterwards."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import tensorflow as tf

from tfga.compat.subgraphs import copy_expressions, is_copyable
from tfga.objectives.base import NotSeparableError
from tfga.objectives.compiled.dependence import has_rows
from tfga.objectives.compiled.fractions import Fraction, FractionFinder

# The names of the two vectors. They are stored in a partial window's buffers.
ADDITIVE = "keras.additive"
PER_MICRO_BATCH = "keras.micro_batch"  # What layers compute from a micro-batch as a whole.

Sums = Mapping[Hashable, tf.Tensor]  # Each vector's sum over a window, and any further inputs.
Formula = Callable[[Sums], Any]


class StatisticsRecorder:
    """Collects the statistics of one traced micro-batch, and returns a formula for each value."""

    def __init__(self, finder: FractionFinder, dtype: tf.DType) -> None:
        self._finder, self._dependence, self._dtype = finder, finder.dependence, dtype
        self._entries: dict[str, list[tf.Tensor]] = {ADDITIVE: [], PER_MICRO_BATCH: []}
        self._formulas: dict[Any, Formula] = {}

    def list_sources(self) -> list[tf.Tensor]:
        """Every tensor that a formula depends on."""
        recorded = [entry for entries in self._entries.values() for entry in entries]
        return recorded + [reference.deref() for reference in self._formulas]

    def get_vectors(self) -> dict[str, tf.Tensor]:
        return {
            name: tf.concat([tf.zeros([1], self._dtype), *entries], 0)
            for name, entries in self._entries.items()
        }

    def record_sum(self, value: tf.Tensor, vector: str = ADDITIVE) -> Formula:
        start = 1 + sum(entry.shape[0] for entry in self._entries[vector])
        size, shape = value.shape.num_elements(), value.shape.as_list()
        self._entries[vector].append(tf.reshape(tf.cast(value, self._dtype), [size]))
        return lambda sums: tf.reshape(sums[vector][start : start + size], shape)

    def record_mean(self, value: tf.Tensor, vector: str = ADDITIVE) -> Formula:
        """The mean over the examples of their micro-batch's `value`."""
        count = tf.cast(self._finder.example_count, self._dtype)
        total = tf.math.multiply_no_nan(tf.cast(value, self._dtype), count)
        return self._record_fraction(Fraction(total, count), vector)

    def _record_fraction(self, fraction: Fraction, vector: str = ADDITIVE) -> Formula:
        get_total = self.record_sum(fraction.total, vector)
        if fraction.weight is None:
            return get_total
        get_weight = self.record_sum(fraction.weight, vector)
        return lambda sums: tf.math.divide_no_nan(get_total(sums), get_weight(sums))

    def record_value(self, value: Any, inputs: Collection[Hashable] = ()) -> Formula:
        """Any function of sums and means over the batch. A value per example gives its mean.

        Args:
            inputs: the `ref()` of each tensor whose value the formula's argument will hold.

        Raises:
            NotSeparableError: if it depends on the batch in any other way.
        """
        value = tf.convert_to_tensor(value)
        value = tf.reduce_mean(tf.cast(value, self._dtype)) if has_rows(value) else value
        leaves: dict[Hashable, Formula] = {}
        self._find_leaves(value, inputs, leaves, outer_scope=0)

        def compute_value(sums: Sums) -> tf.Tensor:
            values = {key: _cast_like(formula(sums), key) for key, formula in leaves.items()}
            return tf.ensure_shape(copy_expressions([value], values)[0], value.shape)

        return compute_value

    def _find_leaves(
        self,
        tensor: tf.Tensor,
        inputs: Collection[Hashable],
        leaves: dict[Hashable, Formula],
        outer_scope: int,
    ) -> None:
        key, scope = tensor.ref(), self._dependence.get_scope(tensor.op)
        try:
            if key in inputs:
                leaves[key] = lambda sums: sums[key]
            elif formula := self._formulas.get(key) or self._record_leaf(tensor, inputs):
                leaves[key] = self._formulas[key] = formula
            else:
                for source in tensor.op.inputs:
                    self._find_leaves(source, inputs, leaves, scope)
        except NotSeparableError:
            if not scope or outer_scope or has_rows(tensor):
                raise
            leaves[key] = self._formulas[key] = self.record_mean(tensor, PER_MICRO_BATCH)

    def _record_leaf(self, tensor: tf.Tensor, inputs: Collection[Hashable]) -> Formula | None:
        """None if the formula is to repeat the tensor's op."""
        op, is_constant = tensor.op, not self._dependence.get_dependence(tensor)
        if is_constant and not has_rows(tensor) and not (inputs and is_copyable(op)):
            value = tf.get_static_value(tensor) if not tensor.dtype.is_floating else None
            if op.type == "Const" or value is not None:
                return functools.partial(_create_constant, tf.get_static_value(tensor))
            return self.record_mean(tensor, PER_MICRO_BATCH)
        if not has_rows(tensor):
            if not is_constant and (reduction := self._finder.find_reduction(tensor)):
                return self._record_fraction(reduction[1])
            if is_copyable(op) and all(x.dtype != tf.resource for x in op.inputs):
                return None
        raise NotSeparableError(f"`{op.name}` is not computed from sums over the examples")


def _create_constant(value: Any, _: Sums) -> tf.Tensor:
    return tf.constant(value)


def _cast_like(value: tf.Tensor, reference: Any) -> tf.Tensor:
    dtype = reference.deref().dtype
    is_rounded = value.dtype.is_floating and not dtype.is_floating
    return tf.cast(tf.round(value) if is_rounded else value, dtype)
