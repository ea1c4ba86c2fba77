"""How much host memory there is, and how much a pass takes."""

import os
import pathlib
import threading
from collections.abc import Callable

import psutil

_CGROUP_ROOT, _OWN_CGROUPS = pathlib.Path("/sys/fs/cgroup"), pathlib.Path("/proc/self/cgroup")
_SAFETY_FACTOR = 0.8


def list_cgroup_limits(memberships: str, root: pathlib.Path) -> list[int]:
    """The memory limits of a process's cgroups and of their ancestors, which apply to it too.

    Args:
        memberships: the text of its `/proc/PID/cgroup`.
    """
    limits = []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):  # Version 1.
            mount, names = root / "memory", ["memory.limit_in_bytes"]
        else:
            mount, names = root, [] if controllers else ["memory.max", "memory.high"]
        # A container may see its own cgroup as the root, so some of these need not exist.
        group = pathlib.PurePosixPath(path.lstrip("/"))
        files = [
            mount / directory / name for directory in (group, *group.parents) for name in names
        ]
        texts = [file.read_text().strip() for file in files if file.exists()]
        limits += [int(text) for text in texts if text.isdigit()]
    return limits


class HostMemory:
    is_shared = True

    def get_used_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def get_budget_bytes(self) -> int:
        used = psutil.Process().memory_info()
        free_bytes = psutil.virtual_memory().available
        process_count = int(os.environ.get("TFGA_LOCAL_WORKERS", "1"))
        memberships = _OWN_CGROUPS.read_text() if _OWN_CGROUPS.exists() else ""
        for limit in list_cgroup_limits(memberships, _CGROUP_ROOT):
            free_bytes = min(free_bytes, limit - process_count * used.rss)
        free_bytes //= process_count
        if hasattr(psutil, "RLIMIT_AS"):
            limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
            if limit != psutil.RLIM_INFINITY:
                free_bytes = min(free_bytes, limit - used.vms)
        return used.rss + int(free_bytes * _SAFETY_FACTOR)

    def measure_peak_bytes(self, action: Callable[[], object]) -> int:
        """Samples resident memory meanwhile. The kernel's own high-water mark never decreases."""
        peak_bytes, stop = self.get_used_bytes(), threading.Event()

        def sample_until_stopped() -> None:
            nonlocal peak_bytes
            while not stop.wait(0.001):
                peak_bytes = max(peak_bytes, self.get_used_bytes())

        thread = threading.Thread(target=sample_until_stopped)
        thread.start()
        try:
            action()
        finally:
            stop.set()
            thread.join()
        return peak_bytes
