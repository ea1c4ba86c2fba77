"""What `fit` and `evaluate` share: tracing a step for their batches, and planning those."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfga.accumulation.buffers import WindowTotals
from tfga.compat import layers
from tfga.data.batches import Batch, BatchSpec, list_shapes, merge_specs, relax_specs
from tfga.data.examples import ExampleBatch
from tfga.data.padding import Padding, find_padding
from tfga.data.partitioning import ceil_divide
from tfga.data.plan import BatchSegment
from tfga.data.segments import SegmentBounds, SegmentBuilder
from tfga.diagnostics.trimming import is_trimming_harmless
from tfga.distribute.cluster import Cluster
from tfga.engine.computation import Computation
from tfga.engine.spec import Choices, ExecutionConfig, TrainingSpec, Tuning
from tfga.fit.batch_iterator import Step
from tfga.fit.metric_variables import MetricVariables
from tfga.objectives.compiled.objective import METRIC_STATE, CompiledObjective, CompiledStep

# What a model raises for inputs that it cannot take.
REJECTION_ERRORS = (TypeError, ValueError, tf.errors.InvalidArgumentError)
_MAX_SAMPLE_SIZE = 512


@dataclasses.dataclass
class FitOptions:
    """The arguments of `prepare` and, for an automatic size, what training has chosen."""

    micro_batch_size: int | str | None
    tuning: Tuning
    trained: Choices = dataclasses.field(default_factory=Choices, compare=False)

    @property
    def max_size(self) -> float:
        return self.micro_batch_size if isinstance(self.micro_batch_size, int) else math.inf

    def get_jit_compile(self, model: keras.Model) -> bool | None:
        """None selects automatically. `model.jit_compile=False` gives None, as the CPU default."""
        requested = self.tuning.jit_compile
        return (model.jit_compile or None) if requested is None else requested


class Window(NamedTuple):
    """The batches of one window that a call has, and whether they complete it."""

    steps: Sequence[Step]
    is_complete: bool


class StepRunner(abc.ABC):
    """Traces again whenever the batches or the settings no longer fit the trace.

    Attributes:
        is_sharded: whether each worker has its own examples.
        element_spec: that of the current dataset, if it is known.
        layer_settings: as of the start of the epoch, since reading them visits every layer.
    """

    training: bool
    computation: Computation
    config: ExecutionConfig

    def __init__(self, model: keras.Model, cluster: Cluster, options: FitOptions) -> None:
        self.model, self.cluster, self.options = model, cluster, options
        self.is_sharded = False
        self.element_spec: Any = None
        self.layer_settings: Any = None
        self._spec: BatchSpec | None = None
        self._traced_settings: Any = None
        self._batch_size = self._position = 0

    @abc.abstractmethod
    def run_steps(self, steps: Sequence[Step]) -> dict[str, Any]:
        """Returns the logs after the last."""

    @abc.abstractmethod
    def select_config(self, sample: ExampleBatch, untrimmed: ExampleBatch | None) -> bool:
        """Sets `config` for a new `computation`. Returns False if trimming changes its result."""

    @abc.abstractmethod
    def discard_window(self) -> None:
        """After a failure, so that a later call does not add to the sums of half a batch."""

    def get_settings(self) -> Any:
        """Whatever the trace takes as a constant."""
        return self.layer_settings

    def get_window_length(self) -> int:
        """The most batches that an update may take."""
        return 1

    def is_inside_window(self) -> bool:
        return False

    def restart_window(self) -> None:  # noqa: B027
        """Called before a trace for other shapes, whose weights may have another unit."""

    @property
    def objective(self) -> CompiledObjective:
        assert isinstance(self.computation.objective, CompiledObjective)
        return self.computation.objective

    def _describe_split(self, batch_size: int) -> tuple[float, bool]:
        size = ceil_divide(batch_size, self.cluster.replica_count)
        return min(size, self.options.max_size), size > self.options.max_size

    def update_trace(self, steps: Sequence[Step]) -> None:
        batches = [batch for step in steps for batch in step]
        specs = merge_specs(batches, self._spec and self._spec.batch_specs)
        batch_size = max(sum(batch.example_count for batch in step) for step in steps)
        if self.is_sharded:  # Workers with different traces would make different checks.
            gathered = self.cluster.all_gather_object([batch_size, list_shapes(specs)])
            batch_size = max(size for size, _ in gathered) * len(gathered)
            for _, shapes in gathered:
                specs = relax_specs(specs, shapes)
        has_new_shapes = self._spec is None or specs != self._spec.batch_specs
        has_new_settings = self._traced_settings != self.get_settings() or (
            self._describe_split(batch_size) > self._describe_split(self._batch_size)
        )
        if has_new_shapes or (has_new_settings and not self.is_inside_window()):
            if self.element_spec is not None and self.get_window_length() > 1:
                specs = relax_specs(specs, list_shapes(self.element_spec))  # Now, not mid-window.
            self.restart_window()
            self._spec, self._batch_size = None, max(batch_size, self._batch_size)
            sample = max(batches, key=lambda batch: batch.example_count)
            self._spec = self._trace_with_trimming(specs, sample)
            self._metric_variables = MetricVariables(self.cluster, self.objective.evaluator.layout)
            self.layer_settings = layers.get_settings(self.model)  # Tracing may set attributes.
            self._traced_settings = self.get_settings()

    def _find_padding(self, sample: Batch) -> Padding | None:
        model_layers = layers.list_layers(self.model)
        sequence_layers = keras.layers.Embedding, keras.layers.Masking
        is_candidate = (
            any(isinstance(layer, sequence_layers) for layer in model_layers)
            # Padding may win a maximum in only a few examples.
            and not any("MaxPool" in type(layer).__name__ for layer in model_layers)
            and self.options.tuning.regroup
            and not self.is_sharded
            and not layers.list_batch_norms(self.model)  # The check does not see their statistics.
        )
        padding = find_padding(sample.leaves) if is_candidate else None
        return padding if self.cluster.is_true_on_all(padding) else None

    def _trace_with_trimming(self, specs: Any, sample: Batch) -> BatchSpec:
        if padding := self._find_padding(sample):
            try:
                if self._trace_step(spec := BatchSpec(specs, padding), sample):
                    return spec
            except REJECTION_ERRORS:
                pass  # The model needs the full length. Any other cause shows again below.
        self._trace_step(spec := BatchSpec(specs), sample)
        return spec

    def _trace_step(self, spec: BatchSpec, sample: Batch) -> bool:
        size = self.options.micro_batch_size or ceil_divide(
            self._batch_size, self.cluster.replica_count
        )
        training_spec = TrainingSpec(
            self.cluster,
            self.model,
            CompiledStep(),
            self._batch_size * self.get_window_length(),
            size if isinstance(size, int) else None,
            self.options.tuning,
        )
        vars(self).pop("computation", None)  # Its buffers are as large as the weights.
        self.computation = Computation(training_spec, spec, self.training)
        examples = spec.stack_examples([sample])[:_MAX_SAMPLE_SIZE]
        examples = examples if len(examples) else spec.create_zero_batch(1)
        untrimmed = spec.stack_examples([sample], trims=False) if spec.padding else None
        is_exact = self.select_config(examples, untrimmed)
        return is_exact and not (spec.padding and self.computation.has_first_pass)

    def is_trimming_exact(self, sample: ExampleBatch, untrimmed: ExampleBatch | None) -> bool:
        return untrimmed is None or self.computation.retry_with_caching(
            lambda: is_trimming_harmless(self.computation, sample, untrimmed, self.training)
        )

    def create_segments(
        self, windows: Sequence[Window]
    ) -> tuple[ExampleBatch, list[list[BatchSegment]]]:
        """The examples of `windows`, and the segments of each."""
        assert self._spec
        batches = [batch for window in windows for step in window.steps for batch in step]
        examples = self._spec.stack_examples(batches)
        shapes, first_row, result = self._spec.measure_shapes(examples), 0, []
        partitioner = self.computation.create_partitioner(self.config)
        builder = SegmentBuilder(self.cluster, partitioner, self.is_sharded)
        for window in windows:
            segments = []
            for count in self._count_segment_examples(window):
                positions, end = self._take_positions(count)
                bounds = SegmentBounds(self._position, end, applies_update=False)
                segments.append(builder.create_segment(bounds, positions, first_row, shapes))
                first_row, self._position = first_row + count, end
            segments[-1].applies_update = window.is_complete
            if self.is_sharded:
                builder.equalize_rounds(segments)
            result.append(segments)
        return examples, result

    def _count_segment_examples(self, window: Window) -> list[int]:
        """Batches of equal shapes share a segment, in which they are sorted together."""
        batches = [batch for step in window.steps for batch in step]
        if self.is_sharded:  # Every worker needs the same number.
            return [batch.example_count for batch in batches]
        groups = itertools.groupby(batches, key=lambda batch: batch.signature)
        return [sum(batch.example_count for batch in group) for _, group in groups]

    def _take_positions(self, count: int) -> tuple[range, int]:
        """The positions of this worker's next examples, and the first that no worker takes."""
        start = self._position
        if not self.is_sharded:
            return range(start, start + count), start + count
        counts = self.cluster.all_gather_object(count)
        first = start + sum(counts[: self.cluster.worker_index])
        return range(first, first + count), start + sum(counts)

    def set_position(self, position: int) -> None:
        """Random draws follow from the positions of the examples."""
        self._position = position

    def publish_metrics(
        self, completed: Sequence[WindowTotals], partial: WindowTotals | None = None
    ) -> dict[str, Any]:
        """Adds the `completed` windows to the metrics. The logs include the `partial` one too."""
        windows = self.objective.complete_totals([*completed, *([partial] if partial else [])])
        changes = np.array([window.metrics[METRIC_STATE] for window in windows])
        state = self._metric_variables.add_change(changes[: len(completed)].sum(0))
        state += changes[len(completed) :].sum(0)
        logs = self.objective.evaluator.compute_logs(windows[-1:], [state])[0]
        return {name: np.array(x) if isinstance(x, list) else x for name, x in logs.items()}
