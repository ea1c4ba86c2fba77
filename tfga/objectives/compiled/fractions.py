"""Rewriting a batch's loss as sums over its examples, each with the divisor that the loss uses."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfga.compat.subgraphs import copy_op
from tfga.objectives.base import NotSeparableError
from tfga.objectives.compiled.dependence import BatchDependence, Dependence, has_rows

# The keys of the parts that have no divisor of their own. Other keys identify a divisor.
CONSTANT = "constant"  # It does not depend on the batch.
UNDIVIDED = "undivided"
EXAMPLES = "examples"  # Its divisor is proportional to the number of examples.

_PASSING_OPS = {"Cast", "EnsureShape", "Identity", "PlaceholderWithDefault", "StopGradient"}
# By op, how many of its first inputs it is a linear function of. None stands for all.
_LINEAR_OPS: dict[str, int | None] = {
    **dict.fromkeys(["Add", "AddN", "AddV2", "Pack", "Sub"]),
    **dict.fromkeys(["ExpandDims", "Mean", "Neg", "Reshape", "Squeeze", "StridedSlice", "Sum"], 1),
    **dict.fromkeys(_PASSING_OPS, 1),
}
_MAX_EPSILON = 1e-6  # What a loss adds to a count, only so as not to divide by 0.


class Fraction(NamedTuple):
    """A value whose `total` and `weight` add up over micro-batches. With no weight it is a sum."""

    total: tf.Tensor
    weight: tf.Tensor | None = None


class AddedLoss(NamedTuple):
    """The key of a value that a layer computes from its micro-batch in any other way."""

    tensor_name: str


Parts = dict[Hashable, Fraction]


class FractionFinder:
    """Reads the ops of one traced step.

    Args:
        example_count: of the micro-batch.
        kept_fraction: its length over that of its batch, if padding was trimmed.
        variables: those that train.
    """

    def __init__(
        self,
        dependence: BatchDependence,
        example_count: tf.Tensor,
        kept_fraction: tf.Tensor | None,
        has_fixed_shapes: bool,
        variables: Sequence[tf.Variable],
    ) -> None:
        self.dependence, self.example_count = dependence, example_count
        self._kept_fraction, self._has_fixed_shapes = kept_fraction, has_fixed_shapes
        self._variables = variables
        self._declared: dict[Hashable, tuple[Hashable, Fraction, list[tf.Tensor]]] = {}

    def declare_mean(self, mean: tf.Tensor, total: tf.Tensor) -> None:
        """States that `mean` is `total` over the number of examples."""
        self._declared[mean.ref()] = EXAMPLES, Fraction(total, self.example_count), []

    def reduce_loss(
        self,
        original: Any,
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: Any = None,
    ) -> tf.Tensor:
        """Keras's reduction of a `Loss`, which hides a mask's divisor inside the sum."""
        values, is_mean = tf.convert_to_tensor(values), reduction not in ("sum", "none", None)
        if is_mean and values.shape.rank == 0 and sample_weight is None:
            mask = None  # Keras would multiply a scalar by the mask's mean over itself.
        mean = original(values, sample_weight, mask, reduction, dtype)
        if not is_mean or not has_rows(values):
            return mean
        counted = [] if mask is None else [mask]
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            counted.append(sample_weight)
        if counted:
            key: Hashable = tuple(map(id, counted))
            factors = [tf.cast(factor, mean.dtype) for factor in counted]
            weight = tf.reduce_sum(functools.reduce(_multiply_aligned, factors))
            fraction = Fraction(tf.math.multiply_no_nan(mean, weight), weight)
        else:
            total = tf.math.multiply_no_nan(mean, tf.cast(tf.size(values), mean.dtype))
            key, fraction = self._divide_by_size(total, values, values.shape[1:].is_fully_defined())
        sources = [x for x in (values, sample_weight) if tf.is_symbolic_tensor(x)]
        self._declared[mean.ref()] = key, fraction, sources
        return mean

    def _divide_by_size(
        self, total: tf.Tensor, values: tf.Tensor, has_fixed_shape: bool
    ) -> tuple[Hashable, Fraction]:
        """The mean of `values`. Equal divisors get equal keys, since each costs a backward pass."""
        size = tf.cast(tf.size(values) // total.shape.num_elements(), total.dtype)
        if has_fixed_shape and not self.dependence.is_selection(values):
            count = tf.cast(self.example_count, total.dtype)
            return EXAMPLES, Fraction(total * tf.math.divide_no_nan(count, size), count)
        if self._kept_fraction is not None and not self.dependence.is_selection(values):
            size /= tf.cast(self._kept_fraction, size.dtype)
        return (id(values),), Fraction(total, size)

    def find_reduction(self, tensor: tf.Tensor) -> tuple[Hashable, Fraction] | None:
        """`tensor` as a fraction, with its key, if its op is the one that reduces over the rows."""
        op = tensor.op
        if declared := self._declared.get(tensor.ref()):
            key, fraction, sources = declared
        elif self._is_size(tensor):
            key, fraction, sources = UNDIVIDED, Fraction(tensor), []
        elif op.type in ("L2Loss", "Mean", "Sum") and has_rows(op.inputs[0]):
            key, fraction, sources = UNDIVIDED, Fraction(tensor), [op.inputs[0]]
            if op.type == "Mean":  # The mean of no rows is NaN, so it is summed anew.
                total = tf.reduce_sum(*op.inputs, keepdims=op.get_attr("keep_dims"))
                is_fixed = self._has_fixed_shapes or self._is_one_per_example(op.inputs[0])
                key, fraction = self._divide_by_size(total, op.inputs[0], is_fixed)
        else:
            return None
        if any(map(self.dependence.couples_rows, sources)):
            raise NotSeparableError(f"the input of `{op.name}` combines several examples")
        return key, fraction

    def _is_one_per_example(self, values: tf.Tensor) -> bool:
        is_known = values.shape.rank is not None and values.shape[1:].is_fully_defined()
        return is_known and values.op.type != "Reshape"

    def _is_size(self, tensor: tf.Tensor) -> bool:
        """Whether it is the number of a tensor's rows or entries."""
        op = tensor.op
        if op.type in ("Prod", "StridedSlice") and tensor.shape.rank == 0:
            shape = _skip_passing_ops(op.inputs[0]).op
            if shape.type == "Pack" and op.type == "Prod":
                sizes = [x for x in shape.inputs if self.dependence.get_dependence(x)]
                return len(sizes) == 1 and self._is_size(_skip_passing_ops(sizes[0]))
            return shape.type == "Shape"
        return op.type == "Size"

    def split_loss(self, loss: tf.Tensor) -> Parts:
        """Fractions that add up to `loss`, or to the sum of its entries, by their divisor.

        Raises:
            NotSeparableError: if it is any other function of the batch.
        """
        return self._split_tensor(tf.reduce_sum(loss) if loss.shape.rank != 0 else loss, 0)

    def _split_tensor(self, tensor: tf.Tensor, outer_scope: int) -> Parts:
        if not self.dependence.get_dependence(tensor):
            return {CONSTANT: Fraction(tensor)}
        scope = self.dependence.get_scope(tensor.op)
        try:
            if reduction := self.find_reduction(tensor):
                return dict([reduction])
            return self._split_op(tensor.op, scope)
        except NotSeparableError:
            if not scope or outer_scope or has_rows(tensor):
                raise
            return {AddedLoss(tensor.name): Fraction(tensor)}

    def _split_op(self, op: tf.Operation, scope: int) -> Parts:
        dependent = [i for i, x in enumerate(op.inputs) if self.dependence.get_dependence(x)]
        is_division = op.type in ("DivNoNan", "RealDiv")
        if not any(has_rows(op.inputs[index]) for index in dependent):
            if op.type in _LINEAR_OPS:
                indices = range(_LINEAR_OPS[op.type] or len(op.inputs))
                if set(dependent) <= set(indices):
                    return self._apply_linear_op(op, indices, scope)
            if (op.type == "Mul" and len(dependent) == 1) or (is_division and dependent == [0]):
                return self._apply_linear_op(op, dependent, scope)
            if is_division and (parts := self._split_quotient(op.inputs[0], op.inputs[1], scope)):
                return parts
        raise NotSeparableError(f"`{op.name}` is not a sum over the examples or a mean")

    def _apply_linear_op(self, op: tf.Operation, indices: Sequence[int], scope: int) -> Parts:
        by_input = {index: self._split_tensor(op.inputs[index], scope) for index in indices}
        weights = {key: x.weight for parts in by_input.values() for key, x in parts.items()}
        result = {}
        for key, weight in weights.items():
            inputs = list(op.inputs)
            for index, parts in by_input.items():
                zeros = tf.zeros(inputs[index].shape, inputs[index].dtype)
                inputs[index] = parts[key].total if key in parts else zeros
            result[key] = Fraction(copy_op(op, inputs)[0], weight)
        return result

    def _split_quotient(self, numerator: tf.Tensor, divisor: tf.Tensor, scope: int) -> Parts | None:
        """A sum over a count that the weights of the model do not change."""
        divisor = self._remove_zero_guard(divisor)
        totals, weights = (self._split_tensor(x, scope or -1) for x in (numerator, divisor))
        is_count = divisor.shape.rank == 0 and weights.keys() == totals.keys() == {UNDIVIDED}
        if not is_count or any(x is not None for x in tf.gradients(divisor, self._variables)):
            return None
        total, dependence = totals[UNDIVIDED].total, self.dependence
        is_size = dependence.get_dependence(divisor) is Dependence.SIZE
        if is_size and self._has_fixed_shapes and not dependence.is_selection(divisor):
            count = tf.cast(self.example_count, total.dtype)
            return {EXAMPLES: Fraction(total * tf.math.divide_no_nan(count, divisor), count)}
        return {(id(divisor),): Fraction(total, divisor)}

    def _remove_zero_guard(self, divisor: tf.Tensor) -> tf.Tensor:
        """The count in `count + epsilon` or `maximum(count, 1)`."""
        op = _skip_passing_ops(divisor).op
        if op.type not in ("Add", "AddV2", "Maximum"):
            return divisor
        for count, guard in (list(op.inputs), list(op.inputs)[::-1]):
            value = tf.get_static_value(guard)
            limit = 1 if op.type == "Maximum" and _is_whole_number(count) else _MAX_EPSILON
            if value is not None and guard.shape.rank == 0 and 0 <= value <= limit:
                return tf.cast(count, divisor.dtype)
        return divisor


def _skip_passing_ops(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _PASSING_OPS:
        tensor = tensor.op.inputs[0]
    return tensor


def _is_whole_number(count: tf.Tensor) -> bool:
    """Whether it is an integer, or the sum of a mask that was cast from integers or booleans."""
    count = _skip_passing_ops(count)
    if count.op.type == "Sum":
        count = _skip_passing_ops(count.op.inputs[0])
    return not count.dtype.is_floating


def _multiply_aligned(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    low, high = sorted((left, right), key=lambda tensor: tensor.shape.rank)
    return (low[..., None] if low.shape.rank < high.shape.rank else low) * high
