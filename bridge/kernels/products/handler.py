"""The function that XLA calls for a product: it makes a job of the buffers, and runs its tasks."""

from bridge.kernels import pool
from bridge.kernels.code import Raw
from bridge.kernels.frame import Frame
from bridge.kernels.products import finish, packed, streamed, winograd
from bridge.kernels.products.operands import Operands
from bridge.kernels.products.plan import Kernel, Method


def write(module: Raw, kernel: Kernel, lanes: int) -> None:
    """`lanes` is how many floats a vector register holds."""
    frame = Frame(module, kernel.name)
    code, buffers = frame.code, (*map(frame.argument, range(6)), *map(frame.result, range(2)))
    job = code.record(*buffers, frame.sizes())
    operands = Operands(code, kernel, job)
    sizes, streams = operands.sizes, kernel.method is Method.STREAMED
    if kernel.method is Method.WINOGRAD:
        with code.when(winograd.run(operands, lanes)):
            code.leave()
    task = (streamed if streams else packed).task(module, kernel, lanes)
    code.call(pool.RUN, code.address(task), job, sizes.tasks)
    with code.when(sizes.parts > (0 if streams else 1)):
        combine = finish.combining_task(module, kernel, lanes)
        code.call(pool.RUN, code.address(combine), job, sizes.vectors)
    code.end()
