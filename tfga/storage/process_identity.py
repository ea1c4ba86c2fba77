"""Recognizing a dead process of this host, whose lease needs no time to expire."""

import os
import pathlib
import socket
import sys

import psutil


def _get_pid_scope() -> str:
    """Equal for two processes only if a PID means the same process to both."""
    if sys.platform != "linux":
        return f"{socket.gethostname()} {psutil.boot_time()}"
    boot_id = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot_id} {os.readlink('/proc/self/ns/pid')}"


def get_process_identity() -> str:
    return f"{_get_pid_scope()} {os.getpid()}"


def is_known_dead(identity: str) -> bool:
    """False for any process of another host or container, and if its PID has been reused."""
    scope, _, pid = identity.rpartition(" ")
    if scope != _get_pid_scope() or not pid.isdecimal():
        return False
    return not psutil.pid_exists(int(pid))
