"""Calls a product's kernel from a function that JAX is tracing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from bridge.kernels import library
from bridge.kernels.products import plan
from bridge.kernels.products.plan import (
    FORMATS,
    GROUP,
    Finish,
    Format,
    Kernel,
    Method,
    Tiles,
    Windows,
)
from bridge.kernels.views import Operand

_LEAST_CHANNELS, _LEAST_TILES = 32, 16
"""With fewer, Winograd's transforms cost more than they save."""

_LINE_FLOATS = 16
_NO_TILES = Tiles(0, 0, 0, 0, 0, 0, 0)


class Layer(NamedTuple):
    """What follows a product, whose columns must then be whole groups. See `plan.JOINS`."""

    scale: Operand | None = None
    shift: Operand | None = None
    other: Operand | None = None
    activation: str = "none"
    joins: str = "none"


_BARE = Layer()


class Packing(NamedTuple):
    """How a kernel reads packed weights: in blocks of rows, and each of those in panels."""

    transposed: bool
    depth: int
    width: int


def packing_for(shape: tuple[int, ...], transposed: bool, vectors: int) -> Packing:
    """For f32 weights of a product or a convolution."""
    from bridge.kernels import machine

    kernel = Kernel(FORMATS["f32"], transposed, Method.PACKED)
    sizes = plan.plan(kernel, vectors, math.prod(shape[:-1]), shape[-1], _blocking())
    return Packing(transposed, sizes.depth, 2 * machine.lanes())


def pack(weights: NDArray[np.float32], packing: Packing, out: NDArray[np.float32]) -> None:
    """Fills `out`, which has as many elements."""
    matrix = weights.T if packing.transposed else weights.reshape(-1, weights.shape[-1])
    for top in range(0, len(matrix), packing.depth):
        block = matrix[top : top + packing.depth]
        panels = block.reshape(len(block), -1, packing.width).swapaxes(0, 1)
        start = top * matrix.shape[1]
        out.reshape(-1)[start : start + block.size].reshape(panels.shape)[...] = panels


def product(
    format_: Format,
    transposed: bool,
    shape: tuple[int, ...],
    x: jax.Array,
    *stored: Operand,
    layer: Layer = _BARE,
) -> jax.Array:
    """`x @ w` or `x @ w.T`, for an f32 `x` and a matrix `w` of this shape that is `stored` so.

    After f32 weights may come a u8, which says whether `pack` has been applied to them.
    """
    (*leading, summed), made = x.shape, shape[0 if transposed else 1]
    vectors = math.prod(leading)
    kernel = Kernel(format_, transposed, plan.method_for(vectors))
    if kernel.method is Method.STREAMED and plan.padded(summed) > summed:
        x = lax.pad(x, np.float32(0), [*[(0, 0, 0)] * len(leading), (0, -summed % GROUP, 0)])
    windows = Windows(1, vectors, 1, vectors * summed, 0, summed, 0, 0, summed, True)
    result = _call(kernel, shape, x, stored, layer, (*leading, plan.padded(made)), windows)
    return lax.slice_in_dim(result, 0, made, axis=-1) if result.shape[-1] > made else result


def convolution(
    x: jax.Array,
    weights: jax.Array,
    layer: Layer,
    *is_packed: jax.Array,
    strides: tuple[int, int],
    padding: tuple[tuple[int, int], ...],
    exact: bool = False,
) -> jax.Array:
    """`x` is batch, height, width and channels, and `weights` height, width, in and out, in f32.

    Unless `exact` it may use Winograd's method, which rounds about twice as much.
    """
    (batch, *image, read), (*window, _, made) = x.shape, weights.shape
    sizes = [(image[i] + sum(padding[i]) - window[i]) // strides[i] + 1 for i in (0, 1)]
    total = batch * math.prod((size + 1) // 2 for size in sizes)
    kernel, tiles = Kernel(FORMATS["f32"], False, Method.PACKED), _NO_TILES
    pays = read >= _LEAST_CHANNELS and read % _LINE_FLOATS == 0 and total >= _LEAST_TILES
    if plan.suits_winograd(window, strides) and pays and not exact:
        kernel, tiles = plan.WINOGRAD, plan.plan_tiles(total, read, made, _blocking())
    steps = image[0], image[1] * read, strides[0], strides[1] * read
    edges = padding[0][0], padding[1][0] * read
    is_matrix = (*window, *strides) == (1, 1, 1, 1) and not any(map(any, padding))
    windows = Windows(sizes[0], sizes[1], *steps, *edges, window[1] * read, is_matrix)
    shape, stored = (math.prod(window) * read, made), (weights, *is_packed)
    return _call(kernel, shape, x, stored, layer, (batch, *sizes, made), windows, tiles)


def _blocking() -> plan.Blocking:
    from bridge.kernels import machine

    return plan.BLOCKINGS[machine.lanes()]


def _call(
    kernel: Kernel,
    shape: tuple[int, ...],
    x: jax.Array,
    stored: Sequence[Operand],
    layer: Layer,
    out: tuple[int, ...],
    windows: Windows[int],
    tiles: Tiles[int] = _NO_TILES,
) -> jax.Array:
    sizes = plan.plan(kernel, math.prod(out[:-1]), shape[0], shape[1], _blocking())
    scratch = (sizes.parts - 1) * math.prod(out)
    if kernel.method is Method.WINOGRAD:
        scratch = max(scratch, _LINE_FLOATS + tiles.shared * 16 * (shape[0] // 9 + 1) * shape[1])
    optional = layer.scale, layer.shift, layer.other
    scaled, shifted, is_joined = (each is not None for each in optional)
    is_wanted = scaled or shifted or is_joined or layer.activation != "none"
    kinds = plan.ACTIVATIONS.index(layer.activation), plan.JOINS.index(layer.joins)
    finish = Finish(is_wanted, scaled, shifted, *kinds)
    operands = x, stored[0], stored[-1], *optional
    table = (*sizes, *finish, *windows, *tiles)
    return library.call(kernel.name, (out, (scratch,)), table, *operands)[0]
