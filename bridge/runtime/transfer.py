"""Moves tensors between host memory and devices, and between layouts, mostly without compiling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding
from numpy.typing import NDArray

from bridge import compat
from bridge.lower import uneven
from bridge.runtime import callbacks, compile_count, download, twins
from bridge.runtime.group import mirror
from bridge.runtime.platform import Platform
from bridge.target import Quirk

Host = NDArray[Any]

_ALIGNMENT = 64
_SMALL = 4096

_aval = functools.lru_cache(1024)(jax.core.ShapedArray)


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Host:
    """A fresh array. A large one is aligned, so that a CPU device adopts it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _SMALL:
        return np.empty(shape, dtype)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def as_bytes(array: Host) -> memoryview:
    return array.ravel().view(np.uint8).data


def put(array: Host, sharding: Sharding) -> jax.Array:
    """Give each device its piece. The devices may keep `array`, so it must not change again."""
    if not array.ndim:
        return scalar(array.tobytes(), array.dtype, sharding)
    return _put(twins.shared(array), sharding)


@functools.lru_cache(1024)
def scalar(data: bytes, dtype: np.dtype[Any], sharding: Sharding) -> jax.Array:
    """Eager code uploads the same few numbers over and over. They are shared, so never donated."""
    return _put(np.frombuffer(data, dtype).reshape(()), sharding)


def _put(array: Host, sharding: Sharding) -> jax.Array:
    if not isinstance(sharding, NamedSharding):
        return compat.put_on_one_device(_aval(array.shape, array.dtype), array, sharding)
    return uneven.make_array(array.shape, sharding, array.__getitem__, array.dtype)


def is_ready(array: jax.Array) -> bool:
    ready: bool = array.is_ready()  # type: ignore[attr-defined]
    return ready


def read(array: jax.Array, limit: int | None = None, over_bus: bool = True) -> Host:
    """The first `limit` elements, flat, once they are computed. May be a view of device memory."""
    box = download.leading_box(array.shape, limit)
    if array.is_fully_replicated:
        whole = array if array.sharding.num_devices == 1 else array.addressable_data(0)
        return download.piece(whole, box, over_bus).reshape(-1)[:limit]
    # `np.asarray` would leave a second copy of the whole tensor on the array.
    gathered = allocate(box, array.dtype)
    for shard in uneven.stored(array).addressable_shards:
        # The box ends before any padding.
        target = gathered[shard.index]
        if shard.replica_id == 0 and target.size:
            target[...] = download.piece(shard.data, target.shape, over_bus)
    return gathered.reshape(-1)[:limit]


def host_copy(array: jax.Array, shape: tuple[int, ...], over_bus: bool = True) -> Host:
    """The array's elements in fresh host memory, in another shape of the same size."""
    if not array.is_fully_replicated:
        return read(array, None, over_bus).reshape(shape)
    copy = allocate(shape, array.dtype)
    copy[...] = read(array, None, over_bus).reshape(shape)
    return copy


def move(platform: Platform, array: jax.Array, sharding: Sharding) -> jax.Array:
    """A copy in another layout. It shares no memory with `array`, so either can be donated."""
    source = array.sharding
    same_devices = isinstance(source, NamedSharding) and _devices(source) == _devices(sharding)
    if isinstance(sharding, NamedSharding) and same_devices and not callbacks.in_hook():
        return platform.launcher.launch(_reshard(sharding), [array], sharding.device_set)[0]
    if jax.process_count() > 1:
        array = mirror.mirrored(platform, array)
    if (
        len(array.sharding.device_set) == len(sharding.device_set) == 1
        and sharding.is_fully_addressable
    ):
        moved: jax.Array = jax.device_put(array, sharding, may_alias=False)
        return moved
    over_bus = platform.target.has(Quirk.SEPARATE_MEMORY)
    divides = uneven.padded_shape(array.shape, sharding) == array.shape
    if over_bus and sharding.is_fully_addressable and divides:
        # Between two meshes, no one device need have room for the whole tensor.
        if array.is_fully_replicated:
            return _scatter(array.addressable_data(0), sharding)
        if sharding.is_fully_replicated:
            return _scatter(_gather(array, _devices(sharding)[0]), sharding)
    return put(host_copy(array, array.shape, over_bus), sharding)


def _scatter(whole: jax.Array, sharding: Sharding) -> jax.Array:
    """Cut an array up on its device, and copy the pieces straight to theirs."""
    blocks = sharding.devices_indices_map(whole.shape)
    shape = sharding.shard_shape(whole.shape)

    @functools.cache
    def block(start: tuple[int, ...]) -> jax.Array:
        return whole if shape == whole.shape else _block(whole, start, shape)

    starts = [tuple(axis.start or 0 for axis in blocks[device]) for device in _devices(sharding)]
    return assemble(list(map(block, starts)), whole.shape, sharding)


def _gather(array: jax.Array, device: jax.Device) -> jax.Array:
    """Copy each block straight to `device`, and join them there."""
    home = make_single_device_sharding(device)
    whole = jax.numpy.zeros(array.shape, array.dtype, device=home)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            start = tuple(axis.start or 0 for axis in shard.index)
            whole = _with_block(whole, jax.device_put(shard.data, home), start)
    return whole


_block = jax.jit(jax.lax.dynamic_slice, static_argnums=2)
_with_block = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


def reshape(platform: Platform, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Reshape on one device. Through the host where that needs no wait, to save a compile."""
    if platform.target.has(Quirk.SEPARATE_MEMORY):
        return _reshape(array, shape)  # type: ignore[no-any-return]
    if is_ready(array):
        return put(host_copy(array, shape, over_bus=False), array.sharding)
    # Whether this compiles is a matter of timing, which the count of compiles should not be.
    with compile_count.counting_in(None):
        return _reshape(array, shape)  # type: ignore[no-any-return]


def split(platform: Platform, array: jax.Array) -> list[jax.Array]:
    """A copy of each device's piece, on that device, in mesh order. Empty ones are left out."""
    blocks = uneven.block_indices(array.shape, array.sharding)
    holders = [d for d in _devices(array.sharding) if all(uneven.extent(blocks[d]))]
    if jax.process_count() > 1:
        whole = np.asarray(mirror.mirrored(platform, array))
        return [
            put(np.array(whole[blocks[device]]), platform.sharding(platform.devices.index(device)))
            for device in holders
        ]
    pieces = {shard.device: shard.data for shard in array.addressable_shards}
    return [
        jax.device_put(pieces[device], make_single_device_sharding(device), may_alias=False)
        for device in holders
    ]


def assemble(pieces: Sequence[jax.Array], shape: tuple[int, ...], sharding: Sharding) -> jax.Array:
    """One tensor from a copy of each device's piece, given in mesh order."""
    placed = [
        jax.device_put(piece, make_single_device_sharding(device), may_alias=False)
        for piece, device in zip(pieces, _devices(sharding), strict=True)
        if device in sharding.addressable_devices
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed, dtype=pieces[0].dtype)


def _devices(sharding: Sharding) -> list[jax.Device]:
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
        return list(sharding.mesh.devices.flat)
    return list(sharding.device_set)


@functools.partial(jax.jit, static_argnums=1)
def _reshape(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.numpy.copy(array.reshape(shape))


@functools.lru_cache(256)
def _reshard(sharding: NamedSharding) -> Callable[..., list[jax.Array]]:
    def reshard(array: jax.Array) -> list[jax.Array]:
        copy = jax.numpy.copy(uneven.without_padding(array, None))
        return [uneven.with_padding(copy, sharding), jax.lax.full((), 0, np.uint8)]

    return jax.jit(reshard, out_shardings=[sharding, NamedSharding(sharding.mesh, PartitionSpec())])
