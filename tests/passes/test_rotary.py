"""Which tables the rotation kernel can read. Elixir's tests have the rest of its rewrite."""

from itertools import product

import numpy as np

from bridge.passes.rotary import sharing


def test_a_table_is_taken_exactly_if_its_rows_come_in_order():
    for rows in product((1, 2, 3), repeat=3):
        for table in product(*({1, size} for size in rows)):
            count = np.prod(table)
            read = np.broadcast_to(np.arange(count).reshape(table), rows).ravel()
            steps = np.arange(read.size)
            fitting = [n for n in steps + 1 if np.array_equal(steps // n % count, read)]
            assert sharing((*rows, 4), (*table, 4)) in (fitting or [None])
