"""Every change of element type.

Besides the storage of Nx's types, an array may be a mask: booleans that stand for `u8` zeros and
ones until something needs the numbers.
"""

from typing import Any

import numpy as np
from jax import lax

from bridge.ir.types import DTYPES, DType
from bridge.lower.table import Array

_BF16 = DTYPES["bf16"].storage
_FLOATS = frozenset(dtype.storage for dtype in DTYPES.values() if dtype.kind == "float")


def cast(x: Array, dtype: DType) -> Array:
    """Convert `x` to an Nx type. Integers wrap, floats saturate, and NaN becomes the integer 0."""
    if x.dtype != dtype.storage:
        if x.dtype.kind == "c" and dtype.kind != "complex":
            x = lax.real(x)
        if dtype.is_integer and is_float(x):
            return _saturate(widen(x), dtype)
        x = convert(x, dtype.storage)
    return _wrap(x, dtype) if dtype.bits < 8 else x


def convert(x: Array, storage: np.dtype[Any]) -> Array:
    """XLA's own conversion, for values that are known to fit."""
    return x if x.dtype == storage else lax.convert_element_type(x, storage)


def as_bits(x: Array) -> Array:
    """bf16 as u16, which XLA moves as it is. Two such casts in a row cancel."""
    return lax.bitcast_convert_type(x, np.uint16) if x.dtype == _BF16 else x


def from_bits(x: Array, dtype: DType) -> Array:
    """Undoes `as_bits` for a value of this type."""
    return lax.bitcast_convert_type(x, _BF16) if dtype.storage == _BF16 else x


def is_float(x: Array) -> bool:
    """Whether `x` holds real floats. NumPy's `kind` does not tell for bf16 and f8."""
    return x.dtype in _FLOATS


def scalar(value: complex, like: Array) -> Any:
    """A number in the type of `like`, which costs nothing to trace."""
    return np.array(value, like.dtype)


def truth(x: Array) -> Array:
    """The mask of the elements that are not zero."""
    return x if x.dtype == np.bool_ else lax.ne(x, scalar(0, x))


def widen(x: Array) -> Array:
    """Floats narrower than f32 as f32, for sums and for kernels that have no narrow form."""
    return convert(x, np.dtype(np.float32)) if is_float(x) and x.dtype.itemsize < 4 else x


def accumulator(dtype: DType) -> np.dtype[Any]:
    """The type in which to add up a result of type `dtype`."""
    return np.dtype(np.float32) if dtype.kind == "float" and dtype.bits < 32 else dtype.storage


def operands(dtype: DType, *arrays: Array) -> list[Array]:
    """Bring arrays to the one type in which a result of type `dtype` is computed.

    Nx rounds once, at the end. So 100,000 times an f16 0.001 is 100, and f16 must not be the type
    that the integer goes through. Few devices compute in f8.
    """
    native = dtype.bits > 8 and all(x.dtype in (dtype.storage, np.bool_) for x in arrays)
    storage = dtype.storage if native else accumulator(dtype)
    return [convert(x, storage) for x in arrays]


def as_index(x: Array) -> Array:
    """Integers as s32 or s64, in which XLA can clamp them to any axis."""
    if x.dtype == np.uint64:
        x = lax.min(x, scalar(np.iinfo(np.int64).max, x))
    fits = x.dtype.itemsize < 4 or x.dtype == np.int32
    return convert(x, np.dtype(np.int32 if fits else np.int64))


def index_type(size: int) -> np.dtype[Any]:
    """The type in which to count `size` positions."""
    return np.dtype(np.int32 if size < 2**31 else np.int64)


def extreme(x: Array, *, highest: bool) -> Any:
    """The highest or lowest value of the type of `x`, which must have infinities if a float."""
    if is_float(x):
        return scalar(np.inf if highest else -np.inf, x)
    return scalar(np.iinfo(x.dtype).max if highest else np.iinfo(x.dtype).min, x)


def limits(dtype: DType) -> tuple[int, int]:
    """The lowest and highest value of an integer type."""
    low = -(2 ** (dtype.bits - 1)) if dtype.kind == "signed" else 0
    return low, low + 2**dtype.bits - 1


def _wrap(x: Array, dtype: DType) -> Array:
    if dtype.kind == "unsigned":
        return lax.bitwise_and(x, scalar(2**dtype.bits - 1, x))
    spare = scalar(8 - dtype.bits, x)
    return lax.shift_right_arithmetic(lax.shift_left(x, spare), spare)


def _saturate(x: Array, dtype: DType) -> Array:
    # StableHLO leaves these cases to the compiler. Both bounds are powers of two, so exact.
    low, high = limits(dtype)
    result = convert(x, dtype.storage)
    for outside, value in (
        (lax.le(x, scalar(float(low), x)), low),
        (lax.ge(x, scalar(float(high + 1), x)), high),
        (lax.ne(x, x), 0),
    ):
        result = lax.select(outside, lax.broadcast(scalar(value, result), x.shape), result)
    return result
