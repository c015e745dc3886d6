"""The attention kernels against NumPy in f64, on ragged sizes."""

import jax
import ml_dtypes
import numpy as np
import pytest

from bridge.ir.attributes import Attrs
from bridge.kernels import library, machine
from bridge.kernels.attention import plan
from bridge.kernels.attention.call import attention, attention_grad
from tests.kernels.formats import rename_kernels

LOWEST = float(np.finfo(np.float32).min)


def reference(attrs, q, k, v, first, end, keep, bias, cotangent):
    shared, positions = q.shape[1] // k.shape[1], np.arange(k.shape[2])
    k, v = (np.repeat(x, shared, axis=1).astype(float) for x in (k, v))
    scaled, visible = (
        attrs["scale"] * q @ k.mT,
        (first <= positions) & (positions < end) & (keep > 0),
    )
    hidden = attrs["fill"] + scaled * attrs["masked_scores"] + (attrs["masked_bias"] and bias)
    scores = np.where(visible, scaled + bias, hidden)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    d = cotangent @ v.mT
    d = weights * (d - (weights * d).sum(-1, keepdims=True)) * (visible | attrs["masked_scores"])
    return weights @ v, d @ k, d.mT @ q, weights.mT @ cotangent


@pytest.mark.parametrize(
    ("heads", "groups", "queries", "keys", "features", "dense", "fill", "added"),
    [
        (6, 2, 1, 301, (64, 64), False, LOWEST, True),
        (2, 1, 3, 17, (5, 3), True, LOWEST, True),
        (4, 2, 203, 203, (40, 7), False, LOWEST, True),
        (2, 2, 97, 290, (33, 256), True, -1e4, False),
        (2, 2, plan.ROWS + 1, 290, (33, 256), True, -1e4, False),
        (1, 1, 300, 100, (1, 1), False, -1e9, False),
    ],
)
def test_outputs_and_gradients(heads, groups, queries, keys, features, dense, fill, added):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    q, cotangent = (normal(2, heads, queries, size) for size in features)
    k, v = (normal(2, groups, keys, size) for size in features)
    # A window, and padding that hides it all from the first queries of one sequence.
    end = (np.arange(queries, dtype=np.int32) + keys // 3).clip(0, keys).reshape(1, 1, -1, 1)
    first = (end - 120).clip(0)
    keep = np.arange(keys) >= np.reshape([0, keys // 2], (2, 1, 1, 1))
    keep = (keep & (normal(2, 1, queries, keys) > -1) if dense else keep).astype(np.uint8)
    bias = normal(1, heads, queries, keys) if dense else normal(1, 1, 1, keys)
    attrs = Attrs({"scale": 0.3, "fill": fill, "masked_scores": added, "masked_bias": False})

    @jax.jit
    def both(*inputs):
        outputs = attention(attrs, *inputs)
        return outputs[0], *attention_grad(attrs, *inputs, *outputs, cotangent)

    inputs = q, k, v, first, end, keep, bias
    for actual, expected in zip(both(*inputs), reference(attrs, *inputs, cotangent), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=5e-5)

    # With no bias, most blocks need no masking.
    inputs = *inputs[:6], np.zeros((1, 1, 1, 1), np.float32)
    output = jax.jit(lambda *inputs: attention(attrs, *inputs, swapped=(0, 1, 2))[0])(*inputs)
    np.testing.assert_allclose(output, reference(attrs, *inputs, cotangent)[0], atol=5e-5)


def test_the_kernels_of_another_register_width(monkeypatch):
    """Only with 16 floats in a register does a tile take two panels."""
    other = 24 - machine.lanes()
    monkeypatch.setattr(machine, "lanes", lambda: other)
    rename_kernels(monkeypatch, "other_width_", plan)
    monkeypatch.setattr(library._settings, "cache", None)
    test_outputs_and_gradients(4, 2, 203, 203, (70, 7), False, LOWEST, True)


@pytest.mark.parametrize(("queries", "swapped"), [(1, ()), (130, ()), (130, (1, 2))])
def test_keys_and_values_are_read_as_bf16(queries, swapped):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 4, queries, 24), np.float32)
    k, v = (rng.standard_normal((2, 2, 211, n)).astype(ml_dtypes.bfloat16) for n in (24, 8))
    end, ones = np.full((1, 1, 1, 1), 200, np.int32), np.ones((1, 1, 1, 1), np.uint8)
    masks = 0 * end, end, ones, np.zeros((1, 1, 1, 1), np.float32)
    attrs = Attrs({"scale": 0.3, "fill": LOWEST, "masked_scores": False, "masked_bias": False})
    attend = jax.jit(lambda *inputs: attention(attrs, *inputs, swapped=swapped)[0])
    output = attend(q, k.view(np.uint16), v.view(np.uint16), *masks)
    expected = reference(attrs, q, k, v, *masks, np.zeros(output.shape))[0]
    np.testing.assert_allclose(output, expected, atol=2e-5)


def test_nan_and_rows_of_minus_infinity_give_nan_in_those_rows_alone():
    q, k = np.ones((1, 1, 20, 4), np.float32), np.ones((1, 1, 200, 4), np.float32)
    q[..., 3, 0] = np.nan
    end = np.arange(20, dtype=np.int32).reshape(1, 1, -1, 1)
    masks = 0 * end, end, np.ones((1, 1, 1, 1), np.uint8), np.zeros((1, 1, 1, 1), np.float32)
    attrs = Attrs({"scale": 1.0, "fill": -np.inf, "masked_scores": False, "masked_bias": False})
    output = jax.jit(lambda *inputs: attention(attrs, *inputs)[0])(q, k, k, *masks)
    expected = np.ones_like(q)
    expected[..., [0, 3], :] = np.nan
    np.testing.assert_allclose(output, expected, rtol=1e-6)
