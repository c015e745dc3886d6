"""Gives convolutions and normalisations to our CPU kernels, with what follows each folded in."""

from typing import Any

from bridge import kernels
from bridge.ir.pattern import Pattern, match, number, op
from bridge.ir.program import Node, Value
from bridge.ir.rewrite import Builder, Rules
from bridge.ir.types import DTYPES, TensorType
from bridge.kernels.products.plan import GROUP
from bridge.passes import folding

RULES = Rules(folding.RULES)

_F32 = DTYPES["f32"]


def has_kernels(b: Builder) -> bool:
    return kernels.run_on(b.compilation.target) and not b.partitioned


def _fits_kernel(node: Node) -> bool:
    attrs, rank = node.attrs, len(node.type.shape)
    image, window = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    orders = tuple(attrs[f"{side}_permutation"] for side in ("input", "kernel", "output"))
    steps = *attrs["input_dilation"], *attrs["kernel_dilation"]
    return (
        rank in (3, 4)
        and orders == (image, window, image)
        and {*steps, attrs["feature_group_size"], attrs["batch_group_size"]} == {1}
        and all(x.dtype is _F32 and x.type.size for x in (*node.inputs, *node.outputs))
        and node.inputs[0].shape[-1] == node.inputs[1].shape[-2]
        and node.type.shape[-1] % GROUP == 0
    )


@RULES.on(op("conv", where=_fits_kernel), "convolution_kernel")
def _convolution(b: Builder, node: Node) -> Value | None:
    if not has_kernels(b):
        return None
    attrs = {"strides": node.attrs["strides"], "padding": node.attrs["padding"]}
    return b.op(
        "conv_layer",
        *node.inputs,
        *folding.unchanged(b, node.type.shape[-1]),
        shape=node.type.shape,
        **attrs,
    )


def _is_row_mean(node: Node) -> bool:
    total, count = node.inputs
    if total.producer is None or total.producer.op != "aggregate":
        return False
    (x,) = total.producer.inputs
    return (
        bool(x.shape)
        and total.producer.attrs["axes"] == (len(x.shape) - 1,)
        and (node.type.shape, number(count)) == ((*x.shape[:-1], 1), x.shape[-1])
        and total.type == node.type
        and x.dtype is total.dtype is _F32
    )


def _mean(x: Pattern) -> Pattern:
    return op(
        "divide", op("aggregate", x, attrs={"with": "add"}), op("constant"), where=_is_row_mean
    )


_SQUARE = op("integer_pow", "y", attrs={"exponent": 2}), op("multiply", "y", "y")
_VARIANCE = op("add", _mean(_SQUARE), op("constant", name="epsilon"), name="variance")
_FACTOR = op("rsqrt", _VARIANCE, name="factor")
_CENTRED = op("subtract", "x", _mean("x"))


@RULES.on(op("multiply", _FACTOR, "y"), "normalization_kernel")
@RULES.on(op("multiply", op("multiply", _FACTOR, "scale"), "y"), "normalization_kernel")
@RULES.on(op("divide", "y", op("sqrt", _VARIANCE, name="factor")), "normalization_kernel")
def _normalization(
    b: Builder, node: Node, y: Value, epsilon: Value, variance: Value, factor: Value, **more: Value
) -> Value | None:
    """Not where a gradient reads the variance, which XLA then has to compute anyway."""
    if not has_kernels(b) or b.uses(factor) > 1 or b.uses(variance) > 1 or not y.type.size:
        return None
    types = {variance.type, factor.type, TensorType(_F32, (*y.shape[:-1], 1))}
    if number(epsilon) is None or len(types) > 1 or (node.type, y.dtype) != (y.type, _F32):
        return None
    centred = match(_CENTRED, y)
    x = centred["x"] if centred else y
    attrs: dict[str, Any] = {"epsilon": float(number(epsilon)), "centred": bool(centred)}
    normal = b.op("normalize", x, *folding.unchanged(b, node.type.shape[-1]), **attrs)
    return b.op("multiply", normal, more["scale"]) if more else normal
