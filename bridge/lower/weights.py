"""Quantized tensors, and the layers that our CPU kernels compute."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from bridge.ir.pattern import number
from bridge.ir.program import Node, Value
from bridge.kernels import library
from bridge.kernels.normalization import call as normalization
from bridge.kernels.products.call import Layer, convolution, product
from bridge.kernels.products.plan import FORMATS
from bridge.kernels.rotation.call import rotate
from bridge.lower.casting import convert
from bridge.lower.regions import INSERTED, partition_spec
from bridge.lower.table import Array, Context, rule


@rule("dequantize")
def _dequantize(context: Context, node: Node, codes: Array, scales: Array) -> Array:
    """A code times a bf16 scale is exact in f32."""
    columns, f32 = node.attrs["columns"], np.dtype(np.float32)
    if node.attrs["bits"] == 4:
        pairs = _spread(convert(codes, np.dtype(np.int8)), 2)
        is_high = lax.broadcasted_iota(np.int8, pairs.shape, pairs.ndim - 1)
        top = lax.shift_left(pairs, 4 - 4 * is_high)
        codes = _merged(lax.shift_right_arithmetic(top, np.int8(4)), columns)
    factors = _merged(_spread(convert(scales, f32), node.attrs["group"]), columns)
    return lax.mul(convert(codes, f32), factors)


def _spread(x: Array, count: int) -> Array:
    return lax.broadcast_in_dim(x, (*x.shape, count), range(x.ndim))


def _merged(x: Array, columns: int) -> Array:
    """The last two axes as one, of this size."""
    *leading, outer, inner = x.shape
    return lax.slice_in_dim(lax.reshape(x, (*leading, outer * inner)), 0, columns, axis=-1)


def _affine(values: Sequence[Value], scale: Array, shift: Array) -> list[Array | None]:
    """None for a scale of ones or a shift of zeros, which XLA would compile a kernel to write."""
    given = zip(values, (scale, shift), (1, 0), strict=True)
    return [None if number(value) == neutral else array for value, array, neutral in given]


@rule("normalize")
def _normalize(context: Context, node: Node, x: Array, *affine: Array) -> Array:
    scale, shift = _affine(node.inputs[1:], *affine)
    return normalization.normalize(x, scale, shift, **node.attrs)


@rule("rotate")
def _rotate(context: Context, node: Node, x: Array, cosines: Array, sines: Array) -> Array:
    return rotate(x, cosines, sines, **node.attrs)


def _layer(node: Node, arrays: Sequence[Array]) -> tuple[Sequence[Array], Layer]:
    """A node's operands, without those of what follows its product."""
    activation, joins = node.attrs["activation"], node.attrs["joins"]
    *rest, other = (*arrays, None) if joins == "none" else arrays
    operands = arrays[: len(rest) - 2]
    scale, shift = _affine(
        node.inputs[len(operands) : len(rest)], *arrays[len(operands) : len(rest)]
    )
    return operands, Layer(scale, shift, other, activation, joins)


@rule("weight_product")
def _weight_product(context: Context, node: Node, *arrays: Array) -> Array:
    (x, *stored), layer = _layer(node, arrays)
    format_, transposed = FORMATS[node.attrs["format"]], node.attrs["transposed"]
    spec = node.attrs["spec"] or ((), ())
    summed_over, made_over = spec[::-1] if transposed else spec
    made = node.type.shape[-1] // (context.mesh.axis_size(made_over) if context.mesh else 1)

    def block(x: Array, *stored: Array) -> Array:
        shape = (made, x.shape[-1]) if transposed else (x.shape[-1], made)
        result = product(format_, transposed, shape, x, *stored, layer=layer)
        if not summed_over:
            return result
        with jax.named_scope(INSERTED):
            summed: Array = lax.psum(result, summed_over)
        return summed

    if context.mesh is None or node.attrs["spec"] is None:
        return block(x, *stored)
    leading = ((),) * (x.ndim - 1)
    on_mesh = jax.shard_map(
        library.in_sequence()(block),
        mesh=context.destination.mesh(context.mesh),
        in_specs=(partition_spec((*leading, summed_over)), *[partition_spec(spec)] * len(stored)),
        out_specs=partition_spec((*leading, made_over)),
        check_vma=False,
    )
    whole: Array = on_mesh(x, *stored)
    return whole


@rule("conv_layer")
def _conv_layer(context: Context, node: Node, *arrays: Array) -> Array:
    (x, weights, *is_packed), layer = _layer(node, arrays)
    strides, padding = node.attrs["strides"], node.attrs["padding"]
    if x.ndim == 3:
        # A sequence is an image of one row.
        x, weights, strides, padding = x[:, None], weights[None], (1, *strides), ((0, 0), *padding)
    exact = context.precision is not lax.Precision.DEFAULT
    options = {"strides": strides, "padding": padding, "exact": exact}
    return convolution(x, weights, layer, *is_packed, **options).reshape(node.type.shape)
