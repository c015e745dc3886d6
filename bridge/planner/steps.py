"""A program as one flat list of steps, each with labelled axes. Scalars are left out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bridge.ir import ops
from bridge.ir.attention import is_one_block
from bridge.ir.attributes import Role
from bridge.ir.planning import Planning
from bridge.ir.ports import ports
from bridge.ir.program import Graph, Node, Program, Value
from bridge.ir.sharding import Spec
from bridge.ir.signature import Labels
from bridge.ir.types import TensorType
from bridge.planner.trips import trips

CONTROL = ("call", "cond", "select_branch", "while", "scan")
"""The ops whose graphs are planned. A region's is already written for one device."""

Site = tuple[Node | Graph, int]
"""An input of a node, or a result of a graph."""


@dataclass(slots=True, eq=False)
class Tensor:
    """What a step makes. A `pin` is a layout that is not the planner's to choose."""

    type: TensorType
    labels: Labels
    step: "Step"
    pin: Spec | None = None
    reads: list["Read"] = field(default_factory=list)

    held: int = 0
    """How many copies last for the whole call, as arguments and results do."""

    needed_until: int = 0
    """A loop needs what it reads from outside until it ends."""


@dataclass(slots=True, eq=False)
class Read:
    """A step's use of a tensor, `runs` times in each call."""

    tensor: Tensor
    labels: Labels
    step: "Step"
    site: Site
    runs: float
    time: int
    pin: Spec | None = None


@dataclass(slots=True, eq=False)
class Step:
    """A node, or else an "argument", a "result", or a "join" of a loop's or a branch's values.

    Its `time` is the length of the longest chain of steps before it.
    """

    op: str
    runs: float
    time: int
    name: str = ""
    flops: int = 0
    reduces: bool = False

    plain_product: bool = False
    """A product of floats that none of our kernels will read as narrow weights."""

    reads: list[Read] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


class Steps:
    """`tensors` has one entry for each value that can be split. Several values may share one."""

    def __init__(self, program: Program, planning: Planning) -> None:
        self.steps: list[Step] = []
        self.tensors: dict[Value, Tensor] = {}
        self.results: list[Tensor | None] = []
        self.end = 0
        self._ready: dict[Value, int] = {}
        self._runs, self._floor = 1.0, 0

        body, names = program.body, program.argument_names()
        for index, value in enumerate(body.params):
            pin = None if index in planning.free else program.input_specs[index]
            if argument := self._join("argument", [value], 0):
                argument.step.name, argument.pin, argument.held = names[index], pin, 1
        self._graph(body)
        self.end += 1
        self._results(program, planning)

    def _results(self, program: Program, planning: Planning) -> None:
        body, state = program.body, {result: argument for argument, result in planning.state}
        spare = Counter(body.params[index].type for index in program.donate)
        for index, (value, pin) in enumerate(zip(body.results, program.output_specs, strict=True)):
            tensor = self.tensors.get(body.params[state[index]]) if index in state else None
            if value in self.tensors:
                time, pin = self._ready[value] + 1, pin or self.tensors[value].pin
                if tensor and tensor.type == value.type and (not pin or tensor.pin in (None, pin)):
                    tensor.pin = tensor.pin or pin
                else:
                    tensor = self._join("result", [Value(value.type)], time)
                    assert tensor
                    tensor.step.name, tensor.pin = f"result {index + 1}", pin
                self._read(tensor.step, value, tensor.labels, (body, index), time, tensor.pin)
                spare[value.type] -= 1
                tensor.held += spare[value.type] < 0
            self.results.append(tensor if value in self.tensors else None)

    def _graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            time = 1 + max([self._floor, *(self._ready[value] for value in node.reads)])
            if node.op in CONTROL:
                self._control(node, time)
            else:
                self._node(node, time)
            self.end = max(self.end, time)

    def _node(self, node: Node, time: int) -> None:
        self._ready.update(dict.fromkeys(node.outputs, time if node.inputs else 0))
        if all(value.type.size <= 1 for value in (*node.inputs, *node.outputs)):
            return
        signature = ops.signature(node)
        step = Step(node.op, self._runs, time, "", ops.flops(node), signature.combine is not None)
        step.plain_product = _is_plain_product(node)
        self.steps.append(step)
        taken, given = _pins(node)
        # An `after` only waits for its second input, wherever that is.
        read = node.inputs[:1] if node.op == "after" else node.inputs
        for index, (value, labels) in enumerate(zip(read, signature.inputs, strict=False)):
            self._read(step, value, labels, (node, index), time, taken[index])
        for value, labels, pin in zip(node.outputs, signature.outputs, given, strict=True):
            step.outputs.append(Tensor(value.type, labels, step, pin))
            if value.type.size > 1:
                self.tensors[value] = step.outputs[-1]
        if node.op == "attention_grad" and is_one_block(node):
            self._keep_weights(node, time)

    def _keep_weights(self, gradient: Node, time: int) -> None:
        """With no loop around them, XLA keeps the weights, before and after they are divided."""
        q, k, *_, output = gradient.inputs[:8]
        if (made := self.tensors.get(output)) and made.step.op == "attention":
            type_ = TensorType(output.dtype, (*q.shape[:3], k.shape[2]))
            for _ in range(2):
                made.step.outputs.append(Tensor(type_, made.labels, made.step, needed_until=time))

    def _read(
        self, step: Step, value: Value, labels: Labels, site: Site, time: int, pin: Spec | None
    ) -> None:
        if tensor := self.tensors.get(value):
            step.reads.append(Read(tensor, labels, step, site, self._runs, time, pin))
            tensor.reads.append(step.reads[-1])

    def _join(self, op: str, values: Sequence[Value], time: int) -> Tensor | None:
        """A tensor that stands for all these values, and is laid out as the planner likes."""
        self._ready.update(dict.fromkeys(values, time))
        type_ = values[0].type
        if type_.size <= 1:
            return None
        step = Step(op, self._runs, time)
        step.outputs.append(Tensor(type_, tuple(range(len(type_.shape))), step))
        self.steps.append(step)
        self.tensors.update(dict.fromkeys(values, step.outputs[0]))
        return step.outputs[0]

    def _feed(self, join: Tensor | None, value: Value, site: Site, time: int) -> None:
        """A scan's rows lack the first axis of their stack, so the last axes are aligned."""
        if join:
            labels = (None, *join.labels)[len(join.labels) + 1 - len(value.shape) :]
            self._read(join.step, value, labels, site, time, None)

    def _alias(self, values: Iterable[Value], to: Value, time: int) -> None:
        for value in values:
            self._ready[value] = time
            if to in self.tensors:
                self.tensors[value] = self.tensors[to]

    def _control(self, node: Node, time: int) -> None:
        outer = self._runs, self._floor, self.end
        self._floor = self.end = time
        {"while": self._while, "scan": self._scan}.get(node.op, self._branches)(node, time)
        self.end += 1
        self._ready.update(dict.fromkeys(node.outputs, self.end))
        for graph in node.graphs:
            for value in (*graph.params, *graph.captures):
                if node.op in ("while", "scan") and (tensor := self.tensors.get(value)):
                    tensor.needed_until = max(tensor.needed_until, self.end)
        self._runs, self._floor, self.end = *outer[:2], max(outer[2], self.end)

    def _branches(self, node: Node, time: int) -> None:
        runs = self._runs
        self._runs /= 2 if node.op == "cond" else 1
        for graph in node.graphs:
            for param, value in zip(graph.params, node.inputs[node.op != "call" :], strict=True):
                self._alias([param], value, time)
            self._graph(graph)
        self._runs = runs
        for index, output in enumerate(node.outputs):
            join = self._join("join", [output], self.end + 1)
            for graph in node.graphs:
                self._feed(join, graph.results[index], (graph, index), self.end + 1)

    def _while(self, node: Node, time: int) -> None:
        condition, body = node.graphs
        joins = {}
        for index, value in enumerate(node.inputs):
            same = body.params[index], condition.params[index], node.outputs[index]
            if body.results[index] is body.params[index]:
                self._alias(same, value, time)
            else:
                joins[index] = self._join("join", same, time)
                self._feed(joins[index], value, (node, index), time)
        self._runs *= trips(node)
        self._graph(condition)
        self._graph(body)
        for index, join in joins.items():
            self._feed(join, body.results[index], (body, index), self.end)

    def _scan(self, node: Node, time: int) -> None:
        (inputs, outputs), body = ports(node), node.graphs[0]
        carried = []
        for index, port in enumerate(inputs):
            if port.tag == Role.FIXED:
                self._alias([port.inner], port.outer, time)
                continue
            join = self._join("join", [port.inner], time)
            self._feed(join, port.outer, (node, index), time)
            if port.tag == Role.CARRIED:
                carried.append((join, port.inner))
        runs, self._runs = self._runs, self._runs * max(1, node.attrs["length"])
        self._graph(body)
        for index, port in enumerate(outputs):
            if port.tag == Role.CARRIED:
                join, inner = carried.pop(0)
                self._alias([port.outer], inner, time)
            elif join := self._join("join", [port.outer], time):
                join.labels, join.step.runs = (None, *join.labels[1:]), runs
            self._feed(join, port.inner, (body, index), self.end)
        for port in inputs:
            if port.tag == Role.STACKED and (stack := self.tensors.get(port.outer)):
                stack.needed_until = max(stack.needed_until, self.end)


def _is_plain_product(node: Node) -> bool:
    return (
        node.op == "dot"
        and node.type.dtype.kind == "float"
        and all(x.type.size > 1 and not _is_narrow_weight(x) for x in node.inputs)
    )


def _is_narrow_weight(value: Value) -> bool:
    node = value.producer
    if node is None:
        return len(value.shape) == 2 and value.dtype.bits < 32
    converts = node.op in ("as_type", "transpose")
    return node.op == "dequantize" or (converts and _is_narrow_weight(node.inputs[0]))


def _pins(node: Node) -> tuple[Sequence[Spec | None], Sequence[Spec | None]]:
    if node.op == "constrain":
        return [node.attrs["spec"]], [node.attrs["spec"]]
    if node.op == "shard_map":
        return node.attrs["in"], node.attrs["out"]
    return [None] * len(node.inputs), [None] * len(node.outputs)
