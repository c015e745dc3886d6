"""Attention as an NVIDIA GPU runs it. Without one, JAX's own form stands in for cuDNN's kernel."""

import jax
import numpy as np
import pytest

from bridge.ir.attributes import Attrs
from bridge.ir.program import Value
from bridge.ir.rewrite import Builder
from bridge.ir.types import DTYPES, TensorType
from bridge.lower import Destination, as_function
from bridge.lower.attention import blocks, cudnn
from tests.kernels.test_attention_kernels import LOWEST, reference
from tests.regions import program
from tests.targets import CUDA

NAMES = {dtype.storage: dtype for dtype in DTYPES.values() if dtype.bits >= 8}
ON_GPU = jax.default_backend() == "gpu"
HALF = "f16" if ON_GPU else "bf16"
"""The stand-in does not run in f16 on a CPU."""

NO_BIAS = np.zeros((1, 1, 1, 1), np.float32)


@pytest.fixture
def kinds(monkeypatch):
    """The kinds of the kernel that were lowered."""
    found, fused = [], cudnn._fused
    monkeypatch.setattr(cudnn, "IMPLEMENTATION", "cudnn" if ON_GPU else "xla")
    monkeypatch.setattr(cudnn, "_fused", lambda *args: found.append(args[1]) or fused(*args))
    return found


def causal(length, padding=(0, 0)):
    """With padding on the left, the first queries see no key."""
    end = np.arange(1, length + 1, dtype=np.int32).reshape(1, 1, -1, 1)
    keep = np.arange(length) >= np.reshape(padding, (2, 1, 1, 1))
    return [0 * end, end, keep.astype(np.uint8), NO_BIAS]


def check(masks, dtype="bf16", *, fixed=False, scores=False, features=8, **attrs):
    """Compares the output and the gradients with NumPy's, and gives the lowered text."""
    plain = {"scale": 0.3, "fill": LOWEST, "masked_scores": True, "masked_bias": False}
    attrs = Attrs(plain | {"draw": None} | attrs)
    random, f32, keys = np.random.default_rng(0), DTYPES["f32"], masks[2].shape[3]
    queries = masks[0].shape[2]
    q, k, v, cotangent = (
        random.standard_normal((2, *sizes, features)).astype(DTYPES[dtype].storage)
        for sizes in ((4, queries), (2, keys), (2, keys), (4, queries))
    )
    b, args = Builder(), [q, k, v, *masks, cotangent]
    params = [Value(TensorType(NAMES[x.dtype], x.shape)) for x in args]
    *operands, given = (
        b.op("constant", shape=x.shape, dtype=param.dtype, data=x.tobytes())
        if x is NO_BIAS or (fixed and 3 <= at < 6)
        else param
        for at, (x, param) in enumerate(zip(args, params, strict=True))
    )
    whole, column = TensorType(f32, q.shape), TensorType(f32, (*q.shape[:3], 1))
    outputs = b.emit("attention", operands, [whole, column, column], attrs)
    by_key = TensorType(f32, (*q.shape[:2], keys, features))
    types = [whole, by_key, by_key] + [TensorType(f32, (*q.shape[:3], keys))] * scores
    gradients = b.emit("attention_grad", (*operands, *outputs, given), types, attrs)
    graph = b.finish(params, [outputs[0], *gradients[:3]])
    lowered = jax.jit(as_function(program(graph), Destination(CUDA, None))).lower(*args)
    wanted = reference(attrs, *(x.astype(float) for x in args))
    for actual, expected in zip(lowered.compile()(*args), wanted, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.02 * np.nanmax(abs(expected)))
    return lowered.as_text()


def test_a_mask_that_is_known_to_be_causal_needs_no_branch_and_no_pairs(kinds):
    assert "stablehlo.case" not in check(causal(6), fixed=True)
    assert kinds == ["causal"] * 2


def test_a_mask_that_hides_nothing_is_left_out(kinds):
    first, end, keep, bias = causal(6)
    check([first, end[:, :, -1:], keep, bias], fixed=True)
    assert kinds == ["full"] * 2


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "fill", "added"),
    [("bf16", LOWEST, True), ("bf16", -1e4, False), (HALF, -65504.0, True)],
)
def test_queries_that_see_only_padding_attend_as_in_nx(kinds, fixed, dtype, fill, added):
    check(causal(12, (0, 5)), dtype, fixed=fixed, fill=fill, masked_scores=added)
    assert kinds == ["masked"] * 2


@pytest.mark.parametrize(("queries", "keys"), [(2, 2), (7, 7), (5, 38), (130, 77)])
@pytest.mark.parametrize("kind", ["masked", "biased"])
def test_odd_and_unequal_lengths(kinds, kind, queries, keys):
    first, end, _, bias = causal(queries)
    if kind == "biased":
        bias = np.random.default_rng(1).standard_normal((2, 1, queries, keys), np.float32)
    check([first, end.clip(0, keys), causal(keys, (0, 1))[2], bias], features=40)
    assert kinds[0] == kind


def test_a_bias_may_hide_whole_rows_and_its_gradient_runs_in_blocks(kinds):
    bias = np.random.default_rng(1).standard_normal((1, 4, 12, 12), np.float32)
    bias[:, :, 7], bias[:, 1, :, 2] = LOWEST / 2, -np.inf
    check([*causal(12, (0, 5))[:3], bias])
    assert kinds == ["biased"]


def test_the_gradient_of_the_scores_does_not_rely_on_the_kernel_for_its_sums(kinds):
    check(causal(6), fixed=True, scores=True)
    assert kinds == ["causal"]


@pytest.mark.parametrize("padding", [(0, 0), (0, 5)])
def test_a_long_sequence_asks_whether_it_is_padded_and_may_run_in_blocks(
    kinds, monkeypatch, padding
):
    monkeypatch.setattr(cudnn, "WORTH_ASKING", 100)
    monkeypatch.setattr(cudnn, "MOST_PAIRS", 100)
    assert "stablehlo.case" in check(causal(12, padding))
    assert kinds == ["causal"] * 2


def test_a_kernel_that_gives_other_numbers_is_not_used(kinds, monkeypatch):
    kernel = cudnn._kernel
    monkeypatch.setattr(cudnn, "_kernel", lambda *args: 2 * kernel(*args))
    monkeypatch.setattr(cudnn, "_is_available", cudnn._is_available.__wrapped__)
    check(causal(6), fixed=True)
    assert kinds == []


@pytest.mark.parametrize(("block", "loops"), [(1 << 25, 0), (1 << 22, 2), (1 << 10, 5)])
def test_blocks_grow_to_fill_the_device_and_keys_are_cut_last(monkeypatch, block, loops):
    monkeypatch.setattr(blocks, "LARGE_BLOCK", block)
    assert check(causal(1101, (0, 600)), "f32").count("stablehlo.while") == loops
