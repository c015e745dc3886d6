"""Launches programs that span several devices."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence

import jax

IN_FLIGHT = 8
"""The CPU client deadlocks with a few dozen collective programs in flight (JAX 0.10.2, 0.12.1)."""


class Launcher:
    """Launches one program at a time, so that all devices see one order, and bounds those running.

    Each program's last result is a scalar that only shows when it has finished. A real result
    would not do: it may be donated, and holding it would keep its memory.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: deque[jax.Array] = deque()

    def launch(
        self, program: Callable[..., list[jax.Array]], args: Sequence[object]
    ) -> list[jax.Array]:
        with self._lock:
            if len(self._running) == IN_FLIGHT:
                # A failure is reported to whoever reads that program's results.
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    self._running.popleft().block_until_ready()
            results = program(*args)
            self._running.append(results[-1])
        return results
