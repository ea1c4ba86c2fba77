"""Datasets whose examples contain their own position."""

import numpy as np
import tensorflow as tf

from tfga.data.reader import DatasetReader
from tfga.distribute.cluster import Cluster

CLUSTER = Cluster(tf.distribute.get_strategy())


def create_reader(source, position=0, batch_size=1, origin=0):
    """With `batch_size=1` a chunk has 64 examples, so that short datasets span several."""
    return DatasetReader(source, CLUSTER, position, batch_size, origin)


def create_sequences(lengths):
    """Example `i` is the value `i`, repeated `lengths[i]` times."""
    values = np.repeat(np.arange(len(lengths)), lengths)
    rows = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    return tf.data.Dataset.from_tensor_slices(rows)


def create_failing_dataset(error_position):
    """The positions up to 300, with a parse error at `error_position`."""
    texts = [str(index) for index in range(300)]
    texts[error_position] = "invalid"
    return tf.data.Dataset.from_tensor_slices(texts).map(tf.strings.to_number)


def get_values(examples):
    return examples.leaves[0].numpy().tolist()
