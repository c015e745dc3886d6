"""Writes a plan into its program, as the constraints that leave the partitioner no other way.

Only the tensors around a decision are constrained. Propagation lays out those between.
"""

from dataclasses import replace

from bridge.ir.program import Graph, Node, Program, Value
from bridge.ir.rewrite import Builder
from bridge.ir.sharding import Spec
from bridge.planner.costs import WHOLE
from bridge.planner.search import Plan
from bridge.planner.steps import CONTROL, Site, Tensor


def constrained(plan: Plan) -> Program:
    program = plan.planner.program
    return replace(
        program,
        body=_Writer(plan).graph(program.body)
        if len(plan.costs.mesh.devices) > 1
        else program.body,
        input_specs=plan.input_specs,
        output_specs=plan.output_specs,
        planning=None,
    )


def _is_converted(tensor: Tensor) -> bool:
    """Whether it is an argument in another form, which a constraint would hide from the kernels."""
    step = tensor.step
    return step.op in ("dequantize", "as_type", "transpose") and all(
        read.tensor.step.op == "argument" or _is_converted(read.tensor) for read in step.reads
    )


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._values: dict[Value, Value] = {}
        self._arguments = set(plan.planner.program.body.params)
        self._before: dict[Site, list[Spec]] = {}
        self._fixed: set[Tensor] = set()
        costs, groups = plan.costs, plan.planner.groups
        for step in plan.planner.steps.steps:
            placed = plan.placed(step)
            decides = not groups.kinds[groups.kind_of[step]].follows and step not in groups.given
            if decides or placed.partial:
                around = (*step.outputs, *(read.tensor for read in step.reads))
                self._fixed.update(tensor for tensor in around if not _is_converted(tensor))
            for read, target in zip(step.reads, placed.reads, strict=True):
                tensor, rank = read.tensor, len(read.labels)
                source = plan.placed(tensor.step).outputs[tensor.step.outputs.index(tensor)]
                if source != target:
                    via, _ = costs.route(tensor.type, source, target)
                    stops = [via] if via not in (source, target) else []
                    self._before[read.site] = [costs.spec(each, rank) for each in (*stops, target)]
                    self._fixed.update([tensor], step.outputs)

    def graph(self, graph: Graph) -> Graph:
        builder = Builder()
        params = [Value(param.type) for param in graph.params]
        for old, new in zip(graph.params, params, strict=True):
            self._define(builder, old, new)
        for node in graph.nodes:
            builder.label = node.label
            inputs = [self._read(builder, x, (node, i)) for i, x in enumerate(node.inputs)]
            tensor = (
                self._plan.planner.steps.tensors.get(node.outputs[0]) if node.op == "dot" else None
            )
            if tensor and self._plan.placed(tensor.step).scatters:
                self._define(
                    builder, node.outputs[0], self._scattered(builder, node, tensor, inputs)
                )
                continue
            graphs = [
                self.graph(inner)
                if node.op in CONTROL
                else Builder().copy_graph(inner, self._values, fresh=True)
                for inner in node.graphs
            ]
            types = [value.type for value in node.outputs]
            outputs = builder.emit(node.op, inputs, types, node.attrs, graphs)
            for old, new in zip(node.outputs, outputs, strict=True):
                self._define(
                    builder, old, new if node.op in CONTROL else self._sum(builder, old, new)
                )
        results = [self._read(builder, x, (graph, i)) for i, x in enumerate(graph.results)]
        return builder.finish(params, results)

    def _scattered(self, builder: Builder, dot: Node, made: Tensor, inputs: list[Value]) -> Value:
        placed, costs = self._plan.placed(made.step), self._plan.costs
        sides = zip(costs.mesh.names, placed.reads[0], *placed.summed, *placed.outputs, strict=True)
        summed = {name: to for name, read, at, to in sides if read != WHOLE and at == WHOLE}
        attrs = {
            "in": tuple(map(costs.spec, placed.reads, (len(x.shape) for x in inputs))),
            "out": self._plan.spec(made),
            "axis": max(summed.values()),
            "axes": tuple(name for name, to in summed.items() if to != WHOLE),
            "others": tuple(name for name, to in summed.items() if to == WHOLE),
        }
        return builder.emit("scattered_dot", inputs, [dot.type], dot.attrs | attrs)[0]

    def _sum(self, builder: Builder, old: Value, new: Value) -> Value:
        """XLA makes a reduce-scatter of a sum and a slice. Asked for one, it may gather instead."""
        if tensor := self._plan.planner.steps.tensors.get(old):
            placed = self._plan.placed(tensor.step)
            if placed.summed != placed.outputs:
                spec = self._plan.costs.spec(placed.summed[0], len(new.shape))
                return builder.op("constrain", new, spec=spec)
        return new

    def _define(self, builder: Builder, old: Value, new: Value) -> None:
        tensor = self._plan.planner.steps.tensors.get(old)
        if tensor and tensor in self._fixed and old not in self._arguments:
            new = builder.op("constrain", new, spec=self._plan.spec(tensor))
        self._values[old] = new

    def _read(self, builder: Builder, old: Value, site: Site) -> Value:
        value = self._values[old]
        for spec in self._before.get(site, ()):
            value = builder.op("constrain", value, spec=spec)
        return value
