"""Selecting the few examples that the start-up check runs."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfga.diagnostics.probe import Probe
from tfga.errors import InputError
from tfga.objectives.metrics import NEGATIVE_WEIGHT

_MAX_SHIFT = 6
_MAX_EMPTY_WEIGHT = 1e-15  # A compiled loss's weight is never quite 0.
# The model rejects a sample: it has a fixed batch size, a row is invalid, or memory runs out.
_SAMPLE_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError)


def generate_samples(axis_sizes: np.ndarray, row_count: int) -> Iterator[list[int]]:
    """Lists of different rows. The first ones have the extremes of each axis that varies."""
    count = len(axis_sizes)
    orders = [np.argsort(sizes, kind="stable") for sizes in axis_sizes.T if np.ptp(sizes)]
    orders = list({order.tobytes(): order for order in orders}.values()) or [np.arange(count)]
    for shift in range(_MAX_SHIFT):
        margin = min(shift, (count - 1) // 2)
        for order in orders:
            yield order[np.linspace(margin, count - 1 - margin, row_count).astype(int)].tolist()


class SampleSet:
    """Samples that the model accepts and that have a loss, the same number on every worker.

    Attributes:
        required: enough to pad along each axis that varies, which is usually one.
    """

    def __init__(self, probe: Probe, row_count: int) -> None:
        self._probe, self._cluster = probe, probe.computation.spec.cluster
        shapes = probe.computation.example_spec.measure_shapes(probe.examples)
        self._axis_sizes = shapes.axis_sizes if shapes else np.zeros((len(probe.examples), 0), int)
        self.all_axes = tuple(range(self._axis_sizes.shape[1]))
        candidates = list(generate_samples(self._axis_sizes, row_count))
        self._candidates = iter(candidates[: min(self._cluster.all_gather_object(len(candidates)))])
        self.required: list[list[int]] = []
        self._spare: list[list[int]] = []
        varying = set(np.flatnonzero(np.ptp(self._axis_sizes, axis=0)).tolist())
        while rows := self._find_next_sample():
            self.required.append(rows)
            if not self._cluster.is_true_on_any(varying & set(self.find_untested_axes())):
                break

    def get_spare_samples(self, count: int) -> list[list[int]]:
        """Up to `count` further samples, for confirming a mismatch."""
        while len(self._spare) < count and (rows := self._find_next_sample()):
            self._spare.append(rows)
        return self._spare

    def find_untested_axes(self) -> tuple[int, ...]:
        """The axes of unknown length along which no sample has any padding."""
        ranges = [np.ptp(self._axis_sizes[rows], axis=0) for rows in self.required]
        is_tested = np.any(self._cluster.all_gather_object(np.any(ranges, axis=0).tolist()), axis=0)
        return tuple(np.flatnonzero(~is_tested).tolist())

    def _find_next_sample(self) -> list[int] | None:
        for rows in self._candidates:
            weight = None
            with contextlib.suppress(*_SAMPLE_ERRORS):
                together = self._probe.measure_together(rows)
                self._probe.measure_separately(rows)
                weight = together.weight if np.isfinite(together.loss) else 0.0
            weights = self._cluster.all_gather_object(weight)
            if any(value is not None and not value >= 0 for value in weights):
                raise InputError(NEGATIVE_WEIGHT)
            if None not in weights and max(weights) > _MAX_EMPTY_WEIGHT:
                return rows
        return None
