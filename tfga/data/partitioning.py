"""Dividing examples into rounds of micro-batches, by count, length and shape."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

_MIN_LENGTH_STEP = 16


def ceil_divide(numerator: Any, denominator: Any) -> Any:
    return -(-numerator // denominator)


@dataclasses.dataclass(frozen=True)
class MicroBatchPartitioner:
    """The rounds that remain after some have run are those of the remaining examples alone.

    That is what lets a resumed run repeat an uninterrupted one.

    Attributes:
        size: the most examples in a micro-batch.
        max_tokens: the most examples x padded length.
        max_safe_length: past it, `size` examples may not fit in memory.
        max_padded_positions: the padding that costs as much as one more micro-batch.
        unpadded_axes: the axes of unknown length along which padding may change the loss. The
            examples of a micro-batch have equal sizes along them.
        xla_lengths_per_doubling: how many rounded lengths lie between two powers of two.
    """

    size: int
    max_tokens: int | None = None
    max_safe_length: float = math.inf
    sorts_by_length: bool = False
    max_padded_positions: int | None = None
    unpadded_axes: tuple[int, ...] = ()
    xla_lengths_per_doubling: int = 4

    def find_groups(self, axis_sizes: np.ndarray) -> np.ndarray | None:
        """Equal numbers for examples that may share a micro-batch, or None if all may."""
        if not self.unpadded_axes:
            return None
        shapes, groups = np.unique(-axis_sizes[:, self.unpadded_axes], return_inverse=True, axis=0)
        return groups.ravel() if len(shapes) > 1 else None

    def get_order(self, lengths: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        # Longest first, so that a window that is too big for memory fails before it has cost much.
        order = (
            np.argsort(-lengths, kind="stable") if self.sorts_by_length else np.arange(len(lengths))
        )
        return order if groups is None else order[np.argsort(groups[order], kind="stable")]

    def get_sizes(
        self,
        count: int,
        lengths: np.ndarray | None,
        replica_count: int,
        groups: np.ndarray | None = None,
    ) -> np.ndarray:
        """Micro-batch sizes by round and replica, for examples taken in order."""
        if lengths is None:
            return _get_equal_sizes(count, self.size, replica_count)
        if groups is not None:
            parts = np.split(lengths, np.flatnonzero(np.diff(groups)) + 1)
            sizes = np.concatenate([self.get_sizes(len(part), part, 1).ravel() for part in parts])
            return np.pad(sizes, (0, -len(sizes) % replica_count)).reshape(-1, replica_count)
        rounds, start = [], 0
        while start < count:
            candidates = lengths[start : start + self.size * replica_count]
            taken = min(
                self._get_max_size(candidates, replica_count) * replica_count, count - start
            )
            rounds.append(_split_evenly(taken, replica_count))
            start += taken
        return np.array(rounds, np.int32).reshape(-1, replica_count)

    def get_xla_lengths(
        self, sizes: np.ndarray, lengths: np.ndarray | None, max_length: int
    ) -> np.ndarray:
        """The length that XLA takes each micro-batch at, or 0 for one that it should not take.

        Lengths are rounded up, for few compilations. None passes `max_length`, since the full batch
        would not be padded further either.
        """
        is_full = sizes == self.size
        if lengths is None or not is_full.any():
            return is_full.astype(np.int32)
        ends = sizes.cumsum().reshape(sizes.shape)[is_full]
        longest = np.maximum(1, [lengths[end - self.size : end].max() for end in ends])
        step = np.maximum(
            _MIN_LENGTH_STEP, 2 ** np.log2(longest).astype(int) // self.xla_lengths_per_doubling
        )
        rounded = ceil_divide(longest, step) * step
        limit = min(max_length, self.max_safe_length, (self.max_tokens or math.inf) / self.size)
        is_allowed = (rounded <= limit) & ((rounded == longest) | (not self.unpadded_axes))
        xla_lengths = np.zeros_like(sizes)
        xla_lengths[is_full] = np.where(is_allowed, rounded, 0)
        return xla_lengths

    def _get_max_size(self, lengths: np.ndarray, replica_count: int) -> int:
        sizes = np.arange(1, ceil_divide(len(lengths), replica_count) + 1)
        last = np.minimum(sizes * replica_count, len(lengths)) - 1
        longest = np.maximum.accumulate(lengths)[last].astype(float)
        # Attention takes memory by the square of the length.
        fits = sizes * longest**2 <= self.size * self.max_safe_length**2
        if self.max_tokens:
            fits &= sizes * longest <= self.max_tokens
        if self.sorts_by_length and self.max_padded_positions:
            padding = (last + 1) * longest - np.cumsum(lengths)[last]
            fits &= padding <= self.max_padded_positions * replica_count
        return max(1, int(np.logical_and.accumulate(fits).sum()))


def _split_evenly(count: int, replica_count: int) -> list[int]:
    share, remainder = divmod(count, replica_count)
    return [share + 1] * remainder + [share] * (replica_count - remainder)


@functools.lru_cache(64)
def _get_equal_sizes(count: int, size: int, replica_count: int) -> np.ndarray:
    full_count, remainder = divmod(count, size * replica_count)
    rounds = [[size] * replica_count] * full_count
    rounds += [_split_evenly(remainder, replica_count)] if remainder else []
    return np.array(rounds, np.int32).reshape(-1, replica_count)
