"""Writes LLVM IR with Python's operators and `with` blocks. An address is a 64-bit integer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
LINE = 64
"""The bytes of a cache line."""

Raw = Any
"""One of llvmlite's values or types."""


@dataclass(frozen=True, slots=True)
class Int:
    """A signed 64-bit integer of the generated code. Comparisons give conditions for `when`."""

    code: "Code"
    raw: Raw

    def _apply(self, name: str, other: "Int | int") -> "Int":
        return Int(self.code, getattr(self.code.builder, name)(self.raw, raw(other)))

    def __add__(self, other: "Int | int") -> "Int":
        return self._apply("add", other)

    def __sub__(self, other: "Int | int") -> "Int":
        return self._apply("sub", other)

    def __mul__(self, other: "Int | int") -> "Int":
        return self._apply("mul", other)

    def __floordiv__(self, other: "Int | int") -> "Int":
        return self._apply("udiv", other)

    def __mod__(self, other: "Int | int") -> "Int":
        return self._apply("urem", other)

    def __lt__(self, other: "Int | int") -> Raw:
        return self.code.builder.icmp_signed("<", self.raw, raw(other))

    def __gt__(self, other: "Int | int") -> Raw:
        return self.code.builder.icmp_signed(">", self.raw, raw(other))

    def equals(self, other: "Int | int") -> Raw:
        return self.code.builder.icmp_signed("==", self.raw, raw(other))

    def at_most(self, other: "Int | int") -> "Int":
        return self.code.select(self < other, self, other)

    def at_least(self, other: "Int | int") -> "Int":
        return self.code.select(self > other, self, other)

    def is_index(self, size: "Int | int") -> Raw:
        """Whether it is from 0 to below `size`."""
        return self.code.builder.icmp_unsigned("<", self.raw, raw(size))

    def over(self, divisor: "Int | int") -> "Int":
        """The quotient, rounded up."""
        return (self + divisor - 1) // divisor


def raw(value: Int | int | Raw) -> Raw:
    if isinstance(value, Int):
        return value.raw
    return I64(value) if isinstance(value, int) else value


def vector(element: Raw, lanes: int) -> Raw:
    return ir.VectorType(element, lanes)


def zeros(lanes: int) -> Raw:
    return ir.Constant(vector(F32, lanes), None)


class Variable:
    """A value that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, code: "Code", initial: Int | int | Raw) -> None:
        self._code = code
        self._slot = code.allocate(raw(initial).type)
        self.set(initial)

    def get(self) -> Any:
        value = self._code.builder.load(self._slot)
        return Int(self._code, value) if value.type == I64 else value

    def set(self, value: Int | int | Raw) -> None:
        self._code.builder.store(raw(value), self._slot)


class Code:
    """The body of one function, whose arguments and result are integers. `end` closes it."""

    def __init__(self, module: Raw, name: str, arity: int) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
        self.function.attributes.add("noinline")
        self.function.attributes.add("nounwind")
        self.args = [Int(self, arg) for arg in self.function.args]
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())

    def end(self, result: Int | int = 0) -> Raw:
        self.leave(result)
        self._entry.branch(self.function.blocks[1])
        return self.function

    # Control flow.

    def leave(self, result: Int | int = 0) -> None:
        self.builder.ret(raw(result))

    def when(self, condition: Raw) -> Any:
        return self.builder.if_then(condition)

    def select(self, condition: Raw, yes: Int | int, no: Int | int) -> Int:
        return Int(self, self.builder.select(condition, raw(yes), raw(no)))

    @contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        counter = Variable(self, start)
        head, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        index = counter.get()
        self.builder.cbranch(index < stop, body, after)
        self.builder.position_at_end(body)
        yield index
        counter.set(index + step)
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def forever(self) -> Any:
        return self.loop(0, 1, step=0)

    def call(self, callee: str | Raw, *args: Int | int | Raw, result: Raw = I64) -> Any:
        """Call a function of this module, or by name one of the process or of LLVM."""
        values = [raw(arg) for arg in args]
        if isinstance(callee, str):
            type_ = ir.FunctionType(result, [value.type for value in values])
            callee = self.module.globals.get(callee) or ir.Function(self.module, type_, callee)
        value = self.builder.call(callee, values)
        return Int(self, value) if value.type == I64 else value

    # Memory.

    def allocate(self, type_: Raw) -> Raw:
        return self._entry.alloca(type_)

    def stack(self, size: int) -> Int:
        """The address of so many bytes, aligned to a cache line."""
        slot = self.allocate(ir.ArrayType(I8, size))
        slot.align = LINE
        return self.address(slot)

    def record(self, *fields: Int) -> Int:
        """The address of a copy of these on the stack, for `word` to read."""
        address = self.stack(8 * len(fields))
        for index, field in enumerate(fields):
            self.store(address + 8 * index, field)
        return address

    def address(self, pointer: Raw) -> Int:
        return Int(self, self.builder.ptrtoint(pointer, I64))

    def pointer(self, address: Int, type_: Raw = I64) -> Raw:
        return self.builder.inttoptr(address.raw, type_.as_pointer())

    def load(self, address: Int, type_: Raw) -> Raw:
        return self.builder.load(self.pointer(address, type_), align=1)

    def load_bf16(self, address: Int, lanes: int) -> Raw:
        """So many of them, as floats."""
        integers = vector(I32, lanes)
        bits = self.builder.zext(self.load(address, vector(I16, lanes)), integers)
        shifted = self.builder.shl(bits, integers([16] * lanes))
        return self.builder.bitcast(shifted, vector(F32, lanes))

    def word(self, address: Int, index: int) -> Int:
        """An element of an array of 64-bit integers."""
        return Int(self, self.load(address + 8 * index, I64))

    def store(self, address: Int, value: Int | int | Raw) -> None:
        self.builder.store(raw(value), self.pointer(address, raw(value).type), align=1)

    def prefetch(self, address: Int, level: int = 1) -> None:
        """Into the cache of this level. Any address will do, even one past the end of a buffer."""
        hints = I32(0), I32(4 - level), I32(1)
        self.call("llvm.prefetch.p0", self.pointer(address, I8), *hints, result=ir.VoidType())

    # Vectors.

    def shuffle(self, first: Raw, second: Raw, lanes: Sequence[int]) -> Raw:
        mask = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(first, second, mask)

    def splat(self, scalar: Raw, lanes: int) -> Raw:
        single = self.builder.bitcast(scalar, vector(scalar.type, 1))
        return self.shuffle(single, single, [0] * lanes)

    def split(self, value: Raw, lanes: int) -> list[Raw]:
        starts = range(0, value.type.count, lanes)
        return [self.shuffle(value, value, range(at, at + lanes)) for at in starts]

    def transpose(self, square: list[Raw]) -> list[Raw]:
        """Of eight by eight: each round swaps the corners of squares of twice its size."""
        for size in (1, 2, 4):
            low = [8 + lane - size if lane & size else lane for lane in range(8)]
            high = [8 + lane if lane & size else lane + size for lane in range(8)]
            square = [
                self.shuffle(square[j & ~size], square[j | size], high if j & size else low)
                for j in range(8)
            ]
        return square

    def multiply_add(self, x: Raw, y: Raw, total: Raw) -> Raw:
        return self.call(f"llvm.fmuladd.v{x.type.count}f32", x, y, total, result=x.type)

    def sum(self, value: Raw) -> Raw:
        while value.type.count > 1:
            value = self.builder.fadd(*self.split(value, value.type.count // 2))
        return self.builder.extract_element(value, I32(0))
