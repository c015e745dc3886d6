"""Which kernel runs a product, and how its work is cut into tasks. It needs no JAX or LLVM."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Generic, NamedTuple, TypeVar

from bridge.kernels.cores import cores
from bridge.kernels.names import PREFIX

GROUP = 32
"""Kernels read a row of weights so many at a time. In a quantized tensor they share a scale."""

MOST_DEPTH = 1024
PACKED_FLOATS = 128 << 10
"""The most rows and elements of a packed block."""

MOST_TILES = 66
TRANSFORMED_FLOATS, SUMMED_FLOATS = 6 << 10, MOST_TILES * 2 * GROUP
"""In one of Winograd's tasks: the most tiles, and at each point the most pixels and sums.

A task's own weights at a point are no more than the most sums.
"""

_MOST_SHARED_CHANNELS = 256
"""With more, all the transformed weights would outgrow the caches."""

ACTIVATIONS = ("none", "relu", "gelu", "silu")
JOINS = ("none", "add", "multiply")
"""How another tensor joins the result: added before the activation, or multiplied after it."""

_MOST_STREAMED = 3
FEWEST_VECTORS, FEW_VECTORS = 24, 64
_MOST_VECTORS = 1026
_TASK_BYTES = 256 << 10
_LEAST_TASK_BYTES = 32 << 10
_LEAST_TASK_FLOPS = 256 << 10


class Blocking(NamedTuple):
    """What suits a kind of processor."""

    columns: int
    """Tiles are fullest on a multiple of so many."""
    depth: int
    """The most rows of a packed block for many vectors."""
    floats: int
    """Its most elements, which must stay in the second-level cache."""


BLOCKINGS = {8: Blocking(GROUP, 384, 48 << 10), 16: Blocking(2 * GROUP, 768, PACKED_FLOATS)}
"""By the floats in a register. Processors with 16 have a megabyte or more of that cache."""


@dataclass(frozen=True, slots=True)
class Format:
    """How weights are stored: each row's elements in order, two to a byte if they have four bits.

    A `scaled` one has a second matrix, with a bf16 factor for each group.
    """

    name: str
    bits: int
    scaled: bool = False


FORMATS = {
    each.name: each
    for each in (
        Format("f32", 32),
        Format("bf16", 16),
        Format("s8", 8),
        Format("scaled_s8", 8, scaled=True),
        Format("scaled_s4", 4, scaled=True),
    )
}


class Method(StrEnum):
    STREAMED = auto()
    """Reads `w` once and in order, for a few vectors."""

    PACKED = auto()
    """Widens a block of `w` at a time, and reuses it for many vectors."""

    WINOGRAD = auto()
    """For windows of 3 by 3 pixels, with 16 multiplications in place of 36."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """`x @ w`, or `x @ w.T` if it is `transposed`, in f32, for matrices of any size."""

    format: Format
    transposed: bool
    method: Method

    @property
    def name(self) -> str:
        layout = "nt" if self.transposed else "nn"
        return f"{PREFIX}product_{self.method}_{self.format.name}_{layout}"


WINOGRAD = Kernel(FORMATS["f32"], False, Method.WINOGRAD)

KERNELS = {
    kernel.name: kernel
    for format_ in FORMATS.values()
    for transposed in (False, True)
    for method in (Method.STREAMED, Method.PACKED)
    for kernel in [Kernel(format_, transposed, method)]
} | {WINOGRAD.name: WINOGRAD}

N = TypeVar("N")


class Sizes(NamedTuple, Generic[N]):
    """A kernel is told these, then `Finish`, `Windows` and `Tiles`.

    The rows of the result are padded to whole groups, and so are those of a streamed `x`.
    """

    tasks: N
    parts: N
    """How many tasks share the summed axis. All but the first leave their sums in the scratch."""
    vectors: N
    rows: N
    columns: N
    span: N
    """A task's rows of `w` if they are streamed, and otherwise its columns of the result."""
    block: N
    """A task's vectors, if it packs."""
    depth: N
    """A packed block's part of the summed axis."""
    breadth: N
    """A packed block's columns of the result."""


class Finish(NamedTuple, Generic[N]):
    wanted: N
    scaled: N
    shifted: N
    activation: N
    joins: N


class Windows(NamedTuple, Generic[N]):
    """Where the vectors are, counted in floats. A matrix is an image of one row.

    What a window has outside its image is zero.
    """

    height: N
    """Of the result."""
    width: N
    rows: N
    """Of an image."""
    line: N
    """One such row's length."""
    y_stride: N
    """The rows from one window to the one below."""
    x_stride: N
    top: N
    """The padding above, in rows."""
    left: N
    run: N
    """The adjacent floats in one row of a window."""
    is_matrix: N
    """Whether the windows are simply the rows of `x`."""


class Tiles(NamedTuple, Generic[N]):
    """Winograd's tasks. A tile is 2 by 2 pixels of the result."""

    tasks: N
    total: N
    block: N
    """A task's tiles."""
    span: N
    """Its channels of the result."""
    depth: N
    """The channels of the image that it transforms at a time."""
    breadth: N
    """Those of the result that it sums at a time."""
    shared: N
    """Whether the weights are transformed once for all tasks. Otherwise each does its own."""


def padded(size: int) -> int:
    return _over(size, GROUP) * GROUP


def method_for(vectors: int) -> Method:
    return Method.PACKED if vectors > _MOST_STREAMED else Method.STREAMED


def suits_winograd(window: Sequence[int], strides: Sequence[int]) -> bool:
    return (*window, *strides) == (3, 3, 1, 1)


def plan(kernel: Kernel, vectors: int, rows: int, columns: int, blocking: Blocking) -> Sizes[int]:
    """For a `w` of so many rows and columns, as it is stored."""
    size = rows * columns * kernel.format.bits // 8
    if kernel.method is Method.STREAMED:
        wanted = _tasks(size, _TASK_BYTES, _LEAST_TASK_BYTES, 64 if kernel.transposed else 4)
        span = _over(_over(rows, wanted), 8) * 8
        tasks = _over(rows, span)
        return Sizes(
            tasks, 1 if kernel.transposed else tasks, vectors, rows, columns, span, 0, 0, 0
        )

    summed, made = (columns, rows) if kernel.transposed else (rows, columns)
    threads = min(cores(), _over(2 * vectors * summed * made, _LEAST_TASK_FLOPS))
    parts, block = 1, vectors
    # With a few vectors memory is the limit, so each task reads a run of `w` as it is stored.
    if vectors <= FEW_VECTORS and kernel.transposed:
        span = padded(_over(made, _tasks(size, 16 * _TASK_BYTES, _LEAST_TASK_BYTES, 16)))
        depth, breadth = _even(summed, MOST_DEPTH), blocking.columns
    elif vectors <= FEW_VECTORS:
        depth, widest = (64, 384) if vectors <= FEWEST_VECTORS else (128, 256)
        # Adding up the parts costs more the more vectors and columns there are.
        is_wide = vectors > FEWEST_VECTORS and made >= 2 * summed
        parts = 1 if is_wide else max(1, min(threads, summed // (2 * vectors + GROUP)))
        span = padded(_over(made, threads // parts))
        breadth = _even(span, widest)
        parts = _over(summed, _over(summed, parts * depth) * depth)
    else:
        depth = _even(summed, blocking.depth)
        widest = blocking.floats // depth
        block, span = _cut(vectors, made, _MOST_VECTORS, widest, (12, 8), blocking.columns, threads)
        breadth = span
    tasks = parts * _over(vectors, block) * _over(made, span)
    return Sizes(tasks, parts, vectors, rows, columns, span, block, depth, breadth)


def plan_tiles(total: int, channels: int, made: int, blocking: Blocking) -> Tiles[int]:
    step = blocking.columns
    shared = channels <= _MOST_SHARED_CHANNELS and total > made
    if shared:
        most = min(48, TRANSFORMED_FLOATS // channels // 6 * 6)
        block, span = _cut(total, made, most, made, (1, 16), step, cores())
        depth, breadth = channels, step
    else:
        block, span = _cut(total, made, MOST_TILES, made, (16, 4), step, cores())
        # The fewer the tiles, the more it pays to read long runs of weights.
        depth, breadth = (64, step) if block > GROUP else (GROUP, 4 * GROUP)
    tasks = _over(total, block) * _over(made, span)
    return Tiles(tasks, total, block, span, depth, breadth, shared)


@functools.lru_cache(1024)
def _cut(
    rows: int,
    columns: int,
    tallest: int,
    widest: int,
    extra: tuple[int, int],
    step: int,
    threads: int,
) -> tuple[int, int]:
    """The rows and columns of a task with which the threads finish soonest.

    What a task copies before it multiplies costs as much as `extra` more rows and columns.
    Its columns are a multiple of `step`, or all that there are.
    """

    def cost(shape: tuple[int, int]) -> float:
        turns = _over(_over(rows, shape[0]) * _over(columns, shape[1]), threads)
        # Threads differ in speed, so one waits for a part of the last task.
        return (turns + 0.25) * (shape[0] + extra[0]) * (shape[1] + extra[1])

    fewest = _over(rows, tallest)
    heights = (_over(rows, 6 * parts) * 6 for parts in range(fewest, fewest + 4 * threads))
    widest = padded(columns) if padded(columns) <= widest else widest // step * step
    widths = [*range(step, widest, step), widest]
    return min(((height, width) for height in heights for width in widths), key=cost)


def _even(size: int, most: int) -> int:
    """The size, in whole groups, of equal parts that are at most so large."""
    return padded(_over(size, _over(size, most)))


def _tasks(work: int, ideal: int, least: int, most_for_a_core: int) -> int:
    """Equally many for each core, where there is work enough for all."""
    threads = min(cores(), max(1, work // least))
    return threads * min(most_for_a_core, max(1, work // (ideal * threads)))


def _over(size: int, divisor: int) -> int:
    return -(-size // divisor)
