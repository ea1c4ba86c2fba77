"""A custom model, and TFRecord shards that are divided among the workers. From this directory:

python my_task.py
python -m tfga.launch --workers=2 --gin_file=my_task.gin --model_dir=runs/mine
"""

import glob

import gin
import keras
import numpy as np
import tensorflow as tf

FEATURES = {"x": tf.io.FixedLenFeature([8], tf.float32), "y": tf.io.FixedLenFeature([], tf.float32)}


@gin.configurable
def model(width=16):
    hidden = keras.layers.Dense(width, "relu")
    return keras.Sequential([keras.Input([8]), hidden, keras.layers.Dense(1)])


@gin.configurable
def loss_fn(model, batch, training):
    errors = model(batch["x"], training=training)[:, 0] - batch["y"]
    return tf.reduce_sum(errors**2), tf.size(errors), {"mae": tf.reduce_sum(tf.abs(errors))}


@gin.configurable
def shards(pattern, epochs=None, seed=0):
    files = sorted(glob.glob(pattern))
    if not files:
        raise FileNotFoundError(f"No file matches {pattern}.")

    def create_worker_dataset(context):
        local_files = files[context.input_pipeline_id :: context.num_input_pipelines]
        records = tf.data.TFRecordDataset(tf.constant(local_files, tf.string))
        records = records.shuffle(1000, seed=seed).repeat(epochs)
        return records.map(lambda record: tf.io.parse_single_example(record, FEATURES))

    return create_worker_dataset


def write_shards():
    rng = np.random.default_rng(0)
    for index, example_count in enumerate([300, 200, 250, 150]):
        with tf.io.TFRecordWriter(f"shard-{index}.tfrecord") as writer:
            for x in rng.normal(size=(example_count, 8)):
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.extend(x)
                example.features.feature["y"].float_list.value.append(x.sum())
                writer.write(example.SerializeToString())


if __name__ == "__main__":
    write_shards()
