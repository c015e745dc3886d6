"""The search for a plan: one mesh axis at a time, and over the shapes that a mesh can have."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bridge.ir.planning import Planning
from bridge.ir.program import Program, Value
from bridge.ir.sharding import Mesh, Spec
from bridge.planner.costs import Choice, Costs, Placed, Split
from bridge.planner.groups import Groups
from bridge.planner.hardware import Hardware
from bridge.planner.lifetimes import lifetimes
from bridge.planner.memory import Buffer, Peak, Timeline, slot
from bridge.planner.problem import Problem, Solution, rank
from bridge.planner.steps import Step, Steps, Tensor

_ALIKE = 1.05
"""Predicted times this close cannot be told apart. The simpler mesh wins, and then fewer bytes."""

_AIM = 0.93
"""The share of the limit to plan for. A plan that XLA finds too large costs another compile."""

_TOLLS = (1.0, 0.5, 0.25, 0.1)
"""What all of a plan's bytes count for, in its time. The next is tried if one slows it too much."""


@dataclass(frozen=True, slots=True)
class Plan:
    """A layout for every tensor of a program."""

    planner: "Planner"
    costs: Costs
    solution: Solution

    @property
    def fits(self) -> bool:
        return self.solution.peak.bytes <= self.planner.limit

    @property
    def held(self) -> int:
        """The bytes of its arguments and results, which no schedule can save."""
        flows, sizes = enumerate(self.planner.groups.flows), self.solution.sizes
        return round(sum(x.held * sizes[slot(n, Buffer.OWN)] for n, f in flows for x in f.tensors))

    def placed(self, step: Step) -> Placed:
        number = self.planner.groups.kind_of[step]
        placed = self.costs.place(self.planner.groups.kinds[number], self.solution.choices[number])
        assert placed
        return placed

    def spec(self, tensor: Tensor) -> Spec:
        layout = self.placed(tensor.step).outputs[tensor.step.outputs.index(tensor)]
        return tensor.pin or self.costs.spec(layout, len(tensor.type.shape))

    @property
    def input_specs(self) -> tuple[Spec, ...]:
        program, tensors = self.planner.program, self.planner.steps.tensors
        pairs = zip(program.body.params, program.input_specs, strict=True)
        return tuple(self._or(tensors.get(value), given, value) for value, given in pairs)

    @property
    def output_specs(self) -> tuple[Spec, ...]:
        program = self.planner.program
        ports = self.planner.steps.results, program.output_specs, program.body.results
        return tuple(self._or(*port) for port in zip(*ports, strict=True))

    def _or(self, tensor: Tensor | None, given: Spec | None, value: Value) -> Spec:
        return self.spec(tensor) if tensor else given or ((),) * len(value.shape)


class Planner:
    """What is known of a program before any mesh is tried."""

    def __init__(self, program: Program, planning: Planning, hardware: Hardware, limit: float):
        self.program, self.limit, self._aim = program, limit, _AIM * limit
        self._hardware, self._fsdp = hardware, planning.fsdp
        self.steps = Steps(program, planning)
        self.groups = Groups(self.steps, lifetimes(self.steps))
        self.timeline = Timeline(self.groups, self.steps, hardware.shared_memory)
        self._moments: list[int] = []

    def on(self, mesh: Mesh) -> Plan:
        """The axis that is planned first takes the best way to split, so both ends get a turn."""
        axes = _axes(mesh)
        orders = [axes, axes[::-1]] if len({mesh.sizes[axis] for axis in axes}) > 1 else [axes]
        costs = Costs(mesh, self._hardware, self.groups)
        best = min((self._sweep(costs, order) for order in orders), key=self._rank)
        return self._spare(self._polish(best))

    def on_any_mesh(self, devices: tuple[int, ...]) -> Plan:
        """The best over a line of these devices, and over each grid of two axes."""
        line, *grids = (
            self._sweep(Costs(mesh, self._hardware, self.groups), _axes(mesh))
            for mesh in _meshes(devices)
        )
        if not grids:
            return self._spare(line)
        grid = self._polish(min(grids, key=self._rank))
        memory, seconds = self._rank(line)
        return self._spare(grid if self._rank(grid) < (memory, seconds / _ALIKE) else line)

    def _sweep(self, costs: Costs, order: Sequence[int]) -> Plan:
        choices: Sequence[Choice] = [(Split(),) * len(costs.whole)] * len(self.groups.kinds)
        for done, axis in enumerate(order, 1):
            # The axes to come are trusted to divide the memory that this one leaves.
            later = math.prod(costs.mesh.sizes[each] for each in order[done:])
            solution = self._solve(costs, choices, axis, self._aim * later)
            choices = solution.choices
        return Plan(self, costs, solution)

    def _polish(self, plan: Plan) -> Plan:
        """Plan each axis again, now that the others are known."""
        axes = _axes(plan.costs.mesh)
        for axis in axes if len(axes) > 1 else ():
            solution = self._solve(plan.costs, plan.solution.choices, axis, self._aim)
            plan = min(plan, Plan(self, plan.costs, solution), key=self._rank)
        return plan

    def _spare(self, plan: Plan) -> Plan:
        """A plan that is about as quick and moves less, since links are the least certain cost."""
        if not plan.fits or not plan.solution.moved:
            return plan
        seconds, moved = plan.solution.seconds, plan.solution.moved
        for axis in _axes(plan.costs.mesh):
            problem = Problem(self.groups, plan.costs, plan.solution.choices, axis, self._fsdp)
            for toll in (share * seconds / moved for share in _TOLLS):
                found = problem.solve(self.timeline, self._aim, self._moments, toll)
                if found.seconds <= _ALIKE * seconds:
                    if rank(found, self._aim, toll) < rank(plan.solution, self._aim, toll):
                        plan = Plan(self, plan.costs, found)
                    break
        return plan

    def _solve(self, costs: Costs, choices: Sequence[Choice], axis: int, limit: float) -> Solution:
        if not choices:
            return Solution((), 0.0, 0, 0.0, Peak(0, 0), self.timeline.at(0))
        problem = Problem(self.groups, costs, choices, axis, self._fsdp)
        return problem.solve(self.timeline, limit, self._moments)

    def _rank(self, plan: Plan) -> tuple[float, float]:
        return rank(plan.solution, self._aim)


def _axes(mesh: Mesh) -> list[int]:
    return [axis for axis, size in enumerate(mesh.sizes) if size > 1] or [0]


def _meshes(devices: tuple[int, ...]) -> Iterator[Mesh]:
    count = len(devices)
    yield Mesh(("x",), (count,), devices)
    for inner in range(2, count // 2 + 1):
        if count % inner == 0:
            yield Mesh(("x", "y"), (count // inner, inner), devices)
