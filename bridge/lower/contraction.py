"""Matrix products and convolutions."""

import jax
from jax import lax

from bridge.ir.pattern import made_by
from bridge.ir.program import Node
from bridge.lower.casting import operands, scalar, widen
from bridge.lower.partitioner import keep_whole, partitioned
from bridge.lower.regions import INSERTED, partition_spec
from bridge.lower.shapes import cut, pad
from bridge.lower.table import Array, Context, rule
from bridge.stablehlo.guards import misread_as_groups
from bridge.stablehlo.partitioner import shardable_axes
from bridge.target import Quirk


@rule("dot", masks=True)
def _dot(context: Context, node: Node, x: Array, y: Array) -> Array:
    x_contracted, y_contracted = node.attrs["contract"]
    x_batch, y_batch = node.attrs["batch"]
    x, y = operands(node.type.dtype, x, y)
    if _is_better_flat(context, node):
        x, y = (lax.collapse(z, 0, len(x_contracted)) for z in (x, y))
        x_contracted = y_contracted = (0,)
    axes = (x_contracted, y_contracted), (x_batch, y_batch)
    return lax.dot_general(x, y, axes, precision=context.precision)


def _is_better_flat(context: Context, node: Node) -> bool:
    """A weight's gradient sums over leading axes. Unless they are one, XLA transposes the first
    operand inside the loop that computes it, an element at a time (JAX 0.10.2 and 0.12.2).
    """
    (x, y), contract = node.inputs, node.attrs["contract"]
    leading = tuple(range(len(contract[0])))
    return (
        context.target.has(Quirk.SLOW_TRANSPOSED_PRODUCT)
        and context.optimize
        and not (partitioned(context) or node.attrs["batch"][0])
        and contract == (leading, leading)
        and len(leading) > 1
        and x.type.size >= y.type.size
    )


@rule("scattered_dot")
def _scattered_dot(context: Context, node: Node, x: Array, y: Array) -> Array:
    attrs, over = node.attrs, node.attrs["axes"]

    def block(x: Array, y: Array) -> Array:
        partial = widen(_dot(context, node, x, y))
        with jax.named_scope(INSERTED):
            part = lax.psum_scatter(partial, over, scatter_dimension=attrs["axis"], tiled=True)
            summed: Array = lax.psum(part, attrs["others"])
        return summed

    assert context.mesh
    product: Array = jax.shard_map(
        block,
        mesh=context.destination.mesh(context.mesh),
        in_specs=tuple(map(partition_spec, attrs["in"])),
        out_specs=partition_spec(attrs["out"]),
        check_vma=False,
    )(x, y)
    return product


@rule("conv")
def _conv(context: Context, node: Node, x: Array, kernel: Array) -> Array:
    attrs = node.attrs
    x, kernel = operands(node.type.dtype, x, kernel)
    axes = lax.ConvDimensionNumbers(
        *(attrs[f"{side}_permutation"] for side in ("input", "kernel", "output"))
    )
    groups = attrs["feature_group_size"], attrs["batch_group_size"]
    padding = [(low, high) for low, high in attrs["padding"]]
    dilation = attrs["input_dilation"]
    if min(map(min, padding)) < 0:
        # The CPU's kernel reads past its input when padding is negative (JAX 0.10.2).
        config = [(0, 0, 0)] * x.ndim
        for axis, (low, high), step in zip(axes.lhs_spec[2:], padding, dilation, strict=True):
            config[axis] = (low, high, step - 1)
        x = pad(context, x, scalar(0, x), config)
        padding, dilation = [(0, 0)] * len(padding), (1,) * len(dilation)
    is_spread = max(attrs["input_dilation"]) > 1 or made_by(node.inputs[0], "pad")
    sizes = [kernel.shape[axis] for axis in axes.rhs_spec[2:]]
    misread = misread_as_groups(sizes, attrs["strides"], padding) if is_spread else []
    padding = [(0, 1) if at in misread else edges for at, edges in enumerate(padding)]
    x_whole, kernel_whole, result_whole = (
        tuple(axis for role, axis in enumerate(spec) if role not in shardable)
        for spec, shardable in zip(axes, shardable_axes(*groups), strict=True)
    )
    result = lax.conv_general_dilated(
        keep_whole(context, x, x_whole),
        keep_whole(context, kernel, kernel_whole),
        window_strides=attrs["strides"],
        padding=padding,
        lhs_dilation=dilation,
        rhs_dilation=attrs["kernel_dilation"],
        dimension_numbers=axes,
        feature_group_count=groups[0],
        batch_group_count=groups[1],
        precision=context.precision,
    )
    result = keep_whole(context, result, result_whole)
    ends = {axis: slice(node.type.shape[axis]) for axis in axes.out_spec[2:]}
    return cut(context, result, ends) if misread else result
