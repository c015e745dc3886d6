"""The ways to split a step over a mesh, and what each costs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bridge.ir.memory import VIEWS
from bridge.ir.sharding import Mesh, Spec
from bridge.ir.signature import Labels
from bridge.ir.types import TensorType
from bridge.planner.groups import Groups, Kind
from bridge.planner.hardware import Hardware
from bridge.planner.lifetimes import PORTS
from bridge.planner.steps import Step

WHOLE = -1

_PADDED = 8 / 7
"""The most that padding may add to an axis. Seven rows can be split over four devices."""

_MASKING = 1.02
"""A step on uneven blocks has to hide their padding."""

Layout = tuple[int, ...]
"""For each mesh axis, the tensor axis that it splits, or `WHOLE`."""


class Split(NamedTuple):
    """What one mesh axis does to a step. Partial results are summed, and split along `scatter`."""

    label: int | None = None
    scatter: int = WHOLE


Choice = tuple[Split, ...]


class Transfer(NamedTuple):
    """A collective, and the bytes that it leaves on each device."""

    seconds: float = 0.0
    bytes: int = 0


@dataclass(frozen=True, slots=True)
class Placed:
    """A step under one choice. `summed` has its outputs' layouts before they are scattered."""

    reads: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    summed: tuple[Layout, ...]
    seconds: float
    sent: int

    partial: int
    """The bytes of the partial results."""

    scatters: bool
    """We write their reduce-scatter ourselves, because XLA would sum them whole."""


def can_split(size: int, parts: Sequence[int], evenly: bool) -> bool:
    """The one place that says which splits the planner may choose, over one mesh axis or several.

    Splits of one axis nest only if each pads it to the same size.
    """
    count = math.prod(parts)
    padded = size + -size % count
    if evenly or padded == size:
        return padded == size
    return count < size and padded <= _PADDED * size and all(padded - n < size for n in parts)


class Costs:
    """For one mesh, of one kind of device."""

    def __init__(self, mesh: Mesh, hardware: Hardware, groups: Groups) -> None:
        self.mesh, self.hardware, self._lifetimes = mesh, hardware, groups.lifetimes
        self.whole: Layout = (WHOLE,) * len(mesh.sizes)
        self._placed: dict[tuple[int, Choice], Placed | None] = {}
        self.bytes = functools.cache(self._bytes)
        self.route = functools.cache(self._route)

    def spec(self, layout: Layout, rank: int) -> Spec:
        pairs = list(zip(self.mesh.names, layout, strict=True))
        return tuple(tuple(name for name, at in pairs if at == axis) for axis in range(rank))

    def place(self, kind: Kind, choice: Choice) -> Placed | None:
        """None if the step cannot be split so."""
        key = kind.form, choice
        if key not in self._placed:
            self._placed[key] = self._place(kind.step, choice)
        return self._placed[key]

    def _place(self, step: Step, choice: Choice) -> Placed | None:
        reads = tuple(self._layout(read.labels, read.pin, choice) for read in step.reads)
        summed = tuple(self._layout(each.labels, each.pin, choice) for each in step.outputs)
        outputs = tuple(
            tuple(split.scatter if at == WHOLE else at for at, split in zip(s, choice, strict=True))
            for s in summed
        )
        if (padding := self._padding(step, (*reads, *outputs))) is None:
            return None

        used = [axis for axis, split in enumerate(choice) if split.label is not None]
        seconds, sent, partial = padding * self._work(step, reads, summed, used), 0, 0
        scatters = padding == 1 and self._scatters(step, summed, outputs)
        for tensor, before, after in zip(step.outputs, summed, outputs, strict=True):
            if axes := [axis for axis in used if before[axis] == WHOLE]:
                if not step.reduces or self._kept(before, after) != before:
                    return None
                size = self.bytes(tensor.type, before)
                if step.op in ("argmax", "argmin"):
                    # Each device's best value and its index are gathered.
                    size *= 2 * math.prod(self.mesh.sizes[axis] for axis in axes)
                    transfer = self._transfer("all_gather", size, axes)
                else:
                    transfer = self._sum(tensor.type, before, after, axes, scatters)
                if scatters and any(after[axis] > 0 for axis in axes):
                    # The axis to scatter along is first copied to the front.
                    seconds, size = seconds + 2 * size / self.hardware.memory_bandwidth, 2 * size
                seconds, sent = seconds + transfer.seconds, sent + transfer.bytes
                # A reduce-scatter writes its result once the product's operands are freed.
                partial += size - scatters * self.bytes(tensor.type, after)
        return Placed(reads, outputs, summed, seconds * step.runs, sent, partial, scatters)

    def _scatters(self, step: Step, summed: Sequence[Layout], outputs: Sequence[Layout]) -> bool:
        if not (self.hardware.shared_memory and step.plain_product):
            return False
        pairs = zip(summed[0], outputs[0], strict=True)
        return len({after for before, after in pairs if before != after}) == 1

    def _padding(self, step: Step, layouts: Sequence[Layout]) -> float | None:
        """How much uneven blocks add to its work. None if its tensors cannot be laid out so."""
        sides = [(read.tensor.type.shape, read.labels, read.pin) for read in step.reads]
        sides += [(made.type.shape, made.labels, made.pin) for made in step.outputs]
        sizes = {pair for shape, labels, _ in sides for pair in zip(labels, shape, strict=True)}
        factor = 1.0
        for (shape, labels, pin), layout in zip(sides, layouts, strict=True):
            for at in set(layout) - {WHOLE} if pin is None else ():
                parts = [n for n, each in zip(self.mesh.sizes, layout, strict=True) if each == at]
                size, label = shape[at], labels[at]
                # Across a reshape only even blocks correspond, and a scatter would add its padding.
                evenly = any(other == label and n != size for other, n in sizes) or (
                    step.op == "indexed_add" and label not in step.outputs[0].labels
                )
                if not can_split(size, parts, evenly):
                    return None
                if extra := -size % math.prod(parts):
                    factor = max(factor, _MASKING * (1 + extra / size))
        return factor

    def _work(
        self, step: Step, reads: Sequence[Layout], outputs: Sequence[Layout], used: Sequence[int]
    ) -> float:
        """The time of its arithmetic and of its memory traffic, which mostly overlap."""
        tensors = zip(
            (*(read.tensor for read in step.reads), *step.outputs), (*reads, *outputs), strict=True
        )
        moved = [
            self.bytes(tensor.type, layout)
            for tensor, layout in tensors
            if self._lifetimes[tensor].written or step.reduces
        ]
        if step.op in PORTS or step.op in VIEWS:
            # They move nothing. But of equally quick plans the smaller is better, and then the one
            # that splits earlier axes.
            lateness = sum(at for layout in outputs for at in layout if at != WHOLE)
            return 0.01 * (1 + 0.02 * lateness) * sum(moved) / self.hardware.memory_bandwidth
        if step.op in ("take", "take_along_axis", "gather", "slice", "put_slice") and moved:
            # They touch only a part of their largest tensor.
            moved = [size for size in moved if size < max(moved)] or moved
        flops = step.flops / math.prod(self.mesh.sizes[axis] for axis in used)
        times = flops / self.hardware.flops, sum(moved) / self.hardware.memory_bandwidth
        return max(times) + min(times) / 4

    def _sum(
        self, type_: TensorType, before: Layout, after: Layout, axes: list[int], scatters: bool
    ) -> Transfer:
        scattered = [axis for axis in axes if after[axis] != WHOLE]
        if not scattered or (self.hardware.shared_memory and not scatters):
            return self._transfer("all_reduce", self.bytes(type_, before), axes)
        size, others = self.bytes(type_, after), [axis for axis in axes if axis not in scattered]
        first = self._transfer("reduce_scatter", size, scattered)
        second = self._transfer("all_reduce", size, others)
        return Transfer(first.seconds + second.seconds, first.bytes + second.bytes)

    def _route(self, type_: TensorType, source: Layout, target: Layout) -> tuple[Layout, Transfer]:
        """Where one collective takes a tensor, so that a slice of it is the target.

        Left to find a longer way itself, the partitioner may copy the whole tensor to every device.
        """
        kept = self._kept(source, target)
        axes = [axis for axis, at in enumerate(source) if at != kept[axis]]
        moves = {(source[axis], target[axis]) for axis in range(len(source)) if kept[axis] == WHOLE}
        moves.discard((WHOLE, WHOLE))
        if len(moves) == 1 and WHOLE not in next(iter(moves)):
            return target, self._transfer("all_to_all", self.bytes(type_, target), axes)
        return kept, self._transfer("all_gather", self.bytes(type_, kept), axes)

    def _kept(self, source: Layout, target: Layout) -> Layout:
        """The splits that both share. Those of one tensor axis nest, so only outer ones count."""
        kept, differ = [], set()
        for before, after in zip(source, target, strict=True):
            if before != after:
                differ |= {before, after}
            kept.append(WHOLE if before in differ else before)
        return tuple(kept)

    def _transfer(self, op: str, size: int, axes: Sequence[int]) -> Transfer:
        if not axes:
            return Transfer()
        return Transfer(self.hardware.seconds(op, size, self.mesh.sizes, axes), size)

    def _layout(self, labels: Labels, pin: Spec | None, choice: Choice) -> Layout:
        if pin is not None:
            at = {name: axis for axis, names in enumerate(pin) for name in names}
            axes = zip(self.mesh.names, self.mesh.sizes, strict=True)
            return tuple(at.get(name, WHOLE) if size > 1 else WHOLE for name, size in axes)
        return tuple(
            labels.index(label) if label is not None and label in labels else WHOLE
            for label, _ in choice
        )

    def _parts(self, layout: Layout, axis: int) -> int:
        return math.prod(n for n, at in zip(self.mesh.sizes, layout, strict=True) if at == axis)

    def _bytes(self, type_: TensorType, layout: Layout) -> int:
        sizes = (-(-size // self._parts(layout, axis)) for axis, size in enumerate(type_.shape))
        return math.prod(sizes) * type_.dtype.storage.itemsize
