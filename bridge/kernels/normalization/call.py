"""Calls the normalisation kernel from a function that JAX is tracing."""

import math

import jax
import numpy as np

from bridge.kernels import library, names
from bridge.kernels.views import Operand

_TASK_ELEMENTS = 1 << 15


def normalize(
    x: jax.Array, scale: Operand | None, shift: Operand | None, *, epsilon: float, centred: bool
) -> jax.Array:
    rows, features = math.prod(x.shape[:-1]), x.shape[-1]
    block = -(-_TASK_ELEMENTS // features)
    numbers = np.array([epsilon, features], np.float32).view(np.int32)
    given = scale is not None, shift is not None
    sizes = -(-rows // block), block, rows, features, centred, *numbers, *given
    return library.call(names.NORMALIZATION, [x.shape], sizes, x, scale, shift)[0]
