"""Convolutions that XLA's simplifier aborts on."""

import jax
import numpy as np
import pytest

from bridge.ir.program import Program, Value
from bridge.ir.rewrite import Builder
from bridge.ir.types import DTYPES, TensorType
from bridge.runtime.once import run_once
from bridge.runtime.platform import Platform
from tests.random_programs.oracle import Oracle

PLATFORM = Platform("cpu", jax.devices())
CHANNELS_LAST = (0, 3, 1, 2)


@pytest.mark.parametrize("by_pad", [False, True], ids=["dilated", "padded"])
@pytest.mark.parametrize("width", [2, 3])
def test_a_spread_input_may_be_smaller_than_the_kernel(width, by_pad):
    random = np.random.default_rng(0)
    arrays = [
        random.integers(-4, 5, s).astype(np.float64) for s in ((3, 2, 4, 1), (2, 1, 3, width))
    ]
    x, kernel = params = [Value(TensorType(DTYPES["f64"], each.shape)) for each in arrays]
    b, oracle = Builder(), Oracle(zip(params, arrays, strict=True))
    spread = {"padding": ((1, 1), (0, 0)), "input_dilation": (1, width)}
    if by_pad:
        config = ((0, 0, 0), (1, 1, 0), (0, 0, width - 1), (0, 0, 0))
        x = b.op("pad", x, b.constant(0, x.dtype), config=config)
        spread = {"padding": ((0, 0), (0, 0)), "input_dilation": (1, 1)}
    y = b.op(
        "conv",
        x,
        kernel,
        strides=(1, width - 1),
        kernel_dilation=(1, 1),
        input_permutation=CHANNELS_LAST,
        kernel_permutation=(0, 1, 2, 3),
        output_permutation=CHANNELS_LAST,
        feature_group_size=1,
        batch_group_size=1,
        **spread,
    )
    program = Program("conv", b.finish(params, [y]), None, ("", ""), (None, None), (None,))
    np.testing.assert_array_equal(run_once(PLATFORM, program, arrays)[0], oracle[y])
