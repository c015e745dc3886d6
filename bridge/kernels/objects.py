"""Each kernel's machine code, by its name: compiled, or read from a cache. It needs no JAX."""

import functools
import hashlib
from pathlib import Path
from typing import Protocol

from bridge.kernels import addresses, machine, names, pool
from bridge.kernels.attention import backward, forward
from bridge.kernels.attention import plan as attention
from bridge.kernels.code import Raw
from bridge.kernels.normalization import task as normalization
from bridge.kernels.products import finish, handler, packed
from bridge.kernels.products import plan as products
from bridge.kernels.rotation import task as rotation


class Cache(Protocol):
    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, data: bytes) -> object: ...


def cached(name: str, cache: Cache | None) -> bytes | None:
    return cache.get(_key(name)) if cache else None


def machine_code(name: str, cache: Cache | None) -> bytes:
    data = cached(name, cache)
    if data is None:
        data = machine.compile_object(functools.partial(_write, name))
        if cache:
            cache.put(_key(name), data)
    return data


def called_by(name: str) -> list[str]:
    """The functions that a kernel shares with others. Each has an object file of the same name."""
    if (kernel := products.KERNELS.get(name)) is None:
        return []
    lanes = machine.lanes()
    if kernel.method is products.Method.STREAMED:
        return [finish.function_name(lanes)]
    return [finish.function_name(lanes), packed.shared_product(lanes).name]


def _write(name: str, module: Raw) -> None:
    lanes = machine.lanes()
    if name == names.POOL:
        pool.write(module)
    elif name == names.ADDRESSES:
        addresses.write(module, name)
    elif name == names.NORMALIZATION:
        normalization.write(module, name, lanes)
    elif name == names.ROTATION:
        rotation.write(module, name, lanes)
    elif name == finish.function_name(lanes):
        finish.write(module, lanes)
    elif name == packed.shared_product(lanes).name:
        packed.shared_product(lanes).write(module)
    elif kernel := attention.KERNELS.get(name):
        (backward if kernel.backward else forward).write(module, kernel, lanes)
    else:
        handler.write(module, products.KERNELS[name], lanes)


def _key(name: str) -> str:
    return f"{name}-{_version()}"


@functools.cache
def _version() -> str:
    """A kernel's code depends only on its name, the processor and this package's source."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources + machine.identity().encode()).hexdigest()
