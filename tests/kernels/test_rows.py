"""The kernels that work row by row, against NumPy on ragged sizes."""

from functools import partial

import jax
import numpy as np
import pytest

from bridge.kernels.normalization.call import normalize
from bridge.kernels.rotation.call import rotate


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("features", [2, 6, 32, 70, 256])
@pytest.mark.parametrize(
    ("rows", "table", "sharing"),
    [((2, 301, 3), (2, 301, 1), 3), ((5, 3, 7), (1, 1, 7), 1), ((2, 3, 4), (1, 1, 1), 24)],
)
def test_rows_turn_by_their_own_angles(rows, table, sharing, features):
    x, cos, sin = (random(i, *shape, features) for i, shape in enumerate((rows, table, table)))
    first, second = np.split(x, 2, axis=-1)
    found = jax.jit(partial(rotate, sharing=sharing))(x, cos, sin)
    np.testing.assert_array_equal(found, x * cos + np.concatenate([-second, first], -1) * sin)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (3, 31), (2, 301, 70), (5, 256)])
def test_rows_are_normalized(shape, centred):
    x, scale, shift = random(0, *shape) + 3, random(1, shape[-1]), random(2, shape[-1])
    found = jax.jit(partial(normalize, epsilon=1e-5, centred=centred))(x, scale, shift)
    y = x.astype(np.float64)
    y -= y.mean(-1, keepdims=True) * centred
    expected = y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-5) * scale + shift
    np.testing.assert_allclose(found, expected, atol=1e-5)
