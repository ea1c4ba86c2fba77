"""Kills or terminates random workers at random times, and compares with a fault-free run.

python tools/chaos.py --fault_count=20 --store=s3
"""

import argparse
import collections
import contextlib
import glob
import json
import os
import pathlib
import random
import signal
import subprocess
import sys
import tempfile
import time

import fsspec
import numpy as np
import psutil
from s3_server import BUCKET, S3Server, has_only_loopback

# Dropout, shuffling and regrouping are on. Saves are frequent, most of them inside a window.
# The model must be smooth: where a gradient jumps, as ReLU's does, rounding makes runs diverge.
BINDINGS = [
    "BATCH_SIZE=48",
    "MICRO_BATCH_SIZE=2",
    "LENGTH=32",
    "LOG_EVERY=1",
    "CHECKPOINT_EVERY=3",
    "Saving.every_seconds=0.1",
    "byte_transformer.depth=1",
    "byte_transformer.width=16",
    "keras.optimizers.AdamW.epsilon=1e-3",  # Or Adam amplifies rounding error in a zero gradient.
    "Task.validation=None",
    "Task.finish=None",
]


class Run:
    """A `model_dir`, and the log and the temporary files of the commands that use it."""

    def __init__(self, scratch_directory: pathlib.Path, url: str | None = None) -> None:
        self.scratch_directory, self.log_path = scratch_directory, scratch_directory / "log"
        self.model_dir = url or str(scratch_directory / "model_dir")
        self.filesystem, _ = fsspec.url_to_fs(self.model_dir, use_listings_cache=False)
        scratch_directory.mkdir()

    def launch_workers(self, update_count: int) -> subprocess.Popen[bytes]:
        # This script's own network namespace isolates the workers, together with any S3 server.
        command = [sys.executable, "-m", "tfga.launch", "--workers=2", "--allow_network"]
        command += [f"--model_dir={self.model_dir}", "--gin_file=configs/tiny_lm.gin"]
        command += [f"--gin_bindings={x}" for x in (f"UPDATES={update_count}", *BINDINGS)]
        if "://" in self.model_dir:  # As in a new container, a stale lock has to expire.
            script = 'hostname "host-$$" && exec "$@"'
            command = ["unshare", "-ru", "sh", "-c", script, "sh", *command]
        environment = os.environ | {"TMPDIR": str(self.scratch_directory)}
        with self.log_path.open("a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def find_latest_checkpoint(self) -> str:
        return max(self.filesystem.glob(f"{self.model_dir}/checkpoints/update-*.npz"), default="")

    def is_saving(self) -> bool:
        patterns = "model_dir/checkpoints/.partial-*", "tfga-staging-*/update-*.npz"
        return any(glob.glob(x, root_dir=self.scratch_directory) for x in patterns)


def wait_until(condition, launcher: subprocess.Popen[bytes], poll_seconds: float) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        if launcher.poll() is not None or time.monotonic() > deadline:
            launcher.kill()
            sys.exit(f"The run ended or hung before the fault, with status {launcher.wait()}.")
        time.sleep(poll_seconds)


def inject_fault(run: Run, update_count: int, rng: random.Random, index: int) -> list[str]:
    """Starts the run and sends a signal to one worker. Returns labels that classify the fault."""
    previous_checkpoint = run.find_latest_checkpoint()
    launcher = run.launch_workers(update_count)
    wait_until(lambda: run.find_latest_checkpoint() != previous_checkpoint, launcher, 0.05)
    worker_index, fault_signal = rng.randrange(2), rng.choice([signal.SIGKILL, signal.SIGTERM])
    if index == 0:  # Even the shortest run leaves a partial checkpoint and a stale lock.
        worker_index, fault_signal = 0, signal.SIGKILL
    during_save = index % 3 == 0
    (target_worker,) = (
        worker
        for worker in psutil.Process(launcher.pid).children()
        if json.loads(worker.environ()["TF_CONFIG"])["task"]["index"] == worker_index
    )
    time.sleep(rng.uniform(0, 0.5))
    if during_save:
        wait_until(run.is_saving, launcher, 0.0002)
    target_worker.send_signal(fault_signal)
    status = launcher.wait(60)
    if status != (75 if fault_signal == signal.SIGTERM else 1):
        sys.exit(f"Status {status} after {fault_signal.name}.")
    labels = [f"{fault_signal.name} to worker {worker_index}"]
    if during_save:
        labels.append("during a save")
    if not run.find_latest_checkpoint().endswith("-000000000.npz"):
        labels.append("resumed inside a window")
    return labels


def train_to_completion(run: Run, update_count: int) -> list[np.ndarray]:
    if run.launch_workers(update_count).wait(900):
        sys.exit(run.log_path.read_text())
    lines = run.filesystem.cat_file(f"{run.model_dir}/metrics.jsonl").splitlines()
    if [json.loads(line)["update"] for line in lines] != list(range(1, update_count + 1)):
        sys.exit(f"{run.model_dir}: metrics.jsonl does not show each update once.")
    if run.is_saving():
        sys.exit(f"{run.model_dir}: a partial checkpoint was not removed.")
    with run.filesystem.open(run.find_latest_checkpoint()) as file, np.load(file) as arrays:
        variables = [arrays[name] for name in arrays if name.startswith(("model/", "optimizer/"))]
    return [array for array in variables if array.dtype.kind == "f"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault_count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=["local", "s3"], default="local")
    flags = parser.parse_args()
    rng, update_count = random.Random(flags.seed), 30 * flags.fault_count
    if not has_only_loopback():
        script = 'ip link set lo up && exec "$@"'
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", script, "sh", *sys.orig_argv])
    with contextlib.ExitStack() as stack:
        root, url = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        if flags.store == "s3":
            stack.enter_context(S3Server(root / "server"))
            url = f"s3://{BUCKET}/faulty"
        faulty_run, reference_run = Run(root / "faulty", url), Run(root / "reference")
        faults = [
            inject_fault(faulty_run, update_count, rng, index) for index in range(flags.fault_count)
        ]
        pairs = zip(
            train_to_completion(faulty_run, update_count),
            train_to_completion(reference_run, update_count),
            strict=True,
        )
        max_difference = max(np.abs(actual - expected).max() for actual, expected in pairs)
    label_counts = collections.Counter(label for labels in faults for label in labels)
    print(
        f"{flags.fault_count} faults: {dict(label_counts)}. "
        f"Largest difference from a fault-free run: {max_difference:.1e}"
    )
    sys.exit(0 if max_difference <= 1e-5 else 1)


if __name__ == "__main__":
    main()
