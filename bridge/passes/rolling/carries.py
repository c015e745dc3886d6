"""Tidies what loops carry, once layers have been rolled."""

from collections.abc import Sequence

from bridge.ir.pattern import made_by, op
from bridge.ir.program import Node, Value
from bridge.ir.rewrite import Builder, Rules, Values
from bridge.passes.loops import keeps_types, repacked

RULES = Rules()


def _unstacked(values: Values) -> Value | None:
    """The stack of which these are the rows."""
    node = made_by(values[0], "unstack")
    return node.inputs[0] if node and node.outputs == values else None


@RULES.on(op("stack", attrs={"axis": 0}), "stacked_cache")
def _same_stack(b: Builder, node: Node) -> Value | None:
    return _unstacked(node.inputs)


@RULES.on(op("while", where=keeps_types), "stacked_cache")
def _carry_stack(b: Builder, loop: Node) -> Values | None:
    """Caches that each step stacks for its layers, and takes apart again, stay stacked."""
    body = loop.graphs[1]
    places = {param: at for at, param in enumerate(body.params)}
    for node in body.nodes:
        if node.op == "stack" and all(value in places for value in node.inputs):
            rows = [places[value] for value in node.inputs]
            if _unstacked(tuple(body.results[at] for at in rows)):
                return _with_stack(b, loop, rows)
    return None


def _with_stack(b: Builder, loop: Node, rows: Sequence[int]) -> Values:
    others = sorted(set(range(len(loop.inputs))) - set(rows))

    def packed(inner: Builder, values: Values) -> Values:
        stack = inner.op("stack", *(values[at] for at in rows), axis=0)
        return stack, *(values[at] for at in others)

    def unpacked(inner: Builder, carried: Values) -> Values:
        parts = inner.emit("unstack", carried[:1], [loop.inputs[at].type for at in rows])
        values = dict(zip((*rows, *others), (*parts, *carried[1:]), strict=True))
        return tuple(values[at] for at in range(len(values)))

    return repacked(b, loop, packed(b, loop.inputs), packed, unpacked)


@RULES.on(op("while", where=keeps_types), "widened_carry")
def _carry_once(b: Builder, loop: Node) -> Values | None:
    """Layers that pass on a bf16 value, and the same in f32 for a kernel, need only the second."""
    pairs = list(zip(loop.inputs, loop.graphs[1].results, strict=True))
    for wide, pair in enumerate(pairs):
        if (source := tuple(map(_before_widening, pair))) in pairs:
            return _without(b, loop, pairs.index(source), wide)
    return None


def _before_widening(x: Value) -> Value | None:
    node = made_by(x, "as_type")
    widens = node and (node.inputs[0].dtype.name, x.dtype.name) == ("bf16", "f32")
    return node.inputs[0] if node and widens else None


def _without(b: Builder, loop: Node, narrow: int, wide: int) -> Values:
    def packed(inner: Builder, values: Values) -> Values:
        return *values[:narrow], *values[narrow + 1 :]

    def unpacked(inner: Builder, carried: Values) -> Values:
        again = inner.cast(carried[wide - (wide > narrow)], loop.inputs[narrow].dtype)
        return *carried[:narrow], again, *carried[narrow:]

    return repacked(b, loop, packed(b, loop.inputs), packed, unpacked)
