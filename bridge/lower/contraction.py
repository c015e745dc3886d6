"""Matrix products and convolutions."""

from jax import lax

from bridge.graph.program import Node
from bridge.lower.casting import operands
from bridge.lower.partitioner import keep_whole
from bridge.lower.table import Array, Context, rule


@rule("dot", masks=True)
def _dot(context: Context, node: Node, x: Array, y: Array) -> Array:
    x_contracted, y_contracted = node.attrs.rows("contract", int)
    x_batch, y_batch = node.attrs.rows("batch", int)
    x, y = operands(node.type.dtype, x, y)
    axes = (x_contracted, y_contracted), (x_batch, y_batch)
    return lax.dot_general(x, y, axes, precision=context.precision)


@rule("conv")
def _conv(context: Context, node: Node, x: Array, kernel: Array) -> Array:
    """Only batch and feature axes are sharded.

    Along a spatial axis the partitioner may count a product twice (JAX 0.10.2 and 0.12.1).
    """
    attrs = node.attrs
    x, kernel = operands(node.type.dtype, x, kernel)
    axes = lax.ConvDimensionNumbers(
        *(attrs.each(f"{side}_permutation", int) for side in ("input", "kernel", "output"))
    )
    result = lax.conv_general_dilated(
        keep_whole(context, x, tuple(axes.lhs_spec[2:])),
        keep_whole(context, kernel, tuple(axes.rhs_spec[2:])),
        window_strides=attrs.each("strides", int),
        padding=[(low, high) for low, high in attrs.rows("padding", int)],
        lhs_dilation=attrs.each("input_dilation", int),
        rhs_dilation=attrs.each("kernel_dilation", int),
        dimension_numbers=axes,
        feature_group_count=attrs.get("feature_group_size", int),
        batch_group_count=attrs.get("batch_group_size", int),
        precision=context.precision,
    )
    return keep_whole(context, result, tuple(axes.out_spec[2:]))
