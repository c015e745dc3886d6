"""Requests that make, move, read and free tensors."""

import math

import jax
import numpy as np

from bridge import compat
from bridge.errors import BridgeError, Reason
from bridge.ir.sharding import Sharding, decode_layout
from bridge.ir.types import TensorType
from bridge.requests.table import Later, Reply, Request, handles
from bridge.runtime import allocator, download, transfer, warm_up
from bridge.target import Quirk
from bridge.wire import Channel

_settler = allocator.Settler()


def receive(channel: Channel, type_: TensorType) -> transfer.Host:
    """Read one tensor of the payload into fresh memory."""
    channel.require(type_.nbytes)
    array = transfer.allocate(type_.shape, type_.dtype.storage)
    channel.read_into(transfer.as_bytes(array))
    return array


def requested_sharding(request: Request, shape: tuple[int, ...]) -> jax.sharding.Sharding:
    layout = request.fields.decode("layout", decode_layout)
    if isinstance(layout, Sharding):
        layout.mesh.local_shape(shape, layout.spec, "the tensor")
    return request.client.platform.sharding(layout)


def _source(request: Request) -> jax.Array:
    return request.client.buffers.array(request.fields.get("id", int))


def _store(request: Request, *arrays: jax.Array) -> None:
    warm_up.anticipate(request.client.platform, arrays)
    request.client.buffers.store(request.fields.get("out", int), arrays)


@handles("put")
def _put(request: Request) -> Later:
    type_ = request.fields.decode("type", TensorType.decode)
    sharding = requested_sharding(request, type_.shape)
    request.client.platform.require(type_, "the tensor")
    array = transfer.put(receive(request.channel, type_), sharding)
    _store(request, array)

    def placed() -> Reply:
        # An accelerator may report that it is out of memory only through the array.
        array.block_until_ready()
        return Reply()

    return placed


@handles("create")
def _create(request: Request) -> None:
    """Fill a tensor on the host, which is far cheaper than compiling a program to do it."""
    type_ = request.fields.decode("type", TensorType.decode)
    sharding, shape = requested_sharding(request, type_.shape), type_.shape
    request.client.platform.require(type_, "the tensor")
    array = transfer.allocate(shape, type_.dtype.storage)
    match request.fields.get("kind", str):
        case "constant":
            array[...] = receive(request.channel, TensorType(type_.dtype, ()))
        case "eye":
            array[...] = np.eye(*shape[-2:], dtype=np.uint8)
        case "iota" if "axis" in request.fields:
            axis = request.fields.get("axis", int)
            array[...] = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
        case "iota":
            array[...] = np.arange(type_.size).reshape(shape)
        case kind:
            raise BridgeError(Reason.BAD_REQUEST, f"cannot create a tensor of kind {kind!r}")
    _store(request, transfer.put(array, sharding))


@handles("reshape")
def _reshape(request: Request) -> None:
    array, shape = _source(request), request.fields.each("shape", int)
    if math.prod(shape) != array.size or len(array.sharding.device_set) > 1:
        raise BridgeError(Reason.BAD_REQUEST, f"cannot reshape this {array.shape} to {shape}")
    _store(request, transfer.reshape(request.client.platform, array, shape))


@handles("move")
def _move(request: Request) -> None:
    array = _source(request)
    _store(
        request,
        transfer.move(request.client.platform, array, requested_sharding(request, array.shape)),
    )


@handles("split")
def _split(request: Request) -> None:
    _store(request, *transfer.split(request.client.platform, _source(request)))


@handles("assemble")
def _assemble(request: Request) -> None:
    pieces = [request.client.buffers.array(id_) for id_ in request.fields.each("ids", int)]
    shape = request.fields.each("shape", int)
    _store(request, transfer.assemble(pieces, shape, requested_sharding(request, shape)))


@handles("read")
def _read(request: Request) -> Reply | Later:
    array, limit = _source(request), request.fields.optional("limit", int)

    over_bus = request.client.platform.target.has(Quirk.SEPARATE_MEMORY)

    def reply() -> Reply:
        return Reply(payload=[transfer.as_bytes(transfer.read(array, limit, over_bus))])

    # Slicing a large tensor on its device waits for the programs that are running there.
    slow = over_bus and array.nbytes > download.WHOLE_BYTES
    return reply() if transfer.is_ready(array) and not slow else reply


@handles("await")
def _await(request: Request) -> Reply | Later:
    """Also a barrier: its reply shows that every earlier request has been taken up."""
    arrays = [request.client.buffers.array(id_) for id_ in request.fields.each("ids", int)]

    def reply() -> Reply:
        for array in arrays:
            array.block_until_ready()
        return Reply()

    return reply() if all(map(transfer.is_ready, arrays)) else reply


@handles("free")
def _free(request: Request) -> None:
    request.client.buffers.free(request.fields.each("ids", int))
    compat.release_host_memory()
    _settler.note_free(request.client.buffers.bytes)
