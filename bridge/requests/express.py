"""The fast path for the commonest requests, since the usual dispatch costs more than a small op.

It neither validates nor reports errors. A request that it cannot finish goes to the usual handler,
and a client whose peek comes back empty falls back on `read`.
"""

import contextlib
import functools
import socket
from typing import Any

import jax
import numpy as np

from bridge.ir.types import DTYPES, TensorType
from bridge.requests.table import Client
from bridge.runtime import transfer
from bridge.runtime.platform import Platform
from bridge.wire import Channel

_PLAIN_RUN = frozenset({"executable", "inputs", "out", "count"})
_PEEK_BYTES = 4096


def open_inbox(address: str) -> socket.socket:
    """Connect to the client's datagram socket. What that has no room for is dropped."""
    inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    inbox.setblocking(False)
    # A sidecar in another network namespace cannot reach it, and every peek goes unanswered.
    with contextlib.suppress(OSError):
        inbox.connect(address)
    return inbox


def serve(client: Client, channel: Channel, launches: bool = True) -> Any:
    """Serve plain calls, scalars and peeks, up to the first other head, which is returned.

    Without `launches`, calls are returned too.
    """
    store = client.buffers.store
    arrays, executables, inbox = client.buffers.arrays, client.buffers.executables, client.inbox
    while True:
        head = channel.receive()
        try:
            op, id_, fields = head
            if op == "run" and id_ == 0 and launches and fields.keys() == _PLAIN_RUN:
                executable = executables[fields["executable"]]
                if executable.donate or executable.has_hooks or executable.launcher:
                    return head
                if executable.trims:
                    return head
                args = map(arrays.__getitem__, fields["inputs"])
                store(fields["out"], executable.call(*args), executable.result_bytes)
            elif op == "put" and id_ == 0 and fields["type"][1] == []:
                dtype, sharding = _scalar_layout(
                    client.platform, fields["type"][0], fields["layout"]
                )
                if channel.unread != dtype.itemsize or type(out := fields["out"]) is not int:
                    return head
                scalar = transfer.scalar(channel.read(channel.unread), dtype, sharding)
                store(out, (scalar,), (dtype.itemsize,))
            elif op == "peek" and inbox:
                inbox.send(fields["tag"].to_bytes(8) + _contents(arrays.get(fields["id"])))
            else:
                return head
        except Exception:
            return head


@functools.lru_cache(256)
def _scalar_layout(
    platform: Platform, name: str, device: int
) -> tuple[np.dtype[Any], jax.sharding.Sharding]:
    platform.require(TensorType(DTYPES[name], ()), "the tensor")
    return DTYPES[name].storage, platform.sharding(device)


def _contents(array: jax.Array | None) -> bytes:
    """The bytes of a small tensor that is ready, and otherwise no bytes."""
    if array is None or not transfer.is_ready(array):
        return b""
    try:
        # Only the common types on one CPU device have a buffer.
        view = memoryview(array)
    except BufferError:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return transfer.read(array).tobytes() if array.nbytes <= _PEEK_BYTES else b""
        return b""
    return view.tobytes() if view.nbytes <= _PEEK_BYTES else b""
