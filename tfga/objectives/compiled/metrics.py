"""Keras metrics: what a micro-batch adds to their variables, and their results afterwards."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfga.accumulation.buffers import WindowTotals
from tfga.compat import compiled_models
from tfga.compat.patching import patch_method
from tfga.compat.subgraphs import find_descendants
from tfga.compat.variables import run_outside_graph_and_strategy
from tfga.errors import InputError
from tfga.objectives.compiled.dependence import has_rows
from tfga.objectives.compiled.statistics import Formula, StatisticsRecorder, Sums

_ACCUMULATING_OPS = {"Add", "AddN", "AddV2", "Cast", "Identity", "Sub"}


class MetricLayout:
    """The variables of a model's metrics as one vector, which is called their *state*."""

    def __init__(self, model: keras.Model) -> None:
        self.metrics = compiled_models.list_leaf_metrics(model)
        variables = {id(v): v for metric in self.metrics for v in metric.variables}
        self.variables = list(variables.values())
        self._sizes = [int(np.prod(variable.shape)) for variable in self.variables]
        self.size = sum(self._sizes)

    def pack_state(self, changes: Sequence[tuple[Any, tf.Tensor]]) -> tf.Tensor:
        """The sum of `changes`, each of which is a variable and a value."""
        parts = {id(v): tf.zeros([size], tf.float64) for v, size in self._list_sizes()}
        for variable, value in changes:
            parts[id(variable)] += tf.reshape(tf.cast(value, tf.float64), [-1])
        return tf.concat([tf.zeros([0], tf.float64), *parts.values()], 0)

    def _list_sizes(self) -> Iterator[tuple[Any, int]]:
        return zip(self.variables, self._sizes, strict=True)

    def unpack_state(self, state: tf.Tensor) -> list[tuple[Any, tf.Tensor]]:
        pairs = []
        for variable, part in zip(
            self.variables, tf.split(state, self._sizes or [0]), strict=False
        ):
            part = part if tf.as_dtype(variable.dtype).is_floating else tf.round(part)
            pairs.append((variable, tf.reshape(tf.cast(part, variable.dtype), variable.shape)))
        return pairs


def compute_changes(metric: Any, update: Callable[[], Any]) -> list[tuple[Any, tf.Tensor]]:
    """What `update()` would add to each variable of `metric`. No variable is written."""
    zeros = [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in metric.variables]
    with keras.StatelessScope(zeros) as scope:
        update()
    changes = []
    for variable, zero in zeros:
        value = scope.get_current_value(variable)
        if value is zero:
            continue
        descendants = find_descendants([zero])
        if value.op not in descendants or {op.type for op in descendants} - _ACCUMULATING_OPS:
            raise InputError(
                f"The metric {metric.name!r} does not add to {variable.path}, so micro-batches "
                "cannot be combined. Keep sums in its variables, and compute the rest in `result`."
            )
        changes.append((variable, value))
    return changes


class MetricRecorder:
    """Records what one traced step does with the model's metrics, and the logs that it returns.

    Args:
        kept_fraction: the micro-batch's length over that of its batch, if padding was trimmed.
    """

    def __init__(
        self, layout: MetricLayout, statistics: StatisticsRecorder, kept_fraction: tf.Tensor | None
    ) -> None:
        self.layout, self._statistics, self._kept_fraction = layout, statistics, kept_fraction
        # Each gives pairs of a variable and what the window adds to it.
        self._changes: list[Callable[[Sums], list[tuple[Any, tf.Tensor]]]] = []
        self._results: list[tuple[Any, list[Any]]] = []  # What stands in for each `result()`.
        self.logs: dict[str, Formula] = {}

    @contextlib.contextmanager
    def capture_scalar_updates(self) -> Iterator[None]:
        """Postpones each update by a value of the whole batch, such as a loss, to its end."""
        with contextlib.ExitStack() as stack:
            for cls in (keras.metrics.Mean, keras.metrics.Sum):
                stack.enter_context(patch_method(cls, "update_state", self._update_reduction))
            yield

    def _update_reduction(
        self, original: Any, metric: Any, values: Any, sample_weight: Any = None
    ) -> None:
        if not any(metric.total is variable for variable in self.layout.variables):
            return original(metric, values, sample_weight)
        values = values if tf.is_tensor(values) else tf.convert_to_tensor(values)
        is_weight_per_row = tf.is_tensor(sample_weight) and has_rows(sample_weight)
        if has_rows(values) and (sample_weight is None or is_weight_per_row):
            is_over_time = is_weight_per_row and sample_weight.shape[1:2].as_list() == [None]
            if is_over_time and self._kept_fraction is not None and hasattr(metric, "count"):
                # Keras averages each row, over a length that trimming has changed.
                sample_weight = tf.cast(sample_weight, metric.dtype)
                sample_weight *= tf.cast(self._kept_fraction, metric.dtype)
            return original(metric, values, sample_weight)
        weight = 1.0 if sample_weight is None else sample_weight
        if is_weight_per_row:
            rows = tf.reshape(tf.cast(weight, metric.dtype), [tf.shape(weight)[0], -1])
            weight = tf.reduce_sum(rows) / tf.cast(tf.shape(rows)[1], rows.dtype)
        get_value, get_weight = map(self._statistics.record_value, (values, weight))

        def compute_update(sums: Sums) -> list[tuple[Any, tf.Tensor]]:
            value, total_weight = get_value(sums), get_weight(sums)
            return compute_changes(metric, lambda: original(metric, value, total_weight))

        return self._changes.append(compute_update)

    def record_update(self, metric: Any, update: Callable[[], Any]) -> None:
        formulas = [(v, self._statistics.record_sum(x)) for v, x in compute_changes(metric, update)]
        self._changes.append(lambda sums: [(v, formula(sums)) for v, formula in formulas])

    def record_window_change(self, state: tf.Tensor) -> None:
        """For a change that a first pass has computed for the whole window."""
        formula = self._statistics.record_mean(state)
        self._changes.append(lambda sums: self.layout.unpack_state(formula(sums)))

    def record_result(self, metric: Any, original: Callable[[], Any]) -> Any:
        zeros = [(v, tf.zeros(v.shape, v.dtype)) for v in metric.variables]
        with keras.StatelessScope(zeros):
            result = tf.nest.map_structure(tf.identity, original())
        self._results.append((metric, [tensor.ref() for tensor in tf.nest.flatten(result)]))
        return result

    def list_results(self) -> list[tf.Tensor]:
        return [reference.deref() for _, references in self._results for reference in references]

    def record_logs(self, logs: Any) -> None:
        inputs = {result.ref() for result in self.list_results()}
        for name, value in (logs or {}).items():
            for key, leaf in value.items() if isinstance(value, dict) else [(name, value)]:
                self.logs[key] = self._statistics.record_value(leaf, inputs)

    def compute_change(self, sums: Sums) -> tf.Tensor:
        """What a window adds to the state."""
        return self.layout.pack_state([pair for change in self._changes for pair in change(sums)])

    def compute_logs(self, sums: Sums, state: tf.Tensor) -> dict[str, tf.Tensor]:
        """What the step returns for a window, once the metrics have `state`."""
        inputs = dict(sums)
        with keras.StatelessScope(self.layout.unpack_state(state)):
            for metric, references in self._results:
                inputs |= zip(references, tf.nest.flatten(metric.result()), strict=True)
        return {name: formula(inputs) for name, formula in self.logs.items()}


class MetricEvaluator:
    """Evaluates a recorder's formulas on the host, for many windows in one call."""

    def __init__(self, recorder: MetricRecorder, vectors: dict[str, tf.Tensor]) -> None:
        self.layout, self.log_names = recorder.layout, list(recorder.logs)
        sums = {name: tf.TensorSpec([None, *x.shape], x.dtype) for name, x in vectors.items()}
        states = tf.TensorSpec([None, self.layout.size], tf.float64)
        self._empty_sums = {name: np.zeros(x.shape, x.dtype.name) for name, x in vectors.items()}
        self._compute_changes = _map_over_rows(recorder.compute_change, sums)
        self._compute_logs = _map_over_rows(recorder.compute_logs, sums, states)

    def _stack_sums(self, windows: Sequence[WindowTotals]) -> dict[str, tf.Tensor]:
        return {
            name: tf.constant(np.array([x.metrics.get(name, zeros) for x in windows], zeros.dtype))
            for name, zeros in self._empty_sums.items()
        }

    def compute_changes(self, windows: Sequence[WindowTotals]) -> np.ndarray:
        """A row per window, of what it adds to the state."""
        return self._compute_changes(self._stack_sums(windows))

    def compute_logs(self, windows: Sequence[WindowTotals], states: Any) -> list[dict[str, Any]]:
        """The step's logs for each window, as numbers and lists. `states` has a row for each."""
        logs = self._compute_logs(self._stack_sums(windows), tf.constant(np.array(states)))
        return [{name: x[row].tolist() for name, x in logs.items()} for row in range(len(windows))]


def _map_over_rows(function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
    """`function` over the first axis of its arguments, traced on first use, with NumPy results."""

    def map_rows(*arguments: Any) -> Any:
        row_specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), specs)
        traced = tf.function(function, autograph=False).get_concrete_function(*row_specs)
        dtypes = tf.nest.map_structure(lambda x: x.dtype, traced.structured_outputs)
        if not tf.nest.flatten(dtypes):
            return dtypes
        return tf.map_fn(lambda row: traced(*row), arguments, fn_output_signature=dtypes)

    def trace_function() -> Any:
        with tf.device("CPU:0"):
            return tf.function(map_rows, autograph=False).get_concrete_function(*specs)

    get_function = functools.cache(lambda: run_outside_graph_and_strategy(trace_function))
    return lambda *arguments: tf.nest.map_structure(np.asarray, get_function()(*arguments))
