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
        os.set_blocking(descriptor, False)
        self._read = io.FileIO(descriptor, closefd=False).readinto
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)
        self._expecting = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        size: int | None = self._read(buffer)
        if size is not None:
            return size
        deadline = perf_counter() + _AWAKE_SECONDS
        while (size := self._read(buffer)) is None:
            if self._expecting and perf_counter() < deadline:
                os.sched_yield()
            else:
                self._poller.poll()
        self._expecting = perf_counter() < deadline
        return size
