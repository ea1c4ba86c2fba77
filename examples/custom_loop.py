"""Accumulation in a custom training loop, on one device, several GPUs or several workers."""

import os

import keras
import numpy as np
import tensorflow as tf

import tfga

ACCUMULATE_STEPS = 4

if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
else:
    strategy = tf.distribute.MirroredStrategy()

x = np.random.default_rng(0).normal(size=(1000, 8)).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True))).batch(16)

with strategy.scope():
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.2, global_clipnorm=5.0)
    accumulator = tfga.GradientAccumulator(model.trainable_variables)


@tf.function(reduce_retracing=True)
def accumulate_batch(batch):
    def replica_step(inputs, targets):
        with tf.GradientTape() as tape:
            loss_sum = tf.reduce_sum((model(inputs, training=True) - targets) ** 2)
        gradients = tape.gradient(loss_sum, model.trainable_variables)
        accumulator(gradients, weight=tf.shape(inputs)[0])

    strategy.run(replica_step, batch)


@tf.function
def apply_update():
    strategy.run(lambda: accumulator.apply(optimizer))


for batch_count, batch in enumerate(strategy.experimental_distribute_dataset(dataset), 1):
    accumulate_batch(batch)
    if batch_count % ACCUMULATE_STEPS == 0:
        apply_update()
apply_update()  # The last, partial window. An empty one changes nothing.

print(f"loss {np.mean((model(x) - x.sum(1, keepdims=True)) ** 2):.4f}")
