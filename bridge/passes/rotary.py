"""Gives rotary embeddings to our CPU kernel."""

import math

from bridge.ir.pattern import op
from bridge.ir.program import Node, Value
from bridge.ir.rewrite import Builder, Rules
from bridge.ir.types import DTYPES, Shape
from bridge.passes.layers import has_kernels

RULES = Rules()


def _is_half(node: Node, which: int) -> bool:
    """Whether a slice is the first (0) or the second (1) half of each row."""
    *leading, size = node.inputs[0].shape or (0,)
    return (
        len(node.inputs) == 1
        and size % 2 == 0
        and node.attrs["starts"] == (*(0 for _ in leading), which * size // 2)
        and node.attrs["lengths"] == node.type.shape == (*leading, size // 2)
    )


_TURNED = op(
    "concatenate",
    op("negate", op("slice", "x", where=lambda n: _is_half(n, 1), name="second"), name="negated"),
    op("slice", "x", where=lambda node: _is_half(node, 0), name="first"),
    where=lambda node: node.attrs["axis"] == len(node.type.shape) - 1,
    name="turned",
)
_ACROSS = op("multiply", _TURNED, "sin", name="across")


@RULES.on(op("add", _ACROSS, op("multiply", "x", "cos", name="along")), "rotation_kernel")
def _rotation(
    b: Builder, node: Node, x: Value, cos: Value, sin: Value, **steps: Value
) -> Value | None:
    values = x, cos, sin, *node.outputs, *steps.values()
    if not has_kernels(b) or any(value.dtype is not DTYPES["f32"] for value in values):
        return None
    if node.type != x.type or cos.shape != sin.shape or not x.type.size:
        return None
    rows = sharing(x.shape, sin.shape)
    return b.op("rotate", x, cos, sin, sharing=rows) if rows else None


def sharing(x: Shape, table: Shape) -> int | None:
    """How many rows after one another read a row of a broadcast table, if it is read in order."""
    *leading, features = (1,) * (len(x) - len(table)) + table
    varying = [axis for axis, size in enumerate(leading) if size > 1]
    start, stop = (varying[0], varying[-1] + 1) if varying else (0, 0)
    if features != x[-1] or tuple(leading[start:stop]) != x[start:stop]:
        return None
    return math.prod(x[stop:-1])
