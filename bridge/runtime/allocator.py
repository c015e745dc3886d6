"""Tunes the allocator and the garbage collector for a process that frees in batches."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

_LARGEST_REUSED = 32 << 20
_KEPT = 64 << 20
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def tune() -> None:
    # A batch of tensors would set the collector off several times, to find no cycle.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # glibc would return each batch to the system, and fault the next one in afresh.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT)
        mallopt(_M_TOP_PAD, _KEPT)
