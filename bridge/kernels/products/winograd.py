"""Winograd's F(2 x 2, 3 x 3): a tile's 4 by 4 pixels and the weights meet at 16 points.

Each point is a product of its own. A result mixes only the pixels of its own window, but it takes
their differences, which turn an infinity into NaN. So if a sum is not finite, the caller computes
them all directly.

The scratch buffer has a line for saying so. If there are many tiles, all the transformed weights
follow. With few, a task transforms a block of them just before it needs it, while that is cached.
"""

from collections.abc import Callable, Sequence

from bridge.kernels import pool
from bridge.kernels.code import LINE, Code, Int, Raw, Variable
from bridge.kernels.floats import Floats
from bridge.kernels.products import finish
from bridge.kernels.products.operands import Operands
from bridge.kernels.products.plan import MOST_TILES, SUMMED_FLOATS, TRANSFORMED_FLOATS, WINOGRAD
from bridge.kernels.tile import Matrix, Product, Stream

_POINTS, _TAPS = 16, 9
_MOST_PANELS = 8

_PERIOD = 4
"""The steps of a product between two prefetches of weights."""

_Range = tuple[Int, Int]


def run(operands: Operands, lanes: int) -> Raw:
    """Runs the job, and gives whether every sum was finite."""
    code, module = operands.code, operands.code.module
    code.store(operands.scratch, 0)
    weights = _transforming_weights(module, lanes)
    with code.when(operands.tiles.shared > 0):
        task, panels = _weights_task(module, lanes, weights), operands.made // (2 * lanes)
        code.call(pool.RUN, code.address(task), operands.job, panels)
    task = _TilesTask(module, lanes, weights).code.end()
    code.call(pool.RUN, code.address(task), operands.job, operands.tiles.tasks)
    return code.word(operands.scratch, 0).equals(0)


def _of_weights(a: Floats, b: Floats, c: Floats) -> list[Floats]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def _of_pixels(a: Floats, b: Floats, c: Floats, d: Floats) -> list[Floats]:
    return [a - c, b + c, c - b, b - d]


def _of_sums(a: Floats, b: Floats, c: Floats, d: Floats) -> list[Floats]:
    return [a + b + c, b - c - d]


def _both_ways(
    transform: Callable[..., list[Floats]], square: Sequence[Sequence[Floats]]
) -> list[Floats]:
    """Along the columns and then along the rows, giving the elements in row-major order."""
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [x for row in zip(*columns, strict=True) for x in transform(*row)]


def _plane(depth: Int, lanes: int) -> Int:
    """The bytes of one point's transformed weights in a panel. Planes begin in different sets."""
    return depth * (8 * lanes) + LINE


def _transforming_weights(module: Raw, lanes: int) -> Raw:
    """`weights(job, target, first, last, left, right)` writes those channels' panels."""
    code = Code(module, "weights", 6)
    job, target, first, last, left, right = code.args
    operands, width = Operands(code, WINOGRAD, job), 8 * lanes
    step, plane = operands.summed // _TAPS * operands.stride, _plane(last - first, lanes)
    with code.loop(first, last) as channel, code.loop(0, (right - left) * 4, 4 * lanes) as at:
        start = operands.at(channel) + left * 4 + at
        taps = [[start + step * (3 * y + x) for x in range(3)] for y in range(3)]
        with code.when(operands.tiles.shared > 0):
            for tap in (tap for row in taps for tap in row):
                code.prefetch(tap + operands.stride * 4)
        square = [[Floats.load(tap, lanes) for tap in row] for row in taps]
        place = target + at // width * plane * _POINTS + (channel - first) * width + at % width
        for point, value in enumerate(_both_ways(_of_weights, square)):
            value.store(place + plane * point)
    return code.end()


def _shared_panel(operands: Operands, column: Int, lanes: int) -> Int:
    size = _plane(operands.summed // _TAPS, lanes) * _POINTS
    return operands.scratch + LINE + column // (2 * lanes) * size


def _weights_task(module: Raw, lanes: int, weights: Raw) -> Raw:
    """A task is a panel of the result's channels."""
    code = Code(module, "weights_task", 2)
    job, panel = code.args
    operands, left = Operands(code, WINOGRAD, job), panel * (2 * lanes)
    target = _shared_panel(operands, left, lanes)
    code.call(weights, job, target, 0, operands.summed // _TAPS, left, left + 2 * lanes)
    return code.end()


class _TilesTask:
    """A task is a block of tiles and a span of the result's channels."""

    def __init__(self, module: Raw, lanes: int, weights: Raw) -> None:
        periods = (_PERIOD,) * (8 * lanes // LINE)
        strides = None, 4, 8 * lanes
        self._product = Product("product", 2 * lanes, lanes, strides, periods).write(module)
        self.code = code = Code(module, "tiles_task", 2)
        job, index = code.args
        self._operands = operands = Operands(code, WINOGRAD, job)
        self._lanes, tiles, channels = lanes, operands.tiles, operands.windows.x_stride
        across = operands.made.over(tiles.span)
        first, top = index % across * tiles.span, index // across * tiles.block
        last = (first + tiles.span).at_most(operands.made)
        self._count = (tiles.total - top).at_most(tiles.block)

        self._inputs_plane = self._count * tiles.depth * 4 + LINE
        self._sums_plane = self._count * tiles.breadth * 4 + LINE
        self._inputs = code.stack(_POINTS * (4 * TRANSFORMED_FLOATS + LINE))
        self._sums = code.stack(_POINTS * (4 * SUMMED_FLOATS + LINE))
        own = code.stack(_POINTS * (4 * SUMMED_FLOATS + _MOST_PANELS * LINE))
        self._zeros, self._places = code.stack(4 * TRANSFORMED_FLOATS), code.stack(24 * MOST_TILES)
        code.call("memset", self._zeros, 0, tiles.depth * 4)
        self._find_places(top)

        with code.loop(first, last, tiles.breadth) as left:
            columns = left, (left + tiles.breadth).at_most(last)
            with code.loop(0, channels, tiles.depth) as k:
                summed = k, (k + tiles.depth).at_most(channels)
                with code.when(code.builder.or_(left.equals(first), tiles.depth < channels)):
                    self._transform_pixels(summed)
                with code.when(tiles.shared.equals(0)):
                    code.call(weights, job, own, *summed, *columns)
                panels = code.select(tiles.shared > 0, _shared_panel(operands, left, lanes), own)
                deeper = summed[1] < channels
                following = operands.at(code.select(deeper, summed[1], 0))
                self._multiply(
                    panels, summed, columns, following + code.select(deeper, *columns) * 4
                )
            self._transform_sums(columns)

        with code.loop(0, self._count) as tile:
            start, height, breadth = self._result(tile)
            width = operands.windows.width
            with code.loop(start, start + height * width, width) as row:
                finish.call(operands, lanes, (row, row + breadth), (first, last))

    def _find_places(self, top: Int) -> None:
        code, windows = self.code, self._operands.windows
        down, across = windows.height.over(2), windows.width.over(2)
        with code.loop(0, self._count) as tile:
            line = (top + tile) // across
            place = line // down, line % down * 2, (top + tile) % across * 2
            for field, number in enumerate(place):
                code.store(self._places + tile * 24 + 8 * field, number)

    def _place(self, tile: Int) -> list[Int]:
        """Its image, and the row and column of its first pixel of the result."""
        return [self.code.word(self._places + tile * 24, field) for field in range(3)]

    def _result(self, tile: Int) -> tuple[Int, Int, Int]:
        """That pixel's number, and how many of the tile's rows and columns the result has."""
        (image, y, x), windows = self._place(tile), self._operands.windows
        start = (image * windows.height + y) * windows.width + x
        return start, (windows.height - y).at_most(2), (windows.width - x).at_most(2)

    def _transform_pixels(self, summed: _Range) -> None:
        code, operands, lanes = self.code, self._operands, self._lanes
        windows, size = operands.windows, (summed[1] - summed[0]) * 4
        with code.loop(0, self._count) as tile:
            image, y, x = self._place(tile)

            def source(row: Int, at: Int) -> Int:
                inside = code.builder.and_(row.is_index(windows.rows), at.is_index(windows.line))
                offset = (image * windows.rows + row) * windows.line + at + summed[0]
                return code.select(inside, operands.x + offset * 4, self._zeros)

            across = [(x + j) * windows.x_stride - windows.left for j in range(4)]
            sources = [[source(y + i - windows.top, at) for at in across] for i in range(4)]
            with code.loop(0, size, 4 * lanes) as at:
                square = [[Floats.load(each + at, lanes) for each in row] for row in sources]
                for point, value in enumerate(_both_ways(_of_pixels, square)):
                    value.store(self._inputs + self._inputs_plane * point + tile * size + at)

    def _multiply(self, panels: Int, summed: _Range, columns: _Range, following: Int) -> None:
        """The first products each prefetch a part of one tap of the `following` weights."""
        code, operands, product = self.code, self._operands, self._product
        depth, row, done = summed[1] - summed[0], operands.tiles.breadth * 4, Variable(code, 0)
        plane = _plane(depth, self._lanes)
        with code.loop(0, _POINTS) as point, code.loop(0, self._count, product.height) as top:
            tap, part = done.get() // _PERIOD, done.get() % _PERIOD
            wanted = code.builder.and_(tap < _TAPS, operands.tiles.shared.equals(0))
            rows = tap * operands.windows.x_stride + part * (depth // _PERIOD)
            start = code.select(wanted, following + rows * operands.stride, panels)
            steps = (code.select(wanted, step, 0) for step in (4 * product.width, operands.stride))
            jump, pace = steps
            product(
                Matrix(self._sums + point * self._sums_plane + top * row, row),
                Matrix(self._inputs + point * self._inputs_plane + top * depth * 4, depth * 4),
                Matrix(panels + point * plane, 4 * product.width),
                (self._count - top).at_most(product.height),
                depth,
                adds=summed[0],
                panels=((columns[1] - columns[0]) // product.width, plane * _POINTS),
                streams=[
                    Stream(start + at, jump, pace) for at in range(0, 4 * product.width, LINE)
                ],
            )
            done.set(done.get() + 1)

    def _transform_sums(self, columns: _Range) -> None:
        code, operands, lanes = self.code, self._operands, self._lanes
        zero, plane = Variable(code, Floats.full(code, 0, lanes).raw), self._sums_plane
        with code.loop(0, self._count) as tile:
            start, height, breadth = self._result(tile)
            sums = self._sums + tile * operands.tiles.breadth * 4
            with code.loop(0, (columns[1] - columns[0]) * 4, 4 * lanes) as at:
                rows = [sums + at + plane * (4 * y) for y in range(4)]
                square = [[Floats.load(row + plane * x, lanes) for x in range(4)] for row in rows]
                # A pixel past the edge goes first, to its neighbour's place.
                for n, value in reversed(list(enumerate(_both_ways(_of_sums, square)))):
                    below = (height - 1) * (n // 2) * operands.windows.width
                    number = start + below + (breadth - 1) * (n % 2)
                    value.store(operands.out + number * operands.out_stride + columns[0] * 4 + at)
                    zero.set(value.multiply_add(0, Floats(code, zero.get())).raw)
        checked = code.sum(zero.get())
        with code.when(code.builder.fcmp_unordered("uno", checked, checked)):
            code.store(operands.scratch, 1)
