"""Measures what each CPU optimization gains, by training with and without it.

python tools/ablate.py                # all of them
python tools/ablate.py lanes pooling
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from unittest import mock

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import tensorflow as tf
from benchmark import candidates, process, workloads

_REPETITION_COUNT, _REPETITION_SECONDS = 7, 0.2
_DENSE = "mlp-small", "wide-small", "transformer-small"
_CONVOLUTIONAL = "cnn-small", "cnn-large", "cnn-wide"


def create_stub_patches(*targets, result=None):
    return [mock.patch(f"tfga.{target}", lambda *_: result) for target in targets]


# By optimization: its workloads, and the patches that disable it.
TIME_ABLATIONS = {
    "products": (_DENSE, create_stub_patches("devices.cpu.rewrites.matmul.rewrite_matmul")),
    "pooling": (
        _CONVOLUTIONAL,
        create_stub_patches("devices.cpu.rewrites.pooling.rewrite_gradient"),
    ),
    "winograd": (
        _CONVOLUTIONAL,
        create_stub_patches(
            "devices.cpu.rewrites.convolution.rewrite_kernel_gradient",
            "devices.cpu.rewrites.convolution.rewrite_input_gradient",
        ),
    ),
    "cross-entropy": (
        ("text-small-102", "text-large-102"),
        create_stub_patches("devices.cpu.rewrites.cross_entropy.rewrite_cross_entropy"),
    ),
    "sparse-sum": (
        ("text-tied",),
        create_stub_patches("devices.cpu.rewrites.sparse_sum.rewrite_sum"),
    ),
    "random": (
        ("mlp-dropout", "wide-dropout", "transformer-dropout"),
        create_stub_patches("devices.cpu.rewrites.random_ops.rewrite_random_op"),
    ),
    "lanes": (
        ("mlp-small", "cnn-small", "transformer-small"),
        create_stub_patches("devices.cpu.policy.CpuPolicy.get_max_lane_count", result=1),
    ),
    "deferred": (
        ("mlp-small", "wide-small", "wide-wire"),
        create_stub_patches("engine.deferred_matmul.find_low_rank_factors"),
    ),
    "free-pages": (
        ("cnn-large-1", "cnn-large-3"),
        create_stub_patches(
            "devices.cpu.malloc.retain_free_pages", result=contextlib.nullcontext()
        ),
    ),
}
MEMORY_WORKLOADS = "unequal-1GB", "wide-512MB", "transformer-300MB"
MEMORY_ABLATIONS = {
    "in-place-update": create_stub_patches("devices.cpu.policy.CpuPolicy.get_in_place_update"),
}


def start_training(workload_name, patches, **tuning):
    """Returns a function that makes updates with the patches."""
    job = candidates.Job(workloads.get_workload(workload_name), tf.distribute.get_strategy())
    train = candidates.create_trainer_loop(job, **tuning)

    def train_with_patches(update_count):
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            train(update_count)

    train_with_patches(1)
    return train_with_patches


def measure_seconds(train, update_count):
    start_time = time.perf_counter()
    train(update_count)
    return (time.perf_counter() - start_time) / update_count


def print_time_ratios(workload_name, names):
    patch_lists = [[], *(TIME_ABLATIONS[name][1] for name in names)]
    uses_xla = not workloads.get_workload(workload_name).is_padded  # As by default, with dropout.
    baseline, *ablated = (
        start_training(workload_name, patches, jit_compile=uses_xla) for patches in patch_lists
    )
    update_count = max(2, round(_REPETITION_SECONDS / measure_seconds(baseline, 2)))
    for name, train in zip(names, ablated, strict=True):
        ratio = statistics.median(
            measure_seconds(train, update_count) / measure_seconds(baseline, update_count)
            for _ in range(_REPETITION_COUNT)
        )
        print(f"{name:18}{workload_name:22}{ratio:5.2f}x the time without it", flush=True)


def measure_peak_bytes(workload_name, name):
    command = [sys.executable, __file__, "--peak_of", workload_name, name]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TIME_ABLATIONS, *MEMORY_ABLATIONS])
    parser.add_argument("--peak_of", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.peak_of:
        baseline_bytes = process.read_memory_bytes("VmRSS")
        start_training(flags.peak_of, MEMORY_ABLATIONS.get(flags.names[0], []), jit_compile=False)
        print(process.read_memory_bytes("VmHWM") - baseline_bytes)
        return
    time_ablations = [name for name in flags.names if name in TIME_ABLATIONS]
    for workload_name in dict.fromkeys(
        workload for name in time_ablations for workload in TIME_ABLATIONS[name][0]
    ):
        print_time_ratios(
            workload_name,
            [name for name in time_ablations if workload_name in TIME_ABLATIONS[name][0]],
        )
    memory_ablations = [name for name in flags.names if name in MEMORY_ABLATIONS]
    for workload_name in MEMORY_WORKLOADS if memory_ablations else ():
        baseline = measure_peak_bytes(workload_name, "none")
        for name in memory_ablations:
            ratio = measure_peak_bytes(workload_name, name) / baseline
            print(f"{name:18}{workload_name:22}{ratio:5.2f}x the memory without it", flush=True)


if __name__ == "__main__":
    main()
