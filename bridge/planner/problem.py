"""How to use one mesh axis, while the others stay as they are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.ir.memory import SOURCES
from bridge.planner.costs import WHOLE, Choice, Costs, Layout, Placed, Split
from bridge.planner.groups import Flow, Groups, Kind
from bridge.planner.memory import Buffer, Floats, Peak, Timeline, slot
from bridge.planner.solver import Model
from bridge.planner.steps import Step

_LARGE = 1024
"""FSDP splits the floats that have this many elements, and two axes or more."""

_PEAKS = 6
"""The limit is imposed at the moment of the peak, and again wherever the peak then moves."""


@dataclass(frozen=True, slots=True)
class Solution:
    """A choice for each kind of step. `sent` counts a loop's collective once, `moved` each time."""

    choices: Sequence[Choice]
    seconds: float
    sent: int
    moved: float
    peak: Peak
    sizes: Floats


class Problem:
    def __init__(
        self, groups: Groups, costs: Costs, choices: Sequence[Choice], axis: int, fsdp: bool
    ) -> None:
        self._groups, self._costs, self._axis = groups, costs, axis
        self._model = Model()
        self._decisions: dict[int, range] = {}
        self._options: list[list[tuple[Choice, Placed]]] = []
        self._seconds: dict[int, float] = defaultdict(float)
        self._sent: dict[int, float] = defaultdict(float)
        self._moved: dict[int, float] = defaultdict(float)
        self._buffers: list[tuple[int, int, int]] = []

        for kind, choice in zip(groups.kinds, choices, strict=True):
            if kind.follows:
                options = self._following(kind, kind.follows, choice)
            else:
                options = self._leading(kind, choice, fsdp)
                self._decisions[kind.group] = self._model.decision(len(options))
            self._options.append(options)
            for variable, (_, placed) in zip(self._decisions[kind.group], options, strict=True):
                self._seconds[variable] += kind.count * placed.seconds
                self._sent[variable] += kind.count * placed.sent
                self._moved[variable] += kind.count * placed.sent * kind.step.runs
        for number, flow in enumerate(groups.flows):
            self._add_flow(number, flow)

    def _try(self, kind: Kind, choice: Choice, split: Split) -> tuple[Choice, Placed] | None:
        changed = (*choice[: self._axis], split, *choice[self._axis + 1 :])
        placed = self._costs.place(kind, changed)
        return (changed, placed) if placed else None

    def _unsplit(self, kind: Kind, choice: Choice) -> tuple[Choice, Placed]:
        option = self._try(kind, choice, Split())
        assert option, "a step that can be split can also be split less"
        return option

    def _leading(self, kind: Kind, choice: Choice, fsdp: bool) -> list[tuple[Choice, Placed]]:
        fixed = kind.step in self._groups.given or self._costs.mesh.sizes[self._axis] == 1
        tried = () if fixed else (self._try(kind, choice, split) for split in _splits(kind.step))
        options = [option for option in tried if option]
        if options and fsdp and _is_large_port(kind.step):
            return options
        return [self._unsplit(kind, choice), *options]

    def _following(
        self, kind: Kind, follows: tuple[int, int, int], choice: Choice
    ) -> list[tuple[Choice, Placed]]:
        source, output, read = follows
        labels = kind.step.reads[read].labels
        axes = [placed.outputs[output][self._axis] for _, placed in self._options[source]]
        found = {
            at: self._try(kind, choice, Split(None if at == WHOLE else labels[at]))
            or self._unsplit(kind, choice)
            for at in set(axes)
        }
        return [found[at] for at in axes]

    def _add_flow(self, number: int, flow: Flow) -> None:
        """Its buffers, and the collectives that take it to the layouts in which it is read."""
        kinds, costs, type_ = self._groups.kinds, self._costs, flow.tensors[0].type
        maker = self._decisions[kinds[flow.kind].group]
        made = [placed.outputs[flow.output] for _, placed in self._options[flow.kind]]
        for variable, layout, (_, placed) in zip(
            maker, made, self._options[flow.kind], strict=True
        ):
            self._buffers.append((slot(number, Buffer.OWN), variable, costs.bytes(type_, layout)))
            if placed.partial and not flow.output:
                buffer = Buffer.SCATTERED if placed.scatters else Buffer.PARTIAL
                self._buffers.append((slot(number, buffer), variable, placed.partial))

        written = self._groups.lifetimes[flow.tensors[0]].written
        # For each collective, the cases in which each group of readers needs it.
        needs: dict[tuple[Layout, Layout, float], dict[int, set[int]]] = {}
        for kind, read, runs in flow.reads:
            group = kinds[kind].group
            reader = self._decisions[group]
            # A slice is free inside a fused kernel, but a product or a loop needs it copied out.
            copies = written and not kinds[kind].follows and kinds[kind].step.op not in SOURCES
            for j, (_, placed) in enumerate(self._options[kind]):
                for i in [j] if reader == maker else range(len(maker)):
                    source, target = made[i], placed.reads[read]
                    if source == target:
                        continue
                    via, transfer = costs.route(type_, source, target)
                    if transfer.bytes:
                        cases = needs.setdefault((source, via, runs), {})
                        cases.setdefault(group, set()).add(self._model.both(maker, i, reader, j))
                    if via != target and copies:
                        traffic = 2 * len(flow.tensors) * runs * costs.bytes(type_, target)
                        case = self._model.both(maker, i, reader, j)
                        self._seconds[case] += traffic / costs.hardware.memory_bandwidth
        for (source, via, runs), readers in needs.items():
            shared = [sorted(cases) for cases in readers.values()]
            _, transfer = costs.route(type_, source, via)
            for variable in shared[0] if len(shared) == 1 else [self._model.either(shared)]:
                self._seconds[variable] += len(flow.tensors) * runs * transfer.seconds
                self._sent[variable] += len(flow.tensors) * transfer.bytes
                self._moved[variable] += len(flow.tensors) * transfer.bytes * runs
                self._buffers.append((slot(number, Buffer.COPY), variable, transfer.bytes))

    def solve(
        self, timeline: Timeline, limit: float, moments: list[int], toll: float = 0
    ) -> Solution:
        """The quickest solution within the limit, or else one that needs the least memory.

        `moments` collects the times at which memory has peaked, for later problems to start from.
        `toll` is the time that each byte moved counts for, beyond its own.
        """
        model = self._model
        seconds, sent, moved = (
            _dense(terms, model.size) for terms in (self._seconds, self._sent, self._moved)
        )
        slots, variables, sizes = np.array(self._buffers, np.int64).T
        least = sum(seconds[decision].min() for decision in self._decisions.values())
        costs = np.minimum((seconds + toll * moved) * 1e4 / (least or 1), 1e12)

        def solution(x: Floats) -> Solution:
            taken = {group: int(x[each].argmax()) for group, each in self._decisions.items()}
            options = zip(self._groups.kinds, self._options, strict=True)
            choices = [each[taken[kind.group]][0] for kind, each in options]
            used = np.bincount(slots, sizes * x[variables], timeline.slots).astype(np.float64)
            totals = float(seconds @ x), int(sent @ x), float(moved @ x)
            return Solution(choices, *totals, timeline.peak(used), used)

        def loads(bound: float) -> list[Floats]:
            weights = (timeline.at(time)[slots] * sizes / bound for time in moments)
            return [np.bincount(variables, each, model.size).astype(np.float64) for each in weights]

        found: list[Solution] = []
        for _ in range(_PEAKS):
            # Loads in units of a hopelessly small limit would be too large for the solver.
            heaviest = max((float(load.max()) for load in loads(1)), default=0)
            unit = max(limit, heaviest / self._costs.mesh.sizes[self._axis])
            x = model.cheapest(costs, loads(limit)) if heaviest < 1e5 * limit else None
            if x is None and (x := model.lightest(costs, loads(unit))) is not None:
                # Giving up a hundredth of that memory can spare many collectives.
                relaxed = 1.01 * max(float(load @ x) for load in loads(1))
                quicker = model.cheapest(costs, loads(relaxed))
                x = x if quicker is None else quicker
            found.append(solution(x if x is not None else _required(model.cheapest(costs))))
            if found[-1].peak.bytes <= limit or found[-1].peak.time in moments:
                break
            moments.append(found[-1].peak.time)
        return min(found, key=lambda each: rank(each, limit, toll))


def rank(solution: Solution, limit: float, toll: float = 0.0) -> tuple[float, float]:
    """Lower is better: first to fit, and then to be quick."""
    return max(solution.peak.bytes, limit), solution.seconds + toll * solution.moved


def _required(x: Floats | None) -> Floats:
    assert x is not None, "without a limit, every set of choices is a solution"
    return x


def _dense(terms: dict[int, float], size: int) -> Floats:
    vector = np.zeros(size)
    vector[list(terms)] = list(terms.values())
    return vector


def _splits(step: Step) -> Iterator[Split]:
    sides = [read.labels for read in step.reads] + [tensor.labels for tensor in step.outputs]
    for label in sorted({label for labels in sides for label in labels if label is not None}):
        yield Split(label)
        if len(step.outputs) == 1 and label not in step.outputs[0].labels:
            yield from (Split(label, axis) for axis in range(len(step.outputs[0].labels)))


def _is_large_port(step: Step) -> bool:
    if step.op not in ("argument", "result"):
        return False
    type_ = step.outputs[0].type
    return not type_.dtype.is_integer and len(type_.shape) > 1 and type_.size >= _LARGE
