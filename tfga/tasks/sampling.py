"""A corpus as datasets: shuffled epochs that can start at any index, and the held-out examples."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfga.api import Seekable
from tfga.arguments import validate_integer
from tfga.tasks.corpus import Corpus

_MAX_WARMUP_FRACTION = 0.1


def held_out_examples(corpus: Corpus) -> tf.data.Dataset:
    return corpus.fetch(tf.data.Dataset.from_tensor_slices(corpus.held_out))


def shuffled_epochs(
    corpus: Corpus, seed: int = 0, augment: Callable[[Any, tf.Tensor], Any] | None = None
) -> Seekable:
    """Infinite epochs of the training examples, each shuffled by `seed` and its epoch index.

    Args:
        augment: takes an example and a seed for stateless random ops. That seed depends on the
            example's position in the run alone, so neither a split nor a restart changes it.
    """
    example_count, train_indices = len(corpus.train), tf.constant(corpus.train)

    def open_at(start: int) -> tf.data.Dataset:
        def create_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
            order = tf.random.experimental.stateless_shuffle(train_indices, tf.stack([epoch, seed]))
            return tf.data.Dataset.from_tensor_slices(
                order[tf.maximum(start - epoch * example_count, 0) :]
            )

        indices = tf.data.Dataset.counter(start // example_count).flat_map(create_epoch)
        if augment is None:
            return corpus.fetch(indices)
        numbered = corpus.fetch(indices).enumerate(start)
        return numbered.map(
            lambda position, example: augment(example, tf.stack([position, seed])), tf.data.AUTOTUNE
        )

    return Seekable(open_at, example_count)


def count_updates(
    corpus: Corpus, batch_size: Any, updates: int | None, epochs: int | None
) -> int | None:
    """The length of the run, for a schedule. Each epoch ends with its short batch."""
    if epochs is None:
        return updates
    count = 0
    for _ in range(validate_integer("EPOCHS", epochs)):
        remaining = len(corpus.train)
        while remaining > 0:
            size = batch_size(count) if callable(batch_size) else batch_size
            remaining, count = remaining - validate_integer("BATCH_SIZE", size), count + 1
    return count


def count_warmup_updates(update_count: int, maximum: int = 10) -> int:
    """At most a tenth of the run, so that a few epochs of a small file reach the learning rate."""
    update_count = validate_integer("The number of updates", update_count)
    return min(maximum, int(update_count * _MAX_WARMUP_FRACTION))
