"""A loop keeps its caches stacked, and of a bf16 value and its widening only the second."""

from dataclasses import replace

import numpy as np
import pytest

from bridge.ir.program import Value
from bridge.ir.rewrite import Builder, Compilation, rewrite
from bridge.ir.types import DTYPES, TensorType
from bridge.passes.rolling import carries
from tests.regions import program
from tests.targets import CPU, jitted

BF16, F32, S32 = (DTYPES[name] for name in ("bf16", "f32", "s32"))
X = np.array([1, -2, 3], BF16.storage)
STEPS = 3


def widened(b, x):
    return b.cast(x, F32)


def negated(b, x):
    return widened(b, b.op("negate", x))


def summing(at_first, at_each_step, order):
    """Each step adds the wide carry to the narrow one, and makes the next from their sum."""

    def step(b, count, *pair):
        narrow, wide = pair[::order]
        total = b.op("add", narrow, b.cast(wide, BF16))
        return [b.op("add", count, b.constant(1, S32)), *(total, at_each_step(b, total))[::order]]

    def test(b, count, *_):
        return [b.op("less", count, b.constant(STEPS, S32))]

    b, x = Builder(), Value(TensorType(BF16, X.shape))
    initial = [b.constant(0, S32), *(x, at_first(b, x))[::order]]
    types = [value.type for value in initial]
    graphs = b.subgraph(types, test), b.subgraph(types, step)
    return b.finish([x], b.emit("while", initial, types, graphs=graphs)[1:][::order])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("at_first", "at_each_step", "carried", "factor"),
    [(widened, widened, 2, 2**STEPS), (negated, widened, 3, 0), (widened, negated, 3, 0)],
)
def test_only_a_widening_from_first_to_last_is_carried_once(
    at_first, at_each_step, carried, factor, order
):
    body = rewrite(summing(at_first, at_each_step, order), carries.RULES, Compilation(CPU))
    assert [len(node.inputs) for node in body.nodes if node.op == "while"] == [carried]
    for result in jitted(replace(program(body), optimize=False))(X):
        np.testing.assert_array_equal(np.float32(result), np.float32(X) * factor)


@pytest.mark.parametrize(("order", "carried"), [(1, 2), (-1, 3)])
def test_rows_stay_stacked_only_if_each_returns_to_its_own_place(order, carried):
    def step(b, count, *rows):
        stack = b.op("negate", b.op("stack", *rows, axis=0))
        parts = b.emit("unstack", [stack], [row.type for row in rows])
        return [b.op("add", count, b.constant(1, S32)), *parts[::order]]

    def test(b, count, *_):
        return [b.op("less", count, b.constant(STEPS, S32))]

    b, rows = Builder(), [Value(TensorType(F32, X.shape)) for _ in range(2)]
    types = [TensorType(S32, ()), *(row.type for row in rows)]
    graphs = b.subgraph(types, test), b.subgraph(types, step)
    loop = b.emit("while", [b.constant(0, S32), *rows], types, graphs=graphs)
    body = rewrite(b.finish(rows, loop[1:]), carries.RULES, Compilation(CPU))
    assert [len(node.inputs) for node in body.nodes if node.op == "while"] == [carried]
    given = np.float32([X, 2 * X])
    np.testing.assert_array_equal(jitted(program(body))(*given), -given[::order])
