"""From tens of thousands of steps to a few hundred decisions.

A cheap step follows the layout of one of its inputs, so each group of steps has a leader, which
alone has a choice. Groups with the same surroundings, as in repeated layers, choose together.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from bridge.ir.ops import REDUCTIONS
from bridge.planner.lifetimes import PORTS, Lifetime, is_blank
from bridge.planner.steps import Step, Steps, Tensor

_DECISIONS = 120
"""Groups are told apart by ever wider surroundings, until there are more kinds than this."""

_LEAST_ROUNDS = 3
"""Enough to tell an optimizer's moments apart by the products that their gradients come from."""

_MOST_ROUNDS = 24


@dataclass(slots=True)
class Kind:
    """`count` steps like `step`, which are laid out alike. Kinds of one `form` cost the same."""

    step: Step
    form: int
    group: int

    follows: tuple[int, int, int] | None
    """The kind that it follows, which output of that, and through which of its own reads."""

    count: int = 0


@dataclass(slots=True)
class Flow:
    """Tensors that one kind makes, and whose reads are alike: a kind, its read, and how often."""

    kind: int
    output: int
    reads: tuple[tuple[int, int, float], ...]
    tensors: list[Tensor] = field(default_factory=list)


class _Numbers(dict[Hashable, int]):
    """Numbers things in the order of their first appearance, which is the same on every host."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


class Groups:
    """A kind comes after the one that it follows."""

    def __init__(self, steps: Steps, lifetimes: dict[Tensor, Lifetime]) -> None:
        self.lifetimes = lifetimes
        self.given: set[Step] = set()
        """The steps without a choice: those that are pinned, and those that need no input."""
        forms, paths = _Numbers(), _Numbers()
        form: dict[Step, int] = {}
        followed: dict[Step, int | None] = {}
        path: dict[Step, int] = {}
        leader: dict[Step, Step] = {}
        for step in steps.steps:
            if _pinned(step) or is_blank(step):
                self.given.add(step)
            index = followed[step] = self._followed(step)
            form[step] = forms[self._form(step)]
            if index is None:
                leader[step], path[step] = step, paths[form[step]]
            else:
                source = step.reads[index].tensor
                leader[step] = leader[source.step]
                path[step] = paths[form[step], index, path[source.step], _output(source)]

        colours, numbers = _colours(steps.steps, leader, path), _Numbers()
        self.kinds: list[Kind] = []
        self.kind_of: dict[Step, int] = {}
        for step in steps.steps:
            group, index = colours[leader[step]], followed[step]
            number = self.kind_of[step] = numbers[group, path[step]]
            if number == len(self.kinds):
                follows = None
                if index is not None:
                    source = step.reads[index].tensor
                    follows = self.kind_of[source.step], _output(source), index
                self.kinds.append(Kind(step, form[step], group, follows))
            self.kinds[number].count += 1
        self.flows = self._flows(steps.steps)

    def _followed(self, step: Step) -> int | None:
        """The latest of its reads that has all its axes, unless the step deserves a choice."""
        if step.op in PORTS or step in self.given or not step.reads:
            return None
        largest = max(t.type.size for t in (*step.outputs, *(r.tensor for r in step.reads)))
        if step.flops > 16 * largest or (step.reduces and step.op not in REDUCTIONS):
            return None
        labels = {
            label
            for tensor in step.outputs
            for label, size in zip(tensor.labels, tensor.type.shape, strict=True)
            if label is not None and size > 1
        }
        candidates = [
            (read.tensor.step.time, index)
            for index, read in enumerate(step.reads)
            if read.tensor.step not in self.given and labels.issubset(read.labels)
        ]
        return max(candidates)[1] if candidates else None

    def _form(self, step: Step) -> Hashable:
        lives = self.lifetimes
        reads = [(r.tensor.type, r.labels, r.pin, lives[r.tensor].written) for r in step.reads]
        outputs = [(t.type, t.labels, t.pin, t.held, lives[t].written) for t in step.outputs]
        traits = step.op, step.runs, step.flops, step.reduces, step.plain_product
        return *traits, len(reads), *reads, *outputs

    def _flows(self, steps: list[Step]) -> list[Flow]:
        flows: dict[Hashable, Flow] = {}
        position = {read: index for step in steps for index, read in enumerate(step.reads)}
        for step in steps:
            for output, tensor in enumerate(step.outputs):
                reads = {(self.kind_of[r.step], position[r], r.runs) for r in tensor.reads}
                key = self.kind_of[step], output, tuple(sorted(reads))
                if key not in flows:
                    flows[key] = Flow(*key)
                flows[key].tensors.append(tensor)
        return list(flows.values())


def _pinned(step: Step) -> bool:
    return any(tensor.pin is not None for tensor in step.outputs) or step.op == "shard_map"


def _output(tensor: Tensor) -> int:
    return tensor.step.outputs.index(tensor)


def _colours(steps: list[Step], leader: dict[Step, Step], path: dict[Step, int]) -> dict[Step, int]:
    """Colour refinement: leaders stay alike while their neighbours are alike."""
    members: dict[Step, list[int]] = defaultdict(list)
    neighbours: dict[Step, set[tuple[int, Step]]] = defaultdict(set)
    edges = _Numbers()
    for step in steps:
        here = leader[step]
        members[here].append(path[step])
        for index, read in enumerate(step.reads):
            there = leader[read.tensor.step]
            if there is not here:
                edge = edges[path[read.tensor.step], path[step], index]
                neighbours[here].add((2 * edge, there))
                neighbours[there].add((2 * edge + 1, here))

    numbers = _Numbers()
    colours = {step: numbers[frozenset(paths)] for step, paths in members.items()}
    for done in range(_MOST_ROUNDS):
        before, numbers = len(numbers), _Numbers()
        finer = {
            step: numbers[colour, frozenset((edge, colours[n]) for edge, n in neighbours[step])]
            for step, colour in colours.items()
        }
        if len(numbers) == before or (len(numbers) > _DECISIONS and done >= _LEAST_ROUNDS):
            break
        colours = finer
    return colours
