"""Which dataset a run is reading, and whether a call of `train` continues it or starts another."""

import dataclasses
import enum
import functools
import logging
import sys

from tfga.compat import datasets
from tfga.data.fingerprint import Fingerprint, is_same_data
from tfga.data.plan import DataPosition
from tfga.data.reader import DatasetReader, Source, open_reader
from tfga.distribute.cluster import Cluster
from tfga.errors import InputError

log = logging.getLogger("tfga")

DATA_CHANGE_POLICIES = (None, "restart", "continue")


@dataclasses.dataclass(frozen=True)
class DataPass:
    """Consecutive positions of a run that one dataset fills."""

    start: int
    origin: int  # The position that the dataset's first example has, or would have had.
    head: Fingerprint  # Of its first examples.


@dataclasses.dataclass
class DataHistory:
    """The passes of a run, and a fingerprint of the examples around its position."""

    passes: list[DataPass] = dataclasses.field(default_factory=list)
    fingerprint: Fingerprint = dataclasses.field(default_factory=list)


class PassStatus(enum.Enum):
    CONTINUED = enum.auto()
    STARTED = enum.auto()
    COMPLETED = enum.auto()  # By the run that wrote the checkpoint.


def _is_past(position: DataPosition, updates: int | None) -> bool:
    """Whether the run has trained on after the end of a call with `updates`."""
    if updates is None:
        return False
    return updates < position.update or (updates == position.update and position.is_inside_window)


class DataStream:
    """Opens the datasets of one `Trainer`, after it was created or has loaded a checkpoint.

    A program that is run again repeats its calls of `train`. Those whose pass the checkpoint has
    completed are skipped. Each call iterates its dataset once, because `shuffle` gives a new order
    for each iteration, and a repeated program must get the same ones.

    Attributes:
        is_pass_complete: whether a call without `updates` has reached the end of its data.
    """

    def __init__(self, cluster: Cluster, history: DataHistory) -> None:
        self._cluster, self._history = cluster, history
        self._reader: DatasetReader | None = None
        self.is_pass_complete = False
        self._replayed_pass_count = 0
        self._skipped_reader: DatasetReader | None = None  # Unread, for the next call to use.

    def record_position(self, position: DataPosition) -> None:
        if self._reader:
            self._history.fingerprint = self._gather_fingerprint(
                self._reader, position.next_example
            )

    def open_dataset(
        self,
        dataset: Source,
        position: DataPosition,
        updates: int | None,
        batch_size: int,
        on_data_change: str | None,
    ) -> tuple[DatasetReader, PassStatus]:
        """Returns a reader that stands at `position`, unless the pass is completed."""
        passes, start = self._history.passes, position.next_example
        starts_epoch = self.is_pass_complete and updates is None and on_data_change != "continue"
        if self._reader and self._reader.source is dataset and not starts_epoch:
            return self._reader, PassStatus.CONTINUED
        open_at = functools.partial(open_reader, self._cluster, dataset, batch_size=batch_size)
        if start == 0 and not position.is_inside_window:
            passes.clear()
        elif not passes:  # A checkpoint of format 1.
            passes.append(DataPass(0, 0, []))
        if not passes or starts_epoch:
            return self._start_pass(open_at(start, origin=start), start)

        origin, current, is_resuming = passes[-1].origin, len(passes) - 1, self._reader is None
        reader, self._skipped_reader = self._skipped_reader, None
        reader = reader if reader and reader.source is dataset else None
        if is_resuming and _is_past(position, updates):
            self._skipped_reader = reader or open_at(origin, origin=origin)
            return self._skipped_reader, PassStatus.COMPLETED
        if is_resuming and current == 0 and passes[0].head:
            # No other pass is possible, so the examples before the position need not be read.
            first = min(self._get_fingerprint_start(origin), start)
            reader, matches = reader or open_at(first, origin=origin), [0]
        else:
            self.record_position(position)
            reader = reader or open_at(origin, origin=origin)
            matches = self._find_matching_passes(reader)
            # A call with `updates` may have ended before them, by early stopping or with its data.
            if is_resuming and matches and matches[0 if updates is None else -1] < current:
                self._replayed_pass_count = matches[0] + 1
                return reader, PassStatus.COMPLETED

        is_forced = on_data_change == "continue"
        if current in matches or is_forced:
            if self._seek_and_compare(reader, start) or is_forced:
                self._reader = reader
                return reader, PassStatus.CONTINUED
            reader = open_at(origin, origin=origin)
        if on_data_change is None:
            self._check_change_is_intended(reader, position)
        # An earlier dataset continues after its last example, as for alternating tasks.
        earlier = [index for index in matches if index < current and updates is not None]
        offset = passes[earlier[-1] + 1].start - passes[earlier[-1]].origin if earlier else 0
        if self._cluster.is_chief and not self.is_pass_complete:
            log.warning("The dataset has changed. Training goes on at its example %d.", offset)
        reader.move_origin(start - offset)
        return self._start_pass(reader, start)

    def _find_matching_passes(self, reader: DatasetReader) -> list[int]:
        """The passes that this call may belong to, by the dataset's first examples."""
        passes, head = self._history.passes, self._gather_fingerprint(reader, reader.origin)
        if not passes[-1].head:
            passes[-1] = dataclasses.replace(passes[-1], head=head)
        return [
            index
            for index in range(0 if self._reader else self._replayed_pass_count, len(passes))
            if is_same_data(passes[index].head, head, reader.dataset)
        ]

    def _check_change_is_intended(self, reader: DatasetReader, position: DataPosition) -> None:
        """Within a process, other examples are another dataset, unless they may all be random."""
        has_label = not all(spec.dtype.is_floating for spec in reader.spec.leaf_specs)
        is_random = not has_label and datasets.may_augment_randomly(
            reader.dataset, count_python=False
        )
        if self.is_pass_complete or (self._reader and not is_random):
            return
        raise InputError(
            f"The dataset does not give the examples that this run had reached after update "
            f"{position.update}: it is other data, or its order or contents are random and "
            "not seeded. Pass the earlier data, use another model_dir, or set `on_data_change` "
            "to 'restart' (from its first example) or 'continue' (at the same position)."
        )

    def _start_pass(self, reader: DatasetReader, start: int) -> tuple[DatasetReader, PassStatus]:
        head = self._gather_fingerprint(reader, reader.origin)
        if not head:
            raise InputError("The dataset is empty.")
        reader.seek(start)
        self._history.passes.append(DataPass(start, reader.origin, head))
        self._reader = reader
        return reader, PassStatus.STARTED

    def _get_fingerprint_start(self, origin: int) -> int:
        fingerprint = self._history.fingerprint
        return origin + int(fingerprint[0][0]) if fingerprint else sys.maxsize

    def _seek_and_compare(self, reader: DatasetReader, position: int) -> bool:
        """Moves to `position`, and returns whether the examples there are the recorded ones."""
        start = min(self._get_fingerprint_start(reader.origin), position)
        self._cluster.run_with_error_broadcast(lambda: reader.seek(start))
        actual = self._gather_fingerprint(reader, start)
        self._cluster.run_with_error_broadcast(lambda: reader.seek(position))
        return is_same_data(self._history.fingerprint, actual, reader.dataset)

    def _gather_fingerprint(self, reader: DatasetReader, position: int) -> Fingerprint:
        """The rows of all shards, by index, so that the worker count does not matter."""
        parts = self._cluster.all_gather_object(reader.compute_fingerprint(position))
        return sorted({row[0]: row for part in reversed(parts) for row in part}.values())
