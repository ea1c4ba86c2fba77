"""Real processes, in a network namespace that has only loopback."""

import json
import os
import pathlib
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).parent.parent


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} seconds."
        time.sleep(0.02)


class Process(subprocess.Popen):
    def __init__(self, command, log_path, cwd, env):
        self.log_path = log_path
        with log_path.open("w") as output:
            super().__init__(
                command, stdout=output, stderr=output, stdin=subprocess.DEVNULL, cwd=cwd, env=env
            )

    @property
    def output(self):
        return self.log_path.read_text()

    def wait_for_exit(self, expected_status=0, timeout_seconds=240):
        assert self.wait(timeout_seconds) == expected_status, self.output[-6000:]
        return self.output


class Network:
    """Starts Python processes that can reach only each other, and kills them on exit."""

    def __init__(self, directory):
        self.directory, self.processes = directory, []

    def __enter__(self):
        script = "ip link set lo up && echo ready && exec cat"
        self.namespace_process = subprocess.Popen(
            ["unshare", "-rn", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.namespace_process.stdout.readline() == b"ready\n"
        return self

    def __exit__(self, *_):
        for process in [*self.processes, self.namespace_process]:
            process.kill()
            process.communicate()

    def start(self, *args, cwd=None, program=sys.executable, **environment):
        nsenter_command = [
            "nsenter",
            "-t",
            str(self.namespace_process.pid),
            "-U",
            "-n",
            "--preserve-credentials",
        ]
        log_path = self.directory / f"process-{len(self.processes)}.log"
        env = os.environ | {"PYTHONPATH": str(ROOT)} | environment
        if "TFGA_TEST_TOPOLOGY" not in environment:
            env.pop("TF_CPP_MIN_LOG_LEVEL", None)  # Commands must set their own log level.
        command = [*nsenter_command, program, *map(str, args)]
        self.processes.append(Process(command, log_path, cwd or self.directory, env))
        return self.processes[-1]

    def create_tf_configs(self, count):
        """A `TF_CONFIG` for each worker."""
        hosts = [f"127.0.0.1:{20000 + 10 * len(self.processes) + i}" for i in range(count)]
        tasks = [{"type": "worker", "index": index} for index in range(count)]
        return [json.dumps({"cluster": {"worker": hosts}, "task": task}) for task in tasks]

    def start_workers(self, count, *args, **options):
        return [
            self.start(*args, TF_CONFIG=config, **options)
            for config in self.create_tf_configs(count)
        ]
