"""Has a loop over layers find their weights in a table of addresses, which it carries instead.

Most of XLA's passes take time for every tensor that the loop carries.
"""

from dataclasses import replace

from bridge.ir.pattern import made_by, op
from bridge.ir.program import Node, Program, Value
from bridge.ir.rewrite import Builder, Compilation, Rule, rewrite
from bridge.ir.types import DTYPES, TensorType


def list_addresses(program: Program, compilation: Compilation) -> Program:
    body = program.body
    if not body.contains("pick"):
        return program
    # XLA may free or reuse any other tensor once it has seen the last op that reads it.
    lasting = program.lasting_params()
    columns = (_stored(node) for node in body.walk() if node.op == "pick")
    tables = {
        column: Node("addresses", column, (Value(TensorType(DTYPES["u64"], (len(column),))),))
        for column in columns
        if lasting.issuperset(column)
    }

    def look_up(b: Builder, pick: Node) -> tuple[Value, ...] | None:
        if (table := tables.get(_stored(pick))) is None:
            return None
        index, *column = pick.inputs
        return b.emit("look_up", (index, *table.outputs, *column), [pick.type])

    body = replace(body, nodes=(*tables.values(), *body.nodes))
    rules = [Rule("listed_weights", op("pick"), look_up)]
    return replace(program, body=rewrite(body, rules, compilation))


def _stored(pick: Node) -> tuple[Value, ...]:
    """The tensors whose bytes it picks from. A reshape does not move them."""

    def source(x: Value) -> Value:
        while (node := made_by(x, "reshape")) and node.inputs[0].dtype is x.dtype:
            x = node.inputs[0]
        return x

    return tuple(map(source, pick.inputs[1:]))
