"""Rolls a model's repeated layers into a loop, so that XLA compiles and loads one of them.

Each layer's weights stay where they are, and our kernels pick them by the loop's index. So this is
for one CPU device only: XLA's own products would need the weights copied into a stack.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from bridge import kernels
from bridge.ir.ops import READS_IN_PLACE
from bridge.ir.pattern import made_by, op
from bridge.ir.program import Graph, Node, Program, Value
from bridge.ir.rewrite import Builder, Compilation, Rules, Values, clone, rewrite
from bridge.passes.loops import cache_updates, keeps_types
from bridge.passes.rolling.layers import split_off_preparation, stretches
from bridge.passes.rolling.loop import Surroundings, as_loop

_RULES = Rules()


def roll_layers(program: Program, compilation: Compilation) -> Program:
    # Under a memory limit, the nodes' order has been chosen to meet it.
    if program.mesh or program.memory_limit or not kernels.run_on(compilation.target):
        return program
    body = _graph(program.body, (), compilation)
    if body is program.body:
        return program
    return replace(program, body=rewrite(clone(body), _RULES, compilation))


def _graph(graph: Graph, caches: Collection[Node], compilation: Compilation) -> Graph:
    if not graph.contains(*READS_IN_PLACE):
        return graph
    nodes = [_node(node, compilation) for node in graph.nodes]
    before, after = split_off_preparation(nodes)
    made = {value for node in nodes for value in node.outputs}
    rolled = _rolled(after, Surroundings(made, set(graph.results), caches), compilation)
    nodes = nodes if rolled == after else before + rolled
    return graph if nodes == list(graph.nodes) else replace(graph, nodes=tuple(nodes))


def _node(node: Node, compilation: Compilation) -> Node:
    if node.op not in ("while", "cond", "scan"):
        return node
    is_loop = node.op == "while" and keeps_types(node)
    caches = set(cache_updates(node.graphs[1]).values()) if is_loop else ()
    graphs = tuple(_graph(graph, caches, compilation) for graph in node.graphs)
    return node if graphs == node.graphs else replace(node, graphs=graphs)


def _rolled(nodes: list[Node], around: Surroundings, compilation: Compilation) -> list[Node]:
    """The best stretch as a loop, and so on for the nodes on each side of it."""

    def followed_by(later: Sequence[Node]) -> Surroundings:
        read = {value for node in later for value in node.reads}
        return replace(around, read_later=read.union(around.read_later))

    for stretch in stretches(nodes):
        before, after = nodes[: stretch.start], nodes[stretch.end :]
        if loop := as_loop(stretch.layers(nodes), followed_by(after)):
            compilation.rewrites["rolled_layers"] += stretch.count
            first = _rolled(before, followed_by(nodes[stretch.start :]), compilation)
            return first + loop + _rolled(after, around, compilation)
    return nodes


def _unstacked(values: Values) -> Value | None:
    """The stack of which these are the rows."""
    node = made_by(values[0], "unstack")
    return node.inputs[0] if node and node.outputs == values else None


@_RULES.on(op("stack", attrs={"axis": 0}), "stacked_cache")
def _same_stack(b: Builder, node: Node) -> Value | None:
    return _unstacked(node.inputs)


@_RULES.on(op("while", where=keeps_types), "stacked_cache")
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

    def packed(inner: Builder, values: Values) -> list[Value]:
        stack = inner.op("stack", *(values[at] for at in rows), axis=0)
        return [stack, *(values[at] for at in others)]

    def unpacked(inner: Builder, stack: Value, *rest: Value) -> Values:
        parts = inner.emit("unstack", [stack], [loop.inputs[at].type for at in rows])
        values = dict(zip((*rows, *others), (*parts, *rest), strict=True))
        return tuple(values[at] for at in range(len(values)))

    def test(inner: Builder, *params: Value) -> Values:
        return inner.inline(loop.graphs[0], *unpacked(inner, *params))

    def step(inner: Builder, *params: Value) -> list[Value]:
        return packed(inner, inner.inline(loop.graphs[1], *unpacked(inner, *params)))

    initial = packed(b, loop.inputs)
    types = [value.type for value in initial]
    graphs = b.subgraph(types, test), b.subgraph(types, step)
    return unpacked(b, *b.emit("while", initial, types, graphs=graphs))
