"""Calls the normalisation kernel from a function that JAX is tracing."""

import jax
import numpy as np

from bridge.kernels import library, names
from bridge.kernels.rows import row_tasks
from bridge.kernels.views import Operand


def normalize(
    x: jax.Array, scale: Operand | None, shift: Operand | None, *, epsilon: float, centred: bool
) -> jax.Array:
    features = x.shape[-1]
    numbers = np.array([epsilon, features], np.float32).view(np.int32)
    given = scale is not None, shift is not None
    sizes = *row_tasks(x.shape), features, centred, *numbers, *given
    return library.call(names.NORMALIZATION, [x.shape], sizes, x, scale, shift)[0]
