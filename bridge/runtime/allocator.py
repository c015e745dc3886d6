"""Tunes the allocator and the garbage collector for a process that frees in batches."""

import ctypes
import gc
import math
import os
import platform
import threading
import time

from bridge.runtime.settings import is_tuned

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8

_LARGEST_REUSED = 32 << 20
_KEPT = 64 << 20
_SHRINKS_ITS_ARENA = 128 << 10
"""glibc considers shrinking an arena only when a block of this size is freed there."""

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
"""More than the passes make of a model with a few thousand nodes."""

_LEAST_GROWTH = 32 << 20
_GROWING_SECONDS, _PAUSE_SECONDS = 1.0, 0.03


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


class Settler:
    """Trims in the pauses between frees while tensors pile up, as they do when a model loads.

    A loop that holds no more than it did before keeps its freed memory, to use it again.
    """

    def __init__(self) -> None:
        self._highest = 0
        self._grew_at = self._freed_at = -math.inf
        self._waiting = threading.Lock()

    def note_free(self, held: int) -> None:
        """`held` is the bytes of the tensors that are left."""
        self._freed_at = now = time.monotonic()
        if held > self._highest + max(_LEAST_GROWTH, self._highest // 8):
            self._highest, self._grew_at = held, now
        if now < self._grew_at + _GROWING_SECONDS and self._waiting.acquire(blocking=False):
            threading.Thread(target=self._trim_in_pause, name="settle", daemon=True).start()

    def _trim_in_pause(self) -> None:
        while (left := self._freed_at + _PAUSE_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
        self._waiting.release()
        trim()


def _keep(size: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2 * size)
    mallopt(_M_TOP_PAD, size)


def _arenas() -> int:
    """Each keeps the most that it ever held. With the default of eight for each core, resident
    memory creeps up as large tensors pass through one thread's arena after another.
    """
    return max(2, len(os.sched_getaffinity(0)) // 2)
