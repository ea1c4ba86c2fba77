"""`CompiledObjective`: the one adapter of a compiled model, which `fit` and `Trainer` share."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfga.accumulation.buffer_keys import COMPILED_LOSS_TERM, UNNORMALIZED_TERM
from tfga.accumulation.buffers import WindowTotals
from tfga.accumulation.update import GradientTransform
from tfga.compat import compiled_models, layers, optimizers
from tfga.data.examples import ExampleSpec, TrimmedBatch
from tfga.distribute.cluster import Cluster
from tfga.errors import InputError
from tfga.forward.context import ForwardContext
from tfga.objectives.base import LossParts, LossResult, NotSeparableError, Objective
from tfga.objectives.compiled.cached_calls import CachedCalls
from tfga.objectives.compiled.fractions import CONSTANT, EXAMPLES, UNDIVIDED, AddedLoss, Fraction
from tfga.objectives.compiled.gradients import Application, GradientRecorder
from tfga.objectives.compiled.metrics import MetricEvaluator, MetricLayout
from tfga.objectives.compiled.statistics import ADDITIVE, PER_MICRO_BATCH
from tfga.objectives.compiled.step_trace import StepSettings, StepTrace, call_step
from tfga.objectives.gradient_cache import CachingPass
from tfga.objectives.metrics import Ratio, Results

METRIC_STATE = "keras.state"  # In completed totals, what they add to the metrics' variables.
# Keras steps the optimizer and applies penalties for a batch whose labels are all masked.
_MIN_WEIGHT = 2.0**-60
_OVERRIDABLE = ("train_step", "test_step", "compute_loss", "compute_metrics")


class CompiledStep:
    """In place of a `loss_fn`, it stands for the model's own `train_step` and `test_step`."""


class CompiledObjective(Objective):
    """A loss that is sums over divisors accumulates by divisor. Any other is cached.

    Attributes:
        applications: each optimizer that the step applies, with its variables.
        evaluator: of the latest trace.
    """

    evaluator: MetricEvaluator

    def __init__(
        self, cluster: Cluster, context: ForwardContext, spec: ExampleSpec, training: bool
    ) -> None:
        self._cluster, self._context, model = cluster, context, context.model
        step_name = "train_step" if training else "test_step"
        unused = "test_step" if training else "train_step"
        overridden = {x for x in _OVERRIDABLE if compiled_models.is_overridden(model, x)} - {unused}
        is_stock = step_name not in overridden
        if is_stock and _build_symbolically(cluster, model, spec):
            variables = model.trainable_variables
            self.applications = [Application(model.optimizer, variables)] if training else []
        else:
            self.applications = _build_by_tracing(cluster, model, step_name, spec)
        if training and not (self.applications and self.applications[0].variables):
            raise InputError("`train_step` applies no optimizer to any trainable variable.")
        layout = MetricLayout(model)
        self._settings = StepSettings(model, training, layout, overridden, bool(overridden))
        self._cached_calls = CachedCalls(model, layout)
        self._cause = ""

    def extend_caching(self, error: NotSeparableError) -> bool:
        self._cause = self._cause or str(error)
        if not self._cached_calls.extend_selection(error):
            raise InputError(
                f"The model's `{self._settings.step_name}` depends on its batch in a way that "
                f"micro-batches cannot reproduce: {self._cause.rstrip('.')}. Compute whatever "
                "compares examples in a `keras.losses.Loss` or a `keras.metrics.Metric`."
            ) from error
        self.first_pass = self._cached_calls.first_pass = CachingPass(
            self._cluster, self._context, self._collect_outputs, self._settings.training, False
        )
        return True

    def _collect_outputs(self, batch: Any, ids: tf.Tensor) -> None:
        StepTrace(self._settings, self._cached_calls, batch, ids, collects_outputs=True)
        if not self._cached_calls.first_pass.caches:
            raise NotSeparableError("it calls no loss and no metric")

    def find_extra_variables(self) -> list[tf.Variable]:
        """Keras trains only the model's own."""
        for cache in self._cached_calls.first_pass.caches if self.first_pass else ():
            cache.find_variables()
        return []

    def call_model(self, batch: Any) -> Any:
        first = next(x for x in tf.nest.flatten(batch) if x is not None)
        return self.compute_loss(batch, tf.zeros(tf.shape(first)[:1], tf.int64))

    def compute_loss(self, batch: Any, ids: tf.Tensor) -> LossResult:
        trace = StepTrace(self._settings, self._cached_calls, batch, ids)
        vectors = trace.statistics.get_vectors()
        if trace.gradients.applications:
            self.applications = trace.gradients.applications
        primary, *secondary = [
            _split_into_terms(trace, application) for application in trace.gradients.applications
        ] or [LossResult(tf.zeros(()), trace.example_count, {}, parts=LossParts())]
        self.evaluator = MetricEvaluator(trace.metrics, vectors)
        return primary._replace(
            statistics={ADDITIVE: vectors[ADDITIVE]},
            unchecked_statistics={PER_MICRO_BATCH: vectors[PER_MICRO_BATCH]},
            secondary=secondary,
        )

    def check_optimizer(self, optimizer: Any) -> None:
        applied = [optimizers.unwrap_loss_scaling(x.optimizer) for x in self.applications]
        if applied != [optimizers.unwrap_loss_scaling(optimizer)]:
            raise InputError(
                f"`train_step` applies {[x.name for x in applied]}, but the trainer has "
                f"{optimizer.name!r}. Pass it the step's `optimizer`. For several, use `prepare`."
            )

    def get_gradient_transform(self, index: int) -> GradientTransform | None:
        return self.applications[index].transform

    def list_result_names(self) -> list[str]:
        return list(dict.fromkeys(["loss", *self.evaluator.log_names]))

    def complete_totals(self, windows: Sequence[WindowTotals]) -> list[WindowTotals]:
        changes = list(self.evaluator.compute_changes(windows)) if windows else []
        return [
            window._replace(metrics=window.metrics | {METRIC_STATE: change})
            for window, change in zip(windows, changes, strict=True)
        ]

    def compute_results(self, windows: Sequence[WindowTotals]) -> list[Results]:
        states = [window.metrics[METRIC_STATE] for window in windows]
        logs = self.evaluator.compute_logs(windows, states) if windows else []
        return [a | b for a, b in zip(super().compute_results(windows), logs, strict=True)]


def _build_symbolically(cluster: Cluster, model: keras.Model, spec: ExampleSpec) -> bool:
    """Faster than a trace. It fails for a model that needs real tensors, such as sparse ones."""
    if not all(layer.built for layer in layers.list_layers(model)):
        return False
    try:
        with cluster.strategy.scope():
            compiled_models.build_losses_and_metrics(model, spec.get_batch_structure())
    except (RuntimeError, TypeError, ValueError):
        return False
    return True


def _build_by_tracing(
    cluster: Cluster, model: keras.Model, step_name: str, spec: ExampleSpec
) -> list[Application]:
    """Creates every variable that the step uses, with a trace that is never run."""
    recorders = []

    def trace_step(leaves: list[tf.Tensor]) -> None:
        batch = spec.pack_leaves(leaves)
        recorders.append(GradientRecorder(model))
        with recorders[-1].intercept_calls():
            call_step(model, step_name, batch.data if isinstance(batch, TrimmedBatch) else batch)

    tf.function(
        lambda leaves: cluster.run_on_replicas(lambda: trace_step(leaves)), autograph=False
    ).get_concrete_function(spec.leaf_specs)
    return recorders[0].applications


def _split_into_terms(trace: StepTrace, application: Application) -> LossResult:
    """The names of the terms are those that a saved partial window has."""
    parts, count = trace.finder.split_loss(application.loss), trace.example_count
    dtype = tf.float64 if application.loss.dtype == tf.float64 else tf.float32
    penalties = [parts.pop(CONSTANT).total] if CONSTANT in parts else []
    activities = [parts.pop(key).total for key in list(parts) if isinstance(key, AddedLoss)]
    means = [key for key in parts if key != UNDIVIDED]
    primary_key = means[0] if means and EXAMPLES not in means else EXAMPLES

    def convert_fraction(fraction: Fraction) -> Ratio:
        weight = tf.cast(count if fraction.weight is None else fraction.weight, dtype)
        return Ratio(tf.cast(fraction.total, dtype), tf.stop_gradient(weight) + _MIN_WEIGHT)

    other_terms = {
        UNNORMALIZED_TERM if key == UNDIVIDED else COMPILED_LOSS_TERM.format(index=index): (
            convert_fraction(fraction)
        )
        for index, (key, fraction) in enumerate(parts.items())
        if key != primary_key
    }
    total, weight, _ = convert_fraction(parts.get(primary_key, Fraction(tf.zeros(()), count)))
    values = [*(term.total for term in other_terms.values()), *trace.linear_parts]
    return LossResult(
        total,
        weight,
        {},
        check_value=sum((tf.cast(value, dtype) for value in values), total),
        parts=LossParts(
            other_terms, penalties, activities, application.variables, application.stop_gradients
        ),
    )
