"""Finds the stretch of a graph in which the same nodes come again and again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.ir.ops import READS_IN_PLACE
from bridge.ir.program import Node

LEAST_SAVED_NODES = 100
"""Fewer compile too quickly to be worth a loop."""

_LEAST_LAYERS = 3
_PERIODS_TRIED = 8


@dataclass(frozen=True, slots=True)
class Stretch:
    """From the node at `start`, so many layers of `period` nodes each."""

    start: int
    period: int
    count: int

    @property
    def end(self) -> int:
        return self.start + self.count * self.period

    @property
    def saved_nodes(self) -> int:
        return (self.count - 1) * self.period

    def layers(self, nodes: Sequence[Node]) -> list[Sequence[Node]]:
        return [nodes[at : at + self.period] for at in range(self.start, self.end, self.period)]


def split_off_preparation(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that read no kernel's activations, even indirectly, and the others.

    The first are masks, tables and the like. They are traced amid the first layer that reads them,
    and would set it apart from the later ones.
    """
    active = {node.inputs[0] for node in nodes if node.op in READS_IN_PLACE}
    before: list[Node] = []
    after: list[Node] = []
    for node in nodes:
        if node.graphs or node.has_effects or not active.isdisjoint(node.inputs):
            after.append(node)
            active.update(node.outputs)
        else:
            before.append(node)
    return before, after


def stretches(nodes: Sequence[Node]) -> list[Stretch]:
    """Those whose layers have the same ops and types, the best first. Their wiring may differ."""
    numbers: dict[object, int] = {}
    kinds = np.array([numbers.setdefault(_kind(node), len(numbers)) for node in nodes])
    found = []
    for period in _likely_periods(kinds.tolist()):
        breaks = np.flatnonzero(np.r_[True, kinds[period:] != kinds[:-period], True])
        longest = int(np.diff(breaks).argmax())
        start, length = int(breaks[longest]), int(breaks[longest + 1] - breaks[longest]) - 1
        count = length // period + 1
        # A first layer often reads other values than the rest.
        found += [Stretch(start, period, count), Stretch(start + period, period, count - 1)]
    worthy = [x for x in found if x.count >= _LEAST_LAYERS and x.saved_nodes >= LEAST_SAVED_NODES]
    return sorted(worthy, key=lambda stretch: -stretch.saved_nodes)


def _kind(node: Node) -> object:
    if node.graphs or node.has_effects:
        return node
    return node.op, node.attrs.key, *(value.type for value in (*node.inputs, *node.outputs))


def _likely_periods(kinds: Sequence[int]) -> Iterator[int]:
    """A node that each layer has once comes again after a period, all through the stretch."""
    last: dict[int, int] = {}
    covered: Counter[int] = Counter()
    for at, kind in enumerate(kinds):
        if kind in last:
            covered[at - last[kind]] += at - last[kind]
        last[kind] = at
    return (period for period, _ in covered.most_common(_PERIODS_TRIED))
