"""Remembers which weights a thread read next the last time, so that it can prefetch them.

A model runs its layers in the same order on every call. Without this, each task would begin by
waiting for memory. What is remembered is only ever prefetched, so it may be stale, or torn by
another thread.
"""

from typing import NamedTuple

from llvmlite import ir

from bridge.kernels.code import I64, LINE, Code, Int, raw

_THREAD_BITS, _BLOCK_BITS = 8, 13
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


class Rows(NamedTuple):
    """A block of a matrix, in bytes."""

    start: Int
    height: Int
    length: Int
    stride: Int


_ENTRY = 8 * len(Rows._fields)


def visit(first: Rows) -> Rows:
    """Note that this thread begins a task with these rows. Gives its next task's, or none."""
    code = first.start.code
    latest = _slot(code, "threads", code.call("pthread_self"), _THREAD_BITS, LINE)
    entry = _slot(code, "successors", first.start, _BLOCK_BITS, _ENTRY)
    before = code.word(latest, 0)
    with code.when(before > 0):
        for index, field in enumerate(first):
            code.store(before + 8 * index, field)
    code.store(latest, entry)
    return Rows(*(code.word(entry, index) for index in range(len(first))))


def _slot(code: Code, name: str, key: Int, bits: int, size: int) -> Int:
    """Its place in a new hash table, which is all zeros at first."""
    table = ir.GlobalVariable(code.module, ir.ArrayType(I64, size // 8 << bits), name)
    table.initializer, table.align = ir.Constant(table.value_type, None), LINE
    index = Int(code, code.builder.lshr((key * _GOLDEN_RATIO).raw, raw(64 - bits)))
    return code.address(table) + index * size
