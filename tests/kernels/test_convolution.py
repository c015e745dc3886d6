"""The convolution kernel against NumPy in f64, on ragged sizes."""

from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from bridge.kernels import library, machine
from bridge.kernels.products import plan
from bridge.kernels.products.call import Layer, convolution
from tests.kernels.formats import rename_kernels


@pytest.mark.parametrize(
    ("image", "window", "channels", "strides", "padding", "fused"),
    [
        ((2, 23, 19, 3), (7, 7), 64, (2, 2), ((3, 3), (3, 2)), True),
        ((1, 7, 7, 101), (3, 3), 160, (1, 1), ((1, 1), (1, 1)), True),
        ((3, 21, 33, 259), (1, 1), 288, (1, 1), ((0, 0), (0, 0)), False),
        ((1, 1, 50, 5), (1, 3), 32, (1, 3), ((0, 0), (-1, 4)), False),
        ((2, 11, 9, 48), (3, 3), 96, (1, 1), ((1, 1), (1, 1)), True),
        ((1, 15, 16, 256), (3, 3), 32, (1, 1), ((0, 0), (-1, 1)), False),
        ((1, 2, 2, 1), (2, 2), 32, (5, 1), ((0, 0), (0, 0)), True),
        ((1, 7, 7, 528), (3, 3), 288, (1, 1), ((1, 1), (1, 1)), True),
        ((3, 13, 14, 272), (3, 3), 96, (1, 1), ((2, 0), (0, 3)), False),
        ((1, 14, 14, 80), (3, 3), 160, (1, 1), ((1, 1), (1, 1)), True),
        ((2, 5, 4, 1024), (1, 1), 64, (1, 1), ((0, 0), (0, 0)), True),
        ((2, 3, 3, 7), (2, 1), 32, (1, 2), ((4, 5), (3, 3)), False),
    ],
)
@pytest.mark.parametrize("odd", [1, np.nan, np.inf])
def test_it_is_the_sum_over_each_window(image, window, channels, strides, padding, fused, odd):
    check(image, window, channels, strides, padding, fused, odd)


@pytest.mark.parametrize("other_width", [False, True])
def test_random_shapes_and_paddings_on_any_processor(other_width, monkeypatch):
    if other_width:
        lanes = 24 - machine.lanes()
        monkeypatch.setattr(machine, "lanes", lambda: lanes)
        rename_kernels(monkeypatch, "other_convolution_")
        monkeypatch.setattr(library._settings, "cache", None)
    rng = np.random.default_rng(int(other_width))
    for _ in range(30):
        monkeypatch.setattr(plan, "cores", partial(int, rng.choice([1, 2, 13])))
        window, strides = map(tuple, rng.integers(1, 4, (2, 2)).tolist())
        if rng.random() < 0.6:
            window, strides = (3, 3), (1, 1)
        image = rng.integers(1, 4), *rng.integers(7, 20, 2), rng.choice([3, 32, 48, 144, 400, 1024])
        padding = tuple(map(tuple, rng.integers(-2, 4, (2, 2)).tolist()))
        check(image, window, 32 * rng.integers(1, 11), strides, padding, rng.random() < 0.5, 1)


def check(image, window, channels, strides, padding, fused, odd):
    rng = np.random.default_rng(0)
    shapes = image, (*window, image[3], channels), (channels,), (channels,)
    x, weights, scale, shift = (rng.standard_normal(shape, np.float32) for shape in shapes)
    x[0, 0, 1, 0] = odd

    padded = np.pad(x.astype(float), [(0, 0), *np.maximum(padding, 0), (0, 0)])
    padded = padded[:, *(slice(max(-low, 0), min(high, 0) or None) for low, high in padding)]
    windows = sliding_window_view(padded, window, (1, 2))[:, :: strides[0], :: strides[1]]
    expected = np.tensordot(windows, weights, ((4, 5, 3), (0, 1, 2))) * scale + shift
    residual = rng.standard_normal(expected.shape, np.float32) if fused else None
    expected = np.maximum(expected + residual, 0) if fused else expected

    layer = Layer(scale, shift, residual, *("relu", "add") * fused)
    actual = convolution(x, weights, layer, strides=strides, padding=padding)
    terms = weights[..., 0].size
    atol = 1e-5 * np.sqrt(terms)
    # Only the longest sums may be off by more than 3e-4.
    atol = atol if terms > 9 * 256 else min(atol, 3e-4)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol)
