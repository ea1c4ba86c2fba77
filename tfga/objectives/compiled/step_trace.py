"""One trace of a model's own `train_step` or `test_step`, with its effects recorded and not run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfga.compat import compiled_models, graphs
from tfga.compat.patching import patch_method
from tfga.compat.subgraphs import hide_batch_size
from tfga.compat.variables import get_replica_component
from tfga.data.examples import TrimmedBatch
from tfga.errors import InputError
from tfga.objectives.base import NotSeparableError
from tfga.objectives.compiled.cached_calls import CachedCalls
from tfga.objectives.compiled.dependence import BatchDependence, has_rows
from tfga.objectives.compiled.fractions import FractionFinder
from tfga.objectives.compiled.gradients import GradientRecorder
from tfga.objectives.compiled.metrics import MetricLayout, MetricRecorder
from tfga.objectives.compiled.statistics import StatisticsRecorder


@dataclasses.dataclass
class StepSettings:
    """What all traces of a step share.

    Attributes:
        overridden: the names of the methods of `keras.Model` that the model replaces.
        hides_batch_size: whether the layers must not see a static batch size either. Under XLA
            their ops are faster with one, but a divisor would then look like a constant.
    """

    model: keras.Model
    training: bool
    layout: MetricLayout
    overridden: set[str]
    hides_batch_size: bool

    @property
    def step_name(self) -> str:
        return "train_step" if self.training else "test_step"


def call_step(model: keras.Model, name: str, batch: Any) -> Any:
    """Raises tfga's own errors as they are. Keras and AutoGraph wrap them in others."""
    try:
        with compiled_models.hide_replica_count():
            return graphs.convert_with_autograph(getattr(model, name))(batch)
    except Exception as error:
        causes: list[BaseException] = [error]
        while causes[-1].__context__:
            causes.append(causes[-1].__context__)
        raise next((x for x in reversed(causes) if isinstance(x, InputError)), error) from None


class StepTrace:
    """Runs the step on a micro-batch, in the graph being traced.

    Args:
        collects_outputs: whether this is the first pass, which fills the tables of `cached_calls`.

    Attributes:
        linear_parts: those of the cached calls' shares.
    """

    def __init__(
        self,
        settings: StepSettings,
        cached_calls: CachedCalls,
        batch: Any,
        ids: tf.Tensor,
        collects_outputs: bool = False,
    ) -> None:
        self._settings, self._model, self._cached_calls = settings, settings.model, cached_calls
        self._ids, self._collects_outputs = ids, collects_outputs
        batch, kept_fraction = batch if isinstance(batch, TrimmedBatch) else (batch, None)
        inputs = [x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None]
        hidden_ids = hide_batch_size(ids)
        self._dependence = BatchDependence([*inputs, hidden_ids])
        self.example_count = tf.cast(tf.size(hidden_ids), tf.float32)
        self.finder = FractionFinder(
            self._dependence,
            self.example_count,
            kept_fraction,
            all(x.shape[1:].is_fully_defined() for x in inputs),
            [get_replica_component(variable) for variable in self._model.trainable_variables],
        )
        is_double = any(variable.dtype == "float64" for variable in settings.layout.variables)
        self.statistics = StatisticsRecorder(self.finder, tf.float64 if is_double else tf.float32)
        self.metrics = MetricRecorder(settings.layout, self.statistics, kept_fraction)
        self.gradients = GradientRecorder(self._model)
        self.linear_parts: list[tf.Tensor] = []
        self._hidden: dict[Hashable, tf.Tensor] = {}
        self._call_count, self._is_inside_call = 0, False
        self._errors: dict[int, NotSeparableError] = {}
        self._run_step(batch)

    def _run_step(self, batch: Any) -> None:
        settings, model = self._settings, self._model
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.gradients.intercept_calls())
            stack.enter_context(self.metrics.capture_scalar_updates())
            stack.enter_context(compiled_models.patch_loss_reduction(self._reduce_loss))
            for owner, name, hook in self._list_hooks():
                stack.enter_context(patch_method(owner, name, hook))
            batch = self._hide_batch_size(batch) if settings.hides_batch_size else batch
            logs = call_step(model, settings.step_name, batch)
        self.gradients.check_weights_are_not_used_again()
        if self._errors:
            error = self._errors[min(self._errors)]
            error.call_indices = frozenset(self._errors)
            raise error
        self.metrics.record_logs(logs)
        added_losses = [loss for loss in model.losses if tf.is_symbolic_tensor(loss)]
        settings.hides_batch_size |= any(
            self._dependence.get_dependence(loss)
            for loss in added_losses
            if loss.graph is self._dependence.graph
        )
        self.gradients.check_stand_ins_are_unused(
            self.metrics.list_results(), self.statistics.list_sources()
        )

    def _list_hooks(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        model, settings = self._model, self._settings
        yield keras.layers.Layer, "__call__", self._call_layer
        yield keras.losses.Loss, "__call__", self._call_loss
        for metric in settings.layout.metrics:
            yield metric, "update_state", functools.partial(self._update_metric, metric)
            yield metric, "result", functools.partial(self.metrics.record_result, metric)
        if not settings.hides_batch_size:
            yield model, "compute_loss", self._call_with_hidden_size
            yield model, "compute_metrics", self._call_with_hidden_size
        if self._cached_calls.caches_all and "compute_loss" in settings.overridden:
            yield model, "compute_loss", self._call_compute_loss
        elif self._cached_calls.caches_all and (loss := compiled_models.get_compiled_loss(model)):
            yield loss, "call", self._call_loss

    def _hide_batch_size(self, structure: Any) -> Any:
        def hide_tensor(tensor: tf.Tensor) -> tf.Tensor:
            if tensor.ref() not in self._hidden:  # Equal masks must stay one tensor.
                self._hidden[tensor.ref()] = hide_batch_size(tensor)
            return self._hidden[tensor.ref()]

        def hide_leaf(leaf: Any) -> Any:
            if not tf.is_symbolic_tensor(leaf) or not leaf.shape.rank:
                return leaf
            parts = compiled_models.split_annotations(leaf)
            return compiled_models.join_annotations(tf.nest.map_structure(hide_tensor, parts))

        with self._dependence.enter_layer():
            return keras.tree.map_structure(hide_leaf, structure)

    def _call_with_hidden_size(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*self._hide_batch_size(args), **self._hide_batch_size(kwargs))

    def _call_layer(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._dependence.enter_layer():
            return original(*args, **kwargs)

    def _is_nested_graph(self) -> bool:
        return tf.compat.v1.get_default_graph() is not self._dependence.graph

    def _reduce_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_nested_graph():
            return original(*args, **kwargs)
        return self.finder.reduce_loss(original, *args, **kwargs)

    @contextlib.contextmanager
    def _enter_call(self) -> Iterator[int]:
        """Numbers the outermost calls of losses and metrics, any of which can be cached."""
        index, self._call_count, self._is_inside_call = self._call_count, self._call_count + 1, True
        self._settings.hides_batch_size |= self._dependence.current_scope != 0
        try:
            yield index
        except NotSeparableError as error:
            self._errors[index] = error  # The step goes on, so that one trace finds them all.
        finally:
            self._is_inside_call = False

    def _call_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside_call or self._is_nested_graph():
            return original(*args, **kwargs)
        loss = tf.zeros(())
        with self._enter_call() as index:
            if self._cached_calls.is_cached(index):
                return self._call_cached(index, original, args, kwargs)
            loss = original(*args, **kwargs)
            if self._settings.training:
                self.finder.split_loss(loss)
            else:
                self.statistics.record_value(loss)
        return loss

    def _call_compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(self._dependence.get_dependence, self._model.losses)):
            raise InputError(
                "`compute_loss` compares the examples of a batch, and layers add losses too. "
                "Move the comparison into a `keras.losses.Loss`, and call that."
            )
        return self._call_loss(original, *args, **kwargs)

    def _update_metric(self, metric: Any, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_nested_graph():
            return original(*args, **kwargs)
        is_stock_step = self._settings.step_name not in self._settings.overridden
        if compiled_models.is_loss_tracker(self._model, metric, is_stock_step):
            kwargs["sample_weight"] = self.example_count  # Keras may take it from a static shape.
        update = functools.partial(original, *args, **kwargs)
        if self._is_inside_call:
            return self.metrics.record_update(metric, update)
        tensors = [x for x in tf.nest.flatten((args, kwargs)) if tf.is_tensor(x)]
        with self._enter_call() as index:
            if self._cached_calls.is_cached(index) and tensors and all(map(has_rows, tensors)):
                self._call_cached(index, lambda *a, **k: metric.update_state(*a, **k), args, kwargs)
            else:
                self.metrics.record_update(metric, update)
        return None

    def _call_cached(self, index: int, function: Any, args: Any, kwargs: Any) -> tf.Tensor:
        cache, outputs = self._cached_calls.get_cache(index, function, args, kwargs)
        dependence = self._dependence
        for tensor in tf.nest.flatten(outputs):
            is_local = dependence.get_scope(tensor.op) == dependence.current_scope
            if is_local and dependence.couples_rows(tensor):
                raise NotSeparableError(f"`{tensor.op.name}` combines several examples")
        if self._collects_outputs:
            cache.add_rows(outputs, self._ids)
            return tf.zeros(())
        total, linear = cache.get_share(outputs, self._ids)
        self.linear_parts.append(linear)
        self.metrics.record_window_change(cache.get_extra())
        mean = total / self.example_count
        self.finder.declare_mean(mean, total)
        return mean
