"""Makes a kernel known to XLA when a program first needs it. Only then is LLVM imported."""

import ctypes
import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from bridge.kernels.cores import cores
from bridge.kernels.views import Operand, Source, flattened

log = logging.getLogger(__name__)


class Cache(Protocol):
    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, data: bytes) -> object: ...


@dataclass(slots=True)
class _Settings:
    cache: Cache | None = None
    spin: bool = True


_settings = _Settings()
_lock = threading.Lock()
_compiler = futures.ThreadPoolExecutor(1, "kernel_compiler")
_registered: dict[str, futures.Future[None]] = {}
_in_background = ContextVar("in_background", default=False)
_last: ContextVar[list[jax.Array]] = ContextVar("last")


def configure(cache: Cache | None, *, spin: bool) -> None:
    """Where machine code is kept between processes, and whether idle helpers spin-wait."""
    _settings.cache, _settings.spin = cache, spin


def require(name: str, write: Callable[[Any, int], None]) -> None:
    """A program that calls this kernel can be compiled or loaded once this returns.

    `write(module, lanes)` adds its handler to a module, and is called only if none is cached. Its
    code may depend only on the name, the processor and the source files of this package.
    """
    with _lock:
        registration = _registered.get(name)
        if registration is None or (registration.done() and registration.exception()):
            registration = _registered[name] = _compiler.submit(_register, name, write)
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


def _register(name: str, write: Callable[[Any, int], None]) -> None:
    from bridge.kernels import machine

    try:
        _start_pool()
        address_of = _load(name, lambda module: write(module, machine.lanes()))
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(address_of(name)))
        jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    except Exception:
        log.exception("cannot compile the kernel %s", name)
        raise


def call(
    name: str, shapes: Sequence[tuple[int, ...]], sizes: Sequence[int], *operands: Operand | None
) -> list[jax.Array]:
    """A required kernel's results, which are f32. None is an operand that it will not read."""
    (buffers, sources), last = flattened(operands), _last.get(None)
    call = _caller(name, (*shapes, (1,)), tuple(map(int, sizes)), sources)
    *results, token = call(*buffers, last[0] if last else buffers[0])
    if last is not None:
        last[:] = [token]
    return results


@contextmanager
def in_sequence() -> Iterator[None]:
    """The kernels that are called in here, within one of JAX's traces, run one after another.

    Each uses every core, so XLA would lose by starting two at once. Each therefore takes a scalar
    from the one before, and ignores it.
    """
    outer = _last.set([])
    try:
        yield
    finally:
        _last.reset(outer)


@functools.lru_cache(1024)
def _caller(
    name: str,
    shapes: tuple[tuple[int, ...], ...],
    sizes: tuple[int, ...],
    sources: tuple[Source, ...],
) -> Callable[..., Sequence[jax.Array]]:
    """JAX traces and lowers a jitted function once, however many layers call it."""
    call = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes])
    tables = {"sizes": np.array(sizes, np.int64), "sources": np.array(sources, np.int64).ravel()}
    return jax.jit(lambda *buffers: call(*buffers, **tables))


@functools.cache
def _start_pool() -> None:
    from bridge.kernels import machine, pool

    address_of = _load(pool.STATE, pool.write)
    machine.export(pool.RUN, address_of(pool.RUN))
    pool.start(address_of, cores() - 1, _settings.spin)


@functools.cache
def _version() -> str:
    from bridge.kernels import machine

    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources + machine.identity().encode()).hexdigest()


def _load(name: str, write: Callable[[Any], None]) -> Callable[[str], int]:
    from bridge.kernels import machine

    key, cache = f"{name}-{_version()}", _settings.cache
    data = cache.get(key) if cache else None
    if data is None:
        data = machine.compile_object(write)
        if cache:
            cache.put(key, data)
    return machine.load_object(data)
