"""The handler of a kernel that is nothing but independent tasks."""

from bridge.kernels import pool
from bridge.kernels.code import Raw
from bridge.kernels.frame import Frame


def write_handler(module: Raw, name: str, task: Raw, arguments: int, results: int) -> None:
    """It runs `task(job, index)` as many times as the first of the call's sizes says.

    The job is the addresses of the arguments, of the results and of the sizes.
    """
    frame = Frame(module, name)
    code, sizes = frame.code, frame.sizes()
    buffers = *map(frame.argument, range(arguments)), *map(frame.result, range(results))
    code.call(pool.RUN, code.address(task), code.record(*buffers, sizes), code.word(sizes, 0))
    code.end()
