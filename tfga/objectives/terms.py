"""Adding an objective's loss, the model's own losses, metrics and gradients to the buffers."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfga.accumulation.buffer_keys import (
    ACTIVITY_TERM,
    PRIMARY_TERM,
    UNNORMALIZED_TERM,
    BufferKey,
    CheckValuesKey,
    LossKey,
    MetricKey,
)
from tfga.accumulation.buffers import AccumulationBuffers, GradientTerm
from tfga.compat import graphs, optimizers
from tfga.compat.optimizers import Optimizer
from tfga.compat.variables import Variable, get_replica_component
from tfga.errors import InputError
from tfga.forward.context import ForwardContext
from tfga.objectives.added_losses import split_added_losses
from tfga.objectives.base import LossParts, LossResult, Objective
from tfga.objectives.metrics import Ratio
from tfga.objectives.recomputation import compute_gradients


class Reduction(enum.Enum):
    """How the values of a loss that a layer adds combine over micro-batches, and its term."""

    MEAN_OVER_EXAMPLES = ACTIVITY_TERM
    MEAN_OVER_WEIGHT = PRIMARY_TERM
    SUM = UNNORMALIZED_TERM


class GradientTarget(NamedTuple):
    """Where the gradients for one optimizer go, and what ends a window of them."""

    buffers: AccumulationBuffers
    variables: Sequence[Variable]
    optimizer: Optimizer | None
    finish_window: Callable[[], Any]


class LossAccumulator:
    """Binds an objective to the buffers that take its sums.

    Args:
        reductions: by the index of an added loss that depends on the batch. The default is a mean
            over examples, as Keras's activity regularizers are.

    Attributes:
        checked_metrics: the names of the metrics and statistics that must add up, once traced.
        suspect_metrics: those that the trace shows to be a mean or to read accumulated state.
        ends_in_mean: whether the trace shows the loss to be a mean.
    """

    def __init__(
        self,
        objective: Objective,
        context: ForwardContext,
        buffers: AccumulationBuffers,
        reductions: Mapping[int, Reduction],
    ) -> None:
        self._objective, self._context, self._buffers = objective, context, buffers
        self._reductions = reductions
        self.checked_metrics: list[str] = []
        self.suspect_metrics: set[str] = set()
        self.ends_in_mean = False

    def accumulate_metrics(self, batch: Any, ids: tf.Tensor) -> None:
        """Runs the forward pass."""
        with self._context.trace_micro_batch(ids, self._buffers):
            self._add_values(self._objective.compute_loss(batch, ids), batch, ids)

    def accumulate_gradients(
        self, targets: Sequence[GradientTarget], recomputes: bool, batch: Any, ids: tf.Tensor
    ) -> None:
        """Runs the forward pass, and a backward pass for each term of each target."""
        with self._context.trace_micro_batch(ids, self._buffers) as seeds:
            result = self._objective.compute_loss(batch, ids)
            terms = self._add_values(result, batch, ids)
            seeds.is_backward_pass = True
            _add_gradients(targets[0], terms, result.parts or LossParts(), recomputes)
            for target, other in zip(targets[1:], result.secondary, strict=True):
                terms = _create_terms(other, other.parts, {}, ids)
                _add_gradients(target, terms, other.parts, recomputes)
        if self._buffers.uses_stochastic_rounding:  # The count is its salt.
            self._buffers.increment_micro_batch_count()

    def _add_values(self, result: LossResult, batch: Any, ids: tf.Tensor) -> dict[str, Ratio]:
        """Adds all but the gradients, and returns the total and the weight of each term."""
        loss, weight, metrics, check_value, parts, *_ = result
        if parts is None:
            parts = LossParts({}, *split_added_losses(self._context.model, batch, loss))
            self._inspect_graph(batch, loss, metrics)
        activities = [tf.cast(activity, loss.dtype) for activity in parts.activities]
        check_values = [loss if check_value is None else check_value, weight, *activities]
        check_values += [activity * weight for activity in activities]
        self._buffers.add(CheckValuesKey(), tf.stop_gradient(tf.stack(check_values)))
        terms = _create_terms(result, parts, self._reductions, ids)
        for name, term in terms.items():
            self._add_ratio(LossKey(name), term, loss.dtype)
        for name, metric in metrics.items():
            self._add_ratio(MetricKey(name), metric, loss.dtype)
        for name, vector in {**result.statistics, **result.unchecked_statistics}.items():
            self._buffers.add(MetricKey(name), tf.stop_gradient(vector))
        self.checked_metrics = [*metrics, *result.statistics]
        return terms

    def _add_ratio(self, key: BufferKey, ratio: Ratio, dtype: tf.DType) -> None:
        total, count = tf.cast(ratio.total, dtype), tf.cast(ratio.count, dtype)
        pair = tf.concat([total, [count]], 0) if total.shape.rank else tf.stack([total, count])
        self._buffers.add(key, tf.stop_gradient(pair))

    def _inspect_graph(self, batch: Any, loss: tf.Tensor, metrics: dict[str, Ratio]) -> None:
        """Records what the graph shows, for where the start-up check's values show nothing."""
        inputs, state_ops = tf.nest.flatten(batch), set()
        self.ends_in_mean |= graphs.is_mean_over(loss, inputs)
        if metrics and self._context.state_variables:
            written = graphs.find_written_handles(tf.compat.v1.get_default_graph())
            state_ops = {handle.op for handle in written.values()} - graphs.find_ancestors(loss)
        for name, metric in metrics.items():
            reads_state = state_ops and state_ops & graphs.find_ancestors(metric.total)
            if reads_state or graphs.is_mean_over(metric.total, inputs):
                self.suspect_metrics.add(name)


def _create_terms(
    result: LossResult, parts: LossParts, reductions: Mapping[int, Reduction], ids: tf.Tensor
) -> dict[str, Ratio]:
    loss, weight = result.total, result.weight
    # Multiplied by what they will be divided by, means count once per update.
    for penalty in parts.penalties:
        loss += tf.cast(penalty, loss.dtype) * weight
    size = tf.cast(tf.size(ids), loss.dtype)
    # Later weights could cancel a negative one, but not a NaN.
    weight = tf.where(weight < 0, tf.cast(math.nan, weight.dtype), weight)
    terms = {PRIMARY_TERM: Ratio(loss, weight), **parts.other_terms}
    for index, activity in enumerate(parts.activities):
        reduction = reductions.get(index, Reduction.MEAN_OVER_EXAMPLES)
        total, count, _ = terms.get(reduction.value, Ratio(0.0, size))
        factor = tf.minimum(size, 1) if reduction is Reduction.SUM else count
        total += tf.math.multiply_no_nan(tf.cast(activity, loss.dtype), factor)
        terms[reduction.value] = Ratio(total, count)
    return terms


def _add_gradients(
    target: GradientTarget, terms: Mapping[str, Ratio], parts: LossParts, recomputes: bool
) -> None:
    sources = [get_replica_component(variable) for variable in target.variables]
    selected = {id(get_replica_component(v)) for v in parts.variables or target.variables}
    scale, has_gradient = optimizers.get_loss_scale(target.optimizer), False
    for name, (loss, weight, _) in terms.items():
        factor = None
        if scale is not None:
            # The scale suits a mean. A sum would overflow float16 in the backward pass.
            factor = tf.where(weight > 0, weight, 1)
            loss *= tf.cast(scale, loss.dtype) / factor
        gradients = compute_gradients(loss, sources, list(parts.stop_gradients), recomputes)
        gradients = [
            g if id(v) in selected else None for g, v in zip(gradients, sources, strict=True)
        ]
        has_gradient |= any(gradient is not None for gradient in gradients)
        if not has_gradient and not parts.other_terms and not parts.variables:
            break
        target.buffers.add_term(GradientTerm(name, gradients, weight, factor))
    if not has_gradient:
        raise InputError("The loss does not depend on any trainable variable of the model.")
