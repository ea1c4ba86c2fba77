"""One candidate's process. For each line of stdin, it runs and times that number of updates.

The line "working" measures an update's memory instead, and "save" saves the model.
"""

import ctypes
import dataclasses
import functools
import json
import os
import pathlib
import re
import sys
import tempfile
import time

import numpy as np

from benchmark import workloads


def read_memory_bytes(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) << 10


def measure_working_bytes(train) -> int:
    """What one more update takes beyond the process at rest: activations and other temporaries."""
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # It resets the high-water mark.
    resting_bytes = read_memory_bytes("VmRSS")
    train(1)
    return read_memory_bytes("VmHWM") - resting_bytes


def create_strategy(topology: str):
    import tensorflow as tf

    if topology == "workers":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if topology == "device":
        return tf.distribute.get_strategy()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def main(name: str, workload_name: str, steps: str, topology: str) -> None:
    response_file = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.setrecursionlimit(100_000)  # Keras walks a functional model by recursion.
    workload = dataclasses.replace(workloads.get_workload(workload_name), steps=int(steps))
    weights, loop, synchronize = [], None, lambda: None
    if name.startswith("accelerate"):
        from benchmark import pytorch

        baseline_bytes = read_memory_bytes("VmRSS")
        compiles = name.endswith("compile")
        create_loop = functools.partial(pytorch.create_accelerate_loop, workload, compiles)
    elif name == "transformers":
        from benchmark import transformers_trainer

        baseline_bytes = read_memory_bytes("VmRSS")
        create_loop = functools.partial(transformers_trainer.create_transformers_loop, workload)
    elif name == "keras-jax":
        from benchmark import keras_jax

        baseline_bytes = read_memory_bytes("VmRSS")
        create_loop = functools.partial(keras_jax.create_jax_loop, workload)
    else:
        from benchmark import candidates, checkpoints

        strategy, baseline_bytes = create_strategy(topology), read_memory_bytes("VmRSS")
        job = candidates.Job(workload, strategy)
        weights, synchronize = job.model.trainable_variables, candidates.synchronize_gpu
        factory = (candidates.FACTORY_BY_NAME | checkpoints.FACTORY_BY_NAME)[name]

        def create_loop() -> workloads.Loop:
            return workloads.Loop(factory(job), job.model.save)

    print("{}", file=response_file)
    for line in sys.stdin:
        if line.strip() == "working":
            print(json.dumps({"peak": measure_working_bytes(loop.train)}), file=response_file)
            continue
        if line.strip() == "save":
            loop.save_model(f"{tempfile.mkdtemp()}/model.keras")  # The benchmark removes it.
            print("{}", file=response_file)
            continue
        start_time, is_first_call = time.perf_counter(), loop is None
        loop = loop or create_loop()
        loop.train(int(line))
        synchronize()
        response = {
            "seconds": time.perf_counter() - start_time,
            "peak": read_memory_bytes("VmHWM") - baseline_bytes,
        }
        if is_first_call:
            response["weights"] = [
                value
                for weight in weights
                for value in weight.numpy().ravel()[::97][:2000].tolist()
            ]
        response["weight_bytes"] = sum(4 * int(np.prod(weight.shape)) for weight in weights)
        print(json.dumps(response), file=response_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
