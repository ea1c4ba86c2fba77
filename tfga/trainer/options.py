"""When `Trainer` saves and when it validates."""

import dataclasses

from tfga.arguments import normalize_integer_fields, validate_integer
from tfga.data.reader import Source
from tfga.errors import InputError


@dataclasses.dataclass(frozen=True)
class Saving:
    """When checkpoints are written, besides at the end of `train` and on a signal.

    Attributes:
        every_updates: save whenever the update count is a multiple of this.
        every_seconds: save this long after the last save, inside a window if need be.
        keep: how many of the newest stay on disk.
    """

    every_updates: int | None = None
    every_seconds: float | None = 600
    keep: int = 3

    def __post_init__(self) -> None:
        validate_integer("Saving.keep", self.keep)
        normalize_integer_fields(self, "keep", "every_updates")
        if self.every_seconds is not None and not self.every_seconds > 0:
            raise InputError(f"every_seconds must be above 0, not {self.every_seconds!r}.")


@dataclasses.dataclass(frozen=True)
class Validation:
    """Evaluation during `train` and after each epoch, with averaged weights if there are any.

    Attributes:
        dataset: the held-out examples.
        every: the updates between evaluations.
        monitor: the metric that picks `best.keras` in `model_dir`, and that `patience` watches.
            Of one with a value per class, the mean counts.
        mode: "min" or "max", for which way is better.
        patience: stop after this many evaluations in a row that are no better.
    """

    dataset: Source
    every: int | None = None
    monitor: str = "loss"
    mode: str = "min"
    patience: int | None = None

    def __post_init__(self) -> None:
        normalize_integer_fields(self, "every", "patience")
        if self.mode not in ("min", "max"):
            raise InputError(f"mode must be 'min' or 'max', not {self.mode!r}.")

    def check_monitor_exists(self, metrics: list[str]) -> None:
        if self.monitor not in metrics:
            raise InputError(
                f"Validation monitors {self.monitor!r}, but the metrics are {metrics}."
            )
