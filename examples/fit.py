"""Accumulation in `model.fit`: batches of 128, of which 16 examples are in memory at once."""

import keras
import numpy as np

import tfga

x = np.random.default_rng(0).normal(size=(1000, 8)).astype("float32")
y = x.sum(1, keepdims=True)

model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.2), loss="mse")
tfga.prepare(model, micro_batch_size=16).fit(x, y, batch_size=128, epochs=2, verbose=2)

print(f"loss {model.evaluate(x, y, verbose=0):.4f}")
