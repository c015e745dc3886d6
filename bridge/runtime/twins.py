"""Keeps equal tensors in the host's memory once, as a model's tied embeddings are loaded twice.

A CPU device adopts a host array and never writes to it: a donation of one works on a copy.
"""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEAST_BYTES = 4 << 20
_SAMPLES, _PIECE_BYTES = 256, 256 << 10

_alive: weakref.WeakValueDictionary[object, NDArray[Any]] = weakref.WeakValueDictionary()


def shared(array: NDArray[Any]) -> NDArray[Any]:
    """An earlier array with the same bytes, or else this one, which must not change again."""
    if array.nbytes < LEAST_BYTES or not array.flags.c_contiguous:
        return array
    key = array.dtype, array.shape, array.ravel()[:: array.size // _SAMPLES + 1].tobytes()
    twin = _alive.setdefault(key, array)
    return twin if twin is array or _have_same_bytes(twin, array) else array


def _have_same_bytes(*arrays: NDArray[Any]) -> bool:
    first, second = (array.ravel().view(np.uint8) for array in arrays)
    pieces = (slice(at, at + _PIECE_BYTES) for at in range(0, first.size, _PIECE_BYTES))
    return all(np.array_equal(first[piece], second[piece]) for piece in pieces)
