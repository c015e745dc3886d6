"""How a kernel that works row by row is cut into tasks. It needs no JAX or LLVM."""

import math

_TASK_ELEMENTS = 1 << 15


def row_tasks(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The first of its sizes: the tasks, the rows of one, and all the rows."""
    rows, block = math.prod(shape[:-1]), -(-_TASK_ELEMENTS // shape[-1])
    return -(-rows // block), block, rows
