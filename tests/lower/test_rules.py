"""Rules against NumPy, where the target matters or the tensor is too large for Nx's evaluator."""

import jax
import numpy as np
import pytest

from bridge.ir.types import DTYPES
from bridge.lower.prepare import _compiler_options
from bridge.target import Target
from tests.regions import Body, program, value
from tests.targets import CPU, CUDA, jitted

NAMES = {dtype.storage: name for name, dtype in DTYPES.items() if dtype.bits >= 8}


def function(op, args, outputs, *, graphs=(), platform="cpu", portable=False, **attrs):
    body = Body(*(value(x.shape, NAMES[x.dtype]) for x in args))
    results = [value(shape[0] if shape else (), name) for name, *shape in outputs]
    body.many(op, body.params, results, *graphs, **attrs)
    target = Target.of(platform, jax.__version_info__, portable=portable)
    return jitted(program(body.graph(*results)), target)


def run(op, args, outputs, **options):
    return [np.asarray(x) for x in function(op, args, outputs, **options)(*args)]


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("at", [0, 1234, 8191])
def test_nan_survives_large_reductions(op, at):
    x = random(3, 8192)
    x[0, at], x[1, :2] = np.nan, [np.inf, -np.inf]
    (reduced,) = run("aggregate", [x], [("f32", [3])], axes=[1], **{"with": op})
    np.testing.assert_array_equal(reduced, getattr(x, op)(axis=1))
    (running,) = run("cumulative", [x], [("f32", x.shape)], axis=1, reverse=False, **{"with": op})
    np.testing.assert_array_equal(running, getattr(np, op + "imum").accumulate(x, axis=1))
    windows = {"window": [1, 4096], "strides": [1, 4096], "window_dilations": [1, 1], "with": op}
    (pooled,) = run("window_aggregate", [x], [("f32", [3, 2])], padding=[[0, 0]] * 2, **windows)
    np.testing.assert_array_equal(pooled, getattr(x.reshape(3, 2, -1), op)(axis=2))


@pytest.mark.parametrize("op", ["max", "min"])
def test_nan_survives_large_element_wise_ops(op):
    x, y = random(2, 100_000)
    x[5], y[77_777] = np.nan, np.nan
    (result,) = run(op, [x, y], [("f32", x.shape)])
    np.testing.assert_array_equal(result, getattr(np, op + "imum")(x, y))


def test_narrow_floats_are_summed_in_f32():
    ones = np.ones(4096, DTYPES["bf16"].storage)
    assert run("aggregate", [ones], [("bf16",)], axes=[0], **{"with": "add"}) == [4096]


@pytest.mark.parametrize("name", [name for name, dtype in DTYPES.items() if dtype.is_integer])
def test_floats_saturate_to_integers(name):
    dtype = DTYPES[name]
    low = -(2 ** (dtype.bits - 1)) if dtype.kind == "signed" else 0
    high = low + 2**dtype.bits - 1
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 1.9, high + 1], np.float32)
    (result,) = run("as_type", [x], [(name, x.shape)])
    assert result.tolist() == [0, high, low, high, low, 1, high]


@pytest.mark.parametrize("index", ["s8", "u8", "s32", "u32", "s64", "u64"])
def test_reads_clamp_indices_of_every_type(index):
    limits = np.iinfo(DTYPES[index].storage)
    x, at = np.arange(1000, dtype=np.int32), np.array([limits.min, 7, limits.max], limits.dtype)
    assert run("take", [x, at], [("s32", [3])], axis=0)[0].tolist() == [0, 7, min(limits.max, 999)]


def test_scatters_out_of_range_are_dropped():
    x, at = np.zeros(3, np.int32), np.array([[-1], [1], [3], [2**32 + 2]])
    (result,) = run("indexed_add", [x, at, np.ones(4, np.int32)], [("s32", [3])], axes=[0])
    assert result.tolist() == [0, 1, 0]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_custom_reducer_counts_the_initial_value_once(platform):
    reducer, initial = Body(value((), "s32"), value((), "s32")), 10
    xor = reducer.graph(reducer.op("bitwise_xor", *reducer.params))
    x = np.random.default_rng(0).integers(0, 2**20, (2, 5000), np.int32)
    options = {"graphs": (xor,), "platform": platform, "axes": [1]}
    (reduced,) = run("reduce", [x, np.int32(initial)], [("s32", [2])], **options)
    np.testing.assert_array_equal(reduced, np.bitwise_xor.reduce(x, axis=1, initial=initial))


@pytest.mark.parametrize(("op", "loops"), [("bitwise_or", False), ("subtract", True)])
def test_on_a_gpu_only_a_bitwise_reducer_leaves_the_order(op, loops):
    reducer, x = Body(value((), "s32"), value((), "s32")), np.arange(6, dtype=np.int32)
    graph = reducer.graph(reducer.op(op, *reversed(reducer.params)))
    args = [x, np.int32(100)]
    reduce = function("reduce", args, [("s32",)], graphs=(graph,), platform="cuda", axes=[0])
    assert reduce(*args)[0] == getattr(np, op).reduce(x, initial=100)
    assert ("stablehlo.while" in reduce.lower(*args).as_text()) == loops


def test_on_a_gpu_an_exact_division_goes_through_f64():
    args = [np.arange(200, dtype=np.float32), np.float32(49)]
    divide = function("exact_divide", args, [("f32", [200])], platform="cuda")
    np.testing.assert_array_equal(divide(*args)[0], np.divide(*args), strict=True)
    assert "xf64>" in divide.lower(*args).as_text()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("lower", [False, True])
def test_triangular_solve_reads_one_triangle(portable, left, lower):
    a, b = random(2, 4, 4) + 4 * np.eye(4, dtype=np.float32), random(2, 4, 4)[::-1]
    options = {"left_side": left, "lower": lower, "transform_a": "transpose"}
    solve = function("triangular_solve", [a, b], [("f32", b.shape)], portable=portable, **options)
    x, used = np.asarray(solve(a, b)[0]), (np.tril if lower else np.triu)(a).mT
    np.testing.assert_allclose(used @ x if left else x @ used, b, atol=1e-5)
    assert not portable or "custom_call" not in solve.lower(a, b).as_text()


@pytest.mark.parametrize("portable", [False, True])
def test_top_k_puts_any_nan_first_and_keeps_ties_in_order(portable):
    x = np.array([-0.0, 0.0, 2, -np.nan, 2, -1], np.float32)
    values, at = run("top_k", [x], [("f32", [5]), ("s32", [5])], portable=portable)
    assert at.tolist() == [3, 2, 4, 0, 1]
    np.testing.assert_array_equal(values, x[at])


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 4, 4), (2, 3, 5)])
def test_decompositions_multiply_back(shape):
    a, (batch, m, n), k = random(*shape), shape, min(shape[1:])
    for size in (k, m):
        q, r = run("qr", [a], [("f32", [batch, m, size]), ("f32", [batch, size, n])])
        np.testing.assert_allclose(q @ r, a, atol=1e-5)
        np.testing.assert_allclose(q.mT @ q - np.eye(size), 0, atol=1e-5)
    outputs = [("f32", [batch, m, m]), ("f32", [batch, k]), ("f32", [batch, n, n])]
    u, s, vt = run("svd", [a], outputs, full_matrices=True)
    np.testing.assert_allclose(u[..., :k] * s[:, None] @ vt[:, :k], a, atol=1e-5)


@pytest.mark.parametrize(
    "places", [[[1, 2]], [[0, 3], [0, 3]], [[2, 0], [1, 1]], [[0, -1], [1, 0]]]
)
def test_a_few_known_places_are_put_as_slices_and_dropped_out_of_range(places):
    x, updates = random(2, 3, 4), random(len(places), 3) + 10
    body = Body(value(x.shape), value(updates.shape))
    data = np.int32(places)
    (indices,) = body.many("constant", [], [value(data.shape, "s32")], data=data.tobytes())
    put = body.op("indexed_put", body.params[0], indices, body.params[1], axes=[0, 2])
    function, expected = jitted(program(body.graph(put))), x.copy()
    for (i, k), update in zip(places, updates, strict=True):
        if i < 2 and k >= 0:
            expected[i, :, k] = update
    np.testing.assert_array_equal(function(x, updates)[0], expected)
    assert "stablehlo.scatter" not in function.lower(x, updates).as_text()


@pytest.mark.parametrize(("columns", "summed"), [(3, "[0] x [0]"), (7, "[0, 1] x [0, 1]")])
def test_a_wide_operand_of_a_weights_gradient_is_summed_over_one_axis(columns, summed):
    x, y, axes = random(2, 4, 5), random(2, 4, columns), [[0, 1], [0, 1]]
    dot = function("dot", [x, y], [("f32", [5, columns])], contract=axes, batch=[[], []])
    np.testing.assert_allclose(dot(x, y)[0], np.tensordot(x, y, axes), atol=1e-5)
    assert f"contracting_dims = {summed}" in dot.lower(x, y).as_text()


@pytest.mark.parametrize(("target", "allowed"), [(CPU, None), (CUDA, False)])
def test_a_gpu_is_forbidden_to_skip_a_rounding(target, allowed):
    options = _compiler_options(program(Body().graph()), target) or {}
    assert options.get("xla_allow_excess_precision") is allowed
