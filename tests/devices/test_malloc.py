"""glibc keeps freed pages during calls into XLA, and only then."""

import platform

import pytest

from tfga.devices.cpu import malloc

SCRIPT = """
import ctypes, psutil, runpy, sys
retain_free_pages = runpy.run_path(sys.argv[1])["retain_free_pages"]
libc, size = ctypes.CDLL(None), 48 << 20
libc.malloc.restype = ctypes.c_void_p

def is_block_retained():
    ctypes.memset(block := ctypes.c_void_p(libc.malloc(size)), 1, size)
    used_bytes = psutil.Process().memory_info().rss
    libc.free(block)
    is_retained = psutil.Process().memory_info().rss > used_bytes - size // 2
    libc.malloc_trim(0)
    return is_retained

with retain_free_pages():
    print(is_block_retained())
size *= 4  # More than the free heap that is left.
print(is_block_retained())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("environment", "expected"), [({}, "True"), ({"MALLOC_TOP_PAD_": "4096"}, "False")]
)
def test_pages_are_retained_inside_the_context_unless_malloc_is_configured(
    network, environment, expected
):
    process = network.start("-c", SCRIPT, malloc.__file__, **environment)
    assert process.wait_for_exit().split() == [expected, "False"]
