"""Steers a loaded module around the faults of XLA's partitioner.

Each guard has a twin among the rules of `bridge.lower`, which says what goes wrong without it. The
two share the functions that say where one is needed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from bridge.stablehlo.editing import clamped, filled, integers, replace_results, with_element
from bridge.target import Quirk, Target

_LARGEST_S32 = 2**31 - 1


def guard_partitioned(op: Any, target: Target, devices: int) -> None:
    """Edit an op that may be split among this many devices, without changing what it means."""
    with ir.InsertionPoint(op), op.location:
        if op.name == "stablehlo.scatter":
            _scatter(op, devices)
        elif op.name == "stablehlo.gather":
            _gather(op, target)
        elif op.name == "stablehlo.reshape":
            axes = fragile_axes(op.operands[0].type.shape, op.result.type.shape, devices)
            replace_results(op, lambda result: _whole(result, axes))
        elif guard := _GUARDS.get(op.name.removeprefix("stablehlo.")):
            guard(op)


def shardable_axes(feature_groups: int, batch_groups: int) -> tuple[tuple[int, ...], ...]:
    """Which of the first two axes of a convolution's input, kernel and result may be sharded.

    Along a spatial axis the partitioner may count a product twice (JAX 0.10.2 and 0.12.1). Along a
    grouped one it may mix the groups up or abort, and with batch groups no axis is safe (0.10.2).
    """
    if feature_groups > 1:
        return (0,), (), (0,)
    if batch_groups > 1:
        return (), (), ()
    return (0, 1), (0, 1), (0, 1)


def splits_safely(rows: int, devices: int) -> bool:
    """Whether a scatter's rows may be split: it would scatter padding, and misplace a lone row."""
    return rows > devices and rows % devices == 0


def whole_index_axes(target: Target, rank: int, parts_axis: int) -> tuple[int, ...]:
    """The axes of a gather's indices that may not be split.

    The partitioner aborts if that of an index's parts is, even where it has only one (JAX 0.10.2).
    """
    return tuple(range(rank)) if target.has(Quirk.SPLIT_INDICES_FAIL) else (parts_axis,)


def fragile_axes(before: Sequence[int], after: Sequence[int], devices: int) -> tuple[int, ...]:
    """The axes of a reshape's result that may not be split.

    Where one is an uneven part of an axis of the operand, the partitioner takes it for granted that
    the rank has not fallen, and crashes (JAX 0.10.2).
    """
    return tuple(
        axis
        for axis, size in enumerate(after)
        if len(after) < len(before)
        and size % devices
        and any(
            whole > size and whole % size == 0 and math.prod(before[:at]) == math.prod(after[:axis])
            for at, whole in enumerate(before)
        )
    )


def _whole(value: Any, axes: Iterable[int]) -> Any:
    """Shardy puts the caller's mesh in the place of the empty one."""
    kept = set(axes)
    dimensions = ", ".join("{}" if axis in kept else "{?}" for axis in range(value.type.rank))
    sharding = ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{dimensions}]>")
    return sdy.sharding_constraint(value, sharding) if kept & {*range(value.type.rank)} else value


def _keep_whole(op: Any, axes: list[int]) -> None:
    """For an op whose operands and results have the same axes, or none."""
    for position, value in enumerate(op.operands):
        op.operands[position] = _whole(value, axes)
    replace_results(op, lambda result: _whole(result, axes))


def _scatter(op: Any, devices: int) -> None:
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    at, s32 = len(op.results), ir.IntegerType.get_signless(32)
    indices = op.operands[at]
    if (
        indices.type.element_type != s32
        and max(op.operands[0].type.shape, default=0) < _LARGEST_S32
    ):
        indices = clamped(indices, -_LARGEST_S32, _LARGEST_S32)
        indices = stablehlo.convert(with_element(indices, s32), indices)
    rank = op.operands[at + 1].type.rank
    rows = zip(
        (axis for axis in range(indices.type.rank) if axis != numbers.index_vector_dim),
        (axis for axis in range(rank) if axis not in numbers.update_window_dims),
        strict=True,
    )
    uneven = {
        own: other for own, other in rows if not splits_safely(indices.type.shape[own], devices)
    }
    op.operands[at] = _whole(indices, [*uneven, numbers.index_vector_dim])
    for position in range(at + 1, len(op.operands)):
        op.operands[position] = _whole(op.operands[position], uneven.values())


def _gather(op: Any, target: Target) -> None:
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    axes = whole_index_axes(target, op.operands[1].type.rank, numbers.index_vector_dim)
    op.operands[1] = _whole(op.operands[1], axes)


def _slice(op: Any) -> None:
    x = op.operands[0]
    if any(n == 1 < size for n, size in zip(op.result.type.shape, x.type.shape, strict=True)):
        op.operands[0] = stablehlo.optimization_barrier([x])
    names = "start_indices", "limit_indices", "strides"
    starts, ends, steps = (list(integers(op, name, [])) for name in names)
    for axis in (axis for axis, size in enumerate(op.result.type.shape) if size == 1):
        ends[axis], steps[axis] = starts[axis] + 1, 1
    for name, values in zip(names, (starts, ends, steps), strict=True):
        op.attributes[name] = ir.DenseI64ArrayAttr.get(values)


def _tie_operands(op: Any) -> None:
    """An operand that is tied to its padding is not taken for one with another padding."""
    for position, tied in enumerate(stablehlo.OptimizationBarrierOp(list(op.operands)).results):
        op.operands[position] = tied


def _pad(op: Any) -> None:
    _tie_operands(op)
    _keep_whole(op, [axis for axis, n in enumerate(integers(op, "interior_padding", [])) if n])


def _padded_axes(op: Any) -> list[int]:
    return [axis for axis, edges in enumerate(integers(op, "padding", [])) if any(edges)]


def _reduce_window(op: Any) -> None:
    if axes := _padded_axes(op):
        _tie_operands(op)
        _keep_whole(op, axes)


def _select_and_scatter(op: Any) -> None:
    wide = [axis for axis, size in enumerate(integers(op, "window_dimensions", [])) if size > 1]
    _keep_whole(op, wide + _padded_axes(op))


def _convolution(op: Any) -> None:
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    leading = (
        (numbers.input_batch_dimension, numbers.input_feature_dimension),
        (numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension),
        (numbers.output_batch_dimension, numbers.output_feature_dimension),
    )
    groups = (op.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))
    of_input, of_kernel, of_result = (
        set(range(op.result.type.rank)) - {axes[role] for role in roles}
        for axes, roles in zip(leading, shardable_axes(*groups), strict=True)
    )
    for position, axes in enumerate((of_input, of_kernel)):
        op.operands[position] = _whole(op.operands[position], axes)
    replace_results(op, lambda result: _whole(result, of_result))


def _reduce(op: Any) -> None:
    """A maximum or a minimum is NaN if any device has one."""
    x, (body,) = op.operands[0], op.regions[0].blocks
    extreme = body.operations[0].operation.name in ("stablehlo.maximum", "stablehlo.minimum")
    if not (extreme and len(body.operations) == 2 and len(op.results) == 1):
        return
    if not isinstance(x.type.element_type, ir.FloatType):
        return
    flag = ir.RankedTensorType.get([], ir.IntegerType.get_signless(1))
    found = stablehlo.ReduceOp(
        [with_element(op.result, flag.element_type)],
        [stablehlo.compare(x, x, stablehlo.ComparisonDirectionAttr.get("NE"))],
        [filled(flag, np.False_)],
        op.attributes["dimensions"],
    )
    either = found.body.blocks.append(flag, flag)
    with ir.InsertionPoint(either):
        stablehlo.return_([stablehlo.or_(*either.arguments)])
    nan = filled(op.result.type, np.float32("nan"))
    replace_results(op, lambda result: stablehlo.select(found.result, nan, result))


_GUARDS: dict[str, Callable[[Any], None]] = {
    "convolution": _convolution,
    "pad": _pad,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "select_and_scatter": _select_and_scatter,
    "slice": _slice,
}
