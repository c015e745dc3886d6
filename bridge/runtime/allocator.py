"""Keeps the C allocator from handing memory back that the next call will ask for again."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

_LARGEST_REUSED = 32 << 20
_KEPT = 64 << 20


def keep_freed_memory() -> None:
    """Frees come in batches. glibc would return each to the system, and fault it in afresh."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT)
        mallopt(_M_TOP_PAD, _KEPT)
