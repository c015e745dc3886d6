"""A task is a block of rows."""

from bridge.kernels.code import Code, Raw
from bridge.kernels.floats import Floats
from bridge.kernels.tasks import write_handler


def write(module: Raw, name: str, lanes: int) -> None:
    code = Code(module, "task", 2)
    job, index = code.args
    x, cosines, sines, out, sizes = (code.word(job, at) for at in range(5))
    block, rows, pairs, sharing, angles = (code.word(sizes, at) for at in range(1, 6))
    half, whole = pairs * 4, pairs // lanes * (lanes * 4)
    with code.loop(index * block, (index * block + block).at_most(rows)) as row:
        own, shared = row * half * 2, row // sharing % angles * half * 2
        for start, stop, width in (0, whole, lanes), (whole, half, 1):
            with code.loop(start, stop, width * 4) as at:
                (first, second), cos, sin = (
                    [Floats.load(address + at, width), Floats.load(address + half + at, width)]
                    for address in (x + own, cosines + shared, sines + shared)
                )
                (first * cos[0] - second * sin[0]).store(out + own + at)
                (second * cos[1] + first * sin[1]).store(out + own + half + at)
    write_handler(module, name, code.end(), 3, 1)
