"""A model's objective over examples of one spec, traced into compiled loops."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tfga.accumulation.buffers import AccumulationBuffers, WindowTotals
from tfga.compat.variables import Variable, get_replica_index
from tfga.data.examples import ExampleBatch, ExampleSpec
from tfga.data.partitioning import MicroBatchPartitioner
from tfga.data.plan import BatchSegment, DataPosition, ExecutionPlan, create_complete_plan
from tfga.data.planner import BatchPlanner
from tfga.data.reader import DatasetReader
from tfga.engine.compiled_loop import CompiledLoop
from tfga.engine.micro_batch import MicroBatchFunction
from tfga.engine.spec import ExecutionConfig, TrainingSpec, XlaConfig, XlaMode
from tfga.engine.xla_executor import XlaExecutor
from tfga.forward.context import ForwardContext, Mode
from tfga.forward.model_state import restore_variables_on_exit
from tfga.objectives.base import NotSeparableError
from tfga.objectives.factory import create_objective
from tfga.objectives.terms import GradientTarget, LossAccumulator, Reduction

T = TypeVar("T")
log = logging.getLogger("tfga")

_RECOMPUTING_NOTE = (
    "One example does not fit in memory, so activations are recomputed in the backward pass, as "
    "with Tuning(recompute=True)."
)


class TracedPass:
    """A micro-batch function with its compiled loops, one for each XLA configuration."""

    def __init__(self, function: MicroBatchFunction, finish_window: Callable[[], Any]) -> None:
        self.function, self._finish_window = function, finish_window
        self.get_xla_executor = functools.cache(functools.partial(XlaExecutor, function))
        self._loops: dict[XlaConfig | None, CompiledLoop] = {}

    def get_loop(self, xla: XlaConfig | None = None) -> CompiledLoop:
        if xla not in self._loops:
            executor = self.get_xla_executor(xla) if xla else None
            self._loops[xla] = CompiledLoop(self.function, self._finish_window, executor)
        return self._loops[xla]


class LossPass(TracedPass):
    """A pass that accumulates the loss and the metrics."""

    def __init__(
        self,
        accumulator: LossAccumulator,
        function: MicroBatchFunction,
        finish_window: Callable[[], Any],
    ) -> None:
        super().__init__(function, finish_window)
        self.accumulator = accumulator


class Computation:
    """Traces each pass on first use, and again once the start-up check has changed a reduction.

    Attributes:
        targets: one for each optimizer. They must be set before `backward` is used.
    """

    targets: Sequence[GradientTarget] = ()

    def __init__(self, spec: TrainingSpec, example_spec: ExampleSpec, training: bool) -> None:
        self.spec, self.example_spec = spec, example_spec
        self.context = ForwardContext(spec.model, spec.cluster.strategy)
        self.policy = self.context.policy
        self.objective = create_objective(
            spec.loss_fn, spec.cluster, self.context, example_spec, training
        )
        self.recomputes = bool(spec.tuning.recompute)
        self._first_pass: TracedPass | None = None
        self.extra_variables: list[Variable] = []
        self.reductions: dict[int, Reduction] = {}
        self._trace_first_pass()

    @property
    def target(self) -> GradientTarget:
        """The first, whose buffers also take the loss and the metrics."""
        return self.targets[0]

    @property
    def has_first_pass(self) -> bool:
        return self.objective.first_pass is not None

    def _trace_first_pass(self) -> None:
        if (first := self.objective.first_pass) and not self._first_pass:
            function = self._trace_function(first.buffers, first.collect_outputs)
            self.extra_variables = self.objective.find_extra_variables()
            self._first_pass = TracedPass(function, first.finish_window)

    def _trace_function(self, buffers: AccumulationBuffers, *args: Any) -> MicroBatchFunction:
        return MicroBatchFunction(
            self.spec.cluster, self.example_spec, self.context, buffers, *args
        )

    def retry_with_caching(self, action: Callable[[], T]) -> T:
        """Repeats `action` for as long as the objective can cache what it finds not to add up."""
        while True:
            try:
                self._trace_first_pass()
                return action()
            except NotSeparableError as error:
                if not self.objective.extend_caching(error):
                    raise
                self._first_pass = None
                self.set_reductions({}, set())

    @functools.cached_property
    def backward(self) -> LossPass:
        """Accumulates gradients into the targets."""
        buffers, _, _, finish_window = self.target
        accumulator = LossAccumulator(self.objective, self.context, buffers, self.reductions)
        accumulate = functools.partial(
            accumulator.accumulate_gradients, self.targets, self.recomputes
        )
        others = [target.buffers for target in self.targets[1:]]
        return LossPass(
            accumulator, self._trace_function(buffers, accumulate, others), finish_window
        )

    @functools.cached_property
    def forward(self) -> LossPass:
        """Sums the loss and the metrics, and reports their `WindowTotals`."""
        buffers = AccumulationBuffers(self.spec.cluster.strategy, device=self.context.device)
        accumulator = LossAccumulator(self.objective, self.context, buffers, self.reductions)

        def report_totals() -> WindowTotals:
            buffers.all_reduce()
            buffers.run_update_hooks(get_replica_index())
            totals = buffers.read_totals()
            buffers.clear(get_replica_index())
            return totals

        function = self._trace_function(buffers, accumulator.accumulate_metrics)
        return LossPass(accumulator, function, report_totals)

    @property
    def may_start_recomputing(self) -> bool:
        return self.spec.tuning.recompute is None and not self.recomputes

    def start_recomputing(self) -> None:
        if self.spec.cluster.is_chief:
            log.warning(_RECOMPUTING_NOTE)
        self.recomputes = True
        vars(self).pop("backward", None)

    def set_reductions(self, reductions: dict[int, Reduction], summed_state: set[int]) -> None:
        self.reductions, self.context.summed_state = reductions, summed_state
        vars(self).pop("forward", None)
        vars(self).pop("backward", None)
        for target in self.targets:
            target.buffers.discard()
        gc.collect()  # Graphs are cyclic, and these hold a copy of the weights.

    def run_first_pass(
        self, examples: ExampleBatch, segments: Sequence[BatchSegment], xla: XlaConfig | None = None
    ) -> WindowTotals:
        """Runs it over the segments of one whole window."""
        assert self._first_pass and self.objective.first_pass
        self.objective.first_pass.reset(segments[0].start, segments[-1].end - segments[0].start)
        *slices, last = create_complete_plan(examples, segments).slices
        plan = ExecutionPlan(examples, [*slices, last._replace(applies_update=True)])
        return self._first_pass.get_loop(xla)(plan)[0]

    @contextlib.contextmanager
    def run_trials(self, id_count: int = 1, mode: Mode = Mode.TRIAL) -> Iterator[None]:
        """Lets loops run on positions below `id_count`, with no effect outside their buffers."""
        if self.objective.first_pass:
            self.objective.first_pass.fill_with_noise(id_count)
        with self.context.use_mode(mode):
            yield

    def run_plan(self, loop: CompiledLoop, plan: ExecutionPlan) -> list[Any]:
        """Runs a plan that may be retried, so a failure must not leave any state advanced."""
        with restore_variables_on_exit(self.context.state_variables, only_on_error=True):
            return loop(plan)

    def create_partitioner(self, config: ExecutionConfig) -> MicroBatchPartitioner:
        uses_xla = config.xla_mode is XlaMode.ENABLED
        max_padded_positions = self.policy.get_max_padded_positions(self.context.weight_bytes)
        return MicroBatchPartitioner(
            size=config.micro_batch_size,
            max_tokens=self.spec.tuning.micro_batch_tokens,
            max_safe_length=config.max_safe_length,
            sorts_by_length=self.spec.sorts_by_length,
            max_padded_positions=None if uses_xla else max_padded_positions,
            unpadded_axes=config.unpadded_axes,
            xla_lengths_per_doubling=self.policy.xla_lengths_per_doubling,
        )

    def create_planner(
        self,
        config: ExecutionConfig,
        reader: DatasetReader,
        get_batch_size: Callable[[int], int],
        position: DataPosition,
    ) -> BatchPlanner:
        partitioner = self.create_partitioner(config)
        return BatchPlanner(
            reader, self.spec.cluster, get_batch_size, partitioner, position, self.has_first_pass
        )
