"""A device's memory over time, as a linear function of the sizes of the flows' buffers."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from bridge.planner.groups import Groups
from bridge.planner.lifetimes import SCATTERS, is_blank
from bridge.planner.steps import Read, Step, Steps, Tensor

Floats = NDArray[np.float64]


class Buffer(IntEnum):
    """What each flow may keep on a device."""

    OWN = 0

    COPY = 1
    """What collectives make of it for its readers, who share that."""

    PARTIAL = 2
    """What is summed between devices to make it."""

    SCATTERED = 3
    """The same, if a reduce-scatter takes it at once."""


def slot(flow: int, buffer: Buffer) -> int:
    return flow * len(Buffer) + buffer


@dataclass(frozen=True, slots=True)
class Peak:
    time: int
    bytes: int


def _waiting_sums(steps: list[Step]) -> dict[Step, int]:
    """The time of each sum that no product needs, such as a gradient's: that of the last one."""
    needed: set[Step] = set()
    for step in reversed(steps):
        if step in needed or step.op in ("dot", "conv", "attention", "attention_grad"):
            needed.update(read.tensor.step for read in step.reads)
    waiting = [step for step in steps if step.reduces and step not in needed]
    last = {step.runs: step.time for step in sorted(waiting, key=lambda step: step.time)}
    return {step: last[step.runs] for step in waiting}


def _fills_blank(step: Step) -> bool:
    """Whether its result takes over the zeros that it starts from, which are made first."""
    return step.op in SCATTERS and bool(step.reads) and is_blank(step.reads[0].tensor.step)


def _both_orders_until(tensor: Tensor) -> int:
    """A product's operand is transposed as soon as it is made, while others still read it."""
    reordered = max((read.time for read in tensor.reads if _is_reordered(read)), default=0)
    if tensor.held or not reordered:
        return reordered
    return min(reordered, max((x.time for x in tensor.reads if not _is_reordered(x)), default=0))


def _is_reordered(read: Read) -> bool:
    """Beyond matrices, the summed axes must end the first operand, and not the second."""
    if read.step.op != "dot" or len(read.labels) < 3 or read.labels[-1] is None:
        return False
    ends_summed = read.labels[-1] not in read.step.outputs[0].labels
    return ends_summed == (read.site[1] == 1)


class Timeline:
    """Spans of time, each of which holds one slot's buffer."""

    def __init__(self, groups: Groups, steps: Steps, on_cpu: bool) -> None:
        spans, end = [], steps.end
        waits = _waiting_sums(steps.steps) if on_cpu else {}
        for number, flow in enumerate(groups.flows):
            own, copy, partial, scattered = (slot(number, buffer) for buffer in Buffer)
            for tensor in flow.tensors:
                life, made = groups.lifetimes[tensor], tensor.step.time
                spans += [(own, 0, end)] * tensor.held
                if life.stored:
                    spans.append((own, 1 if _fills_blank(tensor.step) else made, life.end))
                if on_cpu and (until := _both_orders_until(tensor)):
                    spans.append((own, made, until))
                if tensor.reads:
                    spans.append((copy, made, life.end))
                if tensor.step.reduces:
                    summed = waits.get(tensor.step, made)
                    spans += [(partial, made, summed), (scattered, made, made)]
                    if life.end < summed:
                        spans.append((partial, summed, summed))
        self.slots = len(groups.flows) * len(Buffer)
        self._slot, self._first, self._last = np.array(spans, np.int64).reshape(-1, 3).T
        self._times = end + 3

    def at(self, time: int) -> Floats:
        """How many buffers of each slot exist."""
        alive = (self._first <= time) & (time <= self._last)
        return np.bincount(self._slot[alive], minlength=self.slots).astype(np.float64)

    def peak(self, sizes: Floats) -> Peak:
        weights = sizes[self._slot]
        changes = np.bincount(self._first, weights, self._times)
        used = np.cumsum(changes - np.bincount(self._last + 1, weights, self._times))
        return Peak(int(used.argmax()), round(used.max()))
