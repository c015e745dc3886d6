"""A task is one block of the queries that share a head of the keys, with a running softmax."""

from bridge.kernels.attention.block import STRIDE, Block, finite, transposed
from bridge.kernels.attention.dropout import Dropout
from bridge.kernels.attention.plan import INPUTS, OUTPUTS, ROWS, AttentionKernel
from bridge.kernels.code import Int, Raw, Variable
from bridge.kernels.floats import Floats
from bridge.kernels.tasks import write_handler
from bridge.kernels.tile import Matrix


def write(module: Raw, kernel: AttentionKernel, lanes: int) -> None:
    block = Block(module, kernel, lanes, (*INPUTS, *kernel.key, *OUTPUTS))
    code, sizes, features = block.code, block.sizes, block.sizes.value_features
    rows, groups = sizes.queries * sizes.shared, sizes.heads // sizes.shared
    blocks = rows.over(ROWS)
    batch, group = block.index // blocks // groups, block.index // blocks % groups
    # Under a causal mask the last blocks take longest, so they go first.
    top = (blocks - 1 - block.index % blocks) * ROWS

    def place(column: Int) -> tuple[Int, Int]:
        return group * sizes.shared + (top + column) % sizes.shared, (top + column) // sizes.shared

    def output_row(column: Int) -> Int:
        """Positions come before heads, as the next layer wants them."""
        head, position = place(column)
        return (batch * sizes.queries + position) * sizes.heads + head

    block.begin(batch, (rows - top).at_most(ROWS), place)
    dropout = Dropout(block) if kernel.drops else None
    output, peaks, totals = block.matrix(), block.matrix(1), block.matrix(1)
    block.clear(output, features)
    block.clear(peaks, 1, float("-inf"))
    block.clear(totals, 1)

    with block.key_blocks(peaks) as (key, count), block.strips() as (start, end):
        block.multiply_keys(start, end, key, count)
        with code.loop(start, end, block.lanes * 4) as column:
            before = block.load(peaks + column)
            peak = _mask(block, before, column, key, count)
            decay = (before - finite(peak)).exp()
            added = _exponentiate(block, finite(peak), column, key, count)
            if dropout:
                dropout.apply(column, key, count, block.scores)
            block.load(totals + column).multiply_add(decay, added).store(totals + column)
            peak.store(peaks + column)
            with code.loop(0, features) as feature:
                address = output + feature * STRIDE + column
                (block.load(address) * decay).store(address)
        sums, weights = (Matrix(x + start, STRIDE) for x in (output, block.scores))
        values = transposed(block.keys("v", key))
        block.multiply(sums, values, weights, end - start, features, count, adds=1)

    with block.vectors() as column:
        share = block.full(1) / block.load(totals + column)
        with code.loop(0, features) as feature:
            address = output + feature * STRIDE + column
            (block.load(address) * share).store(address)
    block.scatter(output, "output", features, output_row)
    block.scatter(peaks, "peak", 1)
    block.scatter(totals, "total", 1)
    write_handler(module, kernel.name, code.end(), len(INPUTS + kernel.key), len(OUTPUTS))


def _mask(block: Block, before: Floats, column: Int, key: Int, count: Int) -> Floats:
    """Masks a vector's scores in place, and gives the highest so far."""
    code = block.code
    peak = Variable(code, before.raw)
    with code.builder.if_else(block.is_unmasked(column, key, count)) as branches:
        for branch, masks in zip(branches, (False, True), strict=True):
            with branch, code.loop(0, count) as row:
                address = block.scores + row * STRIDE + column
                block.prefetch("v", key + row)
                scores = block.load(address)
                if masks:
                    scores, _ = block.masked(scores, column, key + row)
                    scores.store(address)
                highest = Floats(code, peak.get())
                peak.set(scores.where(scores > highest, highest).raw)
    return Floats(code, peak.get())


def _exponentiate(block: Block, peak: Floats, column: Int, key: Int, count: Int) -> Floats:
    """In place, and gives the sum."""
    code = block.code
    total = Variable(code, block.full(0).raw)
    with code.loop(0, count) as row:
        address = block.scores + row * STRIDE + column
        block.prefetch("k", key + count + row)
        weights = (block.load(address) - peak).exp()
        weights.store(address)
        total.set((weights + Floats(code, total.get())).raw)
    return Floats(code, total.get())
