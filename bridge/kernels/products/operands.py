"""A kernel's view of its job: where the matrices are, and how a group of weights is widened."""

import itertools
from collections.abc import Callable

from llvmlite import ir

from bridge.kernels.code import F32, I8, I16, I32, Code, Int, Raw, vector, zeros
from bridge.kernels.products.plan import GROUP, Finish, Kernel, Sizes, Tiles, Windows

Read = Callable[[Int], Raw]
"""Gives a row's weights in the current group, as floats that are not yet scaled."""


class Job:
    """The addresses of a call's buffers, and its sizes."""

    def __init__(self, code: Code, job: Int) -> None:
        self.code, self.job = code, job
        words = [code.word(job, index) for index in range(9)]
        self.x, self.weights, self.scales, self.factors, self.shifts, self.other = words[:6]
        self.out, self.scratch, table = words[6:]
        numbers = (code.word(table, index) for index in itertools.count())
        self.sizes = Sizes[Int](*(next(numbers) for _ in Sizes._fields))
        self.finish = Finish[Int](*(next(numbers) for _ in Finish._fields))
        self.windows = Windows[Int](*(next(numbers) for _ in Windows._fields))
        self.tiles = Tiles[Int](*(next(numbers) for _ in Tiles._fields))


class Operands(Job):
    """A job, as one kernel reads it. Strides are in bytes."""

    def __init__(self, code: Code, kernel: Kernel, job: Int) -> None:
        super().__init__(code, job)
        self.format = kernel.format
        rows, columns = self.sizes.rows, self.sizes.columns
        self.summed, self.made = (columns, rows) if kernel.transposed else (rows, columns)
        self.x_stride = self.summed.over(GROUP) * (4 * GROUP)
        self.out_stride = self.made.over(GROUP) * (4 * GROUP)
        self.stride = (columns * self.format.bits).over(8)
        self.groups = columns.over(GROUP)
        self.group_bytes = GROUP * self.format.bits // 8

    def at(self, row: Int, group: Int | int = 0) -> Int:
        return self.weights + row * self.stride + group * self.group_bytes

    def partial(self, part: Int) -> Int:
        """Where one part of the summed axis leaves its sums."""
        size = self.sizes.vectors * self.out_stride
        return self.code.select(part > 0, self.scratch + (part - 1) * size, self.out)

    def each_group(self, start: Int | int, stop: Int, body: Callable[[Int, Read], None]) -> None:
        """A ragged last group is read through a copy, which has zeros for what is missing."""
        code, whole = self.code, self.sizes.columns // GROUP
        with code.loop(start, stop.at_most(whole)) as group:
            body(group, lambda row: self._widen(self.at(row, group)))
        with code.when(whole < stop):
            copy = code.stack(4 * GROUP)
            code.store(copy, zeros(GROUP))

            def read(row: Int) -> Raw:
                code.call(
                    "memcpy", copy, self.at(row, whole), self.stride - whole * self.group_bytes
                )
                return self._widen(copy)

            body(whole, read)

    def scale_at(self, row: Int, group: Int | int = 0) -> Int:
        return self.scales + (row * self.groups + group) * 2

    def scale(self, row: Int, group: Int, lanes: int) -> Raw:
        """The group's factor, in each of so many lanes."""
        code = self.code
        bits = code.load(self.scale_at(row, group), I16)
        # With the bits in both halves of each lane, a load can fill the register by itself.
        doubled = code.builder.bitcast(code.splat(bits, 2 * lanes), vector(I32, lanes))
        shifted = code.builder.shl(doubled, _constants([16] * lanes))
        return code.builder.bitcast(shifted, vector(F32, lanes))

    def scaled(self, read: Read, row: Int, group: Int) -> Raw:
        if not self.format.scaled:
            return read(row)
        return self.code.builder.fmul(read(row), self.scale(row, group, GROUP))

    def _widen(self, address: Int) -> Raw:
        code, builder = self.code, self.code.builder
        floats, integers = vector(F32, GROUP), vector(I32, GROUP)
        match self.format.bits:
            case 32:
                return code.load(address, floats)
            case 16:
                return code.load_bf16(address, GROUP)
            case 8:
                codes = builder.sext(code.load(address, vector(I8, GROUP)), integers)
            case _:
                # Each lane gets the word that has its four bits, and moves those to the top.
                a, b, c, d = (code.splat(code.load(address + 4 * i, I32), 8) for i in range(4))
                halves = code.shuffle(a, b, range(16)), code.shuffle(c, d, range(16))
                shifts = _constants([28 - 4 * (lane % 8) for lane in range(GROUP)])
                top = builder.shl(code.shuffle(*halves, range(GROUP)), shifts)
                codes = builder.ashr(top, _constants([28] * GROUP))
        return builder.sitofp(codes, floats)


def _constants(values: list[int]) -> Raw:
    return ir.Constant(vector(I32, len(values)), values)
