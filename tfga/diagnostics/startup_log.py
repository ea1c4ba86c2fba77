"""The lines that say how a run is split, and where it resumes."""

import logging

from tfga.compat import layers
from tfga.data.partitioning import ceil_divide
from tfga.data.plan import DataPosition
from tfga.diagnostics.findings import Cause, CheckResult
from tfga.engine.spec import ExecutionConfig, TrainingSpec, XlaMode
from tfga.forward.batch_norm import BATCH_NORM_NOTE

log = logging.getLogger("tfga")


def _count_items(count: int, singular: str, plural: str) -> str:
    return f"{count} {singular if count == 1 else plural}"


def log_configuration(
    spec: TrainingSpec, config: ExecutionConfig, check: CheckResult, batch_size: int
) -> None:
    replica_count = spec.cluster.replica_count
    size = min(config.micro_batch_size, spec.get_per_replica_size(batch_size))
    round_count = ceil_divide(batch_size, replica_count * size)
    compiler = "with XLA" if config.xla_mode is XlaMode.ENABLED else "without XLA"
    log.info(
        "Batch of %d = %s x %s x %s%s, %s%s.",
        batch_size,
        _count_items(replica_count, "replica", "replicas"),
        _count_items(round_count, "micro-batch", "micro-batches"),
        "" if replica_count * round_count * size == batch_size else "up to ",
        _count_items(size, "example", "examples"),
        compiler,
        f" in {config.lane_count} lanes" if config.lane_count > 1 else "",
    )
    if layers.list_batch_norms(spec.model) and size < batch_size:
        log.warning(BATCH_NORM_NOTE)
    for cause in check.findings.keys() & {Cause.PADDING, Cause.BATCH_STATISTICS}:
        log.warning(check.get_remedy(cause))


def log_resume(path: str, position: DataPosition, changes: list[str]) -> None:
    inside = ", inside the next window" if position.is_inside_window else ""
    log.info("Resuming after update %d%s, from %s.", position.update, inside, path)
    for change in changes:
        log.warning("Changed since the checkpoint: %s", change)
