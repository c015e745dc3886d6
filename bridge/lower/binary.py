"""Element-wise ops of two or three tensors."""

from collections.abc import Callable

import numpy as np
from jax import lax

from bridge.ir.program import Node
from bridge.lower.casting import as_index, cast, convert, operands, scalar, truth
from bridge.lower.shapes import broadcast_to
from bridge.lower.table import Array, Context, rule
from bridge.target import Quirk

Binary = Callable[[Array, Array], Array]


def _right_shift(x: Array, count: Array) -> Array:
    shift = lax.shift_right_logical if x.dtype.kind == "u" else lax.shift_right_arithmetic
    return shift(x, count)


def _pow(base: Array, exponent: Array) -> Array:
    if base.dtype.kind not in "iu":
        return lax.pow(base, exponent)

    # `lax.pow` takes no integers, and `jnp.power` reads only six bits of the exponent.
    def square_and_multiply(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        result, square, rest = state
        result = lax.select(truth(lax.bitwise_and(rest, one)), lax.mul(result, square), result)
        return result, lax.mul(square, square), lax.shift_right_logical(rest, one)

    one, shape = scalar(1, base), lax.broadcast_shapes(base.shape, exponent.shape)
    base, exponent = broadcast_to(base, shape), broadcast_to(exponent, shape)
    start = (lax.broadcast(one, shape), base, exponent)
    result: Array = lax.fori_loop(0, 8 * base.dtype.itemsize, square_and_multiply, start)[0]
    if base.dtype.kind == "u":
        return result
    fraction = lax.bitwise_and(lax.lt(exponent, scalar(0, base)), lax.ne(lax.abs(base), one))
    return lax.select(fraction, lax.broadcast(scalar(0, base), shape), result)


ARITHMETIC: dict[str, Binary] = {
    "add": lax.add,
    "atan2": lax.atan2,
    "bitwise_and": lax.bitwise_and,
    "bitwise_or": lax.bitwise_or,
    "bitwise_xor": lax.bitwise_xor,
    "divide": lax.div,
    "left_shift": lax.shift_left,
    "max": lax.max,
    "min": lax.min,
    "multiply": lax.mul,
    "pow": _pow,
    "quotient": lax.div,
    "remainder": lax.rem,
    "right_shift": _right_shift,
    "subtract": lax.sub,
}

_COMPARISONS: dict[str, Binary] = {
    "equal": lax.eq,
    "not_equal": lax.ne,
    "greater": lax.gt,
    "greater_equal": lax.ge,
    "less": lax.lt,
    "less_equal": lax.le,
}

_LOGICAL: dict[str, Binary] = {
    "logical_and": lax.bitwise_and,
    "logical_or": lax.bitwise_or,
    "logical_xor": lax.bitwise_xor,
}


@rule(*ARITHMETIC, masks=True)
def _arithmetic(context: Context, node: Node, x: Array, y: Array) -> Array:
    if node.op in ("max", "min"):
        x, y = _in_order(node, x), _in_order(node, y)
    return _apply(ARITHMETIC[node.op], node, *operands(node.type.dtype, x, y))


@rule("exact_divide")
def _exact_divide(context: Context, node: Node, *args: Array) -> Array:
    x, y = (broadcast_to(z, node.type.shape) for z in operands(node.type.dtype, *args))
    if x.dtype == np.float32 and context.target.has(Quirk.APPROXIMATE_DIVISION):
        # With over twice the digits, rounding twice gives what rounding once would.
        x, y = (convert(z, np.dtype(np.float64)) for z in (x, y))
    # Where `x` is NaN the divisor doesn't matter. This hides from XLA that it is a broadcast.
    return lax.div(x, lax.select(lax.ne(x, x), x, y))


@rule("integer_pow")
def _integer_pow(context: Context, node: Node, x: Array) -> Array:
    (base,) = operands(node.type.dtype, x)
    return lax.integer_pow(base, node.attrs["exponent"])


@rule(*_LOGICAL, masks=True)
def _logical(context: Context, node: Node, x: Array, y: Array) -> Array:
    return _apply(_LOGICAL[node.op], node, truth(x), truth(y))


@rule(*_COMPARISONS)
def _compare(context: Context, node: Node, x: Array, y: Array) -> Array:
    compare = _COMPARISONS[node.op]
    if x.dtype == y.dtype:
        return _apply(compare, node, x, y)
    if x.dtype.kind not in "iu" or y.dtype.kind not in "iu":
        inexact = [z.dtype for z in (x, y) if z.dtype.kind == "c" or z.dtype == np.float64]
        common = np.result_type(np.float32, *inexact)
    elif (common := np.promote_types(x.dtype, y.dtype)).kind == "f":
        return _compare_with_u64(compare, node, x, y)
    return _apply(compare, node, convert(x, common), convert(y, common))


def _compare_with_u64(compare: Binary, node: Node, x: Array, y: Array) -> Array:
    """No type holds both u64 and a signed type, so where one side is negative, the signs decide."""
    x, y = broadcast_to(x, node.type.shape), broadcast_to(y, node.type.shape)
    x_negative, y_negative = (lax.lt(z, scalar(0, z)) for z in (x, y))
    unsigned = np.dtype(np.uint64)
    return lax.select(
        lax.bitwise_or(x_negative, y_negative),
        compare(convert(y_negative, unsigned), convert(x_negative, unsigned)),
        compare(convert(x, unsigned), convert(y, unsigned)),
    )


@rule("select", masks=True)
def _select(context: Context, node: Node, predicate: Array, *choices: Array) -> Array:
    on_true, on_false = (broadcast_to(cast(x, node.type.dtype), node.type.shape) for x in choices)
    return lax.select(truth(predicate), on_true, on_false)


@rule("clip")
def _clip(context: Context, node: Node, *args: Array) -> Array:
    x, low, high = operands(node.type.dtype, *(_in_order(node, z) for z in args))
    return lax.clamp(low, x, high)


def _in_order(node: Node, x: Array) -> Array:
    """A u64 beside a signed type becomes s64. It must saturate, or it would count as negative."""
    return as_index(x) if x.dtype == np.uint64 and node.type.dtype.kind == "signed" else x


def _apply(function: Binary, node: Node, x: Array, y: Array) -> Array:
    # lax broadcasts scalars and axes of size 1 itself, which is cheaper to trace.
    shape = node.type.shape
    x, y = (z if z.ndim in (0, len(shape)) else broadcast_to(z, shape) for z in (x, y))
    return function(x, y)
