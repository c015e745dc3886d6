"""A task is one head of the queries, so that it alone adds to that head's gradients."""

from bridge.kernels.attention.block import STRIDE, Block, finite, transposed
from bridge.kernels.attention.dropout import Dropout
from bridge.kernels.attention.plan import (
    GRADIENT_INPUTS,
    GRADIENTS,
    INPUTS,
    KEYS,
    ROWS,
    AttentionKernel,
)
from bridge.kernels.code import Raw
from bridge.kernels.tasks import write_handler
from bridge.kernels.tile import Matrix


def write(module: Raw, kernel: AttentionKernel, lanes: int) -> None:
    block = Block(module, kernel, lanes, (*INPUTS, *GRADIENT_INPUTS, *kernel.key, *GRADIENTS))
    code, sizes, index = block.code, block.sizes, block.index
    cotangents, dq, slopes = block.matrix(), block.matrix(), block.matrix(KEYS)
    peaks, totals, means = (block.matrix(1) for _ in range(3))
    # Each gradient of a key or a value is a matrix on the stack times rows of an input.
    sums = (
        ("dk", slopes, "q", sizes.features * 4),
        ("dv", block.scores, "cotangent", sizes.value_features * 4),
    )
    for name, _, _, stride in sums:
        code.call("memset", block.at[name] + index * sizes.keys * stride, 0, sizes.keys * stride)

    with code.loop(0, sizes.queries, ROWS) as top:
        count = (sizes.queries - top).at_most(ROWS)
        block.begin(index // sizes.heads, count, lambda column: (index % sizes.heads, top + column))
        dropout = Dropout(block) if kernel.drops else None
        block.gather(cotangents, "cotangent", sizes.value_features)
        for matrix, name in ((peaks, "peak"), (totals, "total"), (means, "mean")):
            block.gather(matrix, name, 1)
        block.clear(dq, sizes.features)

        with block.key_blocks(peaks) as (key, keys):
            with block.strips() as (start, end):
                d, cotangent, total = (Matrix(x + start, STRIDE) for x in (slopes, cotangents, dq))
                k, v = (block.keys(name, key) for name in "kv")
                block.multiply_keys(start, end, key, keys)
                block.multiply(d, v, cotangent, end - start, keys, sizes.value_features, adds=0)
                with code.loop(start, end, block.lanes * 4) as column:
                    peak, mean = finite(block.load(peaks + column)), block.load(means + column)
                    share = block.full(1) / block.load(totals + column)
                    with code.loop(0, keys) as row:
                        at = row * STRIDE + column
                        scaled = block.load(block.scores + at)
                        scores, visible = block.masked(scaled, column, key + row)
                        weights = (scores - peak).exp() * share
                        used, change = weights, block.load(slopes + at)
                        if dropout:
                            kept = dropout.kept(column, key + row)
                            used, change = used.where(kept, 0), change.where(kept, 0)
                        used.store(block.scores + at)
                        slope = weights * (change - mean)
                        hidden = slope.where(sizes.masked_scores > 0, 0)
                        slope.where(visible, hidden).store(slopes + at)
                block.multiply(total, transposed(k), d, end - start, sizes.features, keys, adds=1)
            for name, matrix, source, stride in sums:
                target = block.at[name] + (index * sizes.keys + key) * stride
                rows = block.at[source] + (index * sizes.queries + top) * stride
                factors = Matrix(matrix, STRIDE), Matrix(rows, stride)
                block.multiply(Matrix(target, stride), *factors, stride, keys, count, adds=1)
        block.scatter(dq, "dq", sizes.features)
    inputs = INPUTS + GRADIENT_INPUTS + kernel.key
    write_handler(module, kernel.name, code.end(), len(inputs), len(GRADIENTS))
