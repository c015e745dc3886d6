"""The private Unix socket on which an owned sidecar takes side channels."""

import contextlib
import os
import secrets
import shutil
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Iterator

from bridge.errors import BridgeError
from bridge.fields import Fields
from bridge.runtime.device_faults import end_process
from bridge.session import Session
from bridge.wire import HELLO_BYTES, Channel, Closed, receive_request

_BUFFER_BYTES = 4 << 20
_HELLO_SECONDS = 10
_GRACE_SECONDS = 1


class SideListener:
    """Admits connections that bring the session's key."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # Linux's abstract names leave no file behind when the sidecar is killed.
        self._folder = None if sys.platform == "linux" else tempfile.mkdtemp(dir="/tmp")
        self.address = (
            f"{self._folder}/side" if self._folder else f"\0nx_bridge.{secrets.token_hex(16)}"
        )
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self.address)
        self._socket.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def remove(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> None:
        while True:
            peer, _ = self._socket.accept()
            if _is_same_user(peer):
                threading.Thread(target=self._serve, args=[peer], name="side", daemon=True).start()
            else:
                peer.close()

    def _serve(self, peer: socket.socket) -> None:
        with peer, peer.makefile("rb") as reader, contextlib.suppress(Closed, BridgeError):
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            peer.settimeout(_HELLO_SECONDS)
            channel = Channel(reader, peer.sendall)
            op, id_, fields = receive_request(channel, HELLO_BYTES)
            key = fields.get("key", str).encode()
            if op == "attach" and secrets.compare_digest(key, self._session.key.encode()):
                peer.settimeout(None)
                channel.send([id_, "ok", None])
                self._session.serve_side(channel, _exit_if_overdue)


@contextlib.contextmanager
def _exit_if_overdue(fields: Fields) -> Iterator[None]:
    """A caller enforces its own timeout, but one that died would leave the devices stuck."""
    timeout = fields.optional("timeout", int)
    if timeout is None:
        yield
        return

    why = f"a call ran past its timeout of {timeout} ms"
    timer = threading.Timer(timeout / 1000 + _GRACE_SECONDS, end_process, [why])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _is_same_user(peer: socket.socket) -> bool:
    if sys.platform != "linux":
        return True
    _, uid, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.getuid())
