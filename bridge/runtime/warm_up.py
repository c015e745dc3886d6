"""Gets the usual CPU kernels ready while a model's weights are still arriving.

They take longer to compile than a model does, and depend on nothing but the weights' types.
"""

import functools
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

import bridge
from bridge import kernels
from bridge.ir.types import DTYPES
from bridge.kernels import library, names
from bridge.kernels.attention.plan import AttentionKernel
from bridge.kernels.products.plan import FORMATS, Kernel, Method
from bridge.passes.weights import LEAST_ELEMENTS
from bridge.runtime.disk_cache import DiskCache
from bridge.runtime.platform import Platform

log = logging.getLogger(__name__)

_SHAPES_OF_A_MODEL = 3
"""Large matrices of so many shapes are taken for a model. A data set has fewer."""

_FORMATS = {DTYPES[name].storage: name for name in ("f32", "bf16")}

_shapes: set[tuple[int, ...]] = set()
_one_at_a_time = threading.Lock()


def anticipate(platform: Platform, arrived: Iterable[jax.Array]) -> None:
    for x in arrived:
        if len(x.shape) == 2 and x.size >= LEAST_ELEMENTS and x.dtype in _FORMATS:
            if len(_shapes) < _SHAPES_OF_A_MODEL:
                _shapes.add(x.shape)
            if len(_shapes) >= _SHAPES_OF_A_MODEL and kernels.run_on(platform.target):
                _start(platform.files, _FORMATS[x.dtype])


@functools.cache
def _start(files: DiskCache | None, format_: str) -> None:
    attention = [AttentionKernel(False, False, narrow).name for narrow in (False, True)]
    ways = (False, Method.PACKED), (False, Method.STREAMED), (True, Method.STREAMED)
    # Narrow weights are often widened once they are here.
    products = [Kernel(FORMATS[name], *way).name for name in ("f32", format_) for way in ways]
    wanted = [names.ADDRESSES, names.NORMALIZATION, names.ROTATION, *attention, *products]
    if files:
        threading.Thread(
            target=_get_ready, args=(files, wanted), name="warm_up", daemon=True
        ).start()


def _get_ready(files: DiskCache, wanted: Sequence[str]) -> None:
    """In this process, writing their IR would keep the interpreter from serving requests."""
    from bridge.kernels import objects

    with _one_at_a_time:
        parts = {name: [names.POOL, *objects.called_by(name), name] for name in wanted}
        needed = dict.fromkeys(part for each in parts.values() for part in each)
        if missing := [name for name in needed if not objects.cached(name, files)]:
            _compile_elsewhere(files.folder, missing)
        failed = {name for name in missing if not objects.cached(name, files)}
        with library.in_background():
            for name in wanted:
                if failed.isdisjoint(parts[name]):
                    library.require(name)


def _compile_elsewhere(folder: Path, missing: Sequence[str]) -> None:
    """Nothing waits for it: a program compiles whatever it needs and does not find."""
    paths = [str(Path(bridge.__file__).parent.parent), os.environ.get("PYTHONPATH")]
    try:
        subprocess.run(
            [sys.executable, "-P", "-m", "bridge.runtime.precompile", folder, *missing],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        log.info("cannot compile kernels ahead of their use: %s", error)
