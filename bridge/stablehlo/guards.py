"""Steers a loaded module around the faults of XLA that our own rules avoid as they lower."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from bridge.stablehlo.editing import clamped, filled, integers, replace_results, with_element
from bridge.stablehlo.parse import call_target, operations
from bridge.stablehlo.partitioner import guard_partitioned
from bridge.target import Quirk, Target


def guard_module(module: ir.Module, target: Target, devices: int) -> None:
    """Edit `module`, which will run on this many devices, without changing what it means."""
    unguarded = target.foreign and target.has(Quirk.OVERLAPPING_UPDATES)
    for op in list(operations(module)):
        if op.name == "stablehlo.convolution":
            _pad_beforehand(op)
            _pad_misread_axes(op)
        if op.name == "stablehlo.gather":
            _clamp_indices(op)
        if op.name == "stablehlo.scatter":
            _add_dropped_row(op)
    for op in list(operations(module)):
        if op.name == "stablehlo.pad":
            _cut_afterwards(op)
    for op in list(operations(module)):
        name = op.name.partition("hlo.")[2]
        if name in ("dynamic_slice", "dynamic_update_slice"):
            _clamp_starts(op, name)
        if devices > 1:
            guard_partitioned(op, target, devices)
        if name in ("dynamic_update_slice", "scatter") and unguarded:
            _separate_updates(op)
        if "gesdd" in call_target(op) or "gesvd" in call_target(op):
            _turn_infinities_to_nan(op)


def misread_as_groups(
    sizes: Sequence[int], strides: Sequence[int], padding: Sequence[Sequence[int]]
) -> list[int]:
    """The spatial axes that need an element of padding, if a convolution's input is spread out.

    XLA may take such an axis for a batch of its own making, and then aborts if it swaps the input
    with a larger kernel (JAX 0.10.2 and 0.12.2). It also folds a `pad` into the convolution.
    """
    windows = enumerate(zip(sizes, strides, padding, strict=True))
    return [at for at, (size, stride, edges) in windows if size == stride + 1 and not any(edges)]


def _clamp_starts(op: Any, name: str) -> None:
    """See `bridge.lower.indexing._clamped`."""
    whole = op.operands[0].type.shape
    part = (op.results[0] if name == "dynamic_slice" else op.operands[1]).type.shape
    first = len(op.operands) - len(whole)
    with ir.InsertionPoint(op), op.location:
        for position, (size, length) in enumerate(zip(whole, part, strict=True), first):
            op.operands[position] = clamped(op.operands[position], 0, size - length)


def _clamp_indices(op: Any) -> None:
    """See `bridge.lower.indexing._read`."""
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    (x, indices), sizes = op.operands, integers(op, "slice_sizes", [])
    last = np.array(
        [x.type.shape[axis] - sizes[axis] for axis in numbers.start_index_map], np.int64
    )
    along = [numbers.index_vector_dim] if numbers.index_vector_dim < indices.type.rank else []
    with ir.InsertionPoint(op), op.location:
        wide = _as_s64(indices)
        bounds = stablehlo.broadcast_in_dim(
            wide.type, mlir.ir_constant(last if along else last[0]), along
        )
        op.operands[1] = stablehlo.clamp(filled(wide.type, np.int64(0)), wide, bounds)


def _add_dropped_row(op: Any) -> None:
    """See `bridge.lower.indexing._scatter`."""
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    at, components = len(op.results), len(numbers.scattered_dims_to_operand_dims)
    if not components or np.prod(op.operands[at].type.shape) != components:
        return

    def stacked(*rows: Any) -> Any:
        row = ir.RankedTensorType.get([1, *rows[0].type.shape], rows[0].type.element_type)
        return stablehlo.concatenate([stablehlo.reshape(row, each) for each in rows], 0)

    with ir.InsertionPoint(op), op.location:
        indices = _as_s64(op.operands[at])
        op.operands[at] = stacked(indices, filled(indices.type, np.int64(-1)))
        for position in range(at + 1, len(op.operands)):
            op.operands[position] = stacked(op.operands[position], op.operands[position])
    op.attributes["scatter_dimension_numbers"] = stablehlo.ScatterDimensionNumbers.get(
        [axis + 1 for axis in numbers.update_window_dims],
        numbers.inserted_window_dims,
        numbers.input_batching_dims,
        [axis + 1 for axis in numbers.scatter_indices_batching_dims],
        numbers.scattered_dims_to_operand_dims,
        numbers.index_vector_dim + 1,
    )
    op.attributes["indices_are_sorted"] = ir.BoolAttr.get(False)


def _as_s64(indices: Any) -> Any:
    s64 = with_element(indices, ir.IntegerType.get_signless(64))
    return stablehlo.convert(s64, clamped(indices, -(2**63), 2**63 - 1))


def _pad_beforehand(op: Any) -> None:
    """The CPU's convolution reads past its input when padding is negative (JAX 0.10.2)."""
    padding, x = integers(op, "padding", []), op.operands[0]
    if not any(min(edges) < 0 for edges in padding):
        return
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    steps = integers(op, "lhs_dilation", [1] * len(padding))
    config = [(0, 0, 0)] * x.type.rank
    for axis, edges, step in zip(numbers.input_spatial_dimensions, padding, steps, strict=True):
        config[axis] = (*edges, step - 1)
    with ir.InsertionPoint(op), op.location:
        zero = filled(ir.RankedTensorType.get([], x.type.element_type), np.int32(0))
        op.operands[0] = stablehlo.pad(x, zero, *map(list, zip(*config, strict=True)))
    for name in ("padding", "lhs_dilation"):
        if name in op.attributes:
            del op.attributes[name]


def _pad_misread_axes(op: Any) -> None:
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    (x, kernel), shape = op.operands, op.result.type.shape
    sizes = [kernel.type.shape[axis] for axis in numbers.kernel_spatial_dimensions]
    strides = integers(op, "window_strides", [1] * len(sizes))
    padding = integers(op, "padding", [[0, 0] for _ in sizes])
    is_padded = isinstance(x, ir.OpResult) and x.owner.name == "stablehlo.pad"
    is_spread = is_padded or any(step > 1 for step in integers(op, "lhs_dilation", []))
    if not (is_spread and (misread := misread_as_groups(sizes, strides, padding))):
        return
    grown = list(shape)
    for at in misread:
        # A whole stride adds exactly one result.
        padding[at][1] = strides[at]
        grown[numbers.output_spatial_dimensions[at]] += 1
    op.attributes["padding"] = mlir.dense_int_elements(padding)
    op.result.set_type(ir.RankedTensorType.get(grown, op.result.type.element_type))
    with op.location:
        replace_results(op, lambda y: stablehlo.slice(y, [0] * len(shape), shape, [1] * len(shape)))


def _cut_afterwards(op: Any) -> None:
    """See `bridge.lower.shapes.pad`."""
    low, high = (integers(op, f"edge_padding_{side}", []) for side in ("low", "high"))
    if min(low + high, default=0) >= 0:
        return
    with ir.InsertionPoint(op), op.location:
        before, after = ([max(edge, 0) for edge in side] for side in (low, high))
        x, value = op.operands
        grown = stablehlo.pad(x, value, before, after, op.attributes["interior_padding"])
        starts = [max(-edge, 0) for edge in low]
        ends = [start + size for start, size in zip(starts, op.result.type.shape, strict=True)]
        op.result.replace_all_uses_with(stablehlo.slice(grown, starts, ends, [1] * len(low)))
    op.erase()


def _separate_updates(op: Any) -> None:
    """See `bridge.lower.indexing.separated`."""
    with ir.InsertionPoint(op), op.location:
        for position in range(len(op.results), len(op.operands)):
            value = op.operands[position]
            if not (isinstance(value, ir.OpResult) and value.owner.name.endswith("hlo.constant")):
                op.operands[position] = _swapped_twice(value)


def _swapped_twice(value: Any) -> Any:
    zero, one, two = (mlir.ir_constant(np.int32(n)) for n in range(3))
    zeros = filled(value.type, np.int32(0))
    types = [zero.type, value.type, value.type]
    loop = stablehlo.WhileOp(types, [zero, value, zeros])
    condition, body = (region.blocks.append(*types) for region in loop.regions)
    with ir.InsertionPoint(condition):
        less = stablehlo.ComparisonDirectionAttr.get("LT")
        stablehlo.return_([stablehlo.compare(condition.arguments[0], two, less)])
    with ir.InsertionPoint(body):
        step, first, second = body.arguments
        stablehlo.return_([stablehlo.add(step, one), second, first])
    return loop.results[1]


def _turn_infinities_to_nan(op: Any) -> None:
    """LAPACK's SVD refuses NaN, but never returns from an infinity."""
    matrix = op.operands[len(op.operands) - 1]
    with ir.InsertionPoint(op), op.location:
        poison = stablehlo.subtract(matrix, matrix)
        op.operands[len(op.operands) - 1] = stablehlo.subtract(matrix, poison)
