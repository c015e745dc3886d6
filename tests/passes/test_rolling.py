"""Repeated layers become a loop, which gives NumPy's values and copies no weights."""

from dataclasses import replace
from functools import reduce

import jax.numpy as jnp
import numpy as np
import pytest

from bridge.kernels import names
from bridge.kernels.products.plan import FORMATS
from bridge.passes.pipeline import OUTERMOST, run_passes
from bridge.passes.rolling import layers
from bridge.runtime.cpu.addresses import check_tables
from tests import programs
from tests.kernels.formats import weights
from tests.regions import MESH, Body, program, value
from tests.runtime.cpu.passes import applying
from tests.targets import CPU, CUDA, jitted

WIDTH, DEPTH = 256, 5
PRODUCT = {"contract": [[1], [0]], "batch": [[], []]}
NAMES = {"float32": "f32", "bfloat16": "bf16", "int8": "s8", "int32": "s32"}


@pytest.fixture(autouse=True)
def checked_tables():
    with applying(check_tables):
        yield


@pytest.fixture(autouse=True)
def short_layers(monkeypatch):
    monkeypatch.setattr(layers, "LEAST_SAVED_NODES", 1)


class Model(Body):
    """A graph, and beside each of its values what NumPy makes of it."""

    def __init__(self, seed=0):
        super().__init__()
        self.random, self.args, self.known = np.random.default_rng(seed), [], {}

    def given(self, array):
        param = value(array.shape, NAMES[array.dtype.name])
        self.params, self.known[param] = (*self.params, param), array
        self.args.append(array)
        return param

    def noise(self, *shape):
        return self.given(self.random.standard_normal(shape, np.float32))

    def make(self, op, inputs, array, dtype="f32", **attrs):
        (made,) = self.many(op, inputs, [value(np.shape(array), dtype)], **attrs)
        self.known[made] = array
        return made

    def apply(self, op, *inputs):
        return self.make(op, inputs, getattr(np, op)(*(self.known[x] for x in inputs)))

    def number(self, x, dtype=np.float32):
        return self.make("constant", [], x, NAMES[dtype.__name__], data=dtype(x).tobytes())

    def weight(self, format_="f32"):
        values, stored = weights(FORMATS[format_], (WIDTH, WIDTH), self.random)
        op = "dequantize" if FORMATS[format_].scaled else "as_type"
        attrs = {"bits": FORMATS[format_].bits, "group": 32, "columns": WIDTH}
        return self.make(op, [self.given(part) for part in stored], values, **attrs)

    def dense(self, x, w, divisor=None):
        """The divisor keeps a layer from magnifying the rounding of the one before."""
        product = self.known[x] @ self.known[w]
        y = self.make("dot", [x, w], product, **PRODUCT)
        divisor = divisor or 2.0 ** np.round(np.log2(16 * self.known[w].std()))
        return self.apply("tanh", self.apply("multiply", y, self.number(1 / divisor)))

    def rolled(self, *results, target=CPU, **fields):
        whole = replace(program(self.graph(*results), fields.pop("mesh", None)), **fields)
        return run_passes(whole, target)[1]["rolled_layers"]

    def check(self, *results):
        """Returns how many layers were rolled."""
        actual = jitted(program(self.graph(*results)))(*self.args)
        for found, result in zip(actual, results, strict=True):
            np.testing.assert_allclose(found, self.known[result], atol=1e-4, rtol=1e-4)
        return self.rolled(*results)


def residual_layers(model, format_="f32", vectors=3, depth=DEPTH):
    states = [model.noise(vectors, WIDTH)]
    for _ in range(depth):
        y = model.apply("add", model.dense(states[-1], model.weight(format_)), model.noise(WIDTH))
        states.append(model.apply("subtract", model.apply("sin", states[-1]), y))
    return states


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("vectors", [1, 70])
def test_each_layer_reads_its_own_weights(format_, vectors):
    model = Model()
    assert model.check(residual_layers(model, format_, vectors)[-1]) >= DEPTH - 1


def test_the_weights_are_not_copied():
    model = Model()
    last = residual_layers(model)[-1]
    compiled = jitted(program(model.graph(last))).lower(*model.args).compile()
    assert model.rolled(last)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * WIDTH * WIDTH


def listed(whole):
    return run_passes(whole, CPU, OUTERMOST)[1]["listed_weights"]


def test_the_loop_carries_a_table_of_the_weights_addresses_in_their_place():
    model = Model()
    whole = program(model.graph(residual_layers(model)[-1]))
    text = jitted(whole).lower(*model.args).compile().as_text()
    (loop,) = (line for line in text.splitlines() if " while(" in line)
    assert listed(whole) == 1
    assert loop.count(f"f32[{WIDTH},{WIDTH}]") == 0


@pytest.mark.parametrize(("stored", "tables"), [(np.float32, 2), (np.int32, 1)])
def test_a_reshaped_argument_is_listed_unless_it_is_also_cast(stored, tables):
    model = Model()
    x = model.noise(3, WIDTH)
    for _ in range(DEPTH):
        given = model.given(model.random.integers(-3, 3, (2, WIDTH // 2)).astype(stored))
        scale = model.make("reshape", [given], model.known[given].ravel())
        w = model.weight()
        y = model.make("dot", [x, w], model.known[x] @ model.known[w], **PRODUCT)
        x = model.apply("tanh", model.apply("multiply", y, scale))
        x = model.apply("multiply", x, model.number(1 / 64))
    assert model.check(x) >= DEPTH - 1
    assert listed(program(model.graph(x))) == tables


def test_listed_weights_may_also_be_returned_and_read_by_xla():
    model = Model()
    last = residual_layers(model)[-1]
    first, second, *_ = [x for x in model.params if x.shape == (WIDTH, WIDTH)][1:]
    turned = model.make("transpose", [second], model.known[second].T, axes=[1, 0])
    assert model.check(last, first, turned) >= DEPTH - 1
    assert listed(program(model.graph(last, first, turned))) == 1


def test_a_donated_weight_is_not_listed():
    model = Model()
    last = residual_layers(model)[-1]
    donated = [x.shape for x in model.params].index((WIDTH, WIDTH), 3)
    results = last, model.apply("sin", model.noise(WIDTH, WIDTH))
    whole = replace(program(model.graph(*results)), donate=(donated,))
    actual = jitted(whole)(*map(jnp.array, model.args))
    np.testing.assert_allclose(actual[0], model.known[last], atol=1e-4)
    assert listed(whole) == 0


def test_a_called_modules_weights_are_not_listed():
    """They are its caller's temporaries, whose memory XLA uses again."""
    square, nodes, last = [WIDTH, WIDTH], [], 0
    for weight in range(1, DEPTH + 1):
        product, made = ([100 * n + weight, "f32", square] for n in (1, 2))
        nodes += [programs.node("dot", [last, weight], [product], **PRODUCT)]
        nodes += [programs.node("tanh", [product[0]], [made])]
        last = made[0]
    data = programs.program([[id_, "f32", square] for id_ in range(DEPTH + 1)], nodes, [last])

    model = Model()
    x, sixteenth = model.noise(*square), model.number(1 / 16)
    made = [model.apply("multiply", model.noise(*square), sixteenth) for _ in range(DEPTH)]
    expected = reduce(lambda y, w: np.tanh(y @ model.known[w]), made, model.known[x])
    called = model.make("module", [x, *made], expected, data=data)
    model.check(called)
    text = jitted(program(model.graph(called))).lower(*model.args).as_text()
    assert "while" in text
    assert names.ADDRESSES not in text


def test_each_layer_reads_its_own_small_bf16_tensor():
    model = Model()
    x = model.noise(3, WIDTH)
    for _ in range(DEPTH):
        shift = model.given(model.random.standard_normal(WIDTH).astype(jnp.bfloat16))
        x = model.apply("subtract", model.dense(x, model.weight()), shift)
    assert model.check(x) >= DEPTH - 1


def test_a_weight_that_all_layers_share_is_read_by_each():
    model = Model()
    x, w = model.noise(3, WIDTH), model.weight()
    for _ in range(DEPTH):
        x = model.dense(x, w)
    assert model.check(x) >= DEPTH - 1


@pytest.mark.parametrize(
    "setting", [{"target": CUDA}, {"mesh": MESH}, {"optimize": False}, {"memory_limit": 1 << 30}]
)
def test_it_is_only_for_one_optimized_cpu_without_a_limit(setting):
    model = Model()
    assert model.rolled(residual_layers(model)[-1], **setting) == 0


def test_two_layers_are_left_alone():
    model = Model()
    assert model.check(residual_layers(model, depth=2)[-1]) == 0


def test_layers_whose_states_are_all_returned_are_left_alone():
    model = Model()
    assert model.check(*residual_layers(model)[1:]) == 0


def test_layers_that_differ_in_a_constant_keep_it():
    model = Model()
    x = model.noise(3, WIDTH)
    for layer in range(DEPTH):
        x = model.dense(x, model.weight(), divisor=16 + layer)
    model.check(x)


def test_a_large_tensor_of_each_layer_is_not_stacked():
    model = Model()
    x = model.noise(70, WIDTH)
    for _ in range(DEPTH):
        x = model.apply("subtract", model.dense(x, model.weight()), model.noise(70, WIDTH))
    assert model.check(x) == 0


@pytest.mark.parametrize("position", [-3, 2, 9])
def test_each_layer_fills_its_own_cache(position):
    model = Model()
    x, empty = model.noise(1, WIDTH), model.noise(4, WIDTH)
    at, caches = model.given(np.array(position, np.int32)), []
    for _ in range(DEPTH):
        x = model.dense(x, model.weight())
        filled = model.known[empty].copy()
        filled[np.clip(position, 0, 3)] = model.known[x]
        caches.append(
            model.make("put_slice", [empty, x, at], filled, starts=[0, 0], dynamic_axes=[0])
        )
    assert model.check(x, *caches) >= DEPTH - 1


def wired_at_random(model):
    """Each step reads from its layer, from an earlier one, or from outside."""
    random, shape = model.random, (2, WIDTH)
    steps, shared = int(random.integers(2, 6)), model.noise(*shape)

    def source(step):
        back = random.choice([0, 1, 2, -1, -2], p=[0.4, 0.35, 0.03, 0.11, 0.11])
        return back, int(random.integers(step + 1 if back == 0 else steps + 1))

    def read(back, step):
        return made[-1 - back][step] if back >= 0 else shared if back == -1 else model.noise(*shape)

    ops = random.choice(["add", "subtract", "max", "min"], steps)
    sources = [source(step) for step in range(steps)]
    made = [[model.noise(*shape) for _ in range(steps + 1)] for _ in range(2)]
    for _ in range(DEPTH):
        made.append([model.dense(made[-1][-1], model.weight())])
        for op, each in zip(ops, sources, strict=True):
            inputs = made[-1][-1], read(*each)
            function = getattr(np, {"max": "maximum", "min": "minimum"}.get(op, op))
            made[-1].append(model.make(op, inputs, function(*(model.known[x] for x in inputs))))
    also_read = random.choice([-1, -1, -1, -2, -4], 2)
    return made[-1][-1], *(made[layer][random.integers(steps)] for layer in also_read)


def test_any_wiring_keeps_its_values():
    models = [Model(seed) for seed in range(40)]
    counts = [model.check(*wired_at_random(model)) for model in models]
    assert 10 < np.count_nonzero(counts) < len(counts)
