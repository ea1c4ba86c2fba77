"""The kinds of buffer, and the names under which they are stored.

The names are part of three released formats: trainer checkpoints, `.keras` files and
`tf.train.Checkpoint`. They never change.
"""

import dataclasses
import re
from typing import ClassVar

from tfga.errors import InputError

# A loss is a sum of terms, each divided by its own total weight. Nearly always there is one.
PRIMARY_TERM = "main"
UNNORMALIZED_TERM = "undivided"  # Losses that are a plain sum.
ACTIVITY_TERM = "activity"  # Added losses that are a mean over examples.
COMPILED_LOSS_TERM = "loss{index}"


@dataclasses.dataclass(frozen=True)
class BufferKey:
    STORED_NAME: ClassVar[str]

    @property
    def stored_name(self) -> str:
        return self.STORED_NAME.format(*vars(self).values())


@dataclasses.dataclass(frozen=True)
class GradientKey(BufferKey):
    STORED_NAME = "gradient.{}.{}"
    term: str
    index: int  # Of the variable.


@dataclasses.dataclass(frozen=True)
class WeightKey(BufferKey):
    """The sum of a term's weights, and the number of its replica calls that gave no weight."""

    STORED_NAME = "weight.{}"
    term: str


@dataclasses.dataclass(frozen=True)
class GradientCountsKey(BufferKey):
    """For each variable, how many gradients it has had."""

    STORED_NAME = "seen"


@dataclasses.dataclass(frozen=True)
class LossKey(BufferKey):
    """A term's total and its count."""

    STORED_NAME = "metric.loss.{}"
    term: str


@dataclasses.dataclass(frozen=True)
class MetricKey(BufferKey):
    """A metric's total and its count."""

    STORED_NAME = "metric.own.{}"
    name: str


@dataclasses.dataclass(frozen=True)
class MomentsKey(BufferKey):
    """The statistics of one call of a BatchNormalization layer."""

    STORED_NAME = "moments.{}"
    index: int


@dataclasses.dataclass(frozen=True)
class StateKey(BufferKey):
    """The change of a variable that the forward pass writes, followed by its count."""

    STORED_NAME = "state.{}"
    index: int


@dataclasses.dataclass(frozen=True)
class CheckValuesKey(BufferKey):
    """What the start-up check compares besides the other buffers."""

    STORED_NAME = "check"


@dataclasses.dataclass(frozen=True)
class OutputKey(BufferKey):
    """A row per example of the window, from a first pass."""

    STORED_NAME = "output.{}"
    index: int


def parse_stored_name(stored_name: str) -> BufferKey:
    for cls in BufferKey.__subclasses__():
        pattern = re.escape(cls.STORED_NAME).replace(re.escape("{}"), "(.*)")
        if match := re.fullmatch(pattern, stored_name, re.DOTALL):
            values = zip(dataclasses.fields(cls), match.groups(), strict=True)
            return cls(*(int(text) if field.type is int else text for field, text in values))
    raise InputError(f"The saved window has the unknown buffer {stored_name!r}. Upgrade tfga.")
