"""`model.fit` on several workers: python -m tfga.launch --workers=2 examples/multi_worker_fit.py"""

import keras
import numpy as np
import tensorflow as tf

import tfga

strategy = tf.distribute.MultiWorkerMirroredStrategy()
keras.utils.set_random_seed(0)  # Every worker must shuffle in the same order.

x = np.random.default_rng(0).normal(size=(1000, 8)).astype("float32")
y = x.sum(1, keepdims=True)

with strategy.scope():
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.2), loss="mse")

# The workers share each batch of 128, in micro-batches of 16, and all-reduce once for it.
tfga.prepare(model, micro_batch_size=16).fit(x, y, batch_size=128, epochs=2, verbose=2)

print(f"loss {model.evaluate(x, y, verbose=0):.4f}")
