"""The request that records a profile."""

import contextlib

import jax

from bridge.requests.table import Reply, Request, handles
from bridge.runtime import profiler
from bridge.runtime.executable import Executable


@handles("profile")
def _profile(request: Request) -> Reply:
    """Records from its one callback until that is answered, so a client that leaves ends it."""
    buffers = request.client.buffers

    def work() -> list[Executable]:
        request.ask({"mirrored": True}, [])
        for array in list(buffers.arrays.values()):
            with contextlib.suppress(jax.errors.JaxRuntimeError, RuntimeError):
                array.block_until_ready()
        return list(buffers.executables.values())

    return Reply(payload=[profiler.record(work)])
