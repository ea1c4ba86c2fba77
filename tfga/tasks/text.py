"""What the language models share: their texts, and the loss on the next token."""

import math
import pydoc_data.topics
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfga.api import Ratio, chunked_cross_entropy
from tfga.arguments import validate_integer
from tfga.compat.output_layers import call_and_find_projection
from tfga.tasks.corpus import DEFAULT_CORPUS_NAME
from tfga.tasks.io.rows import Row
from tfga.tasks.io.tables import is_table, read_rows
from tfga.tasks.io.text import read_lines, split_paragraphs


def read_text_rows(
    path: str | None,
    column_sets: Sequence[Sequence[str]],
    text_column: str,
    encoding: str | None,
    skips_blank: bool = True,
) -> Iterator[Row]:
    """The rows of a table, or a row with `text_column` for each paragraph of any other file."""
    if path is not None and is_table(path):
        return read_rows(path, column_sets, encoding, skips_blank)
    return (
        Row(f"{path or DEFAULT_CORPUS_NAME}, paragraph {number}", {text_column: paragraph})
        for number, paragraph in enumerate(read_texts(path, encoding), 1)
    )


def read_texts(path: str | None, encoding: str | None = None) -> Iterator[str]:
    """The paragraphs of a text file, or a table's column `text`. By default, the Python manual."""
    if path is None:
        topics = dict.fromkeys(pydoc_data.topics.topics.values())
        # Topics overlap, and a repeated paragraph would leak into the held-out ones.
        yield from dict.fromkeys(split_paragraphs("\n\n".join(topics).splitlines()))
    elif is_table(path):
        yield from (row.get_text("text") for row in read_rows(path, [["text"]], encoding))
    else:
        yield from split_paragraphs(read_lines(path, encoding))


def split_tokens(tokens: Sequence[int], length: int) -> Iterator[Sequence[int]]:
    """Chunks of at most `length` predictions, which overlap by one token so that none is lost."""
    validate_integer("length", length)
    return (tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length))


def create_next_token_example(tokens: tf.Tensor) -> dict[str, tf.Tensor]:
    return {
        "inputs": tokens[:-1],
        "targets": tokens[1:],
        "counts": tf.ones_like(tokens[1:], tf.bool),
    }


def compute_next_token_loss(
    model: Any, inputs: Any, batch: dict[str, tf.Tensor], training: bool
) -> tuple[Any, ...]:
    """The graph drops the model's own logits, if a linear projection is all that makes them."""
    logits, projection = call_and_find_projection(model, inputs, training)
    labels, mask = batch["targets"], tf.cast(batch["counts"], tf.float32)
    if projection:
        hidden, kernel, bias, is_transposed = projection
        loss_sum, weight, correct_count = chunked_cross_entropy(
            hidden, kernel, labels, mask, bias, transpose_kernel=is_transposed, count_correct=True
        )
    else:
        logits = tf.cast(logits, tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        is_correct = tf.cast(tf.argmax(logits, -1, tf.int32) == labels, tf.float32)
        loss_sum, weight, correct_count = (tf.reduce_sum(x * mask) for x in (losses, 1, is_correct))
    return (
        loss_sum,
        weight,
        {"accuracy": correct_count, "perplexity": Ratio(loss_sum, then=math.exp)},
    )
