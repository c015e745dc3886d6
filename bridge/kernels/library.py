"""Makes a kernel known to XLA when a program first needs it. Only then is LLVM imported."""

import ctypes
import functools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax
import numpy as np

from bridge.kernels import names
from bridge.kernels.cores import cores
from bridge.kernels.sources import Source
from bridge.kernels.views import Operand, flattened

if TYPE_CHECKING:
    from bridge.kernels.objects import Cache

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Settings:
    cache: "Cache | None" = None
    spin: bool = True


@dataclass(slots=True)
class _Sequence:
    token: jax.Array | None = None
    calls: Counter[object] = field(default_factory=Counter)


_PLAIN_CALLS = 3
"""JAX traces and lowers a jitted function only once, which pays for more equal calls than these."""

_settings = _Settings()
_lock = threading.Lock()
_compiler = futures.ThreadPoolExecutor(1, "kernel_compiler")
_registered: dict[str, futures.Future[None]] = {}
_in_background = ContextVar("in_background", default=False)
_sequence: ContextVar[_Sequence] = ContextVar("sequence")


def configure(cache: "Cache | None", *, spin: bool) -> None:
    """Where machine code is kept between processes, and whether idle helpers spin-wait."""
    _settings.cache, _settings.spin = cache, spin


def require(name: str) -> None:
    """A program that calls this kernel can be compiled or loaded once this returns."""
    with _lock:
        registration = _registered.get(name)
        if registration is None or (registration.done() and registration.exception()):
            registration = _registered[name] = _compiler.submit(_register, name)
    if not _in_background.get():
        registration.result()


@contextmanager
def in_background() -> Iterator[None]:
    """In here `require` returns at once, and `wait` must come before XLA looks for the kernels."""
    outer = _in_background.set(True)
    try:
        yield
    finally:
        _in_background.reset(outer)


def wait(module: bytes) -> None:
    """For the kernels that this serialized module names. XLA refuses it if one has failed."""
    with _lock:
        pending = [(name, each) for name, each in _registered.items() if not each.done()]
    registrations = [each for name, each in pending if name.encode() in module]
    futures.wait(registrations)


def _register(name: str) -> None:
    try:
        from bridge.kernels import objects

        _start_pool()
        for function in objects.called_by(name):
            _share(function)
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(_load(name)(name)))
        jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    except Exception:
        log.exception("cannot compile the kernel %s", name)
        raise


def call(
    name: str, shapes: Sequence[tuple[int, ...]], sizes: Sequence[int], *operands: Operand | None
) -> list[jax.Array]:
    """A kernel's results, which are f32. None is an operand that it will not read."""
    require(name)
    (buffers, sources), sequence = flattened(operands), _sequence.get(_Sequence())
    kind = name, (*shapes, (1,)), tuple(map(int, sizes)), sources
    sequence.calls[kind] += 1
    call = _caller(*kind, jitted=sequence.calls[kind] > _PLAIN_CALLS)
    token = buffers[0] if sequence.token is None else sequence.token
    *results, sequence.token = call(*buffers, token)
    return results


def addresses(*arrays: jax.Array) -> jax.Array:
    """Where they are in memory, in u64. They must be arguments of the program, and not donated."""
    require(names.ADDRESSES)
    table = jax.ShapeDtypeStruct((len(arrays),), np.uint64)
    return jax.ffi.ffi_call(names.ADDRESSES, table)(*arrays)


@contextmanager
def in_sequence() -> Iterator[None]:
    """The kernels that are called in here, within one of JAX's traces, run one after another.

    Each uses every core, so XLA would lose by starting two at once. Each therefore takes a scalar
    from the one before, and ignores it.
    """
    outer = _sequence.set(_Sequence())
    try:
        yield
    finally:
        _sequence.reset(outer)


@functools.lru_cache(1024)
def _caller(
    name: str,
    shapes: tuple[tuple[int, ...], ...],
    sizes: tuple[int, ...],
    sources: tuple[Source, ...],
    *,
    jitted: bool,
) -> Callable[..., Sequence[jax.Array]]:
    call = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes])
    tables = {"sizes": np.array(sizes, np.int64), "sources": np.array(sources, np.int64).ravel()}

    def kernel(*buffers: jax.Array) -> Sequence[jax.Array]:
        return call(*buffers, **tables)

    return jax.jit(kernel) if jitted else kernel


@functools.cache
def _start_pool() -> None:
    from bridge.kernels import machine, pool

    address_of = _load(names.POOL)
    machine.export(pool.RUN, address_of(pool.RUN))
    pool.start(address_of, cores() - 1, _settings.spin)


@functools.cache
def _share(function: str) -> None:
    from bridge.kernels import machine

    machine.export(function, _load(function)(function))


def _load(name: str) -> Callable[[str], int]:
    from bridge.kernels import machine, objects

    return machine.load_object(objects.machine_code(name, _settings.cache))
