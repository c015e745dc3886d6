"""Calls the rotation kernel from a function that JAX is tracing."""

import math

import jax

from bridge.kernels import library, names

_TASK_ELEMENTS = 1 << 15


def rotate(x: jax.Array, cosines: jax.Array, sines: jax.Array, *, sharing: int) -> jax.Array:
    """Each row of the tables serves `sharing` rows of `x`. After their last comes their first."""
    rows, features = math.prod(x.shape[:-1]), x.shape[-1]
    block = -(-_TASK_ELEMENTS // features)
    sizes = -(-rows // block), block, rows, features // 2, sharing, sines.size // features
    return library.call(names.ROTATION, [x.shape], sizes, x, cosines, sines)[0]
