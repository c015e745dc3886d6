"""Matrix products and convolutions."""

from jax import lax

from bridge.graph.program import Node
from bridge.lower.casting import operands, scalar
from bridge.lower.partitioner import partitioned
from bridge.lower.shapes import pad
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
    attrs = node.attrs
    x, kernel = operands(node.type.dtype, x, kernel)
    padding = [(low, high) for low, high in attrs.rows("padding", int)]
    dilation, order = attrs.each("input_dilation", int), attrs.each("input_permutation", int)
    if partitioned(context) and max(dilation) > 1 and min(map(min, padding)) < 0:
        # The partitioner aborts on this as it does in `pad`.
        config = [(0, 0, 0)] * x.ndim
        for axis, (low, high), step in zip(order[2:], padding, dilation, strict=True):
            config[axis] = (low, high, step - 1)
        x = pad(x, scalar(0, x), config)
        padding, dilation = [(0, 0)] * len(padding), (1,) * len(dilation)
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=attrs.each("strides", int),
        padding=padding,
        lhs_dilation=dilation,
        rhs_dilation=attrs.each("kernel_dilation", int),
        dimension_numbers=lax.ConvDimensionNumbers(
            order,
            attrs.each("kernel_permutation", int),
            attrs.each("output_permutation", int),
        ),
        feature_group_count=attrs.get("feature_group_size", int),
        batch_group_count=attrs.get("batch_group_size", int),
        precision=context.precision,
    )
