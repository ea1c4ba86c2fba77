"""Batch sizes that change with the update count."""

import bisect
from collections.abc import Callable, Mapping

from tfga.arguments import validate_integer
from tfga.errors import InputError

BatchSize = int | Callable[[int], int]


def batch_steps(sizes: Mapping[int, int]) -> Callable[[int], int]:
    """A batch size that changes at the given update counts.

    >>> size = batch_steps({0: 32, 100: 256})
    >>> size(99), size(100)
    (32, 256)
    """
    starts = sorted(validate_integer("An update count", start, minimum=0) for start in sizes)
    if starts[:1] != [0]:
        raise InputError(f"The batch size needs a value for update 0, but {dict(sizes)} has none.")
    values = [validate_integer("batch_size", sizes[start]) for start in starts]
    return lambda update: values[bisect.bisect_right(starts, update) - 1]


def batch_warmup(start: int, end: int, updates: int) -> Callable[[int], int]:
    """A batch size that moves in a straight line from `start` to `end`, and stays there.

    >>> [batch_warmup(8, 32, updates=3)(update) for update in range(5)]
    [8, 16, 24, 32, 32]
    """
    start, end, updates = (
        validate_integer("start", start),
        validate_integer("end", end),
        validate_integer("updates", updates),
    )
    return lambda update: start + (end - start) * min(update, updates) // updates
