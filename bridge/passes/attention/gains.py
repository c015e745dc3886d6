"""What may multiply a softmax's weights before they meet the values: dropout, and a head mask."""

import math
from dataclasses import dataclass, replace

from bridge.ir.pattern import made_by, match, number, op
from bridge.ir.program import Value
from bridge.ir.threefry import Draw
from bridge.ir.types import Shape
from bridge.passes.attention.algebra import Kept, Monomial
from bridge.passes.attention.masks import Placed

# Of each type: the bits after its point, and those of the number one.
_FLOATS = {"f32": (23, 0x3F800000), "bf16": (7, 0x3F80), "f16": (10, 0x3C00)}

_BITS = op("random_bits", name="bits")
_SHIFTED = op("right_shift", (_BITS, op("as_type", _BITS, name="cut")), "shift", name="shifted")
_FROM_ONE = op("bitcast", op("bitwise_or", _SHIFTED, "exponent", name="word"), name="float")
_UNIFORM = op("max", op("subtract", _FROM_ONE, "one", name="fraction"), "zero")


@dataclass(frozen=True, slots=True)
class Dropout:
    """Keeps the weights whose element of the key's `random_bits` passes the draw."""

    key: tuple[Value, ...]
    draw: Draw


@dataclass(frozen=True, slots=True)
class Gain:
    """`rows` is the same for all the keys of a query, and is raised to `power`."""

    dropout: Dropout | None = None
    rows: Placed | None = None
    power: int = 1


def read_gain(product: Monomial, shape: Shape) -> Gain | None:
    """None if attention would have to hold a number for each pair of positions."""
    gain = Gain()
    for factor, power in product:
        dropout = rows = None
        if isinstance(factor, Kept):
            dropout = _dropout(factor.condition, factor.when, shape)
        elif isinstance(factor, Value):
            dropout, rows = _dropout(factor, True, shape), _same_for_all_keys(factor, len(shape))
        if dropout and power == 1 and not gain.dropout:
            gain = replace(gain, dropout=dropout)
        elif rows and not gain.rows:
            gain = replace(gain, rows=rows, power=power)
        else:
            return None
    return gain


def _same_for_all_keys(x: Value, rank: int) -> Placed | None:
    placed: Placed | None = Placed.broadcast(x, rank)
    while placed and rank - 1 in placed.sizes():
        placed = placed.source()
    return placed


def _dropout(mask: Value, when: bool, shape: Shape) -> Dropout | None:
    """For a comparison of `Nx.Random.uniform` with a number."""
    while (cast := made_by(mask, "as_type")) and mask.shape == shape:
        (mask,) = cast.inputs
    test = made_by(mask, "less", "less_equal", "greater", "greater_equal")
    if test is None or (bound := number(test.inputs[1])) is None:
        return None
    uniform = test.inputs[0]
    found = match(_UNIFORM, uniform)
    if found is None or uniform.dtype.name not in _FLOATS or found["bits"].shape != shape:
        return None
    (places, one), width = _FLOATS[uniform.dtype.name], uniform.dtype.bits
    numbers = [number(found[name]) for name in ("shift", "exponent", "one", "zero")]
    words = found.get("cut", found["bits"]), found["shifted"], found["word"]
    if (
        numbers != [width - places, one, 1, 0]
        or any(x.dtype.name != f"u{width}" for x in words)
        or not (uniform.dtype is found["float"].dtype is found["fraction"].dtype)
        or not (mask.shape == shape and isinstance(bound, float) and 0 < bound < 1)
    ):
        return None
    # The fraction is a whole number of steps, of which so many lie under the bound.
    steps = bound * 2**places
    under = math.ceil(steps) if test.op in ("less", "greater_equal") else math.floor(steps) + 1
    edge = under << 32 - places
    low, high = (0, edge) if test.op.startswith("less") == when else (edge, 2**32)
    bits = found["bits"].producer
    assert bits
    return Dropout(bits.inputs, Draw(32 - width, low, high - low)) if edge < 2**32 else None
