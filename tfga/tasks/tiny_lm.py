"""A small causal transformer over the bytes of paragraphs."""

import dataclasses
import functools
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfga.compat.keras2 import keras_adapter
from tfga.tasks import text
from tfga.tasks.corpus import Corpus, load_corpus
from tfga.tasks.io.rows import Row
from tfga.tasks.prediction import PredictionRequest, RowPredictor, pad_sequences
from tfga.tasks.records import RecordEncoder

_BOUNDARY = 0xFF  # Opens and closes each paragraph. UTF-8 never has this byte.
_POSITION_LAYER_NAME = "places"  # Saved models contain it.


@functools.cache
def byte_corpus(
    path: str | None = None,
    length: int = 128,
    encoding: str | None = None,
    held_out: float = 0.1,
    split_by: str = "content",
    validation_path: str | None = None,
) -> Corpus:
    """Paragraphs, with long ones split into chunks of `length` bytes."""
    boundary = bytes([_BOUNDARY])

    def encode_file(file: str | None, _: list[str]) -> Iterator[Sequence[int]]:
        for paragraph in text.read_texts(file, encoding):
            tokens = memoryview(boundary + paragraph.encode() + boundary)
            yield from text.split_tokens(tokens, length)

    encoder = RecordEncoder(encode_file, ["bytes", length, encoding], np.uint8)
    create_example = text.create_next_token_example
    corpus = load_corpus(encoder, create_example, path, validation_path, held_out, split_by)
    return dataclasses.replace(corpus, prediction={"task": "byte_generation", "length": length})


def byte_transformer(
    length: int = 128, width: int = 64, depth: int = 2, heads: int = 2, dropout: float = 0.1
) -> keras.Model:
    layers = keras.layers
    ops = keras_adapter.get_symbolic_ops()
    tokens = keras.Input([None], dtype="int32")
    positions = ops.cumsum(ops.ones_like(tokens), axis=1) - 1
    x = layers.Embedding(256, width)(tokens)
    x += layers.Embedding(length, width, name=_POSITION_LAYER_NAME)(positions)
    for _ in range(depth):
        normed = layers.LayerNormalization()(x)
        # Padding comes last, so the causal mask hides it too.
        attended = layers.MultiHeadAttention(heads, width // heads)(
            normed, normed, use_causal_mask=True
        )
        x += layers.Dropout(dropout)(attended)
        hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dropout(dropout)(layers.Dense(width)(hidden))
    return keras.Model(tokens, layers.Dense(256)(layers.LayerNormalization()(x)))


def next_byte_loss(
    model: keras.Model, batch: dict[str, tf.Tensor], training: bool
) -> tuple[Any, ...]:
    return text.compute_next_token_loss(model, batch["inputs"], batch, training)


def print_byte_sample(
    model: keras.Model, model_dir: pathlib.Path, prompt: str = "The ", temperature: float = 0.6
) -> None:
    signature = [tf.TensorSpec([1, None], tf.int32)]
    predict = tf.function(lambda tokens: model(tokens)[0, -1], input_signature=signature)
    tokens, rng = [_BOUNDARY, *prompt.encode()], np.random.default_rng(0)
    while len(tokens) <= model.get_layer(_POSITION_LAYER_NAME).input_dim:
        logits = predict(tf.constant([tokens])).numpy()[:_BOUNDARY].astype(float)
        tokens.append(int(np.argmax(logits / temperature + rng.gumbel(size=len(logits)))))
    sample = " ".join(bytes(tokens[1:]).decode(errors="replace").split())
    print("Sample:", "".join(filter(str.isprintable, sample)), flush=True)


class BytePredictor(RowPredictor):
    """Completes a row's `prompt` or `text` greedily. The model sees the last `length` bytes."""

    def __init__(self, request: PredictionRequest, model: keras.Model) -> None:
        super().__init__(request, model)

        def select_bytes(tokens: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
            last_indices = tf.reduce_sum(tf.cast(mask, tf.int32), 1) - 1
            return tf.argmax(tf.gather(model(tokens), last_indices, batch_dims=1), -1)

        signature = [tf.TensorSpec([None, None], dtype) for dtype in (tf.int32, tf.bool)]
        self._select_bytes = tf.function(select_bytes, signature)

    @staticmethod
    def read_rows(request: PredictionRequest) -> Iterator[Row]:
        path, column_sets = request.path, [["prompt"], ["text"]]
        return text.read_text_rows(path, column_sets, "text", request.encoding, skips_blank=False)

    def encode_rows(self, rows: Sequence[Row]) -> list[list[int]]:
        prompts = (
            row.get_text("prompt" if row.has_column("prompt") else "text", strip=False)
            for row in rows
        )
        return [[_BOUNDARY, *prompt.encode()][-self.settings["length"] :] for prompt in prompts]

    def predict_batch(self, examples: Sequence[list[int]]) -> list[dict[str, Any]]:
        length, completions = self.settings["length"], [bytearray() for _ in examples]
        active = list(range(len(examples)))
        for _ in range(self.request.max_new_tokens or length):
            contexts = [[*examples[i], *completions[i][-length:]][-length:] for i in active]
            selected = self._select_bytes(*pad_sequences(contexts)).numpy().tolist()
            pairs = [pair for pair in zip(active, selected, strict=True) if pair[1] != _BOUNDARY]
            for index, byte in pairs:
                completions[index].append(byte)
            if not (active := [index for index, _ in pairs]):
                break
        self.truncated_count += len(active)
        return [{"prediction": completion.decode(errors="replace")} for completion in completions]
