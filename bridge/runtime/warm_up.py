"""Gets the usual CPU kernels ready while a model's weights are still arriving.

They take about as long to compile as a model does, and depend on nothing but the weights' types.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable

import jax

from bridge import kernels
from bridge.ir.types import DTYPES
from bridge.kernels.attention.plan import AttentionKernel
from bridge.kernels.normalization import call as normalization
from bridge.kernels.products.plan import FORMATS, Kernel, Method
from bridge.lower import custom_calls
from bridge.passes.weights import LEAST_ELEMENTS
from bridge.target import Target

_SHAPES_OF_A_MODEL = 3
"""Large matrices of so many shapes are taken for a model. A data set has fewer."""

_FORMATS = {DTYPES[name].storage: name for name in ("f32", "bf16")}

_shapes: set[tuple[int, ...]] = set()


def anticipate(target: Target, arrived: Iterable[jax.Array]) -> None:
    for x in arrived:
        if x.ndim == 2 and x.size >= LEAST_ELEMENTS and x.dtype in _FORMATS:
            if len(_shapes) < _SHAPES_OF_A_MODEL:
                _shapes.add(x.shape)
            if len(_shapes) >= _SHAPES_OF_A_MODEL and kernels.run_on(target):
                _start(_FORMATS[x.dtype])


@functools.cache
def _start(format_: str) -> None:
    attention = [AttentionKernel(False, False, narrow).name for narrow in (False, True)]
    ways = (False, Method.PACKED), (False, Method.STREAMED), (True, Method.STREAMED)
    # Narrow weights are often widened once they are here.
    products = [Kernel(FORMATS[name], *way).name for name in ("f32", format_) for way in ways]
    names = [normalization.NAME, *attention, *products]
    threading.Thread(target=_require, args=[names], name="anticipated_kernels", daemon=True).start()


def _require(names: Iterable[str]) -> None:
    """One at a time, so that a kernel that a program needs now waits for at most one of them."""
    # A failure has been logged, and is reported again to the program that needs the kernel.
    with contextlib.suppress(Exception):
        for name in names:
            loader = custom_calls.loader(name)
            assert loader
            loader(name)
