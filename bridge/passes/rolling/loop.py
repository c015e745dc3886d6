"""Writes like layers as one loop, if that copies nothing large.

A *column* is the value at one place in each layer. The loop has one value for each column.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bridge.ir.ops import READS_IN_PLACE
from bridge.ir.program import Node, Value
from bridge.ir.rewrite import Builder
from bridge.ir.types import DTYPES, TensorType

Column = tuple[Value, ...]

_INDEX, _F32 = TensorType(DTYPES["s32"], ()), DTYPES["f32"]

_SMALL_BYTES = 32 << 10
"""A layer's tensor of this size may be copied into a stack, and out of it."""


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What the rest of their graph does with the layers."""

    made: Collection[Value]
    """The outputs of its nodes."""

    read_later: Collection[Value]

    carried_caches: Collection[Node]
    """If it is a loop's body, the updates whose targets that loop can carry as a stack."""


@dataclass(frozen=True, slots=True)
class _Step:
    """The nodes at one place in each layer."""

    nodes: tuple[Node, ...]
    inputs: tuple[Column, ...]
    outputs: tuple[Column, ...]


@dataclass(frozen=True, slots=True)
class _Wiring:
    steps: list[_Step]

    carries: list[tuple[Column | None, Column]]
    """Where layers read the previous one's value, if they do, and the column that makes it."""

    caches: list[_Step]
    """Updates whose results outlive the loop. Each becomes an update of a stack, in place."""

    copied: set[Column]
    """The columns that something other than a kernel reads."""


def as_loop(layers: Sequence[Sequence[Node]], around: Surroundings) -> list[Node] | None:
    """Nodes to put in their place. They reuse the layers' outputs, so the graph needs a `clone`."""
    wiring = _wiring(layers, around)
    return _write(wiring, len(layers)) if wiring else None


def _wiring(layers: Sequence[Sequence[Node]], around: Surroundings) -> _Wiring | None:
    steps = [
        _Step(nodes, _columns([x.inputs for x in nodes]), _columns([x.outputs for x in nodes]))
        for nodes in zip(*layers, strict=True)
    ]
    made = {column: step for step in steps for column in step.outputs}
    inside = {value for column in made for value in column}
    kept = [column for column in made if any(x in around.read_later for x in column[:-1])]
    caches = [made[column] for column in kept]
    if not all(_is_cache(step, inside, around) for step in caches):
        return None
    reads = [
        (column, position in READS_IN_PLACE.get(step.nodes[0].op, ()))
        for step in steps
        for position, column in enumerate(step.inputs)
        if position or step not in caches
    ]
    copied = {column for column, in_place in reads if not in_place}
    if any(column in copied and _is_large(column) for column in kept):
        return None
    previous = {column[:-1]: column for column in made}
    carries: list[tuple[Column | None, Column]] = []
    for column in dict.fromkeys(column for column, _ in reads if column not in made):
        if column[1:] in previous and column[0] not in inside:
            carries.append((column, previous[column[1:]]))
        elif not inside.isdisjoint(column) or not _is_free(column, copied, around):
            return None
    passed_on = {*kept, *(source for _, source in carries)}
    carries += [(None, x) for x in made if x[-1] in around.read_later and x not in passed_on]
    return _Wiring(steps, carries, caches, copied)


def _columns(rows: Sequence[Sequence[Value]]) -> tuple[Column, ...]:
    return tuple(zip(*rows, strict=True))


def _is_shared(column: Column) -> bool:
    return len(set(column)) == 1


def _is_large(column: Column) -> bool:
    return column[0].type.nbytes > _SMALL_BYTES


def _is_cache(step: _Step, inside: set[Value], around: Surroundings) -> bool:
    if step.nodes[0].op != "put_slice" or not inside.isdisjoint(step.inputs[0]):
        return False
    return _is_shared(step.inputs[0]) or all(x in around.carried_caches for x in step.nodes)


def _is_free(column: Column, copied: set[Column], around: Surroundings) -> bool:
    """Whether the loop can read it without a large copy, and without holding more at once."""
    if _is_shared(column) or not _is_large(column):
        return True
    return column not in copied and not any(value in around.made for value in column)


def _write(wiring: _Wiring, count: int) -> list[Node]:
    b = Builder()
    b.label = wiring.steps[0].nodes[0].label

    def test(inner: Builder, index: Value, *_: Value) -> list[Value]:
        return [inner.op("less", index, inner.constant(count, index.dtype))]

    initial = [
        b.constant(0, _INDEX.dtype),
        *(
            read[0] if read else b.constant(0, source[0].dtype, source[0].shape)
            for read, source in wiring.carries
        ),
        *(_stacked(b, step.inputs[0], step.nodes[0].type) for step in wiring.caches),
    ]
    types = [value.type for value in initial]
    graphs = b.subgraph(types, test), b.subgraph(types, lambda *args: _layer(wiring, b, *args))
    stacks = tuple(map(Value, types[len(types) - len(wiring.caches) :]))
    # Two carries may end in the same value, and a cache's comes from its stack.
    taken = {step.outputs[0][-1] for step in wiring.caches}
    last = []
    for _, source in wiring.carries:
        last.append(Value(source[-1].type) if source[-1] in taken else source[-1])
        taken.add(source[-1])
    loop = Node("while", tuple(initial), (Value(_INDEX), *last, *stacks), graphs=graphs)
    b.append(loop)
    for step, stack in zip(wiring.caches, stacks, strict=True):
        b.append(Node("unstack", (stack,), step.outputs[0]))
    outputs = [*loop.outputs, *(value for step in wiring.caches for value in step.outputs[0])]
    return list(b.finish((), outputs).nodes)


def _stacked(b: Builder, column: Column, row: TensorType) -> Value:
    if _is_shared(column):
        return b.broadcast(b.cast(column[0], row.dtype), (len(column), *row.shape))
    return b.op("stack", *(b.cast(value, row.dtype) for value in column), axis=0)


def _layer(wiring: _Wiring, outer: Builder, b: Builder, index: Value, *state: Value) -> list[Value]:
    """The loop's body, which `b` writes. Stacks of small tensors are made before it, by `outer`."""
    carried = zip(wiring.carries, state, strict=False)
    values = {read: value for (read, _), value in carried if read}
    stacks = dict(zip(wiring.caches, state[len(wiring.carries) :], strict=True))

    def value_of(column: Column) -> Value:
        first = column[0]
        if column in values:
            return values[column]
        if _is_shared(column):
            return first
        if column in wiring.copied:
            # XLA would stack bf16 in f32 too, and then compile more kernels to cast it to and fro.
            row = TensorType(_F32, first.shape) if first.dtype.name == "bf16" else first.type
            (picked,) = b.emit("row", (index, _stacked(outer, column, row)), [row])
            return b.cast(picked, first.dtype)
        return b.emit("pick", (index, *column), [first.type])[0]

    for step in wiring.steps:
        node = step.nodes[0]
        b.label, types = node.label, [value.type for value in node.outputs]
        if step in stacks:
            stacks[step] = _put_row(b, node, stacks[step], index, *map(value_of, step.inputs[1:]))
            outputs = b.emit("row", (index, stacks[step]), types)
        else:
            outputs = b.emit(node.op, map(value_of, step.inputs), types, node.attrs)
        values.update(zip(step.outputs, outputs, strict=True))
    following = b.op("add", index, b.constant(1, index.dtype))
    return [following, *(values[source] for _, source in wiring.carries), *stacks.values()]


def _put_row(
    b: Builder, put: Node, stack: Value, index: Value, update: Value, *starts: Value
) -> Value:
    """What `put` does to one layer's cache, done to its row of the stack."""
    shifted = {
        "starts": (0, *put.attrs["starts"]),
        "dynamic_axes": (0, *(axis + 1 for axis in put.attrs["dynamic_axes"])),
    }
    update = b.reshape(update, (1, *update.shape))
    return b.op("put_slice", stack, update, index, *starts, **{**put.attrs, **shifted})
