"""Keras's built-in accumulation on JAX. It imports no TensorFlow."""

import itertools
import os

os.environ["KERAS_BACKEND"] = "jax"

import keras

from benchmark import keras_models, workloads


def create_jax_loop(workload: workloads.Workload):
    batches = workloads.create_micro_batches(workload, workloads.XLA_LENGTH_STEP)
    model = keras_models.build_model(workload, batches[0][0].shape[1:])
    steps = workload.steps
    optimizer = keras.optimizers.Adam(
        1e-3, epsilon=1e-3, gradient_accumulation_steps=steps if steps > 1 else None
    )
    model.compile(optimizer, keras_models.create_loss(workload), steps_per_execution=steps)
    position = 0

    def run_updates(updates: int) -> None:
        nonlocal position
        selected = itertools.islice(itertools.cycle(batches), position, position + updates * steps)
        model.fit((batch for batch in selected), verbose=0, shuffle=False)
        position = (position + updates * steps) % len(batches)

    return workloads.Loop(run_updates, model.save)
