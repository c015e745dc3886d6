"""Has a loop over layers find their weights in a table of addresses, which it carries instead.

Most of XLA's passes, and each call of a kernel, take time for every tensor that the loop carries.
"""

from dataclasses import replace

from bridge.ir.pattern import op
from bridge.ir.program import Node, Program, Value
from bridge.ir.rewrite import Builder, Compilation, Rule, rewrite
from bridge.ir.types import DTYPES, TensorType


def list_addresses(program: Program, compilation: Compilation) -> Program:
    body = program.body
    if not body.contains("pick"):
        return program
    # XLA may free or reuse any other tensor once it has seen the last op that reads it.
    lasting = set(body.params) - {body.params[index] for index in program.donate}
    columns = (node.inputs[1:] for node in body.walk() if node.op == "pick")
    tables = {
        column: Node("addresses", column, (Value(TensorType(DTYPES["u64"], (len(column),))),))
        for column in columns
        if lasting.issuperset(column)
    }

    def look_up(b: Builder, pick: Node) -> tuple[Value, ...] | None:
        index, column = pick.inputs[0], pick.inputs[1:]
        if column not in tables:
            return None
        return b.emit("look_up", (index, *tables[column].outputs, *column), [pick.type])

    body = replace(body, nodes=(*tables.values(), *body.nodes))
    rules = [Rule("listed_weights", op("pick"), look_up)]
    return replace(program, body=rewrite(body, rules, compilation))
