"""The collectives in the text of XLA's optimized HLO."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from bridge.lower.regions import INSERTED

_COLLECTIVE = re.compile(
    r"= (?P<shapes>\(.*?\)|\S+) (?P<op>all-reduce|all-gather|reduce-scatter|all-to-all"
    r"|collective-permute|collective-broadcast)(?P<start>-start)?\((?P<operands>[^)]*)(?P<rest>.*)"
)
_SHAPE = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")
_DEFINITION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (.*)", re.MULTILINE)
_NAME = re.compile(r"%[\w.-]+")
_SCOPE = re.compile(r'op_name="([^"]*)"')


@dataclass(frozen=True, slots=True)
class Part:
    """One result of a collective. XLA combines those of many ops, which `scope` names."""

    shape: str
    elements: int
    bytes: int
    scope: str


@dataclass(frozen=True, slots=True)
class Instruction:
    op: str
    parts: tuple[Part, ...]
    inserted: bool

    devices: int | None
    """How many take part together, if the text says."""

    operand_scope: str
    """Names the op that made its first operand."""

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)


def collectives(optimized: str, source: str) -> Iterator[Instruction]:
    """The partitioner's have channels that `source` does not."""
    written = {*re.findall(r"channel_handle<handle = (\d+)", source), None}
    definitions = dict(_DEFINITION.findall(optimized))
    for match in _COLLECTIVE.finditer(optimized):
        shapes, operands = _SHAPE.findall(match["shapes"]), _NAME.findall(match["operands"])
        if match["start"] and match["op"] in ("all-gather", "collective-permute"):
            # An asynchronous one lists its operands before its results, and may add scalars.
            shapes = [shape for shape in shapes if shape != ("u", "32", "")]
            shapes = shapes[len(shapes) // 2 :]
        scopes = [_scope(match["operands"] + match["rest"], definitions)] * len(shapes)
        if len(shapes) == len(operands) > 1 and match["op"] != "all-to-all":
            scopes = [_scope(name, definitions) for name in operands]
        channel = re.search(r"channel_id=(\d+)", match["rest"])
        yield Instruction(
            match["op"].replace("-", "_"),
            tuple(_part(shape, scope) for shape, scope in zip(shapes, scopes, strict=True)),
            (channel and channel[1]) not in written or INSERTED in match["rest"],
            _group_size(match["rest"]),
            _scope(match["operands"], definitions),
        )


def _part(shape: tuple[str, str, str], scope: str) -> Part:
    kind, bits, sizes = shape
    elements = math.prod(int(size) for size in sizes.split(",") if size)
    return Part(f"{kind}{bits}[{sizes}]", elements, elements * -(-int(bits or 8) // 8), scope)


def _scope(text: str, definitions: dict[str, str]) -> str:
    """A copy or a bitcast has none, so it gets that of its operand."""
    while not (scope := _SCOPE.search(text)):
        operand = _NAME.search(text)
        if not operand or operand[0] not in definitions:
            return ""
        text = definitions[operand[0]]
    return scope[1]


def _group_size(text: str) -> int | None:
    """XLA writes groups as lists, as a reshaped iota, or as axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", text):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(iota[1])
    if mesh := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", text):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        used = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes.get(name, 1)) for name, part in used)
    return None
