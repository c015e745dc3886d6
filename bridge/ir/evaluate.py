"""Computes a node in NumPy, where its values are so ordinary that only rounding could differ."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.ir.pattern import elements
from bridge.ir.program import Node, Value
from bridge.ir.types import DType

Exact = NDArray[np.float64]
"""A tensor of any type. Its integers are exact in f32, and its floats are finite and normal."""

_LARGEST_INTEGER = 1 << 24
_DEEPEST, _MOST_KNOWN = 8, 1 << 20
_SMALLEST_FLOAT, _LARGEST_FLOAT = 2.0**-100, 2.0**100

_TYPES = {"bf16", "f16", "f32", "f64", *(f"{sign}{n}" for sign in "su" for n in (8, 16, 32, 64))}


def evaluate(node: Node, inputs: Sequence[Exact]) -> Exact | None:
    """None for whatever is best left to the lowering: other ops, wrapping, NaN and the like."""
    if node.op not in OPS or not _has_plain_types(node) or node.attrs.get("dynamic_axes"):
        return None
    # The lowering reports a node that is malformed.
    with np.errstate(all="ignore"), suppress(ValueError, IndexError):
        if node.op in _MOVES:
            result = _MOVES[node.op](node, *inputs)
        else:
            result = _ELEMENTWISE[node.op](*inputs)
        if result is not None:
            return _rounded(
                np.broadcast_to(result, node.type.shape).astype(np.float64), node.type.dtype
            )
    return None


def known(value: Value, depth: int = _DEEPEST) -> Exact | None:
    """The elements of a small tensor that a few ops make from no argument."""
    node = value.producer
    if node is None or node.op not in OPS or not depth or value.type.size > _MOST_KNOWN:
        return None
    inputs = []
    for x in node.inputs:
        if (found := known(x, depth - 1)) is None:
            return None
        inputs.append(found)
    return evaluate(node, inputs)


def _has_plain_types(node: Node) -> bool:
    """Whether no input is truncated or wraps round before the op."""
    dtype, given = node.type.dtype, {x.dtype for x in node.inputs}
    if dtype.name not in _TYPES:
        return False
    if node.op in ("cumulative", "clip"):
        return dtype.is_integer and given == {dtype}
    if dtype.is_integer and node.op not in _COMPARISONS:
        return node.op not in _OF_FLOATS and all(each.is_integer for each in given)
    return True


def _rounded(values: Exact, dtype: DType) -> Exact | None:
    stored: Exact = values.astype(dtype.storage).astype(np.float64)
    if dtype.is_integer:
        fits = (stored == values) & (abs(values) <= _LARGEST_INTEGER)
    else:
        fits = (values == 0) | ((abs(stored) >= _SMALLEST_FLOAT) & (abs(stored) <= _LARGEST_FLOAT))
    return stored if fits.all() else None


def _iota(node: Node) -> NDArray[Any]:
    shape, axis = node.type.shape, node.attrs["axis"]
    if axis is None:
        return np.arange(node.type.size).reshape(shape)
    return np.asarray(np.indices(shape, sparse=True)[axis])


def _slice(node: Node, x: Exact) -> Exact:
    spans = zip(*(node.attrs[key] for key in ("starts", "lengths", "strides")), strict=True)
    return x[tuple(slice(start, start + length, step) for start, length, step in spans)]


def _put_slice(node: Node, target: Exact, update: Exact) -> Exact:
    spans, result = zip(node.attrs["starts"], update.shape, strict=True), target.copy()
    result[tuple(slice(start, start + length) for start, length in spans)] = update
    return result


def _take(node: Node, x: Exact, indices: Exact) -> Exact | None:
    axis = node.attrs["axis"]
    in_range = ((indices >= 0) & (indices < x.shape[axis])).all()
    return np.take(x, indices.astype(np.int64), axis) if in_range else None


def _running_sum(node: Node, x: Exact) -> Exact | None:
    is_plain = node.attrs["with"] == "add" and not node.attrs["reverse"]
    return np.cumsum(x, node.attrs["axis"]) if is_plain else None


_COMPARISONS = {
    name: getattr(np, name)
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
}
_OF_FLOATS = {"divide": np.divide, "pow": np.power, "exp": np.exp, "sin": np.sin, "cos": np.cos}

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **_OF_FLOATS,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negate": np.negative,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "select": np.where,
    "as_type": np.asarray,
}

_MOVES: dict[str, Callable[..., Any]] = {
    "constant": lambda node: elements(node.outputs[0]),
    "iota": _iota,
    "reshape": lambda node, x: x.reshape(node.type.shape),
    "concatenate": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "slice": _slice,
    "put_slice": _put_slice,
    "take": _take,
    "cumulative": _running_sum,
}

OPS = frozenset({*_ELEMENTWISE, *_MOVES})
