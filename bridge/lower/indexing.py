"""Slices, gathers and scatters. A read out of range is clamped, and a scatter is dropped."""

import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bridge.ir.pattern import elements
from bridge.ir.program import Node
from bridge.ir.types import Shape
from bridge.lower.casting import (
    accumulator,
    as_bits,
    as_index,
    cast,
    convert,
    from_bits,
    index_type,
    is_float,
    operands,
    scalar,
)
from bridge.lower.partitioner import keep_whole, partitioned
from bridge.lower.shapes import cut
from bridge.lower.table import Array, Context, rule
from bridge.stablehlo.partitioner import splits_safely, whole_index_axes
from bridge.target import Quirk

_FEW_PLACES = 2
_LARGEST_S32 = 2**31 - 1


@rule("slice", masks=True)
def _slice(context: Context, node: Node, x: Array, *dynamic: Array) -> Array:
    lengths, strides = node.attrs["lengths"], node.attrs["strides"]
    starts = node.attrs["starts"]
    if dynamic:
        at = _starts(node, lengths, dynamic)
        x = lax.dynamic_slice(x, at, lengths, allow_negative_indices=False)
        starts = [0] * x.ndim
    if x.shape == node.type.shape:
        return x
    part = zip(starts, lengths, strides, strict=True)
    return cut(context, x, dict(enumerate(slice(at, at + n, step) for at, n, step in part)))


@rule("put_slice")
def _put_slice(context: Context, node: Node, x: Array, update: Array, *dynamic: Array) -> Array:
    x, update = cast(x, node.type.dtype), cast(update, node.type.dtype)
    if update.size > 1:
        update, *starts = separated(context, update, *dynamic)
        dynamic = tuple(starts)
    at = _starts(node, update.shape, dynamic)
    if not context.target.has(Quirk.WIDENS_UPDATES):
        return lax.dynamic_update_slice(x, update, at, allow_negative_indices=False)
    bits = lax.dynamic_update_slice(as_bits(x), as_bits(update), at, allow_negative_indices=False)
    return from_bits(bits, node.type.dtype)


def separated(context: Context, *operands: Array) -> tuple[Array, ...]:
    """The operands of an update in place, computed before it overwrites what they may read.

    Our own XLA gets `runtime.cpu.overlap`, which costs nothing where there is no overlap. Another
    drops optimization barriers before it fuses, and inlines a loop of one step, but not one of two.
    """
    if not (context.target.foreign and context.target.has(Quirk.OVERLAPPING_UPDATES)):
        return operands
    pair = operands, tuple(lax.full_like(x, 0) for x in operands)
    swapped_twice: tuple[Array, ...] = lax.fori_loop(0, 2, lambda _, p: (p[1], p[0]), pair)[0]
    return swapped_twice


def _starts(node: Node, lengths: Shape, dynamic: tuple[Array, ...]) -> list[ArrayLike]:
    """Every axis's start, in one type. The node's last inputs replace those of `dynamic_axes`."""
    static, shape = node.attrs["starts"], node.inputs[0].shape
    given = dict(zip(node.attrs["dynamic_axes"], map(as_index, dynamic), strict=True))
    dtype = np.result_type(index_type(max(shape, default=0)), *(i.dtype for i in given.values()))
    return [
        _clamped(convert(given[axis], dtype), shape[axis] - lengths[axis])
        if axis in given
        else dtype.type(start)
        for axis, start in enumerate(static)
    ]


def _clamped(start: Array, last: int) -> Array:
    """XLA forgets to, on a split axis and when it merges two slices (JAX 0.10.2 and 0.12.2)."""
    return lax.clamp(scalar(0, start), start, scalar(last, start))


@rule("gather")
def _gather(context: Context, node: Node, x: Array, indices: Array) -> Array:
    axes = node.attrs["axes"]
    kept = tuple(range(indices.ndim - 1, len(node.type.shape)))
    return _read(context, *_tied(context, x, indices), lax.GatherDimensionNumbers(kept, axes, axes))


@rule("take")
def _take(context: Context, node: Node, x: Array, indices: Array) -> Array:
    axis, (x, indices) = node.attrs["axis"], _tied(context, x, indices)
    kept = (*range(axis), *range(axis + indices.ndim, len(node.type.shape)))
    numbers = lax.GatherDimensionNumbers(kept, (axis,), (axis,))
    return _read(context, x, lax.expand_dims(indices, (-1,)), numbers)


@rule("take_along_axis")
def _take_along_axis(context: Context, node: Node, x: Array, indices: Array) -> Array:
    """On every other axis, `indices` is as long as `x`."""
    axis = node.attrs["axis"]
    others = tuple(other for other in range(x.ndim) if other != axis)
    numbers = lax.GatherDimensionNumbers((), (axis,), (axis,), others, others)
    return _read(context, x, lax.expand_dims(indices, (-1,)), numbers)


def _tied(context: Context, table: Array, indices: Array) -> tuple[Array, Array]:
    """Tied to its indices, a table's widening stays in the loop and fuses with the lookup."""
    if (
        context.target.has(Quirk.WIDENS_WHOLE_TABLES)
        and is_float(table)
        and table.dtype.itemsize == 2
    ):
        table, indices = lax.optimization_barrier((table, indices))
    return table, indices


def _read(context: Context, x: Array, indices: Array, numbers: lax.GatherDimensionNumbers) -> Array:
    single = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else size for axis, size in enumerate(x.shape)]
    # XLA makes a slice of a gather with one index. See `_clamped`.
    indices = as_index(indices)
    last = [min(x.shape[axis] - 1, np.iinfo(indices.dtype).max) for axis in numbers.start_index_map]
    bounds = lax.broadcast(np.array(last, indices.dtype), indices.shape[:-1])
    indices = lax.clamp(scalar(0, indices), indices, bounds)
    whole = whole_index_axes(context.target, indices.ndim, indices.ndim - 1)
    indices = keep_whole(context, indices, whole)
    return lax.gather(x, indices, numbers, sizes, mode=lax.GatherScatterMode.CLIP)


def _put_each(x: Array, axes: tuple[int, ...], places: list[list[int]], updates: Array) -> Array:
    """A few known places, such as tokens to suppress, compile faster as slices."""
    for row, place in enumerate(places):
        starts = dict(zip(axes, place, strict=True))
        if all(0 <= start < x.shape[axis] for axis, start in starts.items()):
            update = lax.expand_dims(lax.index_in_dim(updates, row, keepdims=False), axes)
            x = lax.dynamic_update_slice(x, update, [starts.get(axis, 0) for axis in range(x.ndim)])
    return x


@rule("indexed_add", "indexed_put")
def _scatter(context: Context, node: Node, x: Array, indices: Array, updates: Array) -> Array:
    axes = node.attrs["axes"]
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, updates.ndim)), axes, axes)
    if node.op == "indexed_add":
        scatter = lax.scatter_add
        x, updates = (convert(z, accumulator(node.type.dtype)) for z in (x, updates))
    else:
        scatter = lax.scatter
        x, updates = operands(node.type.dtype, x, updates)
        places = elements(node.inputs[1])
        if places is not None and len(places) <= _FEW_PLACES and not partitioned(context):
            return _put_each(x, axes, places.tolist(), *separated(context, updates))
    indices = as_index(indices)
    if indices.shape[:1] == (1,) and indices.size:
        # XLA makes slices of a scatter of one row, and does not clamp them when it merges them
        # with another (JAX 0.10.2). The second row is out of range, and so dropped.
        indices = lax.concatenate([indices, lax.full_like(indices, -1)], 0)
        updates = lax.concatenate([updates, updates], 0)
    if context.mesh and partitioned(context):
        if indices.dtype != np.int32 and max(x.shape, default=0) < _LARGEST_S32:
            # The partitioner aborts when it pads indices of another type (JAX 0.10.2).
            indices = lax.clamp(np.int64(-1), indices, np.int64(_LARGEST_S32))
            indices = convert(indices, np.dtype(np.int32))
        if not splits_safely(len(indices), len(context.mesh.devices)):
            indices = keep_whole(context, indices, (0, 1))
            updates = keep_whole(context, updates, (0,))
        else:
            # It would take a part of an index for all of it.
            indices = keep_whole(context, indices, (1,))
    indices, updates = separated(context, indices, updates)
    return scatter(x, indices, updates, numbers, mode=lax.GatherScatterMode.FILL_OR_DROP)
