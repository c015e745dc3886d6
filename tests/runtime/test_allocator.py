"""Freed memory returns to the system when it is trimmed."""

import platform
import subprocess
import sys

import pytest

FREES_IN_A_THREAD = """
import pathlib, resource, threading
from bridge.runtime import allocator

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

allocator.tune()
before = resident()
worker = threading.Thread(target=lambda: b"x" * (30 << 20))
worker.start()
worker.join()
kept = resident()
allocator.trim()
print((kept - before) >> 20, (resident() - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc's allocator")
def test_trimming_reaches_what_another_thread_freed():
    output = subprocess.check_output([sys.executable, "-c", FREES_IN_A_THREAD])
    kept, left = map(int, output.split())
    assert kept >= 28
    assert left < 8
