"""Computes small tensors that depend on no argument, such as a table of rotary embeddings.

On the CPU, XLA would compile several kernels for each, which takes far longer than computing it.
"""

from dataclasses import replace

from bridge import kernels
from bridge.ir import evaluate
from bridge.ir.program import Graph, Node, Program, Value
from bridge.ir.rewrite import Builder, Compilation, clone

MOST_ELEMENTS = 1 << 16
"""Of one tensor, which the executable will hold."""

MOST_COMPUTED = 1 << 22
"""The elements of all the tensors that are computed for a program."""


def precompute(program: Program, compilation: Compilation) -> Program:
    if program.mesh or not kernels.run_on(compilation.target):
        return program
    body = _Precomputer(compilation).graph(program.body)
    return program if body is program.body else replace(program, body=clone(body))


class _Precomputer:
    def __init__(self, compilation: Compilation) -> None:
        self._rewrites = compilation.rewrites
        self._room = MOST_COMPUTED
        self._fixed: set[Value] = set()
        self._known: dict[Value, evaluate.Exact] = {}

    def graph(self, graph: Graph) -> Graph:
        constants, nodes = Builder(), []
        for node in graph.nodes:
            if self._fixed.issuperset(node.reads) and not node.has_effects:
                # It keeps its inputs: given only constants, XLA would interpret it, very slowly.
                self._fixed.update(node.outputs)
                self._compute(node)
                nodes.append(node)
            else:
                nodes.append(self._given_constants(constants, node))
        if nodes == list(graph.nodes):
            return graph
        made = constants.finish((), [value for node in nodes for value in node.inputs]).nodes
        return replace(graph, nodes=(*made, *nodes))

    def _compute(self, node: Node) -> None:
        if node.op not in evaluate.OPS or not all(x in self._known for x in node.inputs):
            return
        if 0 < node.type.size <= min(MOST_ELEMENTS, self._room):
            self._room -= node.type.size
            result = evaluate.evaluate(node, [self._known[x] for x in node.inputs])
            if result is not None:
                self._known[node.outputs[0]] = result

    def _given_constants(self, b: Builder, node: Node) -> Node:
        inputs = tuple(self._constant(b, value) for value in node.inputs)
        graphs = tuple(map(self.graph, node.graphs))
        is_same = (inputs, graphs) == (node.inputs, node.graphs)
        return node if is_same else replace(node, inputs=inputs, graphs=graphs)

    def _constant(self, b: Builder, value: Value) -> Value:
        if value not in self._known or not (value.producer and value.producer.inputs):
            return value
        self._rewrites["precomputed"] += 1
        data = self._known[value].astype(value.dtype.storage).tobytes()
        first = data[: value.dtype.storage.itemsize]
        data = first if data == first * value.type.size else data
        return b.op("constant", shape=value.shape, dtype=value.dtype, data=data)
