"""A shorter way through the two commonest requests, whose layers cost more than a small op.

It checks nothing and reports nothing: what it cannot finish goes to the request's handler.
"""

from typing import Any

from bridge.runtime import transfer
from bridge.runtime.buffers import Buffers
from bridge.wire import Channel

_PLAIN_RUN = frozenset({"executable", "inputs", "out", "count"})


def serve(buffers: Buffers, channel: Channel) -> Any:
    """Serve plain calls, and reads of small results that are ready. Return any other head."""
    array = buffers.arrays.__getitem__
    while True:
        head = channel.receive()
        try:
            op, id_, fields = head
            if op == "run" and id_ == 0 and fields.keys() == _PLAIN_RUN:
                executable = buffers.executables[fields["executable"]]
                if executable.donate or executable.has_hooks or executable.launcher:
                    return head
                results = enumerate(executable.call(*map(array, fields["inputs"])), fields["out"])
                buffers.arrays.update(results)
            elif op == "read" and id_:
                data = transfer.peek(array(fields["id"]), fields["limit"])
                if data is None:
                    return head
                channel.send([id_, "ok", None], [data])
            else:
                return head
        except Exception:
            return head
