"""The inner training loop: one plan at a time, with a retry when memory runs out."""

import functools
from typing import NamedTuple

from tfga.accumulation.buffers import AccumulationBuffers, WindowTotals
from tfga.accumulation.sharded_update import create_updater
from tfga.accumulation.update import UpdateReport
from tfga.compat.optimizers import Optimizer
from tfga.data.plan import DataPosition
from tfga.data.reader import DatasetReader
from tfga.distribute.cluster import Cluster
from tfga.engine.computation import Computation
from tfga.engine.memory_recovery import halve_micro_batch_size, run_training_plan
from tfga.engine.spec import ExecutionConfig
from tfga.errors import InputError
from tfga.objectives.metrics import Results
from tfga.objectives.terms import GradientTarget


class UpdateRecord(NamedTuple):
    """The results of one update.

    Attributes:
        example_count: the examples of the whole run so far.
        results: the loss, then the metrics.
        totals: what they were computed from.
    """

    update: int
    example_count: int
    results: Results
    totals: WindowTotals
    gradient_norm: float
    learning_rate: float | None


class Progress(NamedTuple):
    """What one call of the compiled loop did."""

    step_count: int
    example_count: float
    records: list[UpdateRecord]
    ran_out_of_memory: bool = False  # The window starts again, in smaller micro-batches.


def create_training_target(computation: Computation, optimizer: Optimizer) -> GradientTarget:
    """New buffers for the variables that train now, and the update that applies them."""
    spec = computation.spec
    computation.objective.check_optimizer(optimizer)
    variables = [*spec.model.trainable_variables, *computation.extra_variables]
    buffers = AccumulationBuffers(
        spec.cluster.strategy, spec.tuning.buffer_dtype, computation.context.device
    )
    with spec.cluster.strategy.scope():
        updater = create_updater(
            buffers,
            optimizer,
            variables,
            spec.tuning.wire_dtype,
            is_monitored=True,
            checks_norm=True,
            get_transform=functools.partial(computation.objective.get_gradient_transform, 0),
        )
    return GradientTarget(buffers, variables, optimizer, updater.apply)


def restart_window(cluster: Cluster, reader: DatasetReader, position: DataPosition) -> DataPosition:
    """Moves the reader back to the start of a partial window, and returns that position."""
    if not cluster.is_true_on_all(reader.rewind(position.window_start)):
        raise InputError(
            f"The window of update {position.update + 1} must start again, after a change of "
            "settings or running out of memory, but the dataset gives other examples each "
            "time that it is read. Finish it with the earlier settings, or a smaller "
            "micro_batch_size."
        )
    return position.restart_window()


class TrainRunner:
    """Trains on a reader's examples from `position` on.

    Attributes:
        is_consistent: False after a failure part-way through a call.
    """

    def __init__(
        self,
        computation: Computation,
        config: ExecutionConfig,
        reader: DatasetReader,
        position: DataPosition,
    ) -> None:
        self._computation, self._spec, self.reader = computation, computation.spec, reader
        self.is_consistent = True
        reader.rewind(position.next_example)  # An earlier runner may have read ahead.
        self._start_planning(config, position)

    def _start_planning(self, config: ExecutionConfig, position: DataPosition) -> None:
        self.config = config
        self.planner = self._computation.create_planner(
            config, self.reader, self._spec.get_batch_size, position
        )

    def has_more_steps(self, max_updates: int) -> bool:
        return self.planner.create_plan(1, max_updates) is not None

    def run_steps(self, max_steps: int, max_updates: int) -> Progress:
        may_retry = self._spec.micro_batch_size is None
        # A window may start again only if its update has certainly not begun, on any replica.
        plan = self.planner.create_plan(max_steps, max_updates, separates_update=may_retry)
        assert plan
        self.is_consistent = False
        starts_window = not self.planner.is_inside_window and plan.step_count > 0
        window = [plan.slices[0].segment] if starts_window else []
        reports = run_training_plan(self._computation, self.config, plan, window, may_retry)
        if reports is None:
            self._halve_micro_batch_size()
            self.is_consistent = True
            return Progress(plan.step_count, 0, [], ran_out_of_memory=True)
        first_update = self.planner.position.update + 1
        self.planner.commit(plan)
        self.is_consistent = True
        ends = [part.segment.end for part in plan.slices if part.applies_update]
        records = self._create_records(first_update, ends, reports)
        return Progress(plan.step_count, plan.estimate_example_count(), records)

    def _halve_micro_batch_size(self) -> None:
        spec, position = self._spec, self.planner.position
        config = halve_micro_batch_size(
            self._computation, self.config, spec.get_batch_size(position.update)
        )
        self._start_planning(config, restart_window(spec.cluster, self.reader, position))

    def _create_records(
        self, first_update: int, example_counts: list[int], reports: list[UpdateReport]
    ) -> list[UpdateRecord]:
        objective, records = self._computation.objective, list[UpdateRecord]()
        totals = objective.complete_totals([report.totals for report in reports])
        rows = zip(example_counts, objective.compute_results(totals), totals, reports, strict=True)
        for update, (count, results, sums, (_, norm, rate)) in enumerate(rows, first_update):
            rate = None if rate is None else float(rate)
            records.append(UpdateRecord(update, count, results, sums, float(norm), rate))
        return records
