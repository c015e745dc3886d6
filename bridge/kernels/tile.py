"""The innermost loop of a product: a tile of sums that stays in the registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from bridge.kernels.code import F32, LINE, Code, Int, Raw, Variable, raw, vector, zeros

_UNROLLED = 4
_ARGUMENTS = 14
"""Of a product and of a tile, before those of the streams."""

Strides = tuple[int | None, int | None, int | None]
"""Those of the rows and the columns of `a` and of the rows of `b`, where they never change."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """Floats in memory. Strides are in bytes."""

    at: Int
    row: Int | int
    column: Int | int = 4


class Stream(NamedTuple):
    """Memory to prefetch during a product, which is smoother than between two."""

    start: Int
    jump: Int
    """From one panel's first address to the next one's."""
    pace: Int
    """From one address to the next."""


class Sum(NamedTuple):
    """One register of a tile."""

    total: Variable
    target: Int
    column: Int
    """In bytes, from the first of `c`."""


Ending = Callable[[Int, Sequence[Sum]], None]
"""Writes the code that changes a tile's sums before they are stored, given a call's `ending`."""


class Product:
    """Writes `c = a @ b` or `c += a @ b`, for panels of `b` and `c` that are `width` columns wide.

    `a` is read an element at a time, so it may have any strides and needs no packing.
    """

    def __init__(
        self,
        name: str,
        width: int,
        lanes: int,
        strides: Strides = (None, None, None),
        periods: Sequence[int] = (),
        end: Ending | None = None,
    ) -> None:
        """`periods` has, for each stream, the steps along the summed axis between prefetches."""
        self.name, self.width = name, width
        self._lanes, self._strides, self._periods, self._end = lanes, strides, periods, end
        self._heights = (6, 4) if width > lanes else (8, 4)
        # With AVX-512's 32 registers a tile takes two panels, and so loads less for each product.
        self._groups = (2, 1) if lanes == 16 else (1,)
        self.height, self.together = self._heights[0], self._groups[0]

    def write(self, module: Raw) -> Self:
        """Its function, which is called by name, and so may be in another module."""
        heights, periods = self._heights, self._periods
        tiles = [
            _tile(
                module, x, self._groups, self.width, self._lanes, self._strides, periods, self._end
            )
            for x in heights
        ]
        code = Code(module, self.name, _ARGUMENTS + 3 * len(periods))
        rows, c, c_row, a, a_row, *rest = code.args
        with (
            code.loop(0, rows, heights[0]) as i,
            code.builder.if_else(rows - i > heights[1]) as branches,
        ):
            for branch, tile in zip(branches, tiles, strict=True):
                with branch:
                    code.call(tile, rows - i, c + i * c_row, c_row, a + i * a_row, a_row, *rest)
        code.end()
        return self

    def __call__(
        self,
        c: Matrix,
        a: Matrix,
        b: Matrix,
        rows: Int,
        depth: Int,
        *,
        adds: Int | int,
        panels: tuple[Int, Int | int],
        streams: Sequence[Stream] = (),
        beside: Int | int = 0,
        ending: Int | int = 0,
    ) -> None:
        """`panels` is their number, and the bytes from one of `b` to the next.

        `beside` is the bytes from `c` to a matrix like it, which is prefetched with it.
        Unless `ending` is 0, the sums go through `end`, which is given it.
        """
        args = c.at, c.row, a.at, a.row, a.column, b.at, b.row, depth, adds, *panels
        ahead = (x for stream in streams for x in stream)
        c.at.code.call(self.name, rows, *args, beside, ending, *ahead)


def _tile(
    module: Raw,
    height: int,
    groups: Sequence[int],
    width: int,
    lanes: int,
    strides: Strides,
    periods: Sequence[int],
    end: Ending | None,
) -> Raw:
    """It takes as many panels at a time as the first of `groups` that fits.

    If fewer rows are left than its height, the last is computed more than once.
    """
    code = Code(module, module.get_unique_name("tile"), _ARGUMENTS + 3 * len(periods))
    left, c, c_row, a, a_row, a_column, b, b_row, depth, adds, panels, b_panel, *rest = code.args
    beside, ending, *rest = rest
    streams = [Stream(*rest[at : at + 3]) for at in range(0, len(rest), 3)]
    a_row, a_column, b_row = (
        Int(code, raw(known or given))
        for known, given in zip(strides, (a_row, a_column, b_row), strict=True)
    )
    floats, parts = vector(F32, lanes), range(0, width * 4, lanes * 4)
    rows = [(left - 1).at_most(i) for i in range(height)]
    starts = [a + row * a_row for row in rows]

    def multiply(panel: Int, count: int) -> None:
        places = [(n, part) for n in range(count) for part in parts]
        sums = [[Variable(code, zeros(lanes)) for _ in places] for _ in rows]
        offset, position = Variable(code, 0), Variable(code, b + panel * b_panel)
        ahead = [Variable(code, stream.start + panel * stream.jump) for stream in streams]

        def step() -> None:
            columns = [code.load(position.get() + b_panel * n + at, floats) for n, at in places]
            for start, row_sums in zip(starts, sums, strict=True):
                factor = code.splat(code.load(start + offset.get(), F32), lanes)
                for column, total in zip(columns, row_sums, strict=True):
                    total.set(code.multiply_add(factor, column, total.get()))
            offset.set(offset.get() + a_column)
            position.set(position.get() + b_row)

        corners = (c + panel * (width * 4) + row * c_row for row in rows)
        targets = [corner + (n * width * 4 + at) for corner in corners for n, at in places]
        lines = targets[:: min(len(parts), LINE // (4 * lanes))]
        for line in lines:
            code.prefetch(line)
        with code.when(code.builder.not_(beside.equals(0))):
            for line in lines:
                code.prefetch(line + beside)
        with code.loop(0, depth // _UNROLLED):
            for turn in range(_UNROLLED):
                for address, stream, period in zip(ahead, streams, periods, strict=True):
                    if turn % period == 0:
                        for n in range(count):
                            code.prefetch(address.get() + stream.jump * n, level=2)
                        address.set(address.get() + stream.pace)
                step()
        with code.loop(0, depth % _UNROLLED):
            step()

        flat = [total for row_sums in sums for total in row_sums]
        with code.when(adds > 0):
            for total, target in zip(flat, targets, strict=True):
                total.set(code.builder.fadd(total.get(), code.load(target, floats)))
        if end:
            columns = [panel * (width * 4) + (n * width * 4 + at) for n, at in places] * height
            with code.when(ending > 0):
                end(ending, list(map(Sum, flat, targets, columns)))
        for total, target in zip(flat, targets, strict=True):
            code.store(target, total.get())

    done: Int | int = 0
    for count in groups:
        with code.loop(done, stop := panels - panels % count, count) as panel:
            multiply(panel, count)
        done = stop
    return code.end()
