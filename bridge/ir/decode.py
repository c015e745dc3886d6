"""Bytes to a `Program`, refusing whatever is malformed before anything is lowered."""

import sys
from collections.abc import Callable
from typing import Any

import msgpack

from bridge import limits
from bridge.errors import BridgeError, Reason
from bridge.fields import Fields, expect, expect_list, expect_row
from bridge.ir.ops import parse_attributes
from bridge.ir.planning import Planning
from bridge.ir.program import Graph, Node, Program, Value
from bridge.ir.sharding import Mesh, Spec, decode_spec
from bridge.ir.types import TensorType

MAGIC = b"NXBRIDGE"
VERSION = 1
PRECISIONS = ("default", "high", "highest")


def decode_program(data: bytes | memoryview) -> Program:
    """Read `MAGIC`, a big-endian 32-bit version and one msgpack map."""
    view = memoryview(data)
    start = len(MAGIC) + 4
    if len(view) < start or view[: len(MAGIC)] != MAGIC:
        raise _invalid("this is not an NxBridge program, or it is cut short")
    version = int.from_bytes(view[len(MAGIC) : start])
    if version != VERSION:
        raise BridgeError(
            Reason.VERSION,
            f"the program has format version {version}, and this nx-bridge reads version "
            f"{VERSION}: upgrade nx-bridge",
        )
    return _program(Fields(_unpack(view[start:]), "the program"))


def _unpack(data: memoryview) -> object:
    """A list over the limit is refused by its header, before any of it is allocated."""
    try:
        return msgpack.unpackb(data, max_array_len=min(len(data), limits.NODES))
    except msgpack.StackError:
        raise _too_deep() from None
    except (ValueError, TypeError) as error:
        if "max_array_len" in str(error) and len(data) > limits.NODES:
            raise _too_many() from None
        raise _invalid(f"the program is cut short or damaged ({error})") from None


def _program(fields: Fields) -> Program:
    body = fields.decode("body", _GraphReader().graph)
    program = Program(
        name=fields.get("name", str, "main"),
        body=body,
        mesh=fields.decode("mesh", Mesh.decode) if "mesh" in fields else None,
        input_names=_each(fields, "input_names", body.params, _name),
        input_specs=_each(fields, "input_specs", body.params, _optional_spec),
        output_specs=_each(fields, "output_specs", body.results, _optional_spec),
        donate=fields.each("donate", int) if "donate" in fields else (),
        precision=fields.get("precision", str, "default"),
        optimize=fields.get("optimize", bool, True),
        memory_limit=fields.optional("memory_limit", int),
        planning=fields.decode("plan", lambda plan: _planning(plan, body)),
    )
    if program.memory_limit is not None and program.memory_limit <= 0:
        raise _invalid("the memory limit must be a positive number of bytes")
    if program.precision not in PRECISIONS:
        raise _invalid(f"unknown precision {program.precision!r}")
    if not all(0 <= index < len(body.params) for index in program.donate):
        raise _invalid("the program donates an argument that it does not have")
    if program.mesh and None in program.input_specs:
        raise _invalid("on a mesh, every argument needs a spec")
    _check_specs(program.mesh, body.params, program.input_specs, "argument")
    _check_specs(program.mesh, body.results, program.output_specs, "result")
    return program


def _each(
    fields: Fields, key: str, values: tuple[Value, ...], decoder: Callable[[object], Any]
) -> tuple[Any, ...]:
    """A list with an entry for each value, which may be left out as a whole."""
    items = fields.get(key, list, [None] * len(values))
    return tuple(decoder(item) for item in expect_row(items, len(values), repr(key)))


def _planning(value: object, body: Graph) -> Planning | None:
    return None if value is None else Planning.decode(value, len(body.params), len(body.results))


def _name(value: object) -> str:
    return "" if value is None else expect(value, str, "an argument's name")


def _optional_spec(value: object) -> Spec | None:
    return None if value is None else decode_spec(value)


def _check_specs(
    mesh: Mesh | None, values: tuple[Value, ...], specs: tuple[Spec | None, ...], what: str
) -> None:
    for index, (value, spec) in enumerate(zip(values, specs, strict=True)):
        if spec is None:
            continue
        if mesh is None:
            raise _invalid(f"{what} {index} has a spec, but the program has no mesh")
        mesh.local_shape(value.type.shape, spec, f"{what} {index}")


class _GraphReader:
    """Checks that each value is defined once, and is in scope wherever it is read."""

    def __init__(self) -> None:
        self._defined: set[int] = set()
        self._visible: dict[int, Value] = {}
        self._nodes = 0

    def graph(self, raw: object, depth: int = 0) -> Graph:
        """Read `[params, nodes, result ids]`."""
        raw_params, raw_nodes, raw_results = expect_row(raw, 3, "a graph")
        self._nodes += len(expect(raw_nodes, list, "a graph's nodes"))
        if self._nodes > limits.NODES:
            raise _too_many()
        if depth > limits.NESTING:
            raise _too_deep()
        outer = len(self._visible)
        params = self._define(raw_params)
        nodes = tuple(self._node(node, depth) for node in raw_nodes)
        graph = Graph(params, nodes, self._read(raw_results))
        while len(self._visible) > outer:
            self._visible.popitem()
        return graph

    def _node(self, raw: object, depth: int) -> Node:
        op, inputs, outputs, attrs, graphs, label = expect_row(raw, 6, "a node")
        # Each node's own copy of a name would keep the decoded lists' memory from being freed.
        return Node(
            op=sys.intern(expect(op, str, "a node's op")),
            inputs=self._read(inputs),
            attrs=parse_attributes(op, attrs),
            graphs=tuple(self.graph(g, depth + 1) for g in expect(graphs, list, "a node's graphs")),
            outputs=self._define(outputs),
            label=sys.intern(expect(label, str, "a node's label")),
        )

    def _define(self, raw: object) -> tuple[Value, ...]:
        values = []
        for item in expect(raw, list, "a list of values"):
            raw_id, *raw_type = expect_row(item, 3, "a value")
            id_, value = expect(raw_id, int, "a value's id"), Value(TensorType.decode(raw_type))
            if id_ < 0 or id_ in self._defined:
                raise _invalid(f"value id {id_} is negative or defined twice")
            self._defined.add(id_)
            self._visible[id_] = value
            values.append(value)
        return tuple(values)

    def _read(self, raw: object) -> tuple[Value, ...]:
        try:
            return tuple(self._visible[id_] for id_ in expect_list(raw, int, "value ids"))
        except KeyError as error:
            raise _invalid(f"value {error} is read where it is not defined") from None


def _invalid(message: str) -> BridgeError:
    return BridgeError(Reason.BAD_PROGRAM, message)


def _too_many() -> BridgeError:
    return BridgeError(
        Reason.LIMIT,
        f"the program has more than {limits.NODES} nodes: use while or scan instead of "
        "unrolling a loop, or split the function",
    )


def _too_deep() -> BridgeError:
    return BridgeError(
        Reason.LIMIT,
        f"loops, branches and blocks are nested more than {limits.NESTING} deep, counting each "
        "clause of a cond: flatten them, use select, or split the function",
    )
