"""A task is a block of rows."""

from collections.abc import Callable

from bridge.kernels.affine import Affine
from bridge.kernels.code import Code, Int, Raw, Variable
from bridge.kernels.floats import Floats
from bridge.kernels.tasks import write_handler


def write(module: Raw, name: str, lanes: int) -> None:
    code = Code(module, "task", 2)
    job, index = code.args
    x, scale, shift, out, sizes = (code.word(job, at) for at in range(5))
    block, rows, features, centred = (code.word(sizes, at) for at in range(1, 5))
    epsilon, count = (Floats.splat(sizes + 8 * at, 1) for at in (5, 6))
    # Several vectors at a time, so that one sum need not wait for the last.
    wide, stride = 4 * lanes, features * 4
    whole = features // wide * (wide * 4)
    spans = (0, whole, wide), (whole, stride, 1)
    affine = Affine(code, (scale, shift), [code.word(sizes, at) for at in (7, 8)], wide)

    def spread(number: Floats, width: int) -> Floats:
        return Floats(code, code.shuffle(number.raw, number.raw, [0] * width))

    def mean(term: Callable[[Int, int], Floats]) -> Floats:
        found = Floats.full(code, 0, 1)
        for start, stop, width in spans:
            total = Variable(code, Floats.full(code, 0, width).raw)
            with code.loop(start, stop, width * 4) as at:
                total.set((term(at, width) + Floats(code, total.get())).raw)
            found += Floats(code, code.splat(code.sum(total.get()), 1))
        return found / count

    with code.loop(index * block, (index * block + block).at_most(rows)) as row:
        source, target = x + row * stride, out + row * stride
        centre = mean(lambda at, width: Floats.load(source + at, width)).where(centred > 0, 0)

        def deviation(at: Int, width: int) -> Floats:
            return Floats.load(source + at, width) - spread(centre, width)

        variance = mean(lambda at, width: deviation(at, width) * deviation(at, width)) + epsilon
        root = Floats(code, code.call("llvm.sqrt.v1f32", variance.raw, result=variance.raw.type))
        factor = Floats.full(code, 1, 1) / root
        for start, stop, width in spans:
            with code.loop(start, stop, width * 4) as at:
                normal = deviation(at, width) * spread(factor, width)
                affine.apply(normal, at).store(target + at)
    write_handler(module, name, code.end(), 3, 1)
