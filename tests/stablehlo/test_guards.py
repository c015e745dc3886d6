"""A loaded module gives what StableHLO defines, where XLA alone would not."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from bridge.stablehlo.module import read_program
from tests.runtime.cpu.test_overlap import shift, shifted
from tests.stablehlo.test_module import run
from tests.targets import CPU, jitted


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_an_overlapping_update_is_right_without_our_hlo_passes(dtype):
    x = np.arange(32).astype(dtype)
    program = read_program(jax.jit(shift).lower(x).as_text().encode())
    (result,) = jitted(program, replace(CPU, foreign=True))(x)
    np.testing.assert_array_equal(result.ravel(), shifted(x))


@pytest.mark.parametrize("start", [np.int32(6), np.int8(-3), np.uint8(200)])
def test_starts_are_clamped_on_a_split_axis(start):
    split = NamedSharding(Mesh(np.array(jax.devices()[:2]), "d"), P("d"))

    def both(x, i):
        exact = {"allow_negative_indices": False}
        part = lax.dynamic_slice(x, [i], [8], **exact)
        return part, lax.dynamic_update_slice(x, jnp.full(2, -1, x.dtype), [i], **exact)

    x = np.arange(12, dtype=np.int32)
    text = jax.jit(both, in_shardings=(split, None), out_shardings=split).lower(x, start).as_text()
    part, updated = run(text, x, start)
    np.testing.assert_array_equal(part, x[np.clip(start, 0, 4) :][:8])
    x[np.clip(start, 0, 10) :][:2] = -1
    np.testing.assert_array_equal(updated, x)


def test_an_svd_returns_from_an_infinity():
    a = np.full((2, 3, 3), 2, np.float32)
    a[0, 0, 0] = np.inf
    _, values, _ = run(jax.jit(jnp.linalg.svd).lower(a).as_text(), a)
    assert np.isnan(values[0]).all()
    np.testing.assert_allclose(values[1], [6, 0, 0], atol=1e-5)


def test_a_convolution_cuts_its_input_where_padding_is_negative():
    x, kernel = np.arange(8.0).reshape(1, 1, 8), np.ones((1, 1, 2))
    cutting = jax.jit(lambda x, k: lax.conv_general_dilated(x, k, (1,), [(-2, -9)], (2,)))
    (result,) = run(cutting.lower(x, kernel).as_text(), x, kernel)
    np.testing.assert_array_equal(result, [[[1, 2, 2]]])


@pytest.mark.parametrize("by_pad", [False, True], ids=["dilated", "padded"])
def test_a_convolution_may_spread_an_input_that_is_smaller_than_its_kernel(by_pad):
    x, kernel = np.arange(4.0).reshape(1, 1, 4, 1), np.arange(9.0).reshape(3, 3, 1, 1)
    last = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}

    def spreading(x, kernel):
        if by_pad:
            x = lax.pad(x, 0.0, [(0, 0, 0), (1, 1, 0), (0, 0, 2), (0, 0, 0)])
            return lax.conv_general_dilated(x, kernel, (1, 2), "VALID", **last)
        return lax.conv_general_dilated(x, kernel, (1, 2), [(1, 1), (0, 0)], (1, 3), **last)

    (result,) = run(jax.jit(spreading).lower(x, kernel).as_text(), x, kernel)
    row = [0, 0, 0, 1, 0, 0, 2, 0, 0, 3]
    np.testing.assert_array_equal(result.ravel(), np.correlate(row, kernel[1].ravel())[::2])
