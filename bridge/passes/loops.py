"""Takes out of a `while` what it does not change, and carries its caches in the form it reads."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bridge.ir.ops import COLLECTIVES
from bridge.ir.pattern import made_by, number, op
from bridge.ir.program import Graph, Node, Value
from bridge.ir.rewrite import Builder, Rules, Values
from bridge.passes.repeats import once, repeated

RULES = Rules()


@dataclass(frozen=True, slots=True)
class _Carry:
    """How a loop carries one value: from `initial`, through `store` and back through `load`."""

    initial: Value
    load: Callable[[Builder, Value], Value] = lambda b, x: x
    store: Callable[[Builder, Value], Value] = lambda b, x: x


Packing = Callable[[Builder, Values], Values]


def repacked(b: Builder, loop: Node, initial: Values, pack: Packing, unpack: Packing) -> Values:
    """The loop with other carries, which `pack` makes from its own and `unpack` turns back."""
    types = [value.type for value in initial]

    def test(inner: Builder, *params: Value) -> Values:
        return inner.inline(loop.graphs[0], *unpack(inner, params))

    def step(inner: Builder, *params: Value) -> Values:
        return pack(inner, inner.inline(loop.graphs[1], *unpack(inner, params)))

    graphs = b.subgraph(types, test), b.subgraph(types, step)
    return unpack(b, b.emit("while", initial, types, graphs=graphs))


def _recarry(b: Builder, loop: Node, carries: Sequence[_Carry | Value]) -> Values:
    """A plain value is one that the loop no longer carries."""

    def stored(inner: Builder, values: Values) -> Values:
        pairs = zip(carries, values, strict=True)
        return tuple(c.store(inner, x) for c, x in pairs if isinstance(c, _Carry))

    def loaded(inner: Builder, values: Values) -> Values:
        rest = iter(values)
        return tuple(c.load(inner, next(rest)) if isinstance(c, _Carry) else c for c in carries)

    initial = tuple(carry.initial for carry in carries if isinstance(carry, _Carry))
    return repacked(b, loop, initial, stored, loaded)


def _carries(loop: Node) -> list[_Carry | Value]:
    """As they are, except that the unchanged ones are not carried, unless no other is left."""
    body = loop.graphs[1]
    same = [param is result for param, result in zip(body.params, body.results, strict=True)]
    keep = all(same)
    return [x if s and not keep else _Carry(x) for x, s in zip(loop.inputs, same, strict=True)]


def keeps_types(loop: Node) -> bool:
    condition, body = loop.graphs
    sides = loop.inputs, condition.params, body.params, body.results
    types = [x.type for x in loop.outputs]
    return all([x.type for x in side] == types for side in sides)


_LOOP = op("while", where=keeps_types)


def cache_updates(body: Graph) -> dict[int, Node]:
    """The carries that are caches, each with the `put_slice` that is all that reads it."""
    readers: dict[Value, list[Node]] = {param: [] for param in body.params}
    for node in body.nodes:
        for value in readers.keys() & node.reads:
            readers[value].append(node)
    returned = Counter(body.results)
    return {
        index: put
        for index, (param, result) in enumerate(zip(body.params, body.results, strict=True))
        if (put := made_by(result, "put_slice")) and put.inputs[0] is param
        if readers[param] == [put] and returned[result] == 1 and not returned[param]
    }


@RULES.on(_LOOP, "shared_cache")
def _shared_caches(b: Builder, loop: Node) -> Values | None:
    """A cache that starts with repeated heads, and only gets such, keeps each head once."""
    before = _carries(loop)
    carries = list(before)
    for index, put in cache_updates(loop.graphs[1]).items():
        copies = made_by(put.inputs[1], "repeat")
        if (
            copies
            and copies.type.shape[copies.attrs["axis"]] == put.type.shape[copies.attrs["axis"]]
        ):
            carries[index] = _shared(b, loop.inputs[index], **copies.attrs) or carries[index]
    return _recarry(b, loop, carries) if carries != before else None


def _shared(b: Builder, initial: Value, axis: int, count: int) -> _Carry | None:
    def store(inner: Builder, x: Value) -> Value:
        single = once(inner, x, axis, count)
        assert single, "the rules of `repeats` move the repeat after the update"
        return single

    single = once(b, initial, axis, count)
    if single is None:
        return None
    return _Carry(single, lambda inner, x: repeated(inner, x, axis, count), store)


@RULES.on(_LOOP, "transposed_cache")
def _transposed_caches(b: Builder, loop: Node) -> Values | None:
    """A cache that each step reads only through one transpose is carried transposed."""
    body, before = loop.graphs[1], _carries(loop)
    carries = list(before)
    updates = cache_updates(body)
    orders: dict[Value, set[object]] = {put.outputs[0]: set() for put in updates.values()}
    for node in body.nodes:
        for value in orders.keys() & node.reads:
            orders[value].add(node.attrs["axes"] if node.op == "transpose" else None)
    for index, put in updates.items():
        match list(orders[put.outputs[0]]):
            case [tuple(order)]:
                carries[index] = _transposed(b, loop.inputs[index], order)
    return _recarry(b, loop, carries) if carries != before else None


def _transposed(b: Builder, initial: Value, order: tuple[int, ...]) -> _Carry:
    back = tuple(map(order.index, range(len(order))))
    return _Carry(
        b.transpose(initial, order),
        lambda inner, x: inner.transpose(x, back),
        lambda inner, x: inner.transpose(x, order),
    )


@RULES.on(_LOOP, "unchanged_carries")
def _unchanged_carries(b: Builder, loop: Node) -> Values | None:
    carries = _carries(loop)
    return None if all(isinstance(c, _Carry) for c in carries) else _recarry(b, loop, carries)


@RULES.on(_LOOP, "first_step_branch")
def _first_step_branch(b: Builder, loop: Node) -> Values | None:
    """Resolves a branch that is taken only at position 0, as the cache of cross-attention has."""
    body = loop.graphs[1]
    if not body.contains("cond"):
        return None
    starts = {param: number(x) for param, x in zip(body.params, loop.inputs, strict=True)}
    following = dict(zip(body.params, body.results, strict=True))
    invariant = _invariant_nodes(body)
    varying = {*body.params, *(x for n in body.nodes if n not in invariant for x in n.outputs)}

    def before_loop(branch: Graph) -> Graph:
        """It takes no more memory there than the carries that it fills."""
        return Graph((), (), b.inline(replace(branch, nodes=(*invariant, *branch.nodes))))

    def resolved(node: Node) -> Node:
        position = _operation(node.inputs[0], "equal", 0) if node.op == "cond" else None
        if position is None or starts.get(position) is None or len(node.inputs) > 1:
            return node
        if starts[position] == 0:
            remembers = _only_remembers(node, following, varying)
            taken = before_loop(node.graphs[0]) if remembers else None
        else:
            # It could only wrap round to 0 after 2^31 steps, which no loop with attention takes.
            counts_up = _operation(following[position], "add", 1) is position
            wide = position.dtype.is_integer and position.dtype.bits >= 32
            never = counts_up and wide and 0 < starts[position] < 2**31
            taken = node.graphs[1] if never and body.contains("attention") else None
        return replace(node, op="call", inputs=(), graphs=(taken,)) if taken else node

    nodes = tuple(map(resolved, body.nodes))
    if nodes == body.nodes:
        return None
    changed = replace(loop, graphs=(loop.graphs[0], replace(body, nodes=nodes)))
    return _recarry(b, changed, [_Carry(x) for x in loop.inputs])


def _only_remembers(cond: Node, following: dict[Value, Value], varying: set[Value]) -> bool:
    """Whether the later steps only pass on what the first computed, which any step could have."""
    first, later = cond.graphs
    computed = dict(zip(cond.outputs, first.results, strict=True))
    return (
        not cond.contains("callback", "while", "shard_map", *COLLECTIVES)
        and varying.isdisjoint(first.captures)
        and all(
            kept in following and computed.get(following[kept]) is made and made.type == kept.type
            for made, kept in zip(first.results, later.results, strict=True)
        )
    )


def _operation(x: Value, name: str, constant: int) -> Value | None:
    """The other input, if `x` is this commutative op on this constant."""
    node = made_by(x, name)
    for first, second in (node.inputs, node.inputs[::-1]) if node else ():
        if number(second) == constant:
            return first
    return None


@RULES.on(op("transpose", op("put_slice", name="updated")), "transposed_cache_update")
def _update_transposed(b: Builder, node: Node, updated: Value) -> Value | None:
    """Where that undoes a transpose of the target, or the target is a constant."""
    put, order = updated.producer, node.attrs["axes"]
    assert put
    target, update, *starts = put.inputs
    before = made_by(target, "transpose")
    if number(target) is not None and target.producer:
        target = b.op(
            "constant", shape=node.type.shape, dtype=target.dtype, **target.producer.attrs
        )
    elif before and tuple(before.attrs["axes"][axis] for axis in order) == tuple(sorted(order)):
        target = b.transpose(target, order)
    else:
        return None
    attrs = put.attrs | {
        "starts": tuple(put.attrs["starts"][axis] for axis in order),
        "dynamic_axes": tuple(map(order.index, put.attrs["dynamic_axes"])),
    }
    return b.op(
        "put_slice", target, b.transpose(update, order), *starts, dtype=updated.dtype, **attrs
    )


HOISTING = Rules()

_FREE = ("constant", "iota", "eye", "reshape", "broadcast", "transpose", "repeat")
"""XLA fuses these into what reads them, so they leave a loop only with what does."""

_SMALL, _TABLE = 1 << 12, 1 << 22


@HOISTING.on(op("while"), "hoisted")
def _hoist(b: Builder, loop: Node) -> Values | None:
    """Computes before a loop what depends on none of its carries."""
    condition, body = loop.graphs
    invariant = _invariant_nodes(body)
    made = {value for node in invariant for value in node.outputs}
    rest = [node for node in body.nodes if node not in invariant]
    wanted = {x for node in rest if node.op == "attention" for x in node.inputs[1:3] if x in made}
    wanted |= {x for node in invariant if node.op not in _FREE for x in node.outputs}
    moved = tuple(
        x for node in invariant for x in node.outputs if x in wanted and number(x) is None
    )
    if not moved:
        return None
    outside = dict(zip(moved, b.inline(Graph((), tuple(invariant), moved)), strict=True))
    kept = tuple(node for node in body.nodes if outside.keys().isdisjoint(node.outputs))
    inner = Builder().copy_graph(replace(body, nodes=kept), outside, fresh=True)
    return b.emit("while", loop.inputs, [x.type for x in loop.outputs], graphs=(condition, inner))


def _invariant_nodes(body: Graph) -> dict[Node, None]:
    """Those that are safe to run even if the loop takes no step, and take little more memory.

    A widened or dequantized weight is cheaper to make again than to keep and read.
    """
    varying = set(body.params)
    found: dict[Node, None] = {}
    stored: dict[Value, int] = {}
    for node in body.nodes:
        read = max((stored.get(x, x.type.nbytes) for x in node.inputs), default=0)
        made = sum(x.type.nbytes for x in node.outputs)
        is_table = made <= _TABLE and read <= _SMALL
        if (
            node.graphs
            or node.op in ("callback", "module", "constrain", *COLLECTIVES)
            or not varying.isdisjoint(node.inputs)
            or not (node.op in _FREE or made <= read or is_table)
        ):
            varying.update(node.outputs)
        else:
            found[node] = None
            stored.update(dict.fromkeys(node.outputs, min(read, made)))
    return found
