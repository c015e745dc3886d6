"""Tunes the allocator and the garbage collector for a process that frees in batches."""

import ctypes
import gc
import os
import platform
import threading

from bridge.runtime.settings import is_tuned

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8

_LARGEST_REUSED = 32 << 20
_KEPT = 64 << 20
_SHRINKS_ITS_ARENA = 128 << 10
"""glibc considers shrinking an arena only when a block of this size is freed there."""

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def tune() -> None:
    if not is_tuned():
        return
    # Each batch of new tensors would trigger several collections, which find no cycles.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # What has been imported stays for good, and each full collection would walk it again.
    gc.freeze()
    # glibc would unmap each freed batch, and the next one would pay for page faults again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        _keep(_KEPT)
        mallopt(_M_ARENA_MAX, _arenas())


def trim() -> None:
    """Return the heap's free pages to the system. glibc by itself returns only those at its end."""
    if platform.libc_ver()[0] != "glibc":
        return
    if is_tuned():
        # `malloc_trim` leaves what is kept at the end of every arena but the first. New threads
        # take the arenas in turn.
        _keep(0)
        for _ in range(_arenas()):
            visitor = threading.Thread(target=bytearray, args=[_SHRINKS_ITS_ARENA])
            visitor.start()
            visitor.join()
        _keep(_KEPT)
    ctypes.CDLL(None).malloc_trim(0)


def _keep(size: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2 * size)
    mallopt(_M_TOP_PAD, size)


def _arenas() -> int:
    """Each keeps the most that it ever held. With the default of eight for each core, resident
    memory creeps up as large tensors pass through one thread's arena after another.
    """
    return max(2, len(os.sched_getaffinity(0)) // 2)
