"""Classifying the texts of a table with a pretrained encoder."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfga.arguments import validate_integer
from tfga.tasks import classes
from tfga.tasks.corpus import Corpus, load_corpus
from tfga.tasks.io.labels import Labels
from tfga.tasks.io.rows import Row
from tfga.tasks.io.tables import read_rows
from tfga.tasks.prediction import PredictionRequest, RowPredictor, pad_sequences, split_into_chunks
from tfga.tasks.pretrained import presets
from tfga.tasks.records import RecordEncoder


def _tokenize_rows(tokenizer: Any, rows: Sequence[Row], column: str) -> list[list[int]]:
    return [list(tokens) for tokens in tokenizer([row.get_text(column) for row in rows])]


def _is_too_long(tokens: list[int], length: int) -> bool:
    return len(tokens) > length - 2


def _pack_tokens(tokenizer: Any, tokens: list[int], length: int) -> list[int]:
    return [tokenizer.start_token_id, *tokens[: length - 2], tokenizer.end_token_id]


@functools.cache
def hub_classifier_corpus(
    path: str,
    preset: str,
    text_column: str = "text",
    label_column: str = "label",
    length: int = 128,
    encoding: str | None = None,
    held_out: float = 0.1,
    split_by: str = "content",
    validation_path: str | None = None,
    literal_labels: bool = False,
) -> Corpus:
    """The rows of a table, as tokens and a class. `path` alone defines the classes."""
    validate_integer("length", length, minimum=3)

    def read_labelled_rows(path: str) -> Iterator[Row]:
        for row in read_rows(path, [[text_column, label_column]], encoding):
            row.get_text(text_column)
            yield row

    # Separate passes, so that an invalid row is reported before anything is downloaded.
    labels = Labels(read_labelled_rows(path), label_column, literal_labels)
    classes.check_class_count(labels, f"{path}: {label_column!r}")
    for row in read_labelled_rows(validation_path) if validation_path else ():
        labels.get_index(row)
    tokenizer = presets.import_keras_hub().tokenizers.Tokenizer.from_preset(preset)

    def encode_file(file: str, log_lines: list[str]) -> Iterator[list[int]]:
        truncated_count = row_count = 0
        for rows in split_into_chunks(read_labelled_rows(file), presets.TEXTS_PER_TOKENIZER_CALL):
            for row, tokens in zip(rows, _tokenize_rows(tokenizer, rows, text_column), strict=True):
                row_count += 1
                if _is_too_long(tokens, length):
                    truncated_count += 1
                yield [labels.get_index(row), *_pack_tokens(tokenizer, tokens, length)]
        summary = f"{file}: {row_count} rows, {truncated_count} truncated to {length} tokens"
        log_lines.append(f"{summary}, {labels}." if file == path else f"{summary}.")

    def create_example(record: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        return {"token_ids": record[1:], "padding_mask": tf.ones_like(record[1:])}, record[0]

    prediction = {
        "task": "text_classification",
        "text_column": text_column,
        "length": length,
        "labels": labels.values,
    }
    settings = [prediction, label_column, literal_labels, encoding]
    settings += presets.describe_tokenizer(tokenizer)
    encoder = RecordEncoder(encode_file, settings, hashed_part=(1, None))
    corpus = load_corpus(encoder, create_example, path, validation_path, held_out, split_by)
    return dataclasses.replace(corpus, labels=labels.names, prediction=prediction)


def hub_classifier(
    preset: str, corpus: Corpus, length: int = 128, lora_rank: int | None = None
) -> Any:
    model = presets.import_keras_hub().models.TextClassifier.from_preset(
        preset, num_classes=len(corpus.labels), compile=False
    )
    model.preprocessor.sequence_length = length
    presets.check_sequence_length(model, length)
    if lora_rank is not None:
        presets.enable_lora(model, lora_rank)
    return model


def _add_segment_ids(model: Any, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    if "segment_ids" in model.input:  # BERT has them, and RoBERTa does not.
        return inputs | {"segment_ids": tf.zeros_like(inputs["token_ids"])}
    return inputs


def hub_classifier_loss(
    model: Any, batch: tuple[Any, tf.Tensor], training: bool
) -> tuple[Any, ...]:
    inputs, labels = batch
    return classes.class_loss(model, (_add_segment_ids(model, inputs), labels), training)


class TextClassPredictor(RowPredictor):
    OUTPUT_COLUMNS = ("prediction", "probability")
    IS_PRETRAINED = True
    TRUNCATION_NOTE = "%d texts were truncated to the run's LENGTH, as in training."

    def __init__(self, request: PredictionRequest, model: Any) -> None:
        super().__init__(request, model)

        def compute_logits(tokens: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
            inputs = {"token_ids": tokens, "padding_mask": tf.cast(mask, tf.int32)}
            return model(_add_segment_ids(model, inputs), training=False)

        signature = [tf.TensorSpec([None, None], dtype) for dtype in (tf.int32, tf.bool)]
        self._compute_logits = tf.function(compute_logits, signature)

    @staticmethod
    def read_rows(request: PredictionRequest) -> Iterator[Row]:
        column_sets = [[request.settings["text_column"]]]
        return read_rows(request.path, column_sets, request.encoding, skips_blank=False)

    def encode_rows(self, rows: Sequence[Row]) -> list[list[int]]:
        tokenizer = self.model.preprocessor.tokenizer
        tokenized = _tokenize_rows(tokenizer, rows, self.settings["text_column"])
        length = self.settings["length"]
        self.truncated_count += sum(_is_too_long(tokens, length) for tokens in tokenized)
        return [_pack_tokens(tokenizer, tokens, length) for tokens in tokenized]

    def predict_batch(self, examples: Sequence[list[int]]) -> list[dict[str, Any]]:
        logits = self._compute_logits(*pad_sequences(examples))
        return classes.decode_logits(logits, self.settings["labels"])
