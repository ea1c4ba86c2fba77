"""Recognizing the padding in a batch of sequences. Only a check can tell whether it matters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_MAX_KEPT_FRACTION = 0.9  # With less padding, trimming would not repay its check.


@dataclasses.dataclass(frozen=True)
class Padding:
    """`values` has the entry that pads each sequence of a batch, by the index of its leaf."""

    values: dict[int, np.ndarray]

    @property
    def first_leaf(self) -> int:
        return next(iter(self.values))

    def measure_lengths(self, leaves: Sequence[tf.Tensor]) -> np.ndarray | None:
        """Each example's length, at least 1. None if the leaves are not padded to one length."""
        if len({leaves[index].shape[1] for index in self.values}) > 1:
            return None
        differs = [_find_content(np.asarray(leaves[i]), value) for i, value in self.values.items()]
        return np.maximum(1, _get_lengths(np.any(differs, 0)))


def _find_content(sequences: np.ndarray, value: np.ndarray) -> np.ndarray:
    return (sequences != value).any(axis=tuple(range(2, sequences.ndim)))


def _get_lengths(is_content: np.ndarray) -> np.ndarray:
    return (is_content * np.arange(1, is_content.shape[1] + 1)).max(axis=1, initial=0)


def find_padding(leaves: Sequence[Any]) -> Padding | None:
    """Takes the first leaf with two axes for a sequence, and its shortest row's end for padding."""
    sequences = {
        index: np.asarray(leaf)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, tf.Tensor) and leaf.shape.rank > 1 and leaf.shape[1] > 1
        if leaf.dtype != tf.string
    }
    if not sequences or not len(first := next(iter(sequences.values()))):
        return None
    row = _get_lengths(_find_content(first, first[:, -1:])).argmin()
    length = first.shape[1]
    padding = Padding({i: x[row, -1] for i, x in sequences.items() if x.shape[1] == length})
    lengths = padding.measure_lengths(leaves)
    return (
        padding if lengths is not None and lengths.mean() <= _MAX_KEPT_FRACTION * length else None
    )
