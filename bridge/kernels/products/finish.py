"""What follows a product while its sums are still in the cache: scale, shift, join and activate."""

import math
from collections.abc import Callable, Sequence

from bridge.kernels.affine import Affine
from bridge.kernels.code import Code, Int, Raw, Variable
from bridge.kernels.floats import Floats
from bridge.kernels.names import PREFIX
from bridge.kernels.products.operands import Job, Operands
from bridge.kernels.products.plan import ACTIVATIONS, GROUP, JOINS, Kernel
from bridge.kernels.tile import Sum

# Formula 7.1.26 of Abramowitz and Stegun gives erfc to 1.5e-7.
_ERFC_RATE = 0.3275911
_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

_Range = tuple[Int | int, Int]


def function_name(lanes: int) -> str:
    """All the products share one function, which has an object file of its own."""
    return f"{PREFIX}finish_{lanes}"


def call(operands: Operands, lanes: int, rows: _Range, columns: _Range) -> None:
    """Finish this part of the result."""
    operands.code.call(function_name(lanes), operands.job, operands.out_stride, *rows, *columns)


def write(module: Raw, lanes: int) -> None:
    code = Code(module, function_name(lanes), 6)
    job, stride, top, bottom, left, right = code.args
    operands = Job(code, job)
    # Two vectors at a time, so that one's long chain of steps overlaps the other's.
    finish, width = operands.finish, 2 * lanes
    addresses, given = (operands.factors, operands.shifts), (finish.scaled, finish.shifted)
    affine = Affine(code, addresses, given, width)
    for number, name in enumerate(ACTIVATIONS):
        with (
            code.when(finish.activation.equals(number)),
            code.loop(top, bottom) as row,
            code.loop(left * 4, right * 4, 4 * width) as column,
        ):
            at = row * stride + column
            y = Variable(code, affine.apply(Floats.load(operands.out + at, width), column).raw)
            with code.when(finish.joins.equals(JOINS.index("add"))):
                y.set((Floats.load(operands.other + at, width) + Floats(code, y.get())).raw)
            y.set(_FUNCTIONS[name](Floats(code, y.get())).raw)
            with code.when(finish.joins.equals(JOINS.index("multiply"))):
                y.set((Floats.load(operands.other + at, width) * Floats(code, y.get())).raw)
            code.store(operands.out + at, y.get())
    code.end()


def fits_a_tile(operands: Job) -> Raw:
    """Whether the steps are few enough to take in the registers, which saves a second pass."""
    finish, builder = operands.finish, operands.code.builder
    plain, relu = (finish.activation.equals(ACTIVATIONS.index(x)) for x in ("none", "relu"))
    gates = finish.joins.equals(JOINS.index("multiply"))
    return builder.and_(builder.or_(plain, relu), builder.not_(gates))


def in_tile(ending: Int, sums: Sequence[Sum]) -> None:
    """`ending` is the address of the job, and of the bytes before the first column."""
    code = ending.code
    operands, left = Job(code, code.word(ending, 0)), code.word(ending, 1)
    finish, lanes = operands.finish, sums[0].total.get().type.count

    def step(wanted: Raw, change: Callable[[Floats, Sum], Floats]) -> None:
        with code.when(wanted):
            for each in sums:
                each.total.set(change(Floats(code, each.total.get()), each).raw)

    factors, shifts = operands.factors + left, operands.shifts + left
    beside = operands.other - operands.out
    step(finish.scaled > 0, lambda y, at: y * Floats.load(factors + at.column, lanes))
    step(finish.shifted > 0, lambda y, at: y + Floats.load(shifts + at.column, lanes))
    step(finish.joins > 0, lambda y, at: Floats.load(at.target + beside, lanes) + y)
    step(finish.activation > 0, lambda y, _at: _relu(y))


def combining_task(module: Raw, kernel: Kernel, lanes: int) -> Raw:
    """A task adds up a row's parts, in a fixed order that fixes the result, and finishes it."""
    code = Code(module, "combine", 2)
    job, row = code.args
    operands = Operands(code, kernel, job)
    start = row * operands.out_stride
    with (
        code.loop(1, operands.sizes.parts) as part,
        code.loop(start, start + operands.out_stride, 4 * GROUP) as at,
    ):
        terms = (Floats.load(x + at, GROUP) for x in (operands.out, operands.partial(part)))
        (next(terms) + next(terms)).store(operands.out + at)
    with code.when(operands.finish.wanted > 0):
        call(operands, lanes, (row, row + 1), (0, operands.made))
    return code.end()


def _relu(x: Floats) -> Floats:
    return Floats.full(x.code, 0, x.raw.type.count).where(x < 0, x)


def _gelu(x: Floats) -> Floats:
    t = 1 / abs(x).multiply_add(_ERFC_RATE / math.sqrt(2), 1)
    series = Floats.full(x.code, _ERFC_SERIES[0] / 2, x.raw.type.count)
    for coefficient in _ERFC_SERIES[1:]:
        series = series.multiply_add(t, coefficient / 2)
    tail = series * t * (x * x * -0.5).exp()
    return x * tail.where(x < 0, 1 - tail)


def _silu(x: Floats) -> Floats:
    small = (0 - abs(x)).exp()
    return x * (small.where(x < 0, 1) / (small + 1))


_FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    "none": lambda x: x,
    "relu": _relu,
    "gelu": _gelu,
    "silu": _silu,
}
