"""Folds into a kernel what follows it.

That is any scaling and shifting by channel, such as a bias or a batch norm. A product or a
convolution then also takes a residual, an activation and a gate.
"""

import math
from collections.abc import Sequence
from functools import partial

from bridge.ir.pattern import OpPattern, number, op
from bridge.ir.program import Node, Value
from bridge.ir.rewrite import Builder, Rules, Values
from bridge.ir.types import DTYPES
from bridge.kernels.products.plan import GROUP

RULES = Rules()

_NAME = "folded_into_kernel"


def unchanged(b: Builder, channels: int) -> list[Value]:
    """The scale and the shift that change no channel."""
    return [b.constant(value, DTYPES["f32"], (channels,)) for value in (1, 0)]


def _source(b: Builder, node: Node, layer: Value, uses: int = 1) -> Node | None:
    """The layer's node, if writing it again here computes it no more often."""
    source = layer.producer
    assert source
    if b.uses(layer) > uses or node.type != layer.type or not b.wrote(source):
        return None
    splits = source.op == "weight_product" and source.attrs["spec"] is not None
    return source if source.op == "normalize" or not (splits or layer.shape[-1] % GROUP) else None


def _again(b: Builder, source: Node, inputs: Sequence[Value], **attrs: str) -> Values:
    return b.emit(source.op, inputs, [source.type], source.attrs | attrs)


_PRODUCT = op("conv_layer weight_product", name="layer")


@RULES.on(op("add subtract multiply divide", _PRODUCT, "y"), _NAME)
@RULES.on(op("add subtract multiply divide", op("normalize", name="layer"), "y"), _NAME)
def _fold(b: Builder, node: Node, layer: Value, y: Value) -> Values | None:
    source = _source(b, node, layer)
    if source is None or source.attrs.get("joins", "none") != "none":
        return None
    is_active = source.attrs.get("activation", "none") != "none"
    # With one vector a row is also a whole tensor. As a scale, it leaves room for what follows.
    scales = _is_row(y) and not is_active and [*map(number, source.inputs[-2:])] == [1, 0]
    adds = node.op == "add" and not is_active and not _is_row(y)
    joins = adds or (node.op == "multiply" and not scales)
    if joins and y.type == layer.type and source.op != "normalize" and number(y) is None:
        return _again(b, source, (*source.inputs, y), joins=node.op)
    if is_active or not _is_row(y):
        return None
    *operands, scale, shift = source.inputs
    y = b.reshape(y, (y.type.size,))
    if node.op in ("add", "subtract"):
        return _again(b, source, (*operands, scale, _combined(b, node.op, shift, y)))
    shift = shift if number(shift) == 0 else b.op(node.op, shift, y)
    return _again(b, source, (*operands, _combined(b, node.op, scale, y), shift))


@RULES.on(op("reshape", op("weight_product", name="layer")), "reshaped_product")
def _reshape_first(b: Builder, node: Node, layer: Value) -> Values | None:
    """A layer that flattens its vectors restores their axes, which would hide what follows it."""
    source, (*leading, made) = layer.producer, node.type.shape or (0,)
    assert source
    is_plain = source.attrs["joins"] == "none" and source.attrs["spec"] is None
    keeps_rows = (made, node.type.dtype) == (layer.shape[-1], layer.dtype)
    if not (is_plain and keeps_rows and b.uses(layer) == 1 and b.wrote(source)):
        return None
    x, *rest = source.inputs
    return b.emit(
        source.op, (b.reshape(x, (*leading, x.shape[-1])), *rest), [node.type], source.attrs
    )


def _is_row(y: Value) -> bool:
    return y.type.size == (y.shape[-1] if y.shape else 1)


def _combined(b: Builder, name: str, x: Value, y: Value) -> Value:
    is_neutral = (name, number(x)) in (("add", 0), ("multiply", 1))
    return y if is_neutral and x.type == y.type else b.op(name, x, y)


def _constant(value: float) -> OpPattern:
    def is_close(node: Node) -> bool:
        found = number(node.outputs[0])
        return isinstance(found, int | float) and math.isclose(found, value, rel_tol=2e-7)

    return op("constant", where=is_close)


_SHRUNK = (
    op("divide", "layer", _constant(math.sqrt(2)), name="shrunk"),
    op("multiply", "layer", _constant(math.sqrt(0.5)), name="shrunk"),
)
_TWICE_PHI = op("add", op("erf", _SHRUNK, name="erf"), _constant(1), name="phi")
_TWICE_GELU = op("multiply", _TWICE_PHI, _PRODUCT, name="twice")
_HALF = op("multiply", _PRODUCT, _constant(0.5), name="half")

_ACTIVATIONS = (
    ("relu", op("max", _PRODUCT, _constant(0))),
    ("silu", op("multiply", _PRODUCT, op("sigmoid", "layer", name="sigmoid"))),
    ("gelu", op("divide", _TWICE_GELU, _constant(2))),
    ("gelu", op("multiply", _TWICE_GELU, _constant(0.5))),
    ("gelu", op("multiply", _HALF, _TWICE_PHI)),
)


def _activate(name: str, b: Builder, node: Node, layer: Value, **steps: Value) -> Values | None:
    """Not where a gradient reads one of the `steps` on the way."""
    source = _source(b, node, layer, uses=2 if steps else 1)
    if source is None or any(b.uses(step) > 1 for step in steps.values()):
        return None
    if source.attrs["activation"] != "none" or source.attrs["joins"] == "multiply":
        return None
    return _again(b, source, source.inputs, activation=name)


for _name, _pattern in _ACTIVATIONS:
    RULES.on(_pattern, _NAME)(partial(_activate, _name))
