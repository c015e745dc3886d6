"""A block of queries in generated code: where its data is, and its masked scores.

A block's own matrices are on the stack, transposed, with a column for each query.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from bridge.kernels.attention.plan import (
    INPUTS,
    KEYS,
    MOST_FEATURES,
    ROWS,
    WIDENED,
    AttentionKernel,
    Sizes,
)
from bridge.kernels.code import F32, I8, I32, I64, LINE, Code, Int, Raw, Variable, vector
from bridge.kernels.floats import Floats
from bridge.kernels.tile import Matrix, Product

STRIDE = 4 * ROWS + LINE
"""The spare line spreads a column over the cache's sets."""

_AHEAD = 2048
_MASKS = INPUTS[3:]


class Block:
    """`buffers` names the job's addresses, which that of its sizes follows."""

    def __init__(self, module: Raw, kernel: AttentionKernel, lanes: int, buffers: Sequence[str]):
        self.lanes = 8 if kernel.narrow else lanes
        self.width = self.lanes if kernel.narrow else 2 * lanes
        self._product = Product("product", self.width, self.lanes).write(module)
        self.code = code = Code(module, "task", 2)
        job, self.index = code.args
        self.at = {name: code.word(job, index) for index, name in enumerate(buffers)}
        self._table, count = code.word(job, len(buffers)), len(Sizes._fields)
        self.sizes = Sizes[Int](*(code.word(self._table, index) for index in range(count)))
        self._strides = {
            name: [code.word(self._table, count + 4 * index + axis) for axis in range(4)]
            for index, name in enumerate(INPUTS)
        }
        after = count + 4 * len(INPUTS)
        self.dropping = [code.word(self._table, after + index) for index in range(4 * kernel.drops)]
        self._dense, self._narrow = kernel.dense, kernel.narrow
        self._rows = {name: code.stack(8 * ROWS) for name in _MASKS}
        self.queries, self.scores = self.matrix(), self.matrix(KEYS)
        self._copies = {name: code.stack(4 * KEYS * MOST_FEATURES) for name in "kv"}

    def matrix(self, rows: int = MOST_FEATURES) -> Int:
        return self.code.stack(rows * STRIDE)

    def number(self, name: str) -> Floats:
        return Floats.splat(self._table + 8 * Sizes._fields.index(name), self.lanes)

    def load(self, address: Int) -> Floats:
        return Floats.load(address, self.lanes)

    def full(self, number: float) -> Floats:
        return Floats.full(self.code, number, self.lanes)

    def begin(self, batch: Int, count: Int, place: Callable[[Int], tuple[Int, Int]]) -> None:
        """Take `count` queries, for which `place` gives the head and the position."""
        code, sizes = self.code, self.sizes
        self._batch, self.count, self._place = batch, count, place
        self.padded = count.over(self.width) * self.width
        low, high = Variable(code, sizes.keys), Variable(code, 0)
        with code.loop(0, self.padded) as column:
            where = batch, *self.place(column)
            for name in _MASKS:
                address = self._address(name, *where)
                if name in ("keep", "bias"):
                    code.store(self._rows[name] + column * 8, address)
                    continue
                bound = code.load(address, I32)
                code.store(self._rows[name] + column * 4, bound)
                wide = Int(code, code.builder.sext(bound, I64))
                if name == "first":
                    low.set(wide.at_most(low.get()))
                else:
                    high.set(wide.at_least(high.get()))
        self._high = high.get()
        self._low = low.get().at_most(self._high)
        self._exchange(
            self.queries,
            sizes.features,
            self.padded,
            lambda column: self._address("q", batch, *self.place(column)),
        )
        with code.loop(0, sizes.features) as feature, self.vectors() as column:
            address = self.queries + feature * STRIDE + column
            (self.load(address) * self.number("scale")).store(address)
        self._group = self.place(self.count - 1)[0] // sizes.shared

    def _address(self, name: str, *indices: Int) -> Int:
        pairs = zip(indices, self._strides[name], strict=False)
        return sum((index * stride for index, stride in pairs), self.at[name])

    def place(self, column: Int) -> tuple[Int, Int]:
        """The lanes past the last query repeat it."""
        return self._place(column.at_most(self.count - 1))

    def row(self, column: Int) -> Int:
        """The query's number among those of every batch and head."""
        head, position = self.place(column)
        return (self._batch * self.sizes.heads + head) * self.sizes.queries + position

    def gather(self, matrix: Int, name: str, features: Int | int) -> None:
        start = self.at[name]
        self._exchange(matrix, features, self.padded, lambda i: start + self.row(i) * features * 4)

    def scatter(
        self, matrix: Int, name: str, features: Int | int, row: Callable[[Int], Int] | None = None
    ) -> None:
        def address(column: Int) -> Int:
            return self.at[name] + (row or self.row)(column.at_most(self.count - 1)) * features * 4

        self._exchange(matrix, features, self.count, address, reads=False)

    def _exchange(
        self,
        matrix: Int,
        features: Int | int,
        count: Int,
        address: Callable[[Int], Int],
        reads: bool = True,
    ) -> None:
        """Copies between a matrix's columns and rows in memory, eight by eight where it can."""
        code, whole, rows = self.code, features // 8 * 8, self.code.stack(8 * 8)
        with code.loop(0, count, 8) as first:
            with code.loop(0, 8) as j:
                row = address(first + j)
                code.store(rows + j * 8, row)
                with code.loop(whole, features) as feature:
                    ends = row + feature * 4, matrix + feature * STRIDE + (first + j) * 4
                    code.store(ends[reads], code.load(ends[not reads], F32))
            if isinstance(whole, Int):
                with code.loop(0, whole, 8) as feature:
                    sides = (
                        [code.word(rows, j) + feature * 4 for j in range(8)],
                        [matrix + (feature + j) * STRIDE + first * 4 for j in range(8)],
                    )
                    square = [code.load(source, vector(F32, 8)) for source in sides[not reads]]
                    for target, values in zip(sides[reads], code.transpose(square), strict=True):
                        code.store(target, values)

    def clear(self, matrix: Int, rows: Int | int, number: float = 0) -> None:
        with self.code.loop(0, rows) as row, self.vectors() as column:
            self.full(number).store(matrix + row * STRIDE + column)

    def vectors(self) -> Raw:
        """A loop over the offsets of a matrix row's vectors."""
        return self.code.loop(0, self.padded * 4, self.lanes * 4)

    @contextmanager
    def strips(self) -> Iterator[tuple[Int, Int]]:
        """The same for runs of as many panels as a tile has. Gives where each starts and ends."""
        size = self._product.together * self.width * 4
        with self.code.loop(0, self.padded * 4, size) as start:
            yield start, (start + size).at_most(self.padded * 4)

    def multiply(
        self, c: Matrix, a: Matrix, b: Matrix, size: Int, rows: Int, depth: Int, *, adds: int
    ) -> None:
        """For so many bytes of each row of `b` and `c`."""
        panels = size // (self.width * 4), self.width * 4
        self._product(c, a, b, rows, depth, adds=adds, panels=panels)

    def keys(self, name: str, key: Int) -> Matrix:
        """The keys or the values of the block that starts here, a row for each."""
        size, in_place = self._layout(name)
        start = self._address(name, self._batch, self._group, key)
        return Matrix(self.code.select(in_place, start, self._copies[name]), size)

    def _layout(self, name: str) -> tuple[Int, Raw]:
        """A row's bytes, and whether it is read in place: rows far apart would crowd the cache."""
        size = (self.sizes.features if name == "k" else self.sizes.value_features) * 4
        builder, is_adjacent = self.code.builder, self._strides[name][2] < size + 1
        return size, builder.and_(is_adjacent, builder.not_(self._is_bf16(name)))

    def _is_bf16(self, name: str) -> Raw:
        return self._strides[name][3].equals(2)

    def _take_keys(self, key: Int, count: Int) -> None:
        """Copies rows where it must, and finds out whether `keep` or `bias` changes a score."""
        code, builder = self.code, self.code.builder
        for name, copy in self._copies.items():
            size, in_place = self._layout(name)
            with code.when(builder.not_(in_place)), code.loop(0, count) as row:
                source = self._address(name, self._batch, self._group, key + row)
                with builder.if_else(self._is_bf16(name)) as (narrow, wide):
                    with narrow, code.loop(0, size // 2, 2 * WIDENED) as at:
                        code.prefetch(source + at + _AHEAD)
                        code.store(copy + row * size + at * 2, code.load_bf16(source + at, WIDENED))
                    with wide:
                        code.call("memcpy", copy + row * size, source, size)
        self._changed = changed = Variable(code, int(self._dense))
        with code.loop(key, key + (0 if self._dense else count)) as position:
            keep, bias = (
                code.load(code.word(self._rows[name], 0) + position * self._strides[name][3], type_)
                for name, type_ in (("keep", I8), ("bias", I32))
            )
            hides = builder.icmp_signed("==", keep, I8(0)), builder.icmp_signed("!=", bias, I32(0))
            changed.set(code.select(builder.or_(*hides), 1, changed.get()))

    def is_unmasked(self, column: Int, key: Int, count: Int) -> Raw:
        """Whether a vector of queries sees all of this block of keys, and no bias."""
        builder = self.code.builder
        inside = builder.and_(self._inside(column, key), self._inside(column, key + count - 1))
        outside = builder.bitcast(builder.not_(inside), ir.IntType(self.lanes))
        return (self._changed.get() + Int(self.code, builder.zext(outside, I64))).equals(0)

    def _inside(self, column: Int, key: Int) -> Raw:
        code, builder, lanes = self.code, self.code.builder, self.lanes
        first, end = (code.load(self._rows[n] + column, vector(I32, lanes)) for n in _MASKS[:2])
        position = code.splat(builder.trunc(key.raw, I32), lanes)
        return builder.and_(
            builder.icmp_signed("<=", first, position), builder.icmp_signed(">", end, position)
        )

    def prefetch(self, name: str, key: Int) -> None:
        """Few queries read each key once, from main memory, and would wait for it."""
        if self._narrow:
            row = self.keys(name, key)
            with self.code.loop(0, row.row, LINE) as offset:
                self.code.prefetch(row.at + offset)

    @contextmanager
    def key_blocks(self, peaks: Int) -> Iterator[tuple[Int, Int]]:
        """A loop over the visible keys, and the others too if a query has seen none by then."""
        code, builder, keys = self.code, self.code.builder, self.sizes.keys
        blind = Variable(code, 0)
        with code.loop(0, 3) as turn:
            with code.when(turn.equals(1)), self.vectors() as column:
                seen = self.load(peaks + column) > self.number("threshold")
                bits = builder.bitcast(builder.not_(seen), ir.IntType(self.lanes))
                blind.set(blind.get() + Int(code, builder.zext(bits, I64)))
            start = code.select(turn.equals(0), self._low, code.select(turn < 2, 0, self._high))
            rest = code.select(blind.get() > 0, code.select(turn < 2, self._low, keys), 0)
            stop = code.select(turn.equals(0), self._high, rest)
            with code.loop(start, stop, KEYS) as key:
                self._take_keys(key, count := (stop - key).at_most(KEYS))
                yield key, count

    def multiply_keys(self, start: Int, end: Int, key: Int, count: Int) -> None:
        """Leaves a strip's scaled products in `scores`."""
        scores, queries = (Matrix(x + start, STRIDE) for x in (self.scores, self.queries))
        keys, depth = self.keys("k", key), self.sizes.features
        self.multiply(scores, keys, queries, end - start, count, depth, adds=0)

    def masked(self, scaled: Floats, column: Int, key: Int) -> tuple[Floats, Raw]:
        """One key's scores for a vector of queries, and which of them are visible."""
        code, builder = self.code, self.code.builder
        keep = self._lanes("keep", I8, column, key)
        visible = builder.and_(
            self._inside(column, key), builder.icmp_signed("!=", keep, keep.type(None))
        )
        bias = Floats(code, self._lanes("bias", F32, column, key))
        hidden = self.number("fill") + scaled.where(self.sizes.masked_scores > 0, 0)
        hidden += bias.where(self.sizes.masked_bias > 0, 0)
        return (scaled + bias).where(visible, hidden), visible

    def _lanes(self, name: str, type_: Raw, column: Int, key: Int) -> Raw:
        code, offset = self.code, key * self._strides[name][3]
        if not self._dense:
            return code.splat(code.load(code.word(self._rows[name], 0) + offset, type_), self.lanes)
        found = vector(type_, self.lanes)(None)
        for lane in range(self.lanes):
            element = code.load(code.word(self._rows[name] + column * 2, lane) + offset, type_)
            found = code.builder.insert_element(found, element, I32(lane))
        return found


def finite(peak: Floats) -> Floats:
    """A query that has seen only minus infinity subtracts nothing."""
    return peak.where(peak > float("-inf"), 0)


def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.at, matrix.column, matrix.row)
