"""One client's requests, on any transport.

Requests on the main channel are taken up in order, and most get no reply: a failure poisons the
handles that the request was to make. What would hold that channel up (large transfers, compiles,
calls with hooks) comes on side channels, each with a thread of its own and one request at a time.

Where a launch can block, as on a GPU, the main channel's thread hands launches to a work queue,
along with the requests that depend on them. Requests that share no handle or device then overlap.
A launch that cannot block skips the queue, if nothing else is in progress.
"""

import contextlib
import io
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

import bridge
from bridge import wire
from bridge.errors import BridgeError, Reason
from bridge.fields import Fields
from bridge.requests import HANDLERS, Client, Later, Reply, Request, access, express
from bridge.runtime import callbacks, compile_count
from bridge.runtime.device_faults import lasting_fault
from bridge.runtime.work_queue import Access, WorkQueue
from bridge.target import Quirk
from bridge.wire import Bytes, Channel, Closed, receive_request, send_error

log = logging.getLogger(__name__)

WAITING_REPLIES = 65_536
"""How many of one client's replies may be waiting for a device."""

Guard = Callable[[Fields], contextlib.AbstractContextManager[object]]
"""Surrounds each request on a side channel."""

_WAITING_THREADS = 64


class Session:
    """A connection that presents `key` joins it as a side channel."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.key = secrets.token_hex(16)
        self._waiters = ThreadPoolExecutor(_WAITING_THREADS, "waiter")
        self.busy: set[Fields] = set()
        """The requests that are being answered off the main channel's thread."""
        client.others_wait = lambda: len(self.busy) > 1
        # The hosts of a group must launch in one order, so there everything stays on one thread.
        queues = client.platform.target.has(Quirk.BLOCKING_LAUNCHES) and jax.process_count() == 1
        self._queue = WorkQueue() if queues else None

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
                    head = express.serve(self.client, channel, launches=self._queue is None)
                    self._serve_in_order(channel, *wire.parse_request(head))
        finally:
            if self._queue:
                self._queue.close()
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
                        self._serve_side_request(channel, op, id_, fields)
                finally:
                    self.busy.discard(fields)

    def _serve_in_order(self, channel: Channel, op: str, id_: int, fields: Fields) -> None:
        if self._queue and op == "run" and self._can_launch_here(fields):
            # A hook that starts meanwhile must see that this waits for it.
            self.busy.add(launching := Fields({}, op))
            try:
                self._serve_now(channel, channel, op, id_, fields)
            finally:
                self.busy.discard(launching)
        elif not (self._queue and self._enqueue(self._queue, channel, op, id_, fields)):
            self._serve_now(channel, channel, op, id_, fields)

    def _can_launch_here(self, fields: Fields) -> bool:
        """The queue would cost a short program more than its launch does."""
        executable = access.executable_of(fields, self.client.buffers)
        return bool(executable and executable.only_enqueues) and not (self.busy or "wait" in fields)

    def _enqueue(
        self, queue: WorkQueue, channel: Channel, op: str, id_: int, fields: Fields
    ) -> bool:
        """Hand a request to the queue, unless it can be served at once."""
        buffers = self.client.buffers
        used = access.with_devices(access.handles_used(op, fields, buffers), op, fields, buffers)
        if op not in access.LAUNCHING and not queue.is_blocked(used):
            return False
        if op == "free":
            # The other tensors need not wait for those that a queued request uses.
            held = {i for i in fields.each("ids", int) if queue.is_blocked(Access(writes=[i]))}
            buffers.free([i for i in fields.each("ids", int) if i not in held])
            used = Access(writes=held)
        size = channel.unread
        payload = Channel(io.BytesIO(channel.read(size)), len)
        payload.unread = size
        self.busy.add(queued := Fields({}, op))

        def work() -> None:
            with contextlib.suppress(Closed):
                self._serve_now(channel, payload, op, id_, fields)
            self.busy.discard(queued)

        queue.wait_for_room()
        queue.submit(used, work)
        return True

    def _serve_now(
        self, channel: Channel, payload: Channel, op: str, id_: int, fields: Fields
    ) -> None:
        try:
            reply = _dispatch(op, Request(self.client, fields, payload, _cannot_ask))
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

    def _serve_side_request(self, channel: Channel, op: str, id_: int, fields: Fields) -> None:
        def ask(value: object, payload: Sequence[Bytes]) -> Fields:
            # A hook's own Nx calls arrive here, so they overtake the main channel.
            channel.send([id_, "callback", value], payload)
            while (request := receive_request(channel))[0] != "resume":
                self._serve_side_request(channel, *request)
            return request[2]

        try:
            with self.client.buffers.making(access.outputs(fields)):
                _refuse_device_work(op)
                if self._queue and self._follow_queue(self._queue, op, fields):
                    reply = None
                else:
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
            self.client.buffers.free(access.outputs(fields))
            raise

    def _follow_queue(self, queue: WorkQueue, op: str, fields: Fields) -> bool:
        """Let queued requests use a side request's handles first. True if it was queued itself."""
        used = access.handles_used(op, fields, self.client.buffers)
        if op == "free" and queue.is_blocked(used):
            # A hook may not wait for a launch, which may be waiting for the hook's program.
            queue.submit(used, lambda: self.client.buffers.free(fields.each("ids", int)))
            return True
        queue.wait(used)
        return False

    def _fail(self, channel: Channel, id_: int, fields: Fields, cause: Exception) -> None:
        ran = isinstance(cause, jax.errors.JaxRuntimeError)
        error = BridgeError.of(cause, Reason.EXECUTION if ran else Reason.INTERNAL)
        # Only XLA's own words count, since other messages may quote a client's.
        from_xla = ran or isinstance(cause.__cause__, jax.errors.JaxRuntimeError)
        if from_xla and (fault := lasting_fault(error.message)):
            self.client.platform.give_up(f"the device failed for good with {fault}")
        if error.reason is Reason.INTERNAL:
            log.error("a request failed", exc_info=cause)
        if error.reason is Reason.OUT_OF_MEMORY:
            error = self.client.buffers.explain(error)
        if id_:
            send_error(channel, id_, error)
        else:
            self.client.buffers.failures.update(dict.fromkeys(access.outputs(fields), error))


def _dispatch(op: str, request: Request) -> Reply | Later | None:
    handler = HANDLERS.get(op)
    if handler is None:
        raise BridgeError(Reason.BAD_REQUEST, f"unknown request {op!r}: upgrade the sidecar")
    with compile_count.counting_in(request.client.compiles):
        return handler(request)


def _send_reply(channel: Channel, id_: int, reply: Reply | None) -> None:
    reply = reply or Reply()
    channel.send([id_, "ok", reply.value], reply.payload)


def _refuse_device_work(op: str) -> None:
    """PJRT would fail with an obscure message, or wait for ever for the device."""
    if callbacks.is_host_only() and op not in ("free", "stats", "arrange"):
        raise BridgeError(
            Reason.UNSUPPORTED,
            "a program with a runtime_call or a lazy transfer keeps its accelerator while it calls "
            "back, so its callbacks cannot use that client: pass them the tensors that they need, "
            "or copy those with Nx.backend_copy/1 first, and compute on another backend or client",
        )


def _cannot_ask(value: object, payload: Sequence[Bytes]) -> Fields:
    raise BridgeError(Reason.BAD_REQUEST, "a program with hooks must be run on a side channel")
