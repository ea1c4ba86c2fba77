"""Running a training plan so that its window can start again if memory runs out."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfga.accumulation.update import UpdateReport
from tfga.data.plan import BatchSegment, ExecutionPlan
from tfga.engine.computation import Computation
from tfga.engine.spec import ExecutionConfig, XlaMode
from tfga.errors import RunError

OUT_OF_MEMORY_NOTE = "Out of memory. Starting this window again with micro-batches of %d."
_OUT_OF_MEMORY = "Out of memory. Lower micro_batch_size, or let tfga choose it."
_OUT_OF_MEMORY_IN_UPDATE = (
    "Out of memory in the optimizer's step, which smaller micro-batches cannot prevent. The "
    "weights may be partly updated, so resume from the last checkpoint with more memory."
)


def run_training_plan(
    computation: Computation,
    config: ExecutionConfig,
    plan: ExecutionPlan,
    new_window: Sequence[BatchSegment],
    may_retry: bool,
) -> list[UpdateReport] | None:
    """Returns None, on all workers, if memory ran out on any and the window can start again.

    Args:
        new_window: all segments of the window, if `plan` starts it.
        may_retry: requires a plan of either rounds or an update. A window may start again only if
            its update has certainly not begun, on any replica.
    """
    xla, reports = config.get_xla_config(), None
    try:
        if computation.has_first_pass and new_window:
            computation.run_first_pass(plan.examples, new_window, xla)
        loop = computation.backward.get_loop(xla)
        reports = computation.run_plan(loop, plan) if may_retry else loop(plan)
    except tf.errors.ResourceExhaustedError as error:
        if not any(part.round_count for part in plan.slices):
            raise RunError(_OUT_OF_MEMORY_IN_UPDATE) from error
        if not may_retry or computation.backward.function.communicates:
            raise RunError(_OUT_OF_MEMORY) from error
    has_failed = may_retry and computation.spec.cluster.is_true_on_any(reports is None)
    return None if has_failed else reports


def halve_micro_batch_size(
    computation: Computation, config: ExecutionConfig, batch_size: int
) -> ExecutionConfig:
    """Empties the buffers, and returns the configuration to start the window again with."""
    size = min(config.micro_batch_size, computation.spec.get_per_replica_size(batch_size)) // 2
    if size == 0 and not computation.may_start_recomputing:
        raise RunError("Out of memory, even with one example at a time.")
    if size == 0:
        computation.start_recomputing()
    for target in computation.targets:
        target.buffers.reset()
    return dataclasses.replace(
        config,
        micro_batch_size=max(1, size),
        xla_mode=XlaMode.DISABLED if config.xla_mode is XlaMode.POSTPONED else config.xla_mode,
        max_round_count=2 * config.max_round_count,
        lane_count=1,
    )
