"""The one driver of rewrites, and the builder with which rules write their replacements."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from bridge.ir.attributes import NO_ATTRS, Attrs
from bridge.ir.ops import OPS, attributes
from bridge.ir.pattern import OpPattern, may_match, node_matches
from bridge.ir.program import Graph, Node, Value
from bridge.ir.sharding import Mesh
from bridge.ir.types import DType, Shape, TensorType
from bridge.target import Target

Values = tuple[Value, ...]
Replace = Callable[..., Value | Sequence[Value] | None]


@dataclass(frozen=True, slots=True)
class Rule:
    """`replace(builder, node, **names)` returns what stands for the node's outputs, or None.

    What it returns is cast to their types. What it builds is rewritten too, so it must not build
    its own pattern again. `name` is what `explain` counts it under.
    """

    name: str
    pattern: OpPattern
    replace: Replace


class Rules(list[Rule]):
    """Rules in the order that they are tried. Sets of them add together, as lists do."""

    def on(self, pattern: OpPattern, name: str = "") -> Callable[[Replace], Replace]:
        """Add the decorated function as a rule, by default under its own name."""

        def register(replace: Replace) -> Replace:
            self.append(Rule(name or replace.__name__.lstrip("_"), pattern, replace))
            return replace

        return register


@dataclass(frozen=True, slots=True)
class Compilation:
    """What the passes over one program share. `rewrites` counts the rules that have fired."""

    target: Target
    mesh: Mesh | None = None
    rewrites: Counter[str] = field(default_factory=Counter)


def rewrite(graph: Graph, rules: Iterable[Rule], compilation: Compilation) -> Graph:
    """Apply rules in one sweep, nested graphs included, merging equal nodes and dropping dead ones.

    Nodes are visited in order, so a pattern sees inputs that are already rewritten.
    """
    return Builder(_Sweep(graph, rules, compilation)).copy_graph(graph, {}, fresh=False)


def may_fire(graph: Graph, rules: Sequence[Rule]) -> bool:
    """False if a sweep would find nothing to rewrite, which is far quicker to tell."""
    patterns = [rule.pattern for rule in rules if graph.contains(*rule.pattern.ops)]
    return any(
        node.op in pattern.ops
        and may_match(pattern, node)
        and (pattern.where is None or pattern.where(node))
        for node in (graph.walk() if patterns else ())
        for pattern in patterns
    )


def clone(graph: Graph) -> Graph:
    """A copy with values of its own, and no equal or dead nodes. It keeps what it captures."""
    return Builder().copy_graph(graph, {}, fresh=True)


def live(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """Dead-code elimination: the nodes that `results` or an effect need."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or node.has_effects:
            kept.append(node)
            needed.update(node.reads if node.graphs else node.inputs)
    return kept[::-1]


def count_uses(graph: Graph) -> Counter[Value]:
    """How often each value is an input or a result, in nested graphs too."""
    uses = list(graph.results)
    for node in graph.walk():
        uses += node.inputs
        for inner in node.graphs:
            uses += inner.results
    return Counter(uses)


class _Sweep:
    """One run of the driver."""

    def __init__(self, graph: Graph, rules: Iterable[Rule], compilation: Compilation) -> None:
        self.compilation = compilation
        self.origins: dict[Value, Value] = {}
        self.rules: dict[str, list[Rule]] = {}
        self._graph = graph
        for rule in rules:
            for op in rule.pattern.ops:
                self.rules.setdefault(op, []).append(rule)

    @cached_property
    def uses(self) -> Counter[Value]:
        return count_uses(self._graph)


class Builder:
    """Writes one graph. A node that equals an earlier one is not written again."""

    def __init__(self, sweep: _Sweep | None = None, in_region: bool = False) -> None:
        self.in_region = in_region
        self.label = ""
        self._sweep = sweep
        self._rules = sweep.rules if sweep else {}
        self._nodes: list[Node] = []
        self._written: dict[object, Values] = {}

    @property
    def compilation(self) -> Compilation:
        assert self._sweep, "only a rule's builder belongs to a compilation"
        return self._sweep.compilation

    @property
    def partitioned(self) -> bool:
        """Whether the partitioner will split what is written here over several devices."""
        mesh = self.compilation.mesh
        return mesh is not None and len(mesh.devices) > 1 and not self.in_region

    def uses(self, value: Value) -> int:
        """How often it was read before this sweep: a guide to cost, but never to correctness."""
        assert self._sweep, "only a rule's builder knows the graph that it rewrites"
        return self._sweep.uses[self._sweep.origins.get(value, value)]

    def wrote(self, node: Node) -> bool:
        """Whether it is in this graph, and not in an enclosing one."""
        return node in reversed(self._nodes)

    def op(
        self,
        op: str,
        /,
        *inputs: Value,
        shape: Shape | None = None,
        dtype: DType | None = None,
        **given: Any,
    ) -> Value:
        """Write a node with one output, whose type is inferred unless it is given."""
        attrs, known = attributes(op, given), OPS[op]
        if shape is None:
            assert known.shape, f"{op} needs a shape"
            shape = known.shape(attrs, *(value.shape for value in inputs))
        return self.emit(op, inputs, [TensorType(dtype or known.dtype(inputs), shape)], attrs)[0]

    def emit(
        self,
        op: str,
        inputs: Iterable[Value],
        types: Iterable[TensorType],
        attrs: Attrs = NO_ATTRS,
        graphs: Iterable[Graph] = (),
    ) -> Values:
        """Write any node. Its graphs must be new, and are not rewritten."""
        outputs = tuple(map(Value, types))
        return self._add(Node(op, tuple(inputs), outputs, attrs, tuple(graphs), self.label))

    def append(self, node: Node) -> None:
        """Write a node as it is, even if it equals an earlier one."""
        self._nodes.append(node)

    def constant(self, number: complex, dtype: DType, shape: Shape = ()) -> Value:
        data = np.array(number).astype(dtype.storage).tobytes()
        return self.emit("constant", (), [TensorType(dtype, shape)], _holding(data))[0]

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.op("as_type", x, dtype=dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.op("reshape", x, shape=shape)

    def transpose(self, x: Value, axes: Iterable[int]) -> Value:
        order = tuple(axes)
        return x if order == tuple(sorted(order)) else self.op("transpose", x, axes=order)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        """Nx's implicit broadcast, which aligns the last axes."""
        axes = tuple(range(len(shape) - len(x.shape), len(shape)))
        return x if x.shape == shape else self.op("broadcast", x, shape=shape, axes=axes)

    def aggregate(self, how: str, x: Value, axes: Iterable[int]) -> Value:
        attrs: dict[str, Any] = {"axes": tuple(axes), "with": how}
        return self.op("aggregate", x, **attrs)

    def inline(self, graph: Graph, *args: Value) -> Values:
        """Write a copy of a graph's nodes, with `args` for its parameters, and give its results."""
        pairs = zip(graph.params, args, strict=True)
        values = {param: self.cast(arg, param.dtype) for param, arg in pairs}
        return self._copy_nodes(graph, values, fresh=True)

    def subgraph(self, types: Iterable[TensorType], write: Callable[..., Sequence[Value]]) -> Graph:
        """A nested graph, whose results are `write(builder, *params)`."""
        inner, params = Builder(self._sweep, self.in_region), tuple(map(Value, types))
        inner.label = self.label
        return inner.finish(params, write(inner, *params))

    def finish(self, params: Iterable[Value], results: Sequence[Value]) -> Graph:
        return Graph(tuple(params), tuple(live(self._nodes, results)), tuple(results))

    def copy_graph(self, graph: Graph, values: dict[Value, Value], *, fresh: bool) -> Graph:
        """Write and finish a graph like `graph`, where `values` stand for those that it captures.

        Unless `fresh`, the copy shares with the original the nodes that do not change.
        """
        params = tuple(Value(param.type) for param in graph.params) if fresh else graph.params
        values.update(zip(graph.params, params, strict=True))
        return self.finish(params, self._copy_nodes(graph, values, fresh=fresh))

    def _copy_nodes(self, graph: Graph, values: dict[Value, Value], *, fresh: bool) -> Values:
        outer_label, origins = self.label, self._sweep.origins if self._sweep else {}
        for node in graph.nodes:
            self.label = node.label or outer_label
            inputs = tuple(map(values.get, node.inputs, node.inputs))
            if not node.graphs and len(node.outputs) == 1:
                # Nearly every node is such, so this is most of what the passes cost.
                (old,) = node.outputs
                if fresh or inputs != node.inputs:
                    node = Node(node.op, inputs, (Value(old.type),), node.attrs, (), self.label)
                (new,) = self._add(node)
                values[old] = new
                origins.setdefault(new, old)
                continue
            in_region = self.in_region or (node.op == "shard_map" and not _leaves_axes(node))
            graphs = [
                Builder(self._sweep, in_region).copy_graph(inner, values, fresh=fresh)
                for inner in node.graphs
            ]
            outputs = self.emit(node.op, inputs, [x.type for x in node.outputs], node.attrs, graphs)
            for old, new in zip(node.outputs, outputs, strict=True):
                values[old] = new
                origins.setdefault(new, old)
        self.label = outer_label
        return tuple(values.get(value, value) for value in graph.results)

    def _add(self, node: Node) -> Values:
        if node.graphs or node.op == "callback" or not node.outputs:
            return self._rewritten(node)
        first = node.outputs[0].type
        others = [value.type for value in node.outputs[1:]] if len(node.outputs) > 1 else ()
        key = (node.op, node.inputs, node.attrs.key, first.dtype, first.shape, *others)
        outputs = self._written.get(key)
        if outputs is None:
            outputs = self._written[key] = self._rewritten(node)
        return outputs

    def _rewritten(self, node: Node) -> Values:
        for rule in self._rules.get(node.op, ()):
            if not may_match(rule.pattern, node):
                continue
            for names in node_matches(rule.pattern, node, {}):
                found = rule.replace(self, node, **names)
                if found is not None:
                    self.compilation.rewrites[rule.name] += 1
                    return self._as_outputs(rule, node, found)
        self._nodes.append(node)
        return node.outputs

    def _as_outputs(self, rule: Rule, node: Node, found: Value | Sequence[Value]) -> Values:
        outputs, found = [], [found] if isinstance(found, Value) else found
        for new, old in zip(found, node.outputs, strict=True):
            assert new.type.shape == old.type.shape, f"{rule.name} changed a shape"
            outputs.append(self.cast(new, old.type.dtype))
        return tuple(outputs)


@lru_cache(256)
def _holding(data: bytes) -> Attrs:
    return attributes("constant", {"data": data})


def _leaves_axes(region: Node) -> bool:
    """Whether it may leave some of the mesh's axes to the partitioner."""
    mesh, specs = region.attrs["mesh"], (*region.attrs["in"], *region.attrs["out"])
    named = tuple({axis for spec in specs for axes in spec for axis in axes})
    return bool(region.attrs["open"] and mesh.axis_size(named) < len(mesh.devices))
