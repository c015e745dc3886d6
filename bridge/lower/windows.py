"""Reductions over sliding windows, and the gradient of pooling."""

import itertools
import math
from bisect import bisect_left
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

from bridge.ir.program import Node
from bridge.lower.binary import ARITHMETIC
from bridge.lower.casting import accumulator, cast, convert, is_float, limits, scalar
from bridge.lower.partitioner import keep_whole, partitioned, to_be_padded
from bridge.lower.reductions import fold, identity
from bridge.lower.shapes import cut, pad
from bridge.lower.table import Array, Context, rule
from bridge.target import Quirk

_FEW_SLICES = 32
"""On the CPU, pooling over this many strided slices is faster than XLA's own kernels."""

_FEW_PADDED = 9
"""A padded window of up to so many elements is read without padding the whole tensor."""


@rule("window_aggregate")
def _window_aggregate(context: Context, node: Node, x: Array) -> Array:
    op, dtype = node.attrs["with"], node.type.dtype
    x = convert(x, accumulator(dtype))
    padding = [(low, high) for low, high in node.attrs["padding"]]
    start = identity(op, x)
    if op in ("max", "min") and dtype.bits < 8:
        # A window may hold nothing but padding, so the storage's limits won't do.
        start = scalar(limits(dtype)[op == "min"], x)
    if _by_slices(context, node):
        is_small = math.prod(node.attrs["window"]) <= _FEW_PADDED
        if is_small and any(map(any, padding)) and not partitioned(context):
            return _pool_padded(op, node, x, start)
        if op in ("max", "min") or (op == "add" and is_float(x) and not partitioned(context)):
            return _pool_by_axis(context, op, node, _pad(context, node, x, start))
    if op != "add" and any(any(axis) for axis in padding):
        x = to_be_padded(context, x, start)

    def keep_nan(a: Array, b: Array) -> Array:
        return lax.select(lax.ne(a, a) | (a > b if op == "max" else a < b), a, b)

    guarded = op in ("max", "min") and is_float(x) and context.target.has(Quirk.EXTREMES_DROP_NAN)
    # The partitioner may shift a padded window along a split axis (JAX 0.10.2).
    whole = tuple(axis for axis, edges in enumerate(padding) if any(edges))
    result: Array = lax.reduce_window(
        keep_whole(context, x, whole) if whole else x,
        start,
        keep_nan if guarded else ARITHMETIC[op],
        node.attrs["window"],
        node.attrs["strides"],
        padding,
        window_dilation=node.attrs["window_dilations"],
    )
    return keep_whole(context, result, whole) if whole else result


def _by_slices(context: Context, node: Node) -> bool:
    return context.target.has(Quirk.SLOW_WINDOWS) and sum(node.attrs["window"]) <= _FEW_SLICES


def _pool_by_axis(context: Context, op: str, node: Node, x: Array) -> Array:
    steps = (node.attrs[key] for key in ("window", "strides", "window_dilations"))
    for axis, (size, stride, dilation) in enumerate(zip(*steps, strict=True)):
        span = (node.type.shape[axis] - 1) * stride + 1
        starts = range(0, size * dilation, dilation)
        x = reduce(
            ARITHMETIC[op], [cut(context, x, {axis: slice(i, i + span, stride)}) for i in starts]
        )
    return x


def _pool_padded(op: str, node: Node, x: Array, start: Array) -> Array:
    """XLA fuses the padding of each slice, but would write out that of the whole."""
    steps = (node.attrs[key] for key in ("window", "strides", "window_dilations", "padding"))
    axes = [
        [range(i * dilation - low, i * dilation - low + n * stride, stride) for i in range(size)]
        for n, size, stride, dilation, (low, _) in zip(node.type.shape, *steps, strict=True)
    ]

    def padded(positions: tuple[range, ...]) -> Array:
        kept, edges = [], []
        for each, size in zip(positions, x.shape, strict=True):
            low, high = bisect_left(each, 0), bisect_left(each, size)
            kept.append((each[low], each[high - 1] + 1, each.step) if high > low else (0, 0, 1))
            edges.append((low, len(each) - high, 0))
        return lax.pad(lax.slice(x, *zip(*kept, strict=True)), start, edges)

    return reduce(ARITHMETIC[op], map(padded, itertools.product(*axes)))


@rule("window_reduce")
def _window_reduce(context: Context, node: Node, x: Array, initial: Array) -> Array:
    """A reducer of the user's. As in Nx, it sees the padding, filled with the initial value."""
    window, strides = node.attrs["window"], node.attrs["strides"]
    dilations = node.attrs["window_dilations"]
    initial = cast(initial, node.type.dtype)
    padded = _pad(context, node, cast(x, node.type.dtype), initial)
    spans = [(size - 1) * stride + 1 for size, stride in zip(node.type.shape, strides, strict=True)]

    def elements(i: Array) -> Array:
        offsets = zip(jnp.unravel_index(i, window), dilations, strict=True)
        block = lax.dynamic_slice(padded, [at * step for at, step in offsets], spans)
        return lax.slice(block, [0] * x.ndim, spans, strides)

    return fold(context, node, math.prod(window), elements, initial)


@rule("window_scatter_max", "window_scatter_min")
def _window_scatter(context: Context, node: Node, *args: Array) -> Array:
    """Of equal elements the last is chosen. Padding loses, or pooling's gradient would be wrong."""
    x, source, initial = (convert(z, accumulator(node.type.dtype)) for z in args)
    window, strides = node.attrs["window"], node.attrs["strides"]
    op = node.op.removeprefix("window_scatter_")
    x = _pad(context, node, x, identity(op, x))
    overlapping = any(size > stride for size, stride in zip(window, strides, strict=True))
    # The partitioner loses elements where windows overlap (JAX 0.10.2 and 0.12.1).
    if _by_slices(context, node) or (partitioned(context) and overlapping):
        axes = [(axis, *step) for axis, step in enumerate(zip(window, strides, strict=True))]
        scattered = _scatter_by_axis(
            context, op, x, source, [axis for axis in axes if axis[1:] != (1, 1)]
        )
    else:
        scattered = lax.select_and_scatter_add_p.bind(
            source,
            x,
            select_prim=lax.gt_p if op == "max" else lax.lt_p,
            window_dimensions=window,
            window_strides=strides,
            padding=((0, 0),) * x.ndim,
        )
    unpadding = [(-low, -high, 0) for low, high in node.attrs["padding"]]
    return lax.add(pad(context, scattered, scalar(0, x), unpadding), initial)


def _scatter_by_axis(
    context: Context, op: str, x: Array, source: Array, axes: list[tuple[int, int, int]]
) -> Array:
    """Pool along the last `(axis, size, stride)`, scatter into that, and hand each element back."""
    if not axes:
        return source
    *rest, (axis, size, stride) = axes
    span = (source.shape[axis] - 1) * stride + 1
    best = cut(context, x, {axis: slice(0, span, stride)})
    chosen = lax.full(best.shape, 0, np.int32)
    for offset in range(1, size):
        other = cut(context, x, {axis: slice(offset, offset + span, stride)})
        kept = best > other if op == "max" else best < other
        best = lax.select(kept, best, other)
        chosen = lax.select(kept, chosen, lax.full_like(chosen, offset))
    pooled = _scatter_by_axis(context, op, best, source, rest)

    def handed_back(offset: int) -> Array:
        config = [(0, 0, 0)] * x.ndim
        config[axis] = (offset, x.shape[axis] - offset - span, stride - 1)
        mine = lax.select(chosen == offset, pooled, lax.full_like(pooled, 0))
        return pad(context, mine, scalar(0, x), config)

    return reduce(lax.add, map(handed_back, range(size)))


def _pad(context: Context, node: Node, x: Array, value: Array) -> Array:
    config = [(low, high, 0) for low, high in node.attrs["padding"]]
    if not any(any(axis) for axis in config):
        return x
    return pad(context, to_be_padded(context, x, value), value, config)
