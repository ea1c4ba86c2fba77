"""What the classifiers share: their loss and metrics, and a prediction's fields."""

import json
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfga.api import Ratio
from tfga.errors import InputError
from tfga.tasks.corpus import Corpus
from tfga.tasks.io.labels import Labels


def check_class_count(labels: Labels, source: str) -> None:
    if len(labels.names) < 2:
        raise InputError(f"{source} must have two classes or more, but has {labels}.")


def class_loss(model: Any, batch: tuple[Any, tf.Tensor], training: bool) -> tuple[Any, ...]:
    """Cross-entropy, accuracy and macro F1, for `(inputs, label)` and a model that gives logits."""
    inputs, labels = batch
    logits = tf.cast(model(inputs, training=training), tf.float32)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    predicted, actual = (
        tf.one_hot(indices, logits.shape[-1]) for indices in (tf.argmax(logits, -1), labels)
    )
    correct_counts = tf.reduce_sum(predicted * actual, 0)
    counts = tf.concat([correct_counts, tf.reduce_sum(predicted + actual, 0)], 0)
    metrics = {
        "accuracy": tf.reduce_sum(correct_counts),
        "macro_f1": Ratio(counts, then=_compute_macro_f1),
    }
    return tf.reduce_sum(losses), tf.shape(labels)[0], metrics


def _compute_macro_f1(counts: np.ndarray) -> float:
    """The mean F1 score of the classes that are among the labels or the predictions."""
    correct, occurrences = counts.reshape(2, -1)
    occurs = occurrences > 0
    return float(np.mean(2 * correct[occurs] / occurrences[occurs])) if occurs.any() else math.nan


def save_corpus_labels(model: Any, model_dir: pathlib.Path, corpus: Corpus) -> None:
    """Writes the label of each of the model's outputs, in order."""
    (model_dir / "labels.json").write_text(json.dumps(corpus.labels, ensure_ascii=False), "utf-8")


def decode_logits(logits: tf.Tensor, labels: Sequence[Any]) -> list[dict[str, Any]]:
    """Each example's most probable label, and its probability."""
    probabilities = tf.nn.softmax(tf.cast(logits, tf.float32)).numpy()
    return [
        {"prediction": labels[row.argmax()], "probability": round(float(row.max()), 6)}
        for row in probabilities
    ]
