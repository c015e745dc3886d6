"""The scale and the shift of each channel, either of which a call may leave out."""

from collections.abc import Sequence

from bridge.kernels.code import Code, Int
from bridge.kernels.floats import Floats


class Affine:
    """`given` is 1 or 0 for each of the two `addresses`. At most `width` floats go at a time."""

    def __init__(
        self, code: Code, addresses: Sequence[Int], given: Sequence[Int], width: int
    ) -> None:
        self._starts, self._steps = [], given
        for address, step, neutral in zip(addresses, given, (1, 0), strict=True):
            default = code.stack(4 * width)
            Floats.full(code, neutral, width).store(default)
            self._starts.append(code.select(step > 0, address, default))

    def apply(self, x: Floats, offset: Int) -> Floats:
        """`offset` is that of the first channel of `x`, in bytes."""
        places = zip(self._starts, self._steps, strict=True)
        return x.multiply_add(*(Floats.load(a + offset * b, x.raw.type.count) for a, b in places))
