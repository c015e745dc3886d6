"""Each kernel against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from scipy import special

from bridge.kernels import library, machine
from bridge.kernels.products import plan
from bridge.kernels.products.call import Layer, pack, packing_for, product
from bridge.kernels.products.plan import FORMATS, KERNELS
from bridge.runtime.disk_cache import DiskCache
from tests.kernels.formats import rename_kernels, weights


def check(format_, transposed, cases):
    random, calls, args, expected = np.random.default_rng(0), [], [], []
    for vectors, *shape in cases:
        w, stored = weights(format_, shape, random)
        w = w.T if transposed else w
        x = random.standard_normal((vectors, len(w)), np.float32)
        calls.append(partial(product, format_, transposed, tuple(shape)))
        args.append([x, *stored])
        expected.append(x @ w)
    results = jax.jit(lambda args: [f(*a) for f, a in zip(calls, args, strict=True)])(args)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


STREAMED = [(1, 1, 1), (1, 7, 33), (2, 64, 64), (3, 45, 31), (1, 1030, 517)]
PACKED = [
    (4, 1, 1),
    (33, 1, 1),
    (5, 33, 7),
    (7, 64, 64),
    (17, 701, 1549),
    (21, 701, 1568),
    (413, 577, 70),
    (413, 70, 577),
    (71, 1549, 801),
]


@pytest.mark.parametrize("name", sorted(set(KERNELS) - {plan.WINOGRAD.name}))
def test_a_kernel_agrees_with_numpy_on_ragged_sizes(name):
    kernel = KERNELS[name]
    check(
        kernel.format,
        kernel.transposed,
        PACKED if kernel.method is plan.Method.PACKED else STREAMED,
    )


def check_packed(transposed):
    random = np.random.default_rng(0)
    for vectors, summed, made in [(4, 1, 32), (17, 701, 1568), (40, 1549, 96), (200, 801, 352)]:
        x = random.standard_normal((vectors, summed), np.float32)
        w = random.standard_normal((made, summed) if transposed else (summed, made), np.float32)
        pack(w, packing_for(w.shape, transposed, vectors), packed := np.empty_like(w))
        multiply = jax.jit(partial(product, FORMATS["f32"], transposed, w.shape))
        result, wanted = multiply(x, packed, np.uint8(1)), x @ (w.T if transposed else w)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
        np.testing.assert_array_equal(result, multiply(x, w, np.uint8(0)))


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_that_come_packed_give_the_same_bits(transposed):
    check_packed(transposed)


@pytest.mark.parametrize("vectors", [1, 5])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_infinity_or_a_nan_reaches_only_its_own_results(vectors, transposed):
    x, w = np.ones((vectors, 35), np.float32), np.ones((35, 37), np.float32)
    w[34, 36], w[0, 1], x[-1, 34] = np.inf, np.nan, 2
    stored = w.T.copy() if transposed else w
    result = product(FORMATS["f32"], transposed, stored.shape, x, stored)
    np.testing.assert_array_equal(result, (x[:, :, None] * w).sum(1))


def test_callers_that_share_the_helpers_get_the_same_bits_every_time():
    random = np.random.default_rng(0)
    w = jax.device_put(random.standard_normal((512, 512), np.float32))
    xs = random.standard_normal((4, 1, 512), np.float32)
    multiply = jax.jit(partial(product, FORMATS["f32"], False, w.shape))
    alone = [np.asarray(multiply(x, w)) for x in xs]
    np.testing.assert_allclose(alone, xs @ np.asarray(w), atol=1e-3)
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda i: np.asarray(multiply(xs[i % 4], w)), range(400)))
    np.testing.assert_array_equal(together, alone * 100)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_kernels_of_another_register_width_and_many_cores(transposed, monkeypatch):
    """LLVM splits or joins the vectors, so any processor can run them."""
    other = 24 - machine.lanes()
    monkeypatch.setattr(machine, "lanes", lambda: other)
    monkeypatch.setattr(plan, "cores", lambda: 13)
    rename_kernels(monkeypatch, "other_width_")
    monkeypatch.setattr(library._settings, "cache", None)
    check(FORMATS["scaled_s8"], transposed, STREAMED[-2:] + PACKED[1:4])
    check_packed(transposed)


@pytest.mark.parametrize("blocking", plan.BLOCKINGS.values())
def test_a_task_fits_the_room_that_its_kernel_has(blocking, monkeypatch):
    random = np.random.default_rng(0)
    for sizes in np.exp(random.uniform(0, 10, (1000, 3))).astype(int).tolist():
        monkeypatch.setattr(plan, "cores", partial(int, random.choice([1, 2, 13])))
        kernel = plan.Kernel(FORMATS["f32"], random.random() < 0.5, plan.Method.PACKED)
        task = plan.plan(kernel, *sizes, blocking)
        assert task.depth <= plan.MOST_DEPTH
        assert task.depth * task.breadth <= plan.PACKED_FLOATS

        tiles = plan.plan_tiles(*map(plan.padded, sizes), blocking)
        assert tiles.block <= plan.MOST_TILES
        assert tiles.block * tiles.depth <= plan.TRANSFORMED_FLOATS
        assert max(tiles.block, 0 if tiles.shared else tiles.depth) * tiles.breadth <= (
            plan.SUMMED_FLOATS
        )


def test_machine_code_is_taken_from_the_cache(tmp_path, monkeypatch):
    rename_kernels(monkeypatch, "cached_")
    monkeypatch.setattr(library._settings, "cache", DiskCache(tmp_path))
    check(FORMATS["bf16"], True, STREAMED[1:2])
    monkeypatch.setattr(library, "_registered", {})
    monkeypatch.setattr(machine, "compile_object", None)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *args, **options: None)
    check(FORMATS["bf16"], True, STREAMED[3:4])


ACTIVATIONS = {
    "none": lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y * special.ndtr(y),
    "silu": lambda y: y * special.expit(y),
}


@pytest.mark.parametrize("vectors", [2, 41])
@pytest.mark.parametrize("activation", plan.ACTIVATIONS)
def test_a_layer_scales_shifts_joins_and_activates(vectors, activation):
    random = np.random.default_rng(0)
    shapes = (vectors, 1, 400), (400, 96), (96,), (96,), (vectors, 1, 96)
    x, w, scale, shift, other = (random.standard_normal(shape, np.float32) for shape in shapes)
    w /= 8
    shift[:7] = np.inf, -np.inf, np.nan, 1e30, -1e30, 100, -100
    y, activate = x.astype(float) @ w * scale + shift, ACTIVATIONS[activation]
    with np.errstate(invalid="ignore"):
        wanted = {"none": activate(y), "add": activate(y + other), "multiply": activate(y) * other}
    for joins, expected in wanted.items():
        layer = Layer(scale, shift, other, activation, joins)
        actual = product(FORMATS["f32"], False, w.shape, x, w, layer=layer)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5)
