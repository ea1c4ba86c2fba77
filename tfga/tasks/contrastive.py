"""Matching the two halves of a paragraph, with the rest of the batch as negatives."""

import functools
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfga.tasks import text
from tfga.tasks.corpus import Corpus, load_corpus
from tfga.tasks.records import RecordEncoder

_BUCKET_COUNT, _MIN_WORD_COUNT = 8192, 8


@functools.cache
def halves_corpus(
    path: str | None = None,
    encoding: str | None = None,
    held_out: float = 0.1,
    split_by: str = "content",
    validation_path: str | None = None,
) -> Corpus:
    """Paragraphs as hashed words, each split into two halves."""

    def hash_paragraphs(file: str | None, log_lines: list[str]) -> Iterator[list[int]]:
        skipped_count = 0
        for paragraph in text.read_texts(file, encoding):
            words = re.findall(r"\w+", paragraph.lower())
            if len(words) < _MIN_WORD_COUNT:
                skipped_count += 1
            else:
                yield [1 + zlib.crc32(word.encode()) % (_BUCKET_COUNT - 1) for word in words]
        log_lines.append(f"Left out {skipped_count} paragraphs of under {_MIN_WORD_COUNT} words.")

    def split_in_half(words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return words[: tf.size(words) // 2], words[tf.size(words) // 2 :]

    encoder = RecordEncoder(hash_paragraphs, ["halves", encoding])
    return load_corpus(encoder, split_in_half, path, validation_path, held_out, split_by)


def halves_encoder(width: int = 256, dropout: float = 0.3) -> keras.Model:
    layers = keras.layers
    embedding = layers.Embedding(_BUCKET_COUNT, width, mask_zero=True)
    output_layers = (
        layers.Dropout(dropout),
        layers.GlobalAveragePooling1D(),
        layers.UnitNormalization(),
    )
    return keras.Sequential([keras.Input([None], dtype="int32"), embedding, *output_layers])


def encode_halves(
    model: keras.Model, batch: tuple[tf.Tensor, tf.Tensor], training: bool
) -> list[tf.Tensor]:
    return [tf.cast(model(half, training=training), tf.float32) for half in batch]


def halves_loss(temperature: float = 0.1) -> Any:
    """The symmetric InfoNCE loss, with a temperature that trains."""
    log_temperature = tf.Variable(math.log(temperature), name="log_temperature")

    def compute_loss(outputs: list[tf.Tensor]) -> tf.Tensor:
        logits = tf.matmul(*outputs, transpose_b=True) / tf.exp(log_temperature)
        normalisers = tf.reduce_logsumexp(logits, 0) + tf.reduce_logsumexp(logits, 1)
        return tf.reduce_mean(normalisers / 2 - tf.linalg.diag_part(logits))

    return compute_loss
