"""Starting a candidate's processes, each of which runs `benchmark.process`, and talking to them."""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

TOOLS_DIRECTORY = pathlib.Path(__file__).parent.parent
# By candidate, the flag that names the Python which has its libraries.
PYTHON_FLAGS = {
    "keras-jax": "jax_python",
    "accelerate": "torch_python",
    "accelerate-compile": "torch_python",
    "transformers": "torch_python",
}


def get_python(name: str, flags) -> str | None:
    return getattr(flags, PYTHON_FLAGS[name]) if name in PYTHON_FLAGS else sys.executable


class Candidate:
    ports = iter(range(20000, 30000))

    def __init__(self, name: str, workload: str, steps: int, topology: str, python: str) -> None:
        addresses = [
            f"127.0.0.1:{next(self.ports)}" for _ in range(2 if topology == "workers" else 1)
        ]
        self.name, self.processes, self.log = name, [], tempfile.TemporaryFile()  # noqa: SIM115
        self.temporary_directory = tempfile.TemporaryDirectory()
        for index in range(len(addresses)):
            env = os.environ | {
                "TF_CPP_MIN_LOG_LEVEL": "3",
                "TMPDIR": self.temporary_directory.name,
                # The candidates share a GPU, all of whose memory the first would otherwise take.
                "TF_FORCE_GPU_ALLOW_GROWTH": "true",
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            }
            if name in PYTHON_FLAGS:  # They are faster if freed memory stays in the process.
                env |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
            if topology != "device":
                env["CUDA_VISIBLE_DEVICES"] = "-1"
            if topology == "workers":
                task = {"type": "worker", "index": index}
                env["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
            command = [python, "-m", "benchmark.process", name, workload, str(steps), topology]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
            self.processes.append(
                subprocess.Popen(command, cwd=TOOLS_DIRECTORY, env=env, text=True, **pipes)
            )

    def send_request(self, request: int | str) -> None:
        for process in self.processes:
            print(request, file=process.stdin, flush=True)

    def run_updates(self, updates: int) -> dict:
        self.send_request(updates)
        return self.read_response()

    def read_response(self) -> dict:
        responses = [process.stdout.readline() for process in self.processes]
        if not all(responses):
            self.log.seek(0)
            sys.exit(f"{self.log.read().decode()[-3000:]}\n{self.name} failed.")
        return max(map(json.loads, responses), key=lambda response: response.get("peak", 0))

    def stop_processes(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        self.temporary_directory.cleanup()
