"""Raises the loops of `Nx.Random` to `random_bits`, which gives the same bits in one pass.

The loops pass over memory twenty times, and their results cannot be made a block at a time.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.ir import threefry
from bridge.ir.pattern import OpPattern, elements, made_by, match, number, op
from bridge.ir.program import Graph, Node, Value
from bridge.ir.rewrite import Builder, Rules
from bridge.target import Quirk

RULES = Rules()

_FEW = 16
"""So many words are keys, as `Nx.Random.split/2` makes them."""

_MOST_NODES = 1000
_SMALL = range(128)
"""These numbers are the same in every type of eight bits or more."""

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}

_HALVES = op("concatenate", op("while", name="x"), op("while", name="y"))


def _of_words(node: Node) -> bool:
    return node.type.dtype.name == "u32"


@RULES.on(op("reshape", op("random_bits", "first", "second"), where=_of_words), "simplified")
def _reshaped(b: Builder, node: Node, first: Value, second: Value) -> Value:
    return b.op("random_bits", first, second, shape=node.type.shape)


@RULES.on(_HALVES)
@RULES.on(op("slice", _HALVES, attrs={"starts": (0,), "strides": (1,)}))
def _random_bits(b: Builder, node: Node, x: Value, y: Value) -> Value | None:
    """An odd count cuts off the last word."""
    count, loop = node.type.size, x.producer
    assert loop
    if len(node.type.shape) != 1 or x.shape != (-(-count // 2),) or not 0 < count < 2**32:
        return None
    if count <= _FEW and b.compilation.target.has(Quirk.DROPPED_BARRIERS):
        # Without a loop or a barrier, XLA would repeat a chain of splits for every element.
        return None
    if y.producer is not loop or not _of_words(node) or loop.has_effects:
        return None
    carries = [value for value in loop.inputs if elements(value) is None]
    given = _keyed_counters(carries, count)
    if given is None or not _is_threefry(loop, given, (x, y)):
        return None
    return b.op("random_bits", *given[2:4], shape=(count,))


def _keyed_counters(carries: Sequence[Value], count: int) -> tuple[Value, ...] | None:
    """The two rows of counters with the key added, the key's two words, and their parity."""
    found: dict[str, Value] = {}
    parity = op("constant", where=lambda node: number(node.outputs[0]) == threefry.PARITY)
    patterns = {
        "x": op("add", _counters(0, count), "first", where=_of_words),
        "y": op("add", _counters(1, count), "second", where=_of_words),
        "parity": op("bitwise_xor", op("bitwise_xor", "a", "b", where=_of_words), parity),
    }
    for name, pattern in patterns.items():
        for value in carries:
            if (names := match(pattern, value)) is not None:
                found |= names | {name: value}
    if not found.keys() >= patterns.keys():
        return None
    key = found["first"], found["second"]
    if {found["a"], found["b"]} != set(key) or any(word.shape for word in key):
        return None
    given = found["x"], found["y"], *key, found["parity"]
    return given if all(value.dtype.name == "u32" for value in given) else None


def _counters(row: int, count: int) -> OpPattern:
    half = -(-count // 2)
    iota = op("iota", attrs={"axis": None}, where=lambda n: _of_words(n) and n.type.size == count)
    zero = op("constant", where=lambda n: n.type.shape == (1,) and number(n.outputs[0]) == 0)
    flat = op("concatenate", iota, zero, where=_of_words)
    rows = op("reshape", flat, where=_of_words) if count % 2 else iota
    return op(
        "reshape",
        op(
            "slice",
            rows,
            attrs={"starts": (row, 0), "lengths": (1, half), "strides": (1, 1)},
            where=lambda node: _of_words(node) and node.inputs[0].shape == (2, half),
        ),
        where=lambda node: _of_words(node) and node.type.shape == (half,),
    )


@dataclass(frozen=True, slots=True)
class _Term:
    """An expression in u32, by its number in a table that holds each one once."""

    table: dict[object, int]
    number: int

    def _with(self, name: str, other: "_Term | int") -> "_Term":
        operands = self.number, other.number if isinstance(other, _Term) else -1 - other
        key = name, *(operands if "shift" in name else sorted(operands))
        return _Term(self.table, self.table.setdefault(key, len(self.table)))

    def __add__(self, other: "_Term | int") -> "_Term":
        return self._with("add", other)

    __radd__ = __add__

    def __or__(self, other: "_Term | int") -> "_Term":
        return self._with("or", other)

    def __xor__(self, other: "_Term | int") -> "_Term":
        return self._with("xor", other)

    def __lshift__(self, other: "_Term | int") -> "_Term":
        return self._with("left_shift", other)

    def __rshift__(self, other: "_Term | int") -> "_Term":
        return self._with("right_shift", other)


def _is_threefry(loop: Node, given: Sequence[Value], results: Sequence[Value]) -> bool:
    """Runs the loop on symbols, and compares the expressions that come out."""
    table: dict[object, int] = {value: at for at, value in enumerate(dict.fromkeys(given))}
    symbols = {value: _Term(table, table[value]) for value in given}
    x, y, first, second, parity = (symbols[value] for value in given)
    run = _Run(symbols)
    try:
        run.node(loop)
    except (LookupError, TypeError, ValueError):
        return False
    wanted = threefry.mixed(x, y, (first, second, parity))
    return [run.values[value] for value in results] == list(wanted)


class _Run:
    """A value is a term, a small number, or a list of those. Anything else raises."""

    def __init__(self, symbols: dict[Value, _Term]) -> None:
        self.values: dict[Value, Any] = dict(symbols)
        self._nodes = 0

    def node(self, node: Node) -> None:
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            raise ValueError("the loop is too long")
        results = self._apply(node, [*map(self._read, node.inputs)])
        self._bind(node.outputs, results)

    def _apply(self, node: Node, args: list[Any]) -> list[Any]:
        match node.op, args:
            case "while", _:
                while self._graph(node.graphs[0], args) != [0]:
                    args = self._graph(node.graphs[1], args)
                return args
            case "constant", _:
                return [self._read(node.outputs[0])]
            case "slice", [list(numbers), int(at)] if node.type.shape == (1,):
                return [[numbers[at]]]
            case "reshape", [[int(only)]] if not node.type.shape:
                return [only]
        if any(isinstance(each, list) for each in args):
            raise ValueError("a tensor of numbers")
        return [_ARITHMETIC[node.op](*args)]

    def _graph(self, graph: Graph, args: list[Any]) -> list[Any]:
        self._bind(graph.params, args)
        for node in graph.nodes:
            self.node(node)
        results = [*map(self._read, graph.results)]
        if len(results) == 1 and not isinstance(results[0], int):
            raise ValueError("a condition that depends on the data")
        return results

    def _read(self, value: Value) -> Any:
        if value not in self.values and made_by(value, "constant") and value.type.size <= _FEW:
            numbers = elements(value)
            assert numbers is not None
            self._bind((value,), [numbers.tolist()])
        return self.values[value]

    def _bind(self, values: Sequence[Value], results: Sequence[Any]) -> None:
        for value, result in zip(values, results, strict=True):
            dtype, numbers = value.dtype, result if isinstance(result, list) else [result]
            if isinstance(result, _Term):
                fits = dtype.name == "u32"
            else:
                fits = dtype.is_integer and dtype.bits >= 8 and all(n in _SMALL for n in numbers)
            if not fits:
                raise ValueError("a number that its type might change")
            self.values[value] = result
