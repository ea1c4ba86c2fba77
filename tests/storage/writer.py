"""Locks a directory, then writes `file` once for each line of its input, which gives the size.

python -m tests.storage.writer LOCATION [--hostname=NAME] [--flock=ERRNO|node_local] [--skew=N]
"""

import argparse
import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time

from tests.processes import ROOT

LEASE_SECONDS = 1.5


class Writer(subprocess.Popen):
    """Runs this module, with a hostname of its own. It is killed on exit from `with`."""

    def __init__(self, location, *flags):
        command = ["unshare", "-ru", sys.executable, "-m", __name__, str(location), *flags]
        super().__init__(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1, cwd=ROOT
        )

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)

    def read_status(self):
        return self.stdout.readline().strip()

    def write_file(self, size):
        print(size, file=self.stdin)
        return self.read_status()

    def suspend(self):
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def resume_and_write(self, size):
        """The request is waiting when the process resumes, so it races with the renewal thread."""
        print(size, file=self.stdin)
        self.send_signal(signal.SIGCONT)
        return self.read_status()


def import_storage():
    """Without `tfga/__init__.py`, whose import of TensorFlow takes seconds."""
    sys.modules["tfga"] = package = type(sys)("tfga")
    package.__path__ = [str(ROOT / "tfga")]
    from tfga.storage import lock, selection

    lock.LEASE_SECONDS = LEASE_SECONDS
    return selection.open_directory


def simulate_node(flags):
    """Every local file system supports `flock`, and a namespace cannot offset the wall clock."""

    def flock(*_):
        if flags.flock != "node_local":
            raise OSError(getattr(errno, flags.flock), "flock is not supported")

    if flags.flock:
        fcntl.flock = flock
    if flags.hostname:
        socket.sethostname(flags.hostname)
    get_time_ns = time.time_ns
    time.time_ns = lambda: get_time_ns() + flags.skew * 10**9
    time.time = lambda: time.time_ns() / 1e9


def main():
    signal.alarm(120)  # The tests read from this process without a timeout.
    parser = argparse.ArgumentParser()
    parser.add_argument("location")
    parser.add_argument("--hostname")
    parser.add_argument("--flock")
    parser.add_argument("--skew", type=int, default=0)
    flags = parser.parse_args()
    simulate_node(flags)
    directory = import_storage()(flags.location)
    try:
        with directory.lock.hold_lease():
            directory.remove_partial_files()
            print("locked", flush=True)
            for line in sys.stdin:
                with directory.write_atomically("file") as path, path.open("wb") as file:
                    file.truncate(int(line))
                print("written", flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)


if __name__ == "__main__":
    main()
