"""Calls the rotation kernel from a function that JAX is tracing."""

import jax

from bridge.kernels import library, names
from bridge.kernels.rows import row_tasks


def rotate(x: jax.Array, cosines: jax.Array, sines: jax.Array, *, sharing: int) -> jax.Array:
    """Each row of the tables serves `sharing` rows of `x`. After their last comes their first."""
    features = x.shape[-1]
    sizes = *row_tasks(x.shape), features // 2, sharing, sines.size // features
    return library.call(names.ROTATION, [x.shape], sizes, x, cosines, sines)[0]
