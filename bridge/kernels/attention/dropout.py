"""Dropout in generated code: each weight's random bits are hashed from its index, where it is."""

from dataclasses import dataclass

from bridge.ir import threefry
from bridge.kernels.attention.block import STRIDE, Block
from bridge.kernels.attention.plan import KEY, ROWS
from bridge.kernels.code import I32, Code, Int, Raw, vector


@dataclass(frozen=True, slots=True)
class _Words:
    """A vector of unsigned 32-bit integers."""

    code: Code
    raw: Raw

    def _apply(self, name: str, other: "_Words | int") -> "_Words":
        operand = other.raw if isinstance(other, _Words) else self.raw.type(other)
        return _Words(self.code, getattr(self.code.builder, name)(self.raw, operand))

    def __add__(self, other: "_Words | int") -> "_Words":
        return self._apply("add", other)

    def __sub__(self, other: "_Words | int") -> "_Words":
        return self._apply("sub", other)

    def __or__(self, other: "_Words | int") -> "_Words":
        return self._apply("or_", other)

    def __xor__(self, other: "_Words | int") -> "_Words":
        return self._apply("xor", other)

    def __lshift__(self, other: "_Words | int") -> "_Words":
        return self._apply("shl", other)

    def __rshift__(self, other: "_Words | int") -> "_Words":
        return self._apply("lshr", other)

    def __lt__(self, other: "_Words") -> Raw:
        return self.code.builder.icmp_unsigned("<", self.raw, other.raw)


def _where(mask: Raw, chosen: _Words, otherwise: _Words) -> _Words:
    return _Words(chosen.code, chosen.code.builder.select(mask, chosen.raw, otherwise.raw))


class Dropout:
    """For the queries that `block` has just taken."""

    def __init__(self, block: Block) -> None:
        self._block, code = block, block.code
        self._starts = code.stack(4 * ROWS)
        with code.loop(0, block.padded) as column:
            start = block.row(column) * block.sizes.keys
            code.store(self._starts + column * 4, code.builder.trunc(start.raw, I32))
        words = (code.load(block.at[name], I32) for name in KEY)
        self._key = [_Words(code, code.splat(word, block.lanes)) for word in words]
        self._count, *self._draw = map(self._splat, block.dropping)

    def _splat(self, number: Int) -> _Words:
        code = self._block.code
        return _Words(code, code.splat(code.builder.trunc(number.raw, I32), self._block.lanes))

    def apply(self, column: Int, key: Int, count: Int, weights: Int) -> None:
        """Zeroes what a vector of queries drops of this block of keys."""
        with self._block.code.loop(0, count) as row:
            address = weights + row * STRIDE + column
            self._block.load(address).where(self.kept(column, key + row), 0).store(address)

    def kept(self, column: Int, key: Int) -> Raw:
        """Which of a vector of queries keep their weight for this key."""
        code = self._block.code
        starts = code.load(self._starts + column, vector(I32, self._block.lanes))
        index = _Words(code, starts) + self._splat(key)
        return threefry.passes(threefry.bits_at(index, self._count, self._key, _where), *self._draw)
