"""Rolls a model's repeated layers into a loop, so that XLA compiles and loads one of them.

Each layer's weights stay where they are, and our kernels pick them by the loop's index. So this is
for one CPU device only: XLA's own products would need the weights copied into a stack.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from bridge import kernels
from bridge.ir.ops import READS_IN_PLACE
from bridge.ir.program import Graph, Node, Program
from bridge.ir.rewrite import Compilation, clone, rewrite
from bridge.passes.loops import cache_updates, keeps_types
from bridge.passes.rolling import carries
from bridge.passes.rolling.layers import split_off_preparation, stretches
from bridge.passes.rolling.loop import Surroundings, as_loop


def roll_layers(program: Program, compilation: Compilation) -> Program:
    # Under a memory limit, the nodes' order has been chosen to meet it.
    if program.mesh or program.memory_limit or not kernels.run_on(compilation.target):
        return program
    body = _graph(program.body, (), compilation)
    if body is program.body:
        return program
    return replace(program, body=rewrite(clone(body), carries.RULES, compilation))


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
