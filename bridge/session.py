"""One client's requests, on any transport.

Requests on the main channel are taken up in order, and most get no reply: a failure poisons the
handles that the request was to make. What would hold that channel up (large transfers, compiles,
calls with hooks) comes on side channels, each with a thread of its own and one request at a time.
"""

import contextlib
import logging
import os
import secrets
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

import bridge
from bridge import limits, wire
from bridge.errors import BridgeError, Reason
from bridge.fields import Fields
from bridge.requests import HANDLERS, Client, Later, Reply, Request, express
from bridge.wire import Bytes, Channel, Closed

log = logging.getLogger(__name__)

WAITING_REPLIES = 65_536
"""How many of one client's replies may be waiting for a device."""

Guard = Callable[[Fields], contextlib.AbstractContextManager[object]]
"""Surrounds each request on a side channel."""

_WAITING_THREADS = 64
_STACK_BYTES = 64 << 20


def allow_deep_graphs() -> None:
    """Graphs nest, and JAX takes many frames for each level."""
    sys.setrecursionlimit(20_000)
    threading.stack_size(_STACK_BYTES)


def receive_request(channel: Channel, limit: int = limits.HEAD_BYTES) -> tuple[str, int, Fields]:
    """Read a head, `[op, request id, fields]`. Id 0 asks for no reply."""
    return _parse(channel.receive(limit))


def _parse(head: object) -> tuple[str, int, Fields]:
    # Not a `match`, whose class patterns cost as much as the rest of a small request.
    if type(head) is list and len(head) == 3:
        op, id_, fields = head
        if type(op) is str and type(id_) is int and type(fields) is dict:
            return op, id_, Fields(fields, op, Reason.BAD_REQUEST)
    raise Closed("a request is not [op, id, fields]")


def send_error(channel: Channel, id_: int, error: BridgeError) -> None:
    channel.send([id_, "error", {"reason": error.reason.value, "message": error.message}])


class Session:
    """`key` admits side channels to it."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.key = secrets.token_hex(16)
        self._waiters = ThreadPoolExecutor(_WAITING_THREADS, "waiter")
        self.busy: set[Fields] = set()
        """The requests that are being answered off the main channel's thread."""

    def welcome(self) -> dict[str, object]:
        """The answer to the hello."""
        return {
            "protocol": wire.VERSION,
            "version": bridge.__version__,
            "jax": jax.__version__,
            "os_pid": os.getpid(),
            "key": self.key,
            "platform": self.client.platform.name,
            "devices": self.client.platform.describe(),
        }

    def serve_main(self, channel: Channel) -> None:
        """Serve until the channel closes, then free all that the client held."""
        try:
            with contextlib.suppress(Closed):
                while True:
                    head = express.serve(self.client, channel)
                    self._serve_in_order(channel, *_parse(head))
        finally:
            self._waiters.shutdown(wait=False, cancel_futures=True)
            self.client.buffers.clear()

    def abandon(self, cut_main: Callable[[], None]) -> None:
        """The client is gone. Free what it held now: the main channel may be in an endless loop."""
        cut_main()
        self.client.buffers.clear()

    def serve_side(self, channel: Channel, guard: Guard = contextlib.nullcontext) -> None:
        with contextlib.suppress(Closed):
            while True:
                op, id_, fields = receive_request(channel)
                self.busy.add(fields)
                try:
                    with guard(fields):
                        self._serve_aside(channel, op, id_, fields)
                finally:
                    self.busy.discard(fields)

    def _serve_in_order(self, channel: Channel, op: str, id_: int, fields: Fields) -> None:
        try:
            reply = _dispatch(op, Request(self.client, fields, channel, _cannot_ask))
        except Exception as error:
            self._fail(channel, id_, fields, error)
            return
        if id_ and callable(reply):
            self._defer(channel, id_, fields, reply)
        elif id_ and not callable(reply):
            _send_reply(channel, id_, reply)

    def _defer(self, channel: Channel, id_: int, fields: Fields, later: Later) -> None:
        if len(self.busy) >= WAITING_REPLIES:
            message = f"{WAITING_REPLIES} replies are already waiting: make fewer reads at once"
            send_error(channel, id_, BridgeError(Reason.LIMIT, message))
            return
        self.busy.add(fields)
        self._waiters.submit(self._finish, channel, id_, fields, later)

    def _finish(self, channel: Channel, id_: int, fields: Fields, later: Later) -> None:
        with contextlib.suppress(Closed):
            try:
                _send_reply(channel, id_, later())
            except Exception as error:
                self._fail(channel, id_, fields, error)
        self.busy.discard(fields)

    def _serve_aside(self, channel: Channel, op: str, id_: int, fields: Fields) -> None:
        def ask(value: object, payload: Sequence[Bytes]) -> Fields:
            # A hook's own Nx calls arrive here, so they overtake the main channel.
            channel.send([id_, "callback", value], payload)
            while (request := receive_request(channel))[0] != "resume":
                self._serve_aside(channel, *request)
            return request[2]

        try:
            with self.client.buffers.making(_outputs(fields)):
                reply = _dispatch(op, Request(self.client, fields, channel, ask))
                reply = reply() if callable(reply) else reply
        except Exception as error:
            # The client reads only once it has written the whole frame.
            channel.skip()
            self._fail(channel, id_, fields, error)
            return
        try:
            _send_reply(channel, id_, reply)
        except Closed:
            self.client.buffers.free(_outputs(fields))
            raise

    def _fail(self, channel: Channel, id_: int, fields: Fields, cause: Exception) -> None:
        ran = isinstance(cause, jax.errors.JaxRuntimeError)
        error = BridgeError.of(cause, Reason.EXECUTION if ran else Reason.INTERNAL)
        if error.reason is Reason.INTERNAL:
            log.error("a request failed", exc_info=cause)
        if error.reason is Reason.OUT_OF_MEMORY:
            error = self.client.buffers.explain(error)
        if id_:
            send_error(channel, id_, error)
        else:
            self.client.buffers.failures.update(dict.fromkeys(_outputs(fields), error))


def _dispatch(op: str, request: Request) -> Reply | Later | None:
    handler = HANDLERS.get(op)
    if handler is None:
        raise BridgeError(Reason.BAD_REQUEST, f"unknown request {op!r}: upgrade the sidecar")
    return handler(request)


def _send_reply(channel: Channel, id_: int, reply: Reply | None) -> None:
    reply = reply or Reply()
    channel.send([id_, "ok", reply.value], reply.payload)


def _outputs(fields: Fields) -> range:
    try:
        first, count = fields.get("out", int), fields.get("count", int, 1)
    except BridgeError:
        return range(0)
    return range(first, first + min(count, limits.NODES))


def _cannot_ask(value: object, payload: Sequence[Bytes]) -> Fields:
    raise BridgeError(Reason.BAD_REQUEST, "a program with hooks must be run on a side channel")
