"""Products and lookups read their weights as stored, and keep their values."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from bridge.errors import BridgeError
from bridge.kernels.products.plan import FORMATS
from bridge.passes.pipeline import run_passes
from bridge.target import Target
from tests.kernels.formats import weights
from tests.regions import MESH, Body, program, value
from tests.targets import CPU, CUDA, jitted

SHAPE = (250, 263)
NO_BATCH = [[], []]


class Model(Body):
    """A graph whose parameters are `x` and a weight in some format, which reads as `w`."""

    def __init__(self, format_, x_shape, shape=SHAPE, dtype="f32"):
        random = np.random.default_rng(0)
        self.values, stored = weights(FORMATS[format_], shape, random)
        self.args = [random.standard_normal(x_shape, np.float32), *stored]
        names = {"float32": "f32", "bfloat16": "bf16", "int8": "s8"}
        super().__init__(*(value(a.shape, names[a.dtype.name]) for a in self.args))
        self.x, *parts = self.params
        attrs = {"bits": FORMATS[format_].bits, "group": 32, "columns": shape[1]}
        op = "dequantize" if FORMATS[format_].scaled else "as_type"
        (self.w,) = self.many(op, parts, [value(shape, dtype)], **attrs)

    def dot(self, x, y, axes, into=None):
        shape = np.tensordot(np.zeros(x.shape), np.zeros(y.shape), axes).shape
        contract = [[axis] for axis in axes]
        return (into or self).many("dot", [x, y], [value(shape)], contract=contract, batch=NO_BATCH)

    def check(self, results, expected, target=CPU):
        """Returns the rewrites."""
        whole = program(self.graph(*results))
        for optimize in (True, False):
            (result,) = jitted(replace(whole, optimize=optimize), target)(*self.args)
            np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())
        return run_passes(whole, target)[1]


def fired(model, results, target=CPU, mesh=None):
    return run_passes(program(model.graph(*results), mesh), target)[1]["weight_kernel"]


@pytest.mark.parametrize("format_", FORMATS)
def test_a_product_takes_each_format(format_):
    model = Model(format_, (1, 2, 250))
    results = model.dot(model.x, model.w, (2, 0))
    assert model.check(results, model.args[0] @ model.values)["weight_kernel"] == 1
    nodes = run_passes(program(model.graph(*results)), CPU)[0].body.nodes
    assert all(node.type.shape != SHAPE for node in nodes)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_weight_may_be_on_either_side_and_transposed(side, axis):
    model = Model("scaled_s8", (2, SHAPE[::-1][axis], 3))
    (w,) = model.many("transpose", [model.w], [value(SHAPE[::-1])], axes=[1, 0])
    step = 1 if side else -1
    results = model.dot(*(model.x, w)[::step], (1, axis)[::step])
    expected = np.tensordot(*(model.args[0], model.values.T)[::step], (1, axis)[::step])
    assert model.check(results, expected)["weight_kernel"] == 1


def looped():
    """Multiplies `x` by the weight for as long as a flag is set, which is once."""
    model = Model("scaled_s4", (2, 37), (37, 37))
    test, step = (Body(value((), "u8"), value((2, 37))) for _ in range(2))
    flag, x = step.params
    body = step.graph(step.op("subtract", flag, flag), *model.dot(x, model.w, (1, 0), step))
    (one,) = model.many("constant", [], [value((), "u8")], data=b"\1")
    outputs = [value((), "u8"), value((2, 37))]
    model.many("while", [one, model.x], outputs, test.graph(test.params[0]), body)
    return model, outputs[1:]


def test_it_fires_inside_a_loop():
    model, results = looped()
    assert model.check(results, model.args[0] @ model.values)["weight_kernel"] == 1


def test_without_kernels_a_loop_dequantizes_beside_the_product():
    model, results = looped()
    foreign = Target.of("cpu", jax.__version_info__, foreign=True)
    assert model.check(results, model.args[0] @ model.values, foreign)["weight_kernel"] == 0
    graph = run_passes(program(model.graph(*results)), foreign)[0].body
    assert graph.contains("dequantize")
    assert "dequantize" not in [node.op for node in graph.nodes]


def test_a_product_beside_its_dequantized_weight_needs_no_second_one():
    model = Model("scaled_s4", (2, 37), (37, 37))
    results = model.dot(model.x, model.w, (1, 0))
    rewrites = model.check(results, model.args[0] @ model.values, CUDA)
    assert rewrites["dequantized_in_place"] == 0


def test_accelerators_and_weights_of_unknown_layout_get_the_plain_form():
    model = Model("scaled_s8", (1, 250))
    results = model.dot(model.x, model.w, (1, 0))
    assert (fired(model, results, CUDA), fired(model, results, mesh=MESH)) == (0, 0)


@pytest.mark.parametrize(
    ("format_", "vectors", "shape", "count"),
    [
        ("f32", 64, SHAPE, 1),
        ("f32", 300, (64, 64), 0),
        ("bf16", 300, SHAPE, 1),
        ("s8", 1, (64, 64), 0),
    ],
)
def test_xla_keeps_the_products_that_it_does_as_well(format_, vectors, shape, count):
    model = Model(format_, (vectors, shape[0]), shape)
    assert fired(model, model.dot(model.x, model.w, (1, 0))) == count


@pytest.mark.parametrize(("format_", "dtype"), [("scaled_s8", "bf16"), ("s8", "u8")])
def test_a_cast_that_changes_the_weights_is_kept(format_, dtype):
    model = Model(format_, (1, 250), dtype=dtype)
    changed = model.values.astype(np.int8 if dtype == "u8" else np.float32)
    changed = changed.astype(model.w.dtype.storage).astype(np.float64)
    results = model.dot(model.x, model.w, (1, 0))
    optimized = run_passes(program(model.graph(*results)), CPU)[0].body
    assert any(node.type == model.w.type for node in optimized.nodes)
    (result,) = jitted(program(model.graph(*results)))(*model.args)
    np.testing.assert_allclose(result, model.args[0] @ changed, atol=0.01 * np.abs(result).max())


@pytest.mark.parametrize("axis", [0, 1])
def test_a_lookup_dequantizes_only_its_rows(axis):
    model, picks = Model("scaled_s4", (1,), (40, 37)), np.array([36, 0, 5], np.int32)
    (indices,) = model.many("constant", [], [value((3,), "s32")], data=picks.tobytes())
    expected = model.values.take(picks, axis)
    results = model.many("take", [model.w, indices], [value(expected.shape)], axis=axis)
    assert model.check(results, expected)["quantized_rows"] == (axis == 0)


def test_scales_of_the_wrong_shape_are_refused():
    body = Body(value((4, 64), "s8"), value((4, 1), "bf16"))
    results = body.many("dequantize", body.params, [value((4, 64))], bits=8, group=32, columns=64)
    with pytest.raises(BridgeError, match="invalid dequantize"):
        run_passes(program(body.graph(*results)), CPU)


def test_a_lookup_in_a_loop_does_not_widen_its_whole_table():
    model = Model("bf16", (1,), (512, 128), "bf16")
    test, step = (Body(value((), "s32"), value((128,), "bf16")) for _ in range(2))
    row, _ = step.params
    picked = step.many("take", [model.params[1], row], [value((128,), "bf16")], axis=0)
    (one,) = model.many("constant", [], [value((), "s32")], data=np.int32(1).tobytes())
    (start,) = model.many("constant", [], [value((128,), "bf16")], data=bytes(2))
    (nine,) = model.many("constant", [], [value((), "s32")], data=np.int32(9).tobytes())
    body = step.graph(step.op("subtract", row, one), *picked)
    outputs = [value((), "s32"), value((128,), "bf16")]
    model.many("while", [nine, start], outputs, test.graph(test.params[0]), body)
    compiled = jitted(program(model.graph(outputs[1]))).lower(*model.args).compile()
    np.testing.assert_array_equal(compiled(*model.args)[0], model.args[1][1])
    assert compiled.memory_analysis().temp_size_in_bytes < model.args[1].nbytes
