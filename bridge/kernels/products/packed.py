"""Products with many vectors. A task has a block of them, and a span of the result's columns.

A block of `w` is widened into panels, each as wide as a tile, unless `w` comes packed so, and stays
in the second-level cache. A tile's vectors stay in the first, as a copy if they are windows. The
next of both are prefetched meanwhile.
"""

from functools import partial

from bridge.kernels import successors
from bridge.kernels.code import F32, I1, I8, LINE, Code, Int, Raw, Variable, vector
from bridge.kernels.names import PREFIX
from bridge.kernels.products import finish
from bridge.kernels.products.operands import Operands, Read
from bridge.kernels.products.plan import (
    FEW_VECTORS,
    FEWEST_VECTORS,
    GROUP,
    MOST_DEPTH,
    PACKED_FLOATS,
    Kernel,
)
from bridge.kernels.successors import Rows
from bridge.kernels.tile import Matrix, Product, Stream

_VECTOR_STRIDE = 4 * MOST_DEPTH + LINE

_PERIODS = (2, 4)
"""The steps of a product between two prefetches of weights, and of vectors."""

_Range = tuple[Int, Int]


def shared_product(lanes: int) -> Product:
    """It is most of the time that a kernel takes to compile, and the same for every format."""
    name = f"{PREFIX}tiles_{lanes}"
    return Product(name, 2 * lanes, lanes, (None, 4, None), _PERIODS, finish.in_tile)


def task(module: Raw, kernel: Kernel, lanes: int) -> Raw:
    """The function that does one task of a job."""
    return _Task(Code(module, "task", 2), kernel, lanes).code.end()


class _Task:
    def __init__(self, code: Code, kernel: Kernel, lanes: int) -> None:
        job, index = code.args
        self.code, self._lanes = code, lanes
        self._product = product = shared_product(lanes)
        self._operands = operands = Operands(code, kernel, job)
        self._transposed, sizes = kernel.transposed, operands.sizes
        self._packed = code.stack(
            4 * PACKED_FLOATS + LINE * PACKED_FLOATS // (GROUP * product.width)
        )
        self._vectors = code.stack(product.height * _VECTOR_STRIDE)
        self._row_bytes = 4 * product.width
        self._panel_bytes = sizes.depth * self._row_bytes + LINE

        # For a few vectors, copying floats would cost more than reading them where they are.
        is_plain = kernel.format.bits == 32 and not kernel.transposed
        few = code.select((sizes.columns % GROUP).equals(0), FEWEST_VECTORS if is_plain else 0, 0)
        self._is_packed = self._comes_packed()
        self._packs = code.builder.and_(sizes.vectors > few, code.builder.not_(self._is_packed))
        self._copies = operands.windows.is_matrix.equals(0)

        part, index = index % sizes.parts, index // sizes.parts
        self._out = operands.partial(part)
        share = operands.summed.over(sizes.parts * sizes.depth) * sizes.depth
        self._begin, stop = part * share, (part * share + share).at_most(operands.summed)
        across = operands.made.over(sizes.span)
        first, top = index % across * sizes.span, index // across * sizes.block
        last = (first + sizes.span).at_most(operands.out_stride // 4)
        bottom = (top + sizes.block).at_most(sizes.vectors)

        def block(k: Int, left: Int) -> tuple[_Range, _Range]:
            return (k, (k + sizes.depth).at_most(stop)), (
                left,
                (left + sizes.breadth).at_most(last),
            )

        afterwards = successors.visit(self._stored(*block(self._begin, first)))
        with (
            code.loop(first, last, sizes.breadth) as left,
            code.loop(self._begin, stop, sizes.depth) as k,
        ):
            summed, columns = block(k, left)
            with code.when(self._packs):
                (self._pack_transposed if kernel.transposed else self._pack)(summed, columns)

            deeper = summed[1] < stop
            k, left = code.select(deeper, summed[1], self._begin), code.select(deeper, *columns)
            own = self._stored(*block(k, left))
            following = Rows(*map(partial(code.select, left < last), own, afterwards))
            tiles = (bottom - top).over(product.height)
            panels = (columns[1] - columns[0]) // product.width
            steps = (summed[1] - summed[0]).over(_PERIODS[0])
            (start, jump, pace), lasts = self._stream(following, tiles * panels, steps)
            with code.loop(0, tiles) as tile:
                row, done = top + tile * product.height, (tile * panels).at_most(lasts)
                moving = code.select(done < lasts, 1, 0)
                weights = Stream(start + done * jump, jump * moving, pace * moving)
                self._multiply(
                    row, (bottom - row).at_most(product.height), summed, columns, weights
                )

    def _comes_packed(self) -> Raw:
        """f32 has no scales. In their place is a flag, or else the weights again."""
        code, operands = self.code, self._operands
        if operands.format.bits < 32:
            return I1(0)
        is_set = code.builder.icmp_unsigned("!=", code.load(operands.scales, I8), I8(0))
        return code.builder.and_(
            is_set, code.builder.not_(operands.scales.equals(operands.weights))
        )

    def _stored(self, summed: _Range, made: _Range) -> Rows:
        """Where a block of `w` is."""
        operands = self._operands
        rows, columns = (made, summed) if self._transposed else (summed, made)
        length = (columns[1] - columns[0]).over(GROUP) * operands.group_bytes
        start = operands.at(rows[0], columns[0] // GROUP)
        stored = start, rows[1] - rows[0], length, operands.stride
        column = (summed[1] - summed[0]) * 4
        start = operands.weights + summed[0] * operands.out_stride + made[0] * column
        packed = start, made[1] - made[0], column, column
        return Rows(*map(partial(self.code.select, self._is_packed), packed, stored))

    def _stream(self, rows: Rows, panels: Int, steps: Int) -> tuple[Stream, Int]:
        """Prefetches a block during so many panels' products, or the fewer that it adds.

        If the block is no single run of memory, each product takes one of its rows.
        """
        share = (rows.height * rows.stride).over(panels)
        either = partial(self.code.select, rows.length < rows.stride)
        pace = either(rows.length + LINE, share).over(steps).at_most(LINE)
        return Stream(rows.start, either(rows.stride, share), pace), either(rows.height, panels)

    def _multiply(
        self, top: Int, count: Int, summed: _Range, columns: _Range, weights: Stream
    ) -> None:
        code, operands, product, windows = (
            self.code,
            self._operands,
            self._product,
            self._operands.windows,
        )
        (k, end), (left, right) = summed, columns
        start = operands.x + (top * windows.run + k) * 4
        later = Variable(code, start + count * windows.run * 4)
        with code.when(self._copies):
            later.set(self._copy_vectors(top, count, k, end))
        copied, given = (self._vectors, _VECTOR_STRIDE), (start, windows.run * 4)
        x = Matrix(*map(partial(code.select, self._copies), copied, given))
        # With few vectors the weights need all of the memory's attention.
        moving = code.select(operands.sizes.vectors > FEW_VECTORS, 1, 0)
        panels = (right - left) // product.width
        following = Rows(later.get(), count, (end - k) * 4 * moving, windows.x_stride * 4 * moving)
        vectors, _ = self._stream(following, panels, (end - k).over(_PERIODS[1]))
        packed = self._packed, self._row_bytes, self._panel_bytes
        block, row = self._stored(summed, columns).start, self._row_bytes
        forms = (block, row, (end - k) * row), (block, operands.stride, row)
        in_place = map(partial(code.select, self._is_packed), *forms)
        start, stride, panel = map(partial(code.select, self._packs), packed, in_place)
        is_whole = code.builder.and_(end.equals(operands.summed), operands.sizes.parts.equals(1))
        joins = code.builder.and_(is_whole, operands.finish.joins > 0)
        ends = code.builder.and_(is_whole, operands.finish.wanted > 0)
        in_tile = code.builder.and_(ends, finish.fits_a_tile(operands))
        product(
            Matrix(self._out + top * operands.out_stride + left * 4, operands.out_stride),
            x,
            Matrix(start, stride),
            count,
            end - k,
            adds=k - self._begin,
            panels=(panels, panel),
            streams=(weights, vectors),
            beside=code.select(joins, operands.other - operands.out, 0),
            ending=code.select(in_tile, code.record(operands.job, left * 4), 0),
        )
        with code.when(code.builder.xor(ends, in_tile)):
            finish.call(operands, self._lanes, (top, top + count), columns)

    def _copy_vectors(self, top: Int, count: Int, k: Int, end: Int) -> Int:
        """Their elements from `k` to `end`. Gives about where those of the next vector are."""
        code, windows = self.code, self._operands.windows
        line, runs = top // windows.width, (k // windows.run, end.over(windows.run))
        places = line // windows.height, line % windows.height, top % windows.width
        image, y, x = (Variable(code, place) for place in places)

        def start(run: Int) -> tuple[Int, Int, Int]:
            """Of one run of the current window: its row, its place in that, and its address."""
            row = y.get() * windows.y_stride - windows.top + run
            at = x.get() * windows.x_stride - windows.left
            offset = (image.get() * windows.rows + row) * windows.line + at
            return row, at, self._operands.x + offset * 4

        with code.loop(0, count) as number:
            target = self._vectors + number * _VECTOR_STRIDE
            with code.loop(*runs) as run:
                (row, at, source), before = start(run), run * windows.run - k
                first, last = (before * -1).at_least(0), (end - k - before).at_most(windows.run)
                low = first.at_least(at * -1)
                high = code.select(row.is_index(windows.rows), last.at_most(windows.line - at), 0)
                with code.when(high - low < last - first):
                    code.call("memset", target + (before + first) * 4, 0, (last - first) * 4)
                with code.when(high > low):
                    code.call(
                        "memcpy", target + (before + low) * 4, source + low * 4, (high - low) * 4
                    )
            x.set(x.get() + 1)
            for inner, size, outer in ((x, windows.width, y), (y, windows.height, image)):
                with code.when(inner.get().equals(size)):
                    inner.set(0)
                    outer.set(outer.get() + 1)
        return start(runs[0])[2] + (k - runs[0] * windows.run) * 4

    def _place(self, row: Int, column: Int) -> Int:
        """Of an element in the packed block."""
        width = self._product.width
        panel = self._packed + column // width * self._panel_bytes
        return panel + row * self._row_bytes + column % width * 4

    def _pack(self, summed: _Range, columns: _Range) -> None:
        code, operands, width = self.code, self._operands, self._product.width
        with code.loop(*summed) as row:

            def widen(group: Int, read: Read) -> None:
                target = self._place(row - summed[0], (group - columns[0] // GROUP) * GROUP)
                for n, part in enumerate(code.split(operands.scaled(read, row, group), width)):
                    code.store(target + self._panel_bytes * n, part)

            operands.each_group(columns[0] // GROUP, columns[1] // GROUP, widen)

    def _pack_transposed(self, summed: _Range, columns: _Range) -> None:
        """Eight rows at a time. Past the end of `w` the last one is repeated, into padding."""
        code, operands = self.code, self._operands
        widened = code.stack(8 * GROUP * 4)
        with code.loop(*columns, 8) as first:

            def widen(group: Int, read: Read) -> None:
                with code.loop(0, 8) as j:
                    row = (first + j).at_most(operands.sizes.rows - 1)
                    code.store(widened + j * (GROUP * 4), operands.scaled(read, row, group))
                with code.loop(0, GROUP, 8) as at:
                    starts = (widened + at * 4 + j * GROUP * 4 for j in range(8))
                    square = [code.load(start, vector(F32, 8)) for start in starts]
                    target = self._place(group * GROUP - summed[0] + at, first - columns[0])
                    for n, values in enumerate(code.transpose(square)):
                        code.store(target + n * self._row_bytes, values)

            operands.each_group(summed[0] // GROUP, summed[1].over(GROUP), widen)
