"""A program: a flat graph of typed nodes, and how its arguments and results are laid out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from typing import Final, NamedTuple

from bridge.ir.attributes import NO_ATTRS, Attrs
from bridge.ir.planning import Forecast, Planning
from bridge.ir.sharding import Mesh, Spec
from bridge.ir.types import DType, TensorType


# Values and nodes are `Final` and not frozen, which would make them far slower to build.
@dataclass(slots=True, eq=False)
class Value:
    """A tensor in a program. It is equal only to itself, so it needs no id."""

    type: Final[TensorType]
    producer: "Node | None" = field(default=None, init=False, repr=False)
    """None for a graph's parameter."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype


@dataclass(slots=True, eq=False)
class Node:
    """One operation. `label` says where it came from, for profiles, and may be empty.

    A value's producer is the first node that is made with it. A pass that edits nodes with
    `dataclasses.replace` therefore ends with `rewrite.clone`, which gives each its own outputs.
    """

    op: Final[str]
    inputs: Final[tuple[Value, ...]]
    outputs: Final[tuple[Value, ...]]
    attrs: Final[Attrs] = NO_ATTRS
    graphs: Final[tuple["Graph", ...]] = ()
    label: Final[str] = ""

    def __post_init__(self) -> None:
        for value in self.outputs:
            if value.producer is None:
                value.producer = self

    @property
    def type(self) -> TensorType:
        """The type of the first output, which for most ops is the only one."""
        return self.outputs[0].type

    @property
    def reads(self) -> tuple[Value, ...]:
        """Its inputs, and what its graphs read from outside."""
        if not self.graphs:
            return self.inputs
        return (*self.inputs, *(value for graph in self.graphs for value in graph.captures))

    def contains(self, *ops: str) -> bool:
        """Whether it is one of these ops, or has one in its graphs."""
        return self.op in ops or any(graph.contains(*ops) for graph in self.graphs)

    @property
    def has_effects(self) -> bool:
        """Whether it must run, and run once, even if nothing reads its outputs."""
        return self.op == "callback" or (bool(self.graphs) and self.contains("callback"))


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order that they run. They may also read the values of enclosing graphs."""

    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    def walk(self) -> Iterator[Node]:
        """Every node, nested ones included."""
        for node in self.nodes:
            yield node
            for graph in node.graphs:
                yield from graph.walk()

    def contains(self, *ops: str) -> bool:
        return not self._ops.isdisjoint(ops)

    @cached_property
    def _ops(self) -> frozenset[str]:
        nested = (graph._ops for node in self.nodes for graph in node.graphs)
        return frozenset(node.op for node in self.nodes).union(*nested)

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """The values of enclosing graphs that it reads, in the order of their first use."""
        own, read = set(self.params), list[Value]()
        for node in self.nodes:
            own.update(node.outputs)
            read += node.reads
        return tuple(filterfalse(own.__contains__, dict.fromkeys((*read, *self.results))))


class Packable(NamedTuple):
    """An argument that only the CPU's kernels read, as the weights for so many vectors."""

    position: int
    transposed: bool
    vectors: int


@dataclass(frozen=True, slots=True)
class Program:
    """What is compiled, and what a program file holds.

    Without a mesh it runs on one device and every spec is None. With one, every argument has a
    spec, and a result without one is laid out by the partitioner.
    """

    name: str
    body: Graph
    mesh: Mesh | None
    input_names: tuple[str, ...]
    input_specs: tuple[Spec | None, ...]
    output_specs: tuple[Spec | None, ...]
    donate: tuple[int, ...] = ()
    precision: str = "default"
    optimize: bool = True
    """False leaves out every pass that correctness does not need."""

    memory_limit: int | None = None
    """The most bytes that it may use on each device, its arguments and results included."""

    temporaries: float | None = None
    """The bytes that recomputation aims for, as `ir.memory` counts. None leaves it to the limit."""

    saves_residuals: bool = True
    """False has the backward pass of each scan repeat its steps."""

    planning: Planning | None = None
    """What is left to the planner, until its pass has run."""

    forecast: Forecast | None = None
    """Left by that pass, which has then also chosen what to compute again."""

    packable: tuple[Packable, ...] = ()
    """Left by `passes.packing`. If there are any, the last argument says how they come."""

    def lasting_params(self) -> set[Value]:
        """Those that are not donated, and so keep their memory and their values during a call."""
        return set(self.body.params) - {self.body.params[at] for at in self.donate}

    def argument_names(self) -> list[str]:
        """What messages call each argument."""
        return [name or f"argument {index + 1}" for index, name in enumerate(self.input_names)]
