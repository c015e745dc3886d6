"""Threefry-2x32, the hash from which `Nx.Random` draws, and what the op `random_bits` means.

That op takes the two words of a key. Its `n` elements, in row-major order, are the first words and
then the second words of the hashes of the pairs `(i, i + half)`, where `half` is `n / 2` rounded
up. A counter that would be `n` is zero. So each element follows from the key and its own index.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Words = Any
"""Unsigned 32-bit integers, or what stands for them, with Python's operators."""

PARITY = 0x1BD11BDA
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


class Draw(NamedTuple):
    """A test of random bits, which `passes` applies."""

    shift: int
    low: int
    span: int


def passes(bits: Words, shift: Words, low: Words, span: Words) -> Any:
    """Whether they pass a `Draw`."""
    return (bits << shift) - low < span


def bits_at(
    index: Words, count: Words, key: Sequence[Words], where: Callable[..., Words], odd: bool = True
) -> Words:
    """Elements of `random_bits`, of which there are `count`. `where` selects, as NumPy's does.

    A caller that knows the count not to be `odd` saves a step.
    """
    (first, second), half = key, count - (count >> 1)
    is_first = index < half
    x = where(is_first, index, index - half)
    y = x + half
    if odd:
        y = where(y < count, y, y ^ y)
    hashes = mixed(x + first, y + second, (first, second, first ^ second ^ PARITY))
    return where(is_first, *hashes)


def mixed(x: Words, y: Words, keys: tuple[Words, Words, Words]) -> tuple[Words, Words]:
    """The twenty rounds, in five groups."""
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << distance | y >> 32 - distance) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x, y
