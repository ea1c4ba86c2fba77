"""The inner evaluation loop: the loss and the metrics over every example of a dataset, once."""

import sys
from collections.abc import Callable

from tfga.accumulation.buffers import WindowTotals
from tfga.data.plan import DataPosition, ExecutionPlan
from tfga.data.reader import DatasetReader
from tfga.engine.computation import Computation
from tfga.engine.spec import ExecutionConfig
from tfga.errors import InputError
from tfga.objectives.metrics import Results, add_totals

# Totals move to float64 this often, so that a large dataset loses no digits.
EVALUATION_WINDOW_SIZE = 1024


def run_evaluation(
    computation: Computation,
    config: ExecutionConfig,
    reader: DatasetReader,
    batch_size: int,
    consume_steps: Callable[[int], int],
    run_plan: Callable[[ExecutionPlan], list[WindowTotals]],
) -> Results:
    """Returns the loss, then each metric.

    Args:
        batch_size: the examples that a compiled or a coupled loss is taken over.
        consume_steps: takes the steps done, and returns how many the next call may take.
        run_plan: runs an `ExecutionPlan` of the forward pass.
    """
    forward, objective = computation.forward, computation.objective
    first_pass, size = objective.first_pass, batch_size
    if not first_pass and not computation.spec.is_compiled:
        round_size = config.micro_batch_size * computation.spec.cluster.replica_count
        size = max(1, EVALUATION_WINDOW_SIZE // round_size) * round_size
    planner = computation.create_planner(config, reader, lambda _: size, DataPosition())
    forward.function.buffers.reset()
    totals, max_steps = add_totals([]), consume_steps(0)
    while plan := planner.create_plan(sys.maxsize if first_pass else max_steps, sys.maxsize):
        reports = []
        if first_pass and plan.step_count:
            reports = [computation.run_first_pass(plan.examples, [plan.slices[0].segment])]
        if not (first_pass and first_pass.gives_totals):
            reports = run_plan(plan)
        totals = add_totals([totals, *objective.complete_totals(reports)])
        planner.commit(plan)
        max_steps = consume_steps(plan.step_count)
    if not totals.losses:
        raise InputError("The dataset to evaluate is empty.")
    return objective.compute_results([totals])[0]
