"""Checks that a graph is well formed: scope, single definition, attributes and shapes."""

import math
from collections.abc import Sequence

from bridge.errors import BridgeError, Reason
from bridge.ir import shapes
from bridge.ir.attributes import Role
from bridge.ir.ops import ELEMENTWISE, OPS, REDUCTIONS
from bridge.ir.ports import WITH_PORTS, Port, ports
from bridge.ir.program import Graph, Node, Value
from bridge.ir.types import Shape


def verify(graph: Graph) -> None:
    """Everything. Decoding has checked a new program's scope, so that needs only `check_types`."""
    _check_scope(graph, set(), set())
    check_types(graph)


def _check_scope(graph: Graph, visible: set[Value], defined: set[Value]) -> None:
    own: list[Value] = []

    def define(values: Sequence[Value], producer: Node | None, what: str) -> None:
        for value in values:
            if value in defined or value.producer is not producer:
                raise _invalid(f"{what}, a {value.type}, is defined twice")
            defined.add(value)
        visible.update(values)
        own.extend(values)

    define(graph.params, None, "a parameter")
    for node in graph.nodes:
        if not visible.issuperset(node.inputs):
            raise _invalid(f"{node.op} reads a value where it is not defined")
        for inner in node.graphs:
            _check_scope(inner, visible, defined)
        define(node.outputs, node, f"an output of {node.op}")
    if not visible.issuperset(graph.results):
        raise _invalid("a graph returns a value that is not defined")
    visible.difference_update(own)


def check_types(graph: Graph) -> None:
    checked = set()
    for node in graph.walk():
        # A model's layers repeat the same few nodes, whose decoded types are the same objects.
        types = [id(value.type) for value in (*node.inputs, *node.outputs)]
        kind = node.op, node.attrs.key, node.graphs, len(node.inputs), *types
        if kind in checked:
            continue
        checked.add(kind)
        try:
            _check_node(node)
        except (ValueError, IndexError, TypeError) as error:
            given = ", ".join(str(value.type) for value in node.inputs)
            raise _invalid(f"invalid {node.op}({given}): {error}") from None


def _check_node(node: Node) -> None:
    op = OPS[node.op]
    for what, count, found in (
        ("inputs", op.inputs, node.inputs),
        ("outputs", op.outputs, node.outputs),
        ("graphs", op.graphs, node.graphs),
    ):
        if count is not None and count != len(found):
            raise ValueError(f"expected {count} {what}, got {len(found)}")
    if set(node.attrs) != set(op.attrs):
        raise ValueError(f"expected the attributes {sorted(op.attrs)}, got {sorted(node.attrs)}")
    if op.shape:
        inferred, declared = op.shape(node.attrs, *_shapes(node.inputs)), node.type.shape
        if inferred != declared and not _may_declare(node.op, inferred, declared):
            raise ValueError(f"declared {declared}, got {inferred}")
    elif node.op in WITH_PORTS:
        _check_ports(node)
    else:
        _check_others(node)


def _may_declare(op: str, inferred: Shape, declared: Shape) -> bool:
    if op in ELEMENTWISE:
        return shapes.broadcast(inferred, declared) == declared
    return op in REDUCTIONS and math.prod(inferred) == math.prod(declared)


def _check_others(node: Node) -> None:
    match node.op:
        case "constant":
            if len(node.attrs["data"]) not in (node.type.nbytes, node.type.dtype.storage.itemsize):
                raise ValueError("the data holds neither one element nor all of them")
        case "reshape" if node.inputs[0].type.size != node.type.size:
            raise ValueError(f"it cannot have the shape {node.type.shape}")
        case "broadcast":
            shapes.without(node.type.shape, node.attrs["axes"])
            pairs = zip(node.inputs[0].shape, node.attrs["axes"], strict=True)
            if any(size not in (1, node.type.shape[axis]) for size, axis in pairs):
                raise ValueError(f"it does not broadcast to {node.type.shape}")
        case "call":
            _check_call(node.graphs[0], node.inputs, _shapes(node.outputs))
        case "cond" | "select_branch":
            _agree([()], _shapes(node.inputs[:1]))
            for branch in node.graphs:
                _check_call(branch, node.inputs[1:], _shapes(node.outputs))
        case "while":
            condition, body = node.graphs
            _agree(_shapes(node.inputs), _shapes(node.outputs))
            _check_call(body, node.inputs, _shapes(node.outputs))
            # A condition also returns the token, once hooks are ordered.
            _check_call(condition, node.inputs, [()] * min(max(len(condition.results), 1), 2))


def _check_call(graph: Graph, args: Sequence[Value], results: list[Shape]) -> None:
    _agree(_shapes(graph.params), _shapes(args))
    _agree(results, _shapes(graph.results))


def _check_ports(node: Node) -> None:
    inputs, outputs = ports(node)
    if node.op == "scan":
        carried = ([p.inner for p in side if p.tag == Role.CARRIED] for side in (inputs, outputs))
        _agree(*map(_shapes, carried))
    for port in (*inputs, *outputs):
        _agree([port.inner.shape], [_inner_shape(node, port)])


def _inner_shape(node: Node, port: Port) -> Shape:
    shape = port.outer.shape
    if node.op == "shard_map":
        local: Shape = node.attrs["mesh"].local_shape(shape, port.tag, "a value of shard_map")
        if not node.attrs["mesh"].divides(shape, port.tag):
            raise BridgeError(
                Reason.BAD_SHARDING,
                f"a region needs equal blocks, and {port.tag} does not divide {shape}: "
                "pad the tensor, or replicate it",
            )
        return local
    if port.tag != Role.STACKED:
        return shape
    _agree([(node.attrs["length"],)], [shape[:1]])
    return shape[1:]


def _shapes(values: Sequence[Value]) -> list[Shape]:
    return [value.type.shape for value in values]


def _agree(expected: list[Shape], found: list[Shape]) -> None:
    if expected != found:
        raise ValueError(f"expected the shapes {expected}, got {found}")


def _invalid(message: str) -> BridgeError:
    return BridgeError(Reason.BAD_PROGRAM, message)
