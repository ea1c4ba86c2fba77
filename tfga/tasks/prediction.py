"""Streaming a user's rows through a trained model in micro-batches, in their order."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from tfga.errors import InputError
from tfga.tasks.io.rows import Row

_MICRO_BATCHES_PER_CHUNK = 16  # A chunk is sorted by length, which saves padding.
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class PredictionRequest:
    """The input and the options of one command.

    Attributes:
        settings: the `Corpus.prediction` that the run saved.
        log_lines: for the user, once the rows have been read.
    """

    path: str
    encoding: str | None
    settings: dict[str, Any]
    micro_batch_size: int
    max_new_tokens: int | None
    log_lines: list[str] = dataclasses.field(default_factory=list)


class RowPredictor(abc.ABC):
    """A kind of task.

    Attributes:
        OUTPUT_COLUMNS: the keys of each result of `predict_batch`.
        IS_PRETRAINED: whether loading the model needs keras-hub.
        TRUNCATION_NOTE: what `truncated_count` counts, for the log.
        truncated_count: the rows whose input or output has been truncated.
    """

    OUTPUT_COLUMNS: ClassVar[tuple[str, ...]] = ("prediction",)
    IS_PRETRAINED: ClassVar[bool] = False
    TRUNCATION_NOTE: ClassVar[str] = (
        "%d completions reached the length limit, and are incomplete. Raise --max_new_tokens."
    )

    def __init__(self, request: PredictionRequest, model: Any) -> None:
        self.request, self.settings, self.model = request, request.settings, model
        self.truncated_count = 0

    @staticmethod
    @abc.abstractmethod
    def read_rows(request: PredictionRequest) -> Iterator[Row]: ...

    @abc.abstractmethod
    def encode_rows(self, rows: Sequence[Row]) -> list[Any]:
        """An example for each row. It raises InputError for a row that has none."""

    @abc.abstractmethod
    def predict_batch(self, examples: Sequence[Any]) -> list[dict[str, Any]]:
        """A result for each example, which must not depend on the others."""


def split_into_chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def pad_sequences(
    sequences: Sequence[Sequence[int]], length: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens with zeros after them, by default up to the longest, and their mask."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(length or lengths.max()) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = list(itertools.chain.from_iterable(sequences))
    return tokens, mask


def check_rows(predictor: RowPredictor) -> int:
    """Encodes every row, so that a bad one cannot end a long job late. Returns their count."""
    row_count = 0
    for rows in _read_chunks(predictor):
        for row, column in itertools.product(rows, predictor.OUTPUT_COLUMNS):
            if row.has_column(column):
                raise InputError(
                    f"{row.location}: the output would replace the column {column!r}. Rename it."
                )
        row_count += len(predictor.encode_rows(rows))
    return row_count


def predict_rows(predictor: RowPredictor) -> Iterator[dict[str, Any]]:
    """Each row's fields, and then its result."""
    predictor.truncated_count = 0  # `check_rows` has encoded the same rows.
    for rows in _read_chunks(predictor):
        examples, results = predictor.encode_rows(rows), dict[int, dict[str, Any]]()
        order = np.argsort([len(example) for example in examples], kind="stable").tolist()
        for indices in split_into_chunks(order, predictor.request.micro_batch_size):
            outputs = predictor.predict_batch([examples[index] for index in indices])
            results |= zip(indices, outputs, strict=True)
        yield from (row.fields | results[index] for index, row in enumerate(rows))


def _read_chunks(predictor: RowPredictor) -> Iterator[list[Row]]:
    request = predictor.request
    chunk_size = request.micro_batch_size * _MICRO_BATCHES_PER_CHUNK
    return split_into_chunks(predictor.read_rows(request), chunk_size)
