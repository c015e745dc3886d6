"""From a program's bytes to an executable, by the disk cache's index where that has it."""

import os
from collections.abc import Callable

from bridge.ir.decode import decode_program
from bridge.runtime import allocator
from bridge.runtime.executable import Executable, tune_threads
from bridge.runtime.platform import Platform
from bridge.runtime.staged import compile_any

_LARGE_BYTES = 100_000
"""Compiling a program of this size frees over 100 MiB, in pieces too small for tensors."""


def load_or_compile(
    platform: Platform, data: bytes, device: int, everyone: Callable[[bool], bool] = bool
) -> Executable:
    """`everyone` says whether all hosts have found the executable, given whether this one has."""
    # A dump is made by the passes, and the index does not cover the source of a user's modules.
    must_lower = os.environ.get("NX_BRIDGE_DUMP") or b"python_call" in data
    cache = None if must_lower else platform.disk_cache
    name = cache.index_name(data, device) if cache else ""
    outside = {"launcher": platform.launcher}
    recalled: Executable | None = cache.recall(name, outside) if cache else None
    if everyone(recalled is not None) and recalled:
        tune_threads(platform)
        return recalled
    if len(data) > _LARGE_BYTES:
        # What loading a model has freed would otherwise add to the compiler's peak.
        allocator.trim()
    executable = compile_any(platform, decode_program(data), device)
    if cache and executable.entry:
        cache.remember(name, executable.entry, executable, outside)
    if len(data) > _LARGE_BYTES:
        allocator.trim()
    return executable
