"""Reads what follows a softmax's exponential as a polynomial, however it is spelled.

`e / sum(e)` and `(1 / sum(e)) * e` are then one thing, and so are the many forms that Nx's `grad`
gives them. The unknowns are tensors of scores, and sums along their last axis.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from bridge.ir.pattern import number
from bridge.ir.program import Node, Value


@dataclass(frozen=True, slots=True)
class RowSum:
    """The sum of a product along the last axis."""

    of: "Monomial"


@dataclass(frozen=True, slots=True)
class Kept:
    """One where `select` takes a tensor, and zero where it masks it."""

    condition: Value
    when: bool


Atom = Value | RowSum | Kept
Monomial = frozenset[tuple[Atom, int]]
Polynomial = Mapping[Monomial, float]

_MOST_TERMS = 16
_ARITHMETIC = ("add", "subtract", "negate", "multiply", "divide", "integer_pow", "as_type")


def is_plain_float(x: Value) -> bool:
    """Rounding to eight bits is asked for on purpose, so it may not be skipped."""
    return x.dtype.kind == "float" and x.dtype.bits > 8


def atom(unknown: Atom, exponent: int = 1) -> Polynomial:
    return {frozenset({(unknown, exponent)}): 1.0}


def constant(value: float) -> Polynomial:
    return {frozenset(): value} if value else {}


def term(x: Value) -> Polynomial:
    known = number(x)
    return constant(known) if known is not None and math.isfinite(known) else atom(x)


def plus(*terms: Polynomial) -> Polynomial:
    total: dict[Monomial, float] = {}
    for each in terms:
        for monomial, factor in each.items():
            total[monomial] = total.get(monomial, 0.0) + factor
    return {monomial: factor for monomial, factor in total.items() if factor}


def times(*factors: Polynomial) -> Polynomial:
    product = constant(1.0)
    for other in factors:
        product = plus(
            *({_join(a, b): x * y} for a, x in product.items() for b, y in other.items())
        )
    return product


def _join(a: Monomial, b: Monomial) -> Monomial:
    powers = Counter(dict(a))
    powers.update(dict(b))
    return frozenset((x, 1 if isinstance(x, Kept) else n) for x, n in powers.items() if n)


def row_sum(summed: Polynomial, length: int) -> Polynomial:
    """What is the same along a row moves out of the sum."""
    parts = []
    for monomial, factor in summed.items():
        varying = frozenset((x, n) for x, n in monomial if not _same_along_rows(x))
        inner = atom(RowSum(varying)) if varying else constant(length)
        parts.append(times({monomial - varying: factor}, inner))
    return plus(*parts)


def _same_along_rows(unknown: Atom) -> bool:
    if isinstance(unknown, Value):
        return unknown.shape[-1:] in ((), (1,))
    return isinstance(unknown, RowSum)


def ratio(found: Polynomial, wanted: Polynomial) -> float | None:
    """The number by which `wanted` is multiplied to give `found`, if there is one."""
    if found.keys() != wanted.keys():
        return None
    first, *others = (found[monomial] / factor for monomial, factor in wanted.items())
    same = all(math.isclose(first, other, rel_tol=1e-12) for other in others)
    return first if same and math.isfinite(first) else None


class Expansion:
    """The polynomials of the values that arithmetic alone derives from `exponential`.

    Each has the shape of the scores, or one element for each of their rows.
    """

    def __init__(self, exponential: Value) -> None:
        self.polynomials = {exponential: atom(exponential)}
        self._full = shape = exponential.shape
        self._rows, self._column = shape[:-1], (*shape[:-1], 1)

    def extend(self, node: Node) -> bool:
        """Take in a node that reads one of the values, if it is such arithmetic."""
        if len(node.outputs) != 1 or not is_plain_float(node.outputs[0]):
            return False
        found = self._expand(node)
        if found is None or len(found) > _MOST_TERMS:
            return False
        self.polynomials[node.outputs[0]] = found
        return True

    def _expand(self, node: Node) -> Polynomial | None:
        shape, first = node.type.shape, node.inputs[0] if node.inputs else None
        if first is None or shape not in (self._full, self._rows, self._column):
            return None
        match node.op:
            case "aggregate" if node.attrs["with"] == "add" and first.shape == self._full:
                along_rows = node.attrs["axes"] == (len(self._rows),)
                return row_sum(self._of(first), self._full[-1]) if along_rows else None
            case "reshape":
                return self._of(first)
            case "broadcast" if node.attrs["axes"] == tuple(range(len(first.shape))):
                return self._of(first)
            case "pad" if not any(map(any, node.attrs["config"])):
                return self._of(first)
            case "select" if shape == self._full and first not in self.polynomials:
                return self._select(*node.inputs)
            case op if op in _ARITHMETIC and all(self._aligned(x, shape) for x in node.inputs):
                return self._arithmetic(node, *map(self._of, node.inputs))
        return None

    def _aligned(self, x: Value, shape: tuple[int, ...]) -> bool:
        """Without its last axis, a value would broadcast against the wrong axes."""
        if x in self.polynomials:
            return len(x.shape) == len(shape)
        return x.dtype.kind != "complex" and (shape != self._rows or x.type.size == 1)

    def _of(self, x: Value) -> Polynomial:
        return self.polynomials[x] if x in self.polynomials else term(x)

    def _select(self, condition: Value, on_true: Value, on_false: Value) -> Polynomial | None:
        for when, kept, other in ((True, on_true, on_false), (False, on_false, on_true)):
            if number(other) == 0 and self._aligned(kept, self._full):
                return times(atom(Kept(condition, when)), self._of(kept))
        return None

    @staticmethod
    def _arithmetic(node: Node, x: Polynomial, *others: Polynomial) -> Polynomial | None:
        match node.op:
            case "add":
                return plus(x, *others)
            case "subtract":
                return plus(x, times(constant(-1), *others))
            case "negate":
                return times(constant(-1), x)
            case "multiply":
                return times(x, *others)
            case "divide":
                inverse = power(others[0], -1)
                return None if inverse is None else times(x, inverse)
            case "integer_pow":
                return power(x, node.attrs["exponent"])
        return x


def power(base: Polynomial, exponent: int) -> Polynomial | None:
    """Of a single term."""
    if len(base) != 1 or not exponent:
        return None
    ((monomial, factor),) = base.items()
    if any(isinstance(x, Kept) for x, _ in monomial) or not 1e-30 < abs(factor) < 1e30:
        return None
    return {frozenset((x, n * exponent) for x, n in monomial): factor**exponent}
