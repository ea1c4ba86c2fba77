"""A user-defined task, loaded with gin's `import`. `loss_fn.delay_seconds` slows it down."""

import pathlib
import time
import urllib.request

import gin
import keras
import tensorflow as tf

from tests import reference
from tfga.errors import InputError
from tfga.tasks.text import compute_next_token_loss

CONFIG = """
include 'configs/base.gin'
import tests.small_task

UPDATES = 6
BATCH_SIZE = 12
MICRO_BATCH_SIZE = 1
LOG_EVERY = 1
Task.model = @build_tagger()
Task.optimizer = @create_full_optimizer()
Task.loss_fn = @loss_fn
Task.dataset = @create_sentences()
"""

gin.register(reference.build_tagger)
gin.register(reference.create_full_optimizer)


@gin.configurable
def create_sentences(count=100, epochs=None):
    return (
        reference.create_dataset(reference.create_sentences(count or 1)).take(count).repeat(epochs)
    )


@gin.configurable
def raise_missing_data():
    """Fails on every worker, but later on all except the chief."""
    if tf.distribute.get_strategy().cluster_resolver.task_id:
        time.sleep(0.5)
        pathlib.Path("late").touch()
    raise InputError("There is no data.")


@gin.configurable
def create_buggy_dataset():
    return create_sentences().batch(int("twelve"))


@gin.configurable
def download_dataset():
    """The tests' network has only loopback, on which nothing listens at this port."""
    urllib.request.urlopen("http://127.0.0.1:9/data")


@gin.configurable
def loss_fn(model, batch, training, delay_seconds=0.0):
    if delay_seconds and training:
        tf.numpy_function(lambda: time.sleep(delay_seconds), [], [])
    return reference.compute_tagging_loss(model, batch, training)


@gin.configurable
def compute_chunked_loss(model, batch, training, delay_seconds=0.0):
    if delay_seconds and training:
        tf.numpy_function(lambda: time.sleep(delay_seconds), [], [])
    targets = {"targets": tf.cast(batch["labels"], tf.int32), "counts": batch["labels"] > 0}
    return compute_next_token_loss(model, batch["words"], targets, training)[:2]


@gin.configurable
def build_synchronized_tagger():
    model = reference.build_tagger()
    model.add(keras.layers.BatchNormalization(synchronized=True))
    return model


@gin.configurable
def exhaust_memory_on_chief(model, batch, training):
    """In any micro-batch of several examples, before the layers communicate."""
    is_chief = tf.distribute.get_strategy().cluster_resolver.task_id == 0
    size = tf.cast(tf.shape(batch["words"])[0] > 1, tf.int64) * is_chief * 2**44
    words = batch["words"] + tf.cast(tf.reduce_sum(tf.random.normal([size])), batch["words"].dtype)
    return reference.compute_tagging_loss(model, batch | {"words": words}, training)


def train_expected_model(updates):
    examples = reference.create_sentences(100) * (1 + updates // 8)
    model, optimizer, _ = reference.train_tagger(
        reference.split_into_batches(examples, 12)[:updates]
    )
    optimizer.finalize_variable_values(model.trainable_variables)
    return model


def load_exported_model(model_dir):
    return keras.models.load_model(model_dir / "model.keras")
