"""Keeps executables on disk, so that a restart neither lowers nor compiles them again.

An *entry* is XLA's executable, under a hash of the lowered module and of all that XLA's output
depends on. An *index* leads to an entry from a program's bytes and the sidecar's source, and holds
what else lowering found out. Whatever goes wrong with either, the program is compiled as usual.
"""

import functools
import hashlib
import io
import logging
import os
import pickle
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.extend.mlir import passmanager

import bridge
from bridge import compat
from bridge.kernels import library
from bridge.lower import custom_calls
from bridge.runtime.cpu import flags
from bridge.runtime.disk_cache import DiskCache
from bridge.stablehlo.parse import call_target, operations
from bridge.target import Target

log = logging.getLogger(__name__)

WORTH_KEEPING_SECONDS = 0.25

_SOURCE = Path(bridge.__file__).parent
_COMPILER_VARIABLES = ("XLA_", "JAX_", "LIBTPU_", "PJRT_", "NPROC")
_PLACES_AND_SECRETS = ("NX_BRIDGE_TOKEN", "NX_BRIDGE_CACHE_DIR", "NX_BRIDGE_PYTHON")


@dataclass(frozen=True, slots=True)
class Entry:
    """Where an executable is stored, and what loading it takes."""

    name: str
    devices: tuple[jax.Device, ...]
    custom_calls: frozenset[str]


class CompileCache:
    def __init__(self, files: DiskCache, target: Target, devices: Sequence[jax.Device]) -> None:
        self._files = files
        self._devices = devices
        local = [device for device in devices if device.process_index == jax.process_index()]
        self._compiler = _digest(
            _sources(_SOURCE / "runtime/cpu"),
            flags.FLAGS,
            sorted(quirk.name for quirk in target.quirks),
            _variables(*_COMPILER_VARIABLES),
            [metadata.version(name) for name in ("jax", "jaxlib", "numpy")],
            (target.platform, local[0].client.platform_version),
            compat.hardware_fingerprint(local) or socket.gethostname(),
            [(device.id, device.process_index, device.device_kind) for device in devices],
            [device.id for device in local],
            # The CPU's kernels are split by the number of cores.
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        )
        self._lowering = _digest(self._compiler, _sources(_SOURCE), _variables("NX_BRIDGE_"))

    def compile(
        self, lowered: jax.stages.Lowered, devices: Sequence[jax.Device], started: float
    ) -> tuple[jax.stages.Compiled, Entry | None]:
        """Load or compile a module without callbacks. `started` is when its lowering began."""
        module: Any = lowered.compiler_ir()
        name = f"{_digest(self._compiler, _bytecode(module), [d.id for d in devices])}-cache"
        # Hosts compile such a program together, so one alone may not skip that. See `recall`.
        shared = len({device.process_index for device in devices}) > 1
        loaded = None if shared else self._load(name, devices)
        compiled = loaded or lowered.compile()
        if not loaded and time.monotonic() - started < WORTH_KEEPING_SECONDS:
            return compiled, None
        if not loaded and not _runs_on(compiled, devices):
            return compiled, None
        calls = frozenset(map(call_target, operations(module))) - {""}
        # A callback is a Python function of this process.
        if any("callback" in call for call in calls) or not (loaded or self._save(name, compiled)):
            return compiled, None
        return compiled, Entry(name, tuple(devices), calls)

    def index_name(self, program: bytes, device: int) -> str:
        return f"{_digest(self._lowering, program, device)}-index"

    def remember(
        self, name: str, entry: Entry, value: object, outside: Mapping[str, object]
    ) -> None:
        """Index `value`, which holds the entry's executable, and may hold objects of `outside`."""
        if not all(map(custom_calls.loader, entry.custom_calls)):
            return
        names = {id(each): key for key, each in self._outside(outside).items()}

        class Pickler(pickle.Pickler):
            def persistent_id(self, each: object) -> str | None:
                return "compiled" if isinstance(each, jax.stages.Compiled) else names.get(id(each))

        try:
            stream = io.BytesIO()
            for part in (entry, value):
                Pickler(stream).dump(part)
        except Exception as error:
            log.warning("cannot index an executable in the disk cache: %r", error)
        else:
            self._files.put(name, stream.getvalue())

    def recall(self, name: str, outside: Mapping[str, object]) -> Any:
        """The value that was indexed, with its executable loaded, or None.

        In a group, use it only if every host has recalled its own.
        """
        if (data := self._files.get(name)) is None:
            return None
        objects, stream = self._outside(outside), io.BytesIO(data)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: str) -> object:
                return objects[key]

        try:
            entry: Entry = Unpickler(stream).load()
            for call in entry.custom_calls:
                if (loader := custom_calls.loader(call)) is None:
                    return None
                loader(call)
            objects["compiled"] = compiled = self._load(entry.name, entry.devices)
            return compiled and Unpickler(stream).load()
        except Exception as error:
            log.warning("lowering a program again, because its cached form failed: %r", error)
            return None

    def _outside(self, given: Mapping[str, object]) -> dict[str, object]:
        return {f"device {index}": each for index, each in enumerate(self._devices)} | dict(given)

    def _load(self, name: str, devices: Sequence[jax.Device]) -> jax.stages.Compiled | None:
        if (data := self._files.get(name)) is None:
            return None
        library.wait(data)
        try:
            executable, inputs, outputs = pickle.loads(data)
            compiled: jax.stages.Compiled = deserialize_and_load(
                executable, inputs, outputs, backend=devices[0].client, execution_devices=devices
            )
        except Exception as error:
            log.warning("compiling a program again, because its cached form failed: %r", error)
            return None
        return compiled

    def _save(self, name: str, compiled: jax.stages.Compiled) -> bool:
        try:
            data = pickle.dumps(serialize(compiled))
        except Exception as error:
            log.info("an executable cannot be cached: %r", error)
            return False
        return self._files.put(name, data)


def _runs_on(compiled: jax.stages.Compiled, devices: Sequence[jax.Device]) -> bool:
    """JAX takes its default device for a program in which no argument or result names another."""
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return {device for sharding in shardings for device in sharding.device_set} == set(devices)


def _digest(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return digest.hexdigest()


@functools.cache
def _sources(folder: Path) -> str:
    return _digest(*(path.read_bytes() for path in sorted(folder.rglob("*.py"))))


def _variables(*prefixes: str) -> Iterable[tuple[str, str]]:
    return sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(prefixes) and name not in _PLACES_AND_SECRETS
    )


def _bytecode(module: Any) -> bytes:
    """Without locations, which name the files and lines of the sidecar's source."""
    with module.context:
        copy = module.operation.clone()
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(copy)
        stream = io.BytesIO()
        copy.write_bytecode(stream)
        copy.erase()
    return stream.getvalue()
