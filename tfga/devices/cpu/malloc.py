"""When glibc's `malloc` returns freed pages to the kernel. Other allocators are left alone."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# The parameters of `mallopt`, from malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4
_HEAP_BYTES = 64 << 20  # A thread's heaps have this size. A larger block is always mapped.
_RETAINING = {_TOP_PAD: _HEAP_BYTES, _MMAP_MAX: 0}
# Any `mallopt` stops the two thresholds from adapting, so they get the values they would end at.
_DEFAULTS = {
    _TOP_PAD: 128 << 10,
    _MMAP_MAX: 65536,
    _MMAP_THRESHOLD: _HEAP_BYTES // 2,
    _TRIM_THRESHOLD: _HEAP_BYTES,
}
_ENVIRONMENT_VARIABLES = (
    "GLIBC_TUNABLES",
    "MALLOC_MMAP_MAX_",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TOP_PAD_",
    "MALLOC_TRIM_THRESHOLD_",
)


def release_free_pages() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextlib.contextmanager
def retain_free_pages() -> Iterator[None]:
    """Lets each thread keep a free heap, whose pages its next allocation need not fault in."""
    # glibc cannot report its parameters, so those of the user could not be restored.
    if not _GLIBC or any(name in os.environ for name in _ENVIRONMENT_VARIABLES):
        yield
        return
    for parameter in _RETAINING.items():
        _GLIBC.mallopt(*parameter)
    try:
        yield
    finally:
        for parameter in _DEFAULTS.items():
            _GLIBC.mallopt(*parameter)
