"""Patterns, which match a value by what produced it.

    op("exp", op("subtract", "x", op("aggregate", "x", attrs={"with": "max"})))

A string matches any value and names it. A name that is used twice must match one value.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.ir.ops import OPS
from bridge.ir.program import Graph, Node, Value

Bindings = dict[str, Value]


@dataclass(frozen=True, slots=True)
class OpPattern:
    """A node with one of `ops`. With no `inputs`, any will do."""

    ops: tuple[str, ...]
    inputs: tuple["Pattern", ...]
    attrs: Mapping[str, object] = field(default_factory=dict)
    where: Callable[[Node], object] | None = None
    name: str | None = None


Pattern = str | OpPattern | tuple["Pattern", ...]
"""A tuple is a choice, tried in order."""


def op(
    ops: str,
    *inputs: Pattern,
    attrs: Mapping[str, object] | None = None,
    where: Callable[[Node], object] | None = None,
    name: str | None = None,
) -> OpPattern:
    """`ops` may list several, with spaces between. `name` names the matched value."""
    return OpPattern(tuple(ops.split()), inputs, attrs or {}, where, name)


def match(pattern: Pattern, value: Value) -> Bindings | None:
    return next(_matches(pattern, value, {}), None)


def may_match(pattern: OpPattern, node: Node) -> bool:
    """A quick look at the ops of its inputs, which rules out most nodes."""
    for wanted in pattern.inputs:
        if isinstance(wanted, OpPattern):
            for x in node.inputs:
                if x.producer is not None and x.producer.op in wanted.ops:
                    break
            else:
                return False
    return True


def node_matches(pattern: OpPattern, node: Node, found: Bindings) -> Iterator[Bindings]:
    """Every way in which the node matches. A commutative op's inputs are tried in both orders."""
    if (
        node.op not in pattern.ops
        or (pattern.attrs and any(node.attrs[key] != x for key, x in pattern.attrs.items()))
        or (pattern.where and not pattern.where(node))
    ):
        return
    if not pattern.inputs:
        yield found
    elif len(pattern.inputs) == len(node.inputs):
        yield from _all_match(pattern.inputs, node.inputs, found)
        if OPS[node.op].commutative:
            yield from _all_match(pattern.inputs, node.inputs[::-1], found)


def _matches(pattern: Pattern, value: Value, found: Bindings) -> Iterator[Bindings]:
    if isinstance(pattern, str):
        if found.get(pattern, value) is value:
            yield found | {pattern: value}
    elif isinstance(pattern, tuple):
        for choice in pattern:
            yield from _matches(choice, value, found)
    elif value.producer is not None:
        for named in _matches(pattern.name, value, found) if pattern.name else (found,):
            yield from node_matches(pattern, value.producer, named)


def _all_match(
    patterns: Sequence[Pattern], values: Sequence[Value], found: Bindings
) -> Iterator[Bindings]:
    if len(patterns) == 1:
        yield from _matches(patterns[0], values[0], found)
        return
    for more in _matches(patterns[0], values[0], found):
        yield from _all_match(patterns[1:], values[1:], more)


def made_by(value: Value, *ops: str) -> Node | None:
    """Its producer, if that has one of these ops."""
    node = value.producer
    return node if node is not None and node.op in ops else None


def only_op(reducer: Graph) -> str | None:
    """The op, if the reducer only applies one to its two parameters."""
    if len(reducer.nodes) != 1:
        return None
    (only,) = reducer.nodes
    plain = set(only.inputs) == set(reducer.params) and only.outputs == reducer.results
    return only.op if plain else None


def elements(value: Value) -> NDArray[Any] | None:
    """A constant's elements, or None for any other value."""
    node = made_by(value, "constant")
    if node is None:
        return None
    data = np.frombuffer(node.attrs["data"], value.dtype.storage)
    return np.broadcast_to(data[0], value.shape) if data.size == 1 else data.reshape(value.shape)


def number(value: Value) -> Any:
    """The number that fills a constant, or None for any other value."""
    node = made_by(value, "constant")
    if node is None or len(node.attrs["data"]) != value.dtype.storage.itemsize:
        return None
    return np.frombuffer(node.attrs["data"], value.dtype.storage).item()
