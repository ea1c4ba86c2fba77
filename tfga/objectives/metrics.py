"""Metrics as ratios of sums, and their values once a window or a dataset is complete."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfga.accumulation.buffer_keys import PRIMARY_TERM, UNNORMALIZED_TERM
from tfga.accumulation.buffers import WindowTotals
from tfga.errors import InputError

NEGATIVE_WEIGHT = "`loss_fn` returned a negative or NaN weight. It must be a count."

Transform = Callable[[Any], float]
Results = dict[str, Any]  # Numbers, and lists of them for a metric with a value per class.


class Ratio(NamedTuple):
    """A metric: `then(total / count)`, with both summed over micro-batches and replicas.

    `count` defaults to the loss's weight. Perplexity is `Ratio(loss_sum, then=math.exp)`. With a
    `then` that makes a number of it, `total` may be a vector of fixed size, such as class counts.
    """

    total: Any
    count: Any = None
    then: Transform | None = None


def add_totals(windows: Iterable[WindowTotals]) -> WindowTotals:
    result = WindowTotals({}, {})
    for window in windows:
        for sums, values in zip(result, window, strict=True):
            sums |= {name: np.add(sums.get(name, 0.0), value) for name, value in values.items()}
    return result


def compute_results(totals: WindowTotals, transforms: Mapping[str, Transform | None]) -> Results:
    """The loss, then each metric that `transforms` names."""
    if math.isnan(totals.losses[PRIMARY_TERM][1]):
        raise InputError(NEGATIVE_WEIGHT)
    loss = sum(
        float(pair[0]) if term == UNNORMALIZED_TERM else _divide_pair(pair)
        for term, pair in totals.losses.items()
    )
    results = {"loss": loss}
    for name, transform in transforms.items():
        mean = _divide_pair(totals.metrics[name])
        try:
            results[name] = float(transform(mean)) if transform else mean
        except OverflowError:
            results[name] = math.inf
    return results


def _divide_pair(pair: np.ndarray) -> Any:
    """The count comes last, after one total or a vector of them."""
    *totals, count = pair.tolist()
    means = [total / count if count else math.nan for total in totals]
    return means[0] if len(means) == 1 else np.array(means)
