"""Comparing two measurements, within the error that rounding can explain."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfga.accumulation.buffer_keys import ACTIVITY_TERM, UNNORMALIZED_TERM
from tfga.compat import layers
from tfga.diagnostics.probe import Measurement
from tfga.engine.computation import Computation
from tfga.objectives.terms import Reduction

_MAX_SPREAD = 0.02


class Tolerance(NamedTuple):
    """Relative errors. A gradient's is larger, because rounding flips ReLU gates."""

    value: float
    gradient: float


def get_tolerance(computation: Computation) -> Tolerance:
    spec = computation.spec
    if {layer.compute_dtype for layer in layers.list_layers(spec.model)} & {"float16", "bfloat16"}:
        return Tolerance(3e-2, 0.15)
    if computation.policy.uses_tf32():
        return Tolerance(5e-3, 0.1)
    return Tolerance(1e-4, 5e-2 if spec.tuning.buffer_dtype == "bfloat16" else 1e-2)


class Kind(enum.StrEnum):
    LOSS = enum.auto()  # The value, or the primary term's gradient.
    WEIGHT = enum.auto()
    ADDED_LOSS = enum.auto()  # A value, or another term's gradient.
    METRIC = enum.auto()
    STATE = enum.auto()


class Quantity(NamedTuple):
    """`subject` is a metric's name, a term, an index, or empty for the loss's own value."""

    kind: Kind
    subject: str | int = ""


# By quantity, its error in units of the tolerance.
Errors = dict[Quantity, float]


def compute_error(actual: Sequence[Any], expected: Sequence[Any], scale: float = 1) -> float:
    """The relative L2 distance of `actual` from `scale * expected`, or 0 if one is not finite."""
    left = np.concatenate([np.zeros(0), *map(np.ravel, actual)])
    right = scale * np.concatenate([np.zeros(0), *map(np.ravel, expected)])
    norm = max(np.linalg.norm(left), np.linalg.norm(right))
    is_comparable = np.isfinite(left).all() and np.isfinite(right).all() and norm > 0
    return float(np.linalg.norm(left - right) / norm) if is_comparable else 0.0


def get_summed_values(measurement: Measurement) -> dict[Quantity, list[Any]]:
    """What must be proportional to the examples, but for gradients. A metric has several."""
    values: dict[Quantity, list[Any]] = {
        Quantity(Kind.LOSS): [measurement.loss],
        Quantity(Kind.WEIGHT): [measurement.weight],
    }
    values |= {Quantity(Kind.METRIC, name): list(x) for name, x in measurement.metrics.items()}
    return values | {Quantity(Kind.STATE, i): [x] for i, x in enumerate(measurement.state_changes)}


def compare_sums(actual: Measurement, expected: Measurement, tolerance: Tolerance) -> Errors:
    """`actual` may have several copies of each example of `expected`."""
    scale, errors = actual.example_count / expected.example_count, {}
    expected_values = get_summed_values(expected)
    for quantity, values in get_summed_values(actual).items():
        pairs = zip(values, expected_values[quantity], strict=True)
        differing = [(a, b) for a, b in pairs if np.ndim(a) or a != scale * b]  # Few, of an AUC's.
        error = max((compute_error([a], [b], scale) for a, b in differing), default=0)
        errors[quantity] = error / tolerance.value
    for term in {key.term for key in actual.gradients}:
        keys = [key for key in actual.gradients if key.term == term]
        left, right = ([side.gradients[key] for key in keys] for side in (actual, expected))
        kind = Kind.ADDED_LOSS if term in (ACTIVITY_TERM, UNNORMALIZED_TERM) else Kind.LOSS
        errors[Quantity(kind, term)] = compute_error(left, right, scale) / tolerance.gradient
    return errors


def compare_equal_splits(
    actual: Measurement, expected: Measurement, tolerance: Tolerance
) -> Errors:
    """For micro-batches of equal sizes, whose added losses are equal under every reduction."""
    errors = compare_sums(actual, expected, tolerance)
    for index, pair in enumerate(zip(actual.added_losses, expected.added_losses, strict=True)):
        errors[Quantity(Kind.ADDED_LOSS, index)] = (
            compute_error(pair[:1], pair[1:]) / tolerance.value
        )
    return errors


def find_size_dependence(
    singles: list[Measurement], doubles: list[Measurement], tolerance: Tolerance
) -> list[Quantity]:
    """The values that a second copy of each example changes by the same wrong factor or offset.

    Rounding changes each example's value differently.
    """
    once, twice = ([get_summed_values(x) for x in side] for side in (singles, doubles))
    quantities = []
    for quantity in (key for key in once[0] if key.kind is not Kind.STATE):
        single, double = (np.array([x[quantity] for x in side]).T for side in (once, twice))
        for expected, actual in zip(2 * single, double, strict=True):
            offsets, is_nonzero = actual - expected, expected != 0
            factors = offsets[is_nonzero] / expected[is_nonzero]
            is_wrong = compute_error([actual], [expected]) > tolerance.value
            if is_wrong and (_is_constant(offsets) or _is_constant(factors)):
                quantities.append(quantity)
    return quantities


def _is_constant(values: np.ndarray) -> bool:
    return values.size > 0 and np.ptp(values) <= _MAX_SPREAD * np.abs(values).max()


def compute_reduction_errors(
    together: Measurement, separately: Measurement, index: int
) -> dict[Reduction, float]:
    """How far an added loss is from each way of combining its values on single examples."""
    value, total = together.added_losses[index], separately.added_losses[index]
    left, right = (side.weighted_added_losses[index] for side in (together, separately))
    return {
        Reduction.MEAN_OVER_EXAMPLES: compute_error([value * together.example_count], [total]),
        Reduction.SUM: compute_error([value], [total]),
        Reduction.MEAN_OVER_WEIGHT: compute_error([left], [right]),
    }
