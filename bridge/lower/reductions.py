"""Reductions over whole axes, and their running forms."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from bridge.ir.pattern import only_op
from bridge.ir.program import Node
from bridge.lower.binary import ARITHMETIC
from bridge.lower.casting import (
    accumulator,
    cast,
    convert,
    extreme,
    index_type,
    is_float,
    scalar,
    truth,
    widen,
)
from bridge.lower.partitioner import partitioned, to_be_padded
from bridge.lower.shapes import move_axes
from bridge.lower.table import Array, Context, rule
from bridge.target import Quirk

Axes = tuple[int, ...]


_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "add": lax.reduce_sum,
    "multiply": lax.reduce_prod,
    "max": lax.reduce_max,
    "min": lax.reduce_min,
}

_BITWISE: dict[str, Callable[[Array, Axes], Array]] = {
    "bitwise_and": lax.reduce_and,
    "bitwise_or": lax.reduce_or,
    "bitwise_xor": lax.reduce_xor,
}

_RUNNING: dict[str, Callable[..., Array]] = {
    "add": lax.cumsum,
    "multiply": lax.cumprod,
    "max": lax.cummax,
    "min": lax.cummin,
}


@rule("aggregate", masks=True)
def _aggregate(context: Context, node: Node, x: Array) -> Array:
    op, axes = node.attrs["with"], node.attrs["axes"]
    x = convert(x, accumulator(node.type.dtype))
    result = _REDUCTIONS[op](x, axes)
    drops_nan = partitioned(context) or context.target.has(Quirk.EXTREMES_DROP_NAN)
    if op in ("max", "min") and is_float(x) and drops_nan:
        # NaN is lost between devices too. A sum of magnitudes is NaN exactly when an element is.
        total = lax.reduce_sum(lax.abs(x), axes)
        result = lax.select(lax.ne(total, total), total, result)
    return lax.reshape(result, node.type.shape)


def identity(op: str, x: Array) -> Array:
    """The element that changes nothing in a reduction of `x`."""
    ordered = op in ("max", "min")
    value: Array = extreme(x, highest=op == "min") if ordered else scalar(op == "multiply", x)
    return value


@rule("all", "any", masks=True)
def _all_or_any(context: Context, node: Node, x: Array) -> Array:
    reduce = lax.reduce_and if node.op == "all" else lax.reduce_or
    return lax.reshape(reduce(truth(x), node.attrs["axes"]), node.type.shape)


@rule("argmax", "argmin")
def _position_of_extreme(context: Context, node: Node, x: Array) -> Array:
    """As in Nx, the last NaN wins whichever way ties break."""
    if node.attrs["axis"] is None:
        x = lax.reshape(x, (x.size,))
    x, axis = widen(x), node.attrs["axis"] or 0
    last = node.attrs["tie_break"] == "high"
    better, preferred = lax.gt if node.op == "argmax" else lax.lt, lax.gt if last else lax.lt

    def choose(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (u, i), (v, j) = a, b
        first = better(u, v) | (lax.eq(u, v) & preferred(i, j))
        if is_float(u):
            first |= lax.ne(u, u) & (lax.eq(v, v) | lax.gt(i, j))
        return lax.select(first, u, v), lax.select(first, i, j)

    positions = lax.broadcasted_iota(index_type(x.shape[axis]), x.shape, axis)
    start = extreme(x, highest=node.op == "argmin"), extreme(positions, highest=not last)
    return lax.reshape(lax.reduce((x, positions), start, choose, (axis,))[1], node.type.shape)


@rule("cumulative")
def _cumulative(context: Context, node: Node, x: Array) -> Array:
    op, axis = node.attrs["with"], node.attrs["axis"]
    reverse = node.attrs["reverse"]
    if context.target.portable:
        # JAX's form is one window as long as the axis, which only XLA runs in linear time.
        result: Array = lax.associative_scan(ARITHMETIC[op], widen(x), reverse, axis)
        return result
    x = widen(x)
    if op != "add":
        x = to_be_padded(context, x, identity(op, x))
    return _RUNNING[op](x, axis, reverse)


@rule("reduce")
def _reduce(context: Context, node: Node, x: Array, initial: Array) -> Array:
    """A reducer of the user's, which takes an element and then the accumulator."""
    dtype, axes, op = node.type.dtype, node.attrs["axes"], only_op(node.graphs[0]) or ""
    x, initial = cast(x, dtype), cast(initial, dtype)
    if op not in _BITWISE or partitioned(context) or context.target.has(Quirk.NO_CUSTOM_REDUCERS):
        # XLA's own form takes any order, may use the initial value many times, and on a GPU aborts
        # at a branch (JAX 0.11.2).
        count = math.prod(x.shape[axis] for axis in axes)
        rows = lax.reshape(move_axes(x, axes, tuple(range(len(axes)))), (count, node.type.size))
        result = fold(context, node, count, lambda i: lax.dynamic_index_in_dim(rows, i), initial)
    else:
        # A loop over the elements would leave an accelerator idle.
        result = ARITHMETIC[op](_BITWISE[op](x, axes), initial)
    return lax.reshape(result, node.type.shape)


def fold(
    context: Context, node: Node, count: int, elements: Callable[[Array], Array], initial: Array
) -> Array:
    """Run the node's reducer `count` times, in order. `elements(i)` has one for each result."""

    @jax.vmap
    def reducer(element: Array, result: Array) -> Array:
        return cast(context.run(node.graphs[0], element, result)[0], node.type.dtype)

    def step(i: Array, results: Array) -> Array:
        return reducer(lax.reshape(elements(i), results.shape), results)

    start = lax.broadcast(initial, (node.type.size,))
    return lax.reshape(lax.fori_loop(np.int64(0), np.int64(count), step, start), node.type.shape)
