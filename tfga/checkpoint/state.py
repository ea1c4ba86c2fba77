"""`RunState`: everything that a checkpoint holds but the variables and the buffers."""

import dataclasses
from typing import Any

from tfga.data.plan import DataPosition
from tfga.data.stream import DataHistory
from tfga.engine.spec import Choices

LogRecord = dict[str, Any]  # A line of `metrics.jsonl`.


@dataclasses.dataclass
class EpochProgress:
    """What Keras's callbacks have seen of the current epoch or, between two, of the last.

    Attributes:
        totals: the fields of the `WindowTotals` of its updates.
        callbacks: the class and some attributes of each, as of the last epoch's end.
    """

    index: int = 0
    is_open: bool = False
    update_count: int = 0
    totals: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    callbacks: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class RunHistory:
    """The last update, the skipped ones, and the best evaluation.

    Attributes:
        goal: the mode and the metric that `best_score` is of, such as "min loss".
        best_score: negated if higher is better.
        validation_digest: of the examples that it was measured on.
    """

    last_record: LogRecord = dataclasses.field(default_factory=dict)
    skipped_count: int = 0
    consecutive_skipped_count: int = 0
    last_evaluated_update: int = 0
    goal: str | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0
    validation_digest: tuple[float, ...] = ()
    epoch: EpochProgress = dataclasses.field(default_factory=EpochProgress)


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """What the process that saved was given. `batch_size` is that of the last or partial window."""

    batch_size: int | None = None
    micro_batch_size: int | None = None
    replica_count: int | None = None
    shard_count: int | None = None


@dataclasses.dataclass
class RunState:
    position: DataPosition = dataclasses.field(default_factory=DataPosition)
    choices: Choices = dataclasses.field(default_factory=Choices)
    history: RunHistory = dataclasses.field(default_factory=RunHistory)
    settings: RunSettings = dataclasses.field(default_factory=RunSettings)
    data: DataHistory = dataclasses.field(default_factory=DataHistory)
