"""Gives each computation one spelling, so that later passes and the lowering meet only that."""

from bridge.ir.pattern import number, only_op, op
from bridge.ir.program import Node, Value
from bridge.ir.rewrite import Builder, Rules
from bridge.ir.types import DTYPES

RULES = Rules()

_LARGEST_FLOAT_EXPONENT = 8
"""Beyond this, repeated multiplication of floats is less accurate than `pow`."""


@RULES.on(op("pow", "x", "exponent"), "canonical")
def _whole_power(b: Builder, node: Node, x: Value, exponent: Value) -> Value | None:
    n, dtype = number(exponent), node.type.dtype
    if not isinstance(n, int | float) or n % 1 or x.shape != node.type.shape:
        return None
    if n < 0 if dtype.is_integer else abs(n) > _LARGEST_FLOAT_EXPONENT:
        return None
    return b.op("integer_pow", x, dtype=dtype, exponent=int(n))


@RULES.on(op("divide", "x", "y"), "canonical")
def _lone_division(b: Builder, node: Node, x: Value, y: Value) -> Value | None:
    """XLA divides by a broadcast value by multiplying with its reciprocal, which rounds otherwise.

    In an eager op that saves no time, and `Nx.log10(100)` would not be 2.
    """
    if x.producer or y.producer:
        return None
    return b.op("exact_divide", x, y, shape=node.type.shape, dtype=node.type.dtype)


def _gives_whole_numbers(node: Node) -> bool:
    return node.op != "as_type" or node.type.dtype.is_integer


@RULES.on(
    op("floor ceil round as_type", op("divide", "x", "y", name="z"), where=_gives_whole_numbers),
    "canonical",
)
def _rounded_division(b: Builder, node: Node, z: Value, x: Value, y: Value) -> Value:
    """Here the last place of the quotient could change the result by one."""
    quotient = b.op("exact_divide", x, y, shape=z.shape, dtype=z.dtype)
    return b.op(node.op, quotient, dtype=node.type.dtype)


@RULES.on(
    op("pad", "x", op("constant", where=lambda node: not any(node.attrs["data"]))), "canonical"
)
def _zero_padding(b: Builder, node: Node, x: Value) -> Value:
    return b.op("pad", x, dtype=node.type.dtype, **node.attrs)


@RULES.on(op("slice put_slice"), "canonical")
def _known_starts(b: Builder, node: Node) -> tuple[Value, ...] | None:
    """Known starts are clamped attributes, so that the partitioner need not move whole shards."""
    tensors = 1 if node.op == "slice" else 2
    window = node.attrs["lengths"] if node.op == "slice" else node.inputs[1].shape
    room = [size - length for size, length in zip(node.inputs[0].shape, window, strict=True)]
    starts, dynamic = list(node.attrs["starts"]), {}
    for axis, start in zip(node.attrs["dynamic_axes"], node.inputs[tensors:], strict=True):
        starts[axis] = number(start) or 0
        if number(start) is None and room[axis]:
            dynamic[axis] = start
    clamped = tuple(int(min(max(start, 0), last)) for start, last in zip(starts, room, strict=True))
    attrs = node.attrs | {"starts": clamped, "dynamic_axes": tuple(dynamic)}
    if attrs == node.attrs:
        return None
    return b.emit(node.op, (*node.inputs[:tensors], *dynamic.values()), [node.type], attrs)


@RULES.on(op("stack"), "canonical")
def _stack(b: Builder, node: Node) -> Value:
    axis, shape = node.attrs["axis"], node.inputs[0].shape
    parts = (b.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in node.inputs)
    return b.op("concatenate", *parts, dtype=node.type.dtype, axis=axis)


@RULES.on(op("real", "x"), "canonical")
def _real_part(b: Builder, node: Node, x: Value) -> Value:
    """A cast to a real type takes the real part."""
    return x


@RULES.on(op("sort argsort", "x", where=lambda node: not node.type.shape), "canonical")
def _sorted_scalar(b: Builder, node: Node, x: Value) -> Value:
    return x if node.op == "sort" else b.constant(0, node.type.dtype)


@RULES.on(op("cumulative", "x"), "canonical")
def _one_step(b: Builder, node: Node, x: Value) -> Value | None:
    return x if x.shape[node.attrs["axis"]] == 1 else None


@RULES.on(op("reduce", "x", "initial"), "canonical")
def _plain_reducer(b: Builder, node: Node, x: Value, initial: Value) -> Value | None:
    combine, dtype = only_op(node.graphs[0]), node.type.dtype
    if combine not in ("add", "multiply", "max", "min"):
        return None
    wide = DTYPES["f32"] if dtype.kind == "float" and dtype.bits < 32 else dtype
    attrs = {"axes": node.attrs["axes"], "with": combine}
    total = b.op("aggregate", b.cast(x, dtype), shape=node.type.shape, dtype=wide, **attrs)
    return b.op(combine, total, b.cast(initial, dtype), dtype=dtype)
