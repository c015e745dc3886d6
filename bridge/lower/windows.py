"""Reductions over sliding windows, and the gradient of pooling."""

import math

import jax.numpy as jnp
from jax import lax

from bridge.graph.program import Node
from bridge.lower.binary import ARITHMETIC
from bridge.lower.casting import accumulator, cast, convert, extreme, is_float, scalar
from bridge.lower.reductions import fold, kernels_drop_nan
from bridge.lower.table import Array, Context, rule


@rule("window_aggregate")
def _window_aggregate(context: Context, node: Node, x: Array) -> Array:
    op, attrs = node.attrs.get("with", str), node.attrs
    x = convert(x, accumulator(node.type.dtype))
    if op in ("max", "min"):
        identity = _limit(node, x, highest=op == "min")
    else:
        identity = scalar(op == "multiply", x)
    guarded = op in ("max", "min") and is_float(x) and kernels_drop_nan(context)

    def keep_nan(a: Array, b: Array) -> Array:
        return lax.select(lax.ne(a, a) | (a > b if op == "max" else a < b), a, b)

    result: Array = lax.reduce_window(
        x,
        identity,
        keep_nan if guarded else ARITHMETIC[op],
        attrs.each("window", int),
        attrs.each("strides", int),
        [(low, high) for low, high in attrs.rows("padding", int)],
        window_dilation=attrs.each("window_dilations", int),
    )
    return result


@rule("window_reduce")
def _window_reduce(context: Context, node: Node, x: Array, initial: Array) -> Array:
    """A reducer of the user's. As in Nx, it sees the padding, filled with the initial value."""
    window, strides = node.attrs.each("window", int), node.attrs.each("strides", int)
    dilations = node.attrs.each("window_dilations", int)
    initial = cast(initial, node.type.dtype)
    padded = _pad(cast(x, node.type.dtype), initial, node, 1)
    spans = [(size - 1) * stride + 1 for size, stride in zip(node.type.shape, strides, strict=True)]

    def elements(i: Array) -> Array:
        starts = [
            at * step for at, step in zip(jnp.unravel_index(i, window), dilations, strict=True)
        ]
        return lax.slice(lax.dynamic_slice(padded, starts, spans), [0] * x.ndim, spans, strides)

    return fold(context, node, math.prod(window), elements, initial)


@rule("window_scatter_max", "window_scatter_min")
def _window_scatter(context: Context, node: Node, *args: Array) -> Array:
    """Of equal elements the last is chosen. Padding loses, or pooling's gradient would be wrong."""
    x, source, initial = (convert(z, accumulator(node.type.dtype)) for z in args)
    smallest = node.op == "window_scatter_min"
    scattered = lax.select_and_scatter_add_p.bind(
        source,
        _pad(x, extreme(x, highest=smallest), node, 1),
        select_prim=lax.lt_p if smallest else lax.gt_p,
        window_dimensions=node.attrs.each("window", int),
        window_strides=node.attrs.each("strides", int),
        padding=((0, 0),) * x.ndim,
    )
    return lax.add(_pad(scattered, scalar(0, x), node, -1), initial)


def _pad(x: Array, value: Array, node: Node, sign: int) -> Array:
    """Add the node's padding, or with a sign of -1 remove it."""
    config = [(sign * low, sign * high, 0) for low, high in node.attrs.rows("padding", int)]
    return lax.pad(x, value, config) if any(any(axis) for axis in config) else x


def _limit(node: Node, x: Array, *, highest: bool) -> Array:
    """What a window of nothing but padding gives: the limit of Nx's type, not of its storage."""
    dtype = node.type.dtype
    if dtype.bits >= 8:
        limit: Array = extreme(x, highest=highest)
    else:
        low = -(2 ** (dtype.bits - 1)) if dtype.kind == "signed" else 0
        limit = scalar(low + 2**dtype.bits - 1 if highest else low, x)
    return limit
