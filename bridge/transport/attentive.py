"""A reader that stays awake between requests that come in quick succession."""

import io
import os
import select
from time import perf_counter
from typing import Any

_AWAKE_SECONDS = 200e-6


class AttentiveReader(io.RawIOBase):
    """Polls for a moment before it sleeps, if the last wait was as short as that.

    Waking a process costs more than a small op. The poll yields to any thread that has work.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)
        self._expecting = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        deadline = perf_counter() + _AWAKE_SECONDS
        if self._expecting:
            while not self._poller.poll(0) and perf_counter() < deadline:
                os.sched_yield()
        size = os.readv(self._descriptor, [buffer])
        self._expecting = perf_counter() < deadline
        return size
