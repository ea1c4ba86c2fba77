"""Starting local worker processes, and terminating all of them when one fails."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO

from tfga.cli.gpus import list_visible_gpus
from tfga.errors import FAILED, INTERRUPTED, InputError

_PR_SET_PDEATHSIG = 1
_EXIT_TIMEOUT_SECONDS = 3  # After one worker fails, for the others to report their errors.


def partition_gpus(worker_count: int) -> list[dict[str, str]]:
    """For each worker, the environment that gives it an equal number of GPUs."""
    gpus = list_visible_gpus()
    if len(gpus) % worker_count:  # TensorFlow needs the same number of replicas on each.
        raise InputError(
            f"{worker_count} workers cannot share {len(gpus)} GPUs equally. Start another number, "
            "or list the GPUs to use in CUDA_VISIBLE_DEVICES, which may be empty for the CPU."
        )
    gpus_per_worker = len(gpus) // worker_count
    device_lists = [
        ",".join(gpus[index * gpus_per_worker :][:gpus_per_worker]) for index in range(worker_count)
    ]
    return [{"CUDA_VISIBLE_DEVICES": devices} if devices else {} for devices in device_lists]


def _find_free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in sockets]


def start_process(
    command: Sequence[str], env: dict[str, str], index: int = 0, process_count: int = 1
) -> subprocess.Popen[bytes]:
    """Starts process `index`, pinned to its partition of the cores. It exits with its parent."""

    def configure_child() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            cores = sorted(os.sched_getaffinity(0))
            if len(cores) >= process_count:
                cores_per_process = len(cores) // process_count
                os.sched_setaffinity(0, cores[index * cores_per_process :][:cores_per_process])

    return subprocess.Popen(
        command,
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL if index else None,
        stderr=subprocess.PIPE if index else None,
        preexec_fn=configure_child,
        start_new_session=True,  # So that Ctrl-C arrives once, through the launcher.
    )


def start_workers(
    command: Sequence[str], worker_environments: list[dict[str, str]]
) -> list[subprocess.Popen[bytes]]:
    cluster = {"worker": _find_free_addresses(len(worker_environments))}
    workers = []
    for index, environment in enumerate(worker_environments):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        env = environment | {
            "TF_CONFIG": config,
            "TFGA_LOCAL_WORKERS": str(len(worker_environments)),
        }
        workers.append(start_process(command, env, index, len(worker_environments)))
    return workers


def _forward_stderr(index: int, stream: IO[bytes]) -> None:
    for line in stream:
        print(
            f"[worker {index}] {line.decode(errors='replace')}", end="", file=sys.stderr, flush=True
        )


def supervise_workers(workers: list[subprocess.Popen[bytes]], signals: list[int]) -> int:
    """Returns the exit status of `workers`. Terminates them once `signals` is not empty."""
    stderr_threads = [
        threading.Thread(target=_forward_stderr, args=(index, worker.stderr), daemon=True)
        for index, worker in enumerate(workers)
        if worker.stderr
    ]
    for thread in stderr_threads:
        thread.start()
    status, is_signal_forwarded, deadline = 0, False, float("inf")
    try:
        while time.monotonic() < deadline:
            exit_codes = [worker.poll() for worker in workers]
            for index, exit_code in enumerate(exit_codes):
                # The worker had not installed a SIGTERM handler.
                if is_signal_forwarded and exit_code == -signal.SIGTERM:
                    exit_code = INTERRUPTED
                if exit_code and not status:
                    status = exit_code if exit_code > 0 else FAILED
                    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
                    if exit_code < 0:
                        print(f"Worker {index} was killed by signal {-exit_code}.", file=sys.stderr)
            if None not in exit_codes:
                return status
            if signals and not is_signal_forwarded:
                is_signal_forwarded = True
                for worker in workers:
                    worker.terminate()
            time.sleep(0.05)
        return status or FAILED
    finally:
        for worker in workers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        for thread in stderr_threads:
            thread.join(timeout=1)
