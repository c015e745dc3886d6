"""What depends on no argument is computed while compiling, and has the values that XLA gives it."""

from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest

from bridge.ir import evaluate
from bridge.ir.types import DTYPES
from bridge.passes import constants
from bridge.passes.pipeline import run_passes
from tests.regions import MESH, Body, program, value
from tests.targets import CPU, CUDA, jitted

SHAPE = (2, 3)


class Tables(Body):
    def make(self, op, *inputs, shape=SHAPE, dtype="f32", **attrs):
        return self.many(op, inputs, [value(shape, dtype)], **attrs)[0]

    def constant(self, numbers, dtype="f32"):
        with np.errstate(all="ignore"):
            data = np.asarray(numbers).astype(DTYPES[dtype].storage)
        return self.make("constant", shape=data.shape, dtype=dtype, data=data.tobytes())

    def program(self, *tables):
        """It returns them if its argument is 1."""
        self.params = (flag,) = (value((), "u8"),)
        results = [
            self.many("select", [flag, x, self.constant(0, x.dtype.name)], [replace(x)])[0]
            for x in tables
        ]
        return program(self.graph(*results))


def fired(whole, target=CPU):
    return run_passes(whole, target)[1]["precomputed"]


def rotary(positions):
    b, shape = Tables(), (positions, 8)
    exponent = b.make("divide", b.make("iota", shape=(8,)), b.constant(-8), shape=(8,))
    rate = b.make("pow", b.constant(10000, "s32"), exponent, shape=(8,))
    angle = b.make("multiply", b.make("iota", shape=(positions, 1)), rate, shape=shape)
    return b.program(b.make("cos", angle, shape=shape))


def test_a_table_of_cosines_becomes_a_constant():
    whole = rotary(20)
    expected = np.cos(np.arange(20)[:, None] * 10000 ** (-np.arange(8) / 8))
    np.testing.assert_allclose(jitted(whole)(np.uint8(1))[0], expected, atol=1e-6)
    assert not run_passes(whole, CPU)[0].body.contains("cos", "pow", "iota")


def test_it_is_only_for_small_tensors_on_one_optimized_cpu():
    assert fired(rotary(constants.MOST_ELEMENTS // 8)) == 1
    assert fired(rotary(constants.MOST_ELEMENTS // 8 + 1)) == 0
    assert fired(rotary(20), CUDA) == 0
    assert fired(replace(rotary(20), optimize=False)) == 0
    assert fired(replace(rotary(20), mesh=MESH, input_specs=((),))) == 0


def test_a_program_has_a_limit_on_all_that_is_computed(monkeypatch):
    monkeypatch.setattr(constants, "MOST_COMPUTED", 60)
    b = Tables()
    tables = [b.make("add", b.make("iota"), b.constant(n)) for n in range(20)]
    assert 0 < fired(b.program(*tables)) < 10


def test_xla_is_not_handed_an_op_of_nothing_but_constants():
    b = Tables()
    assert fired(b.program(b.make("sort", b.make("sin", b.make("iota"))))) == 0


TYPES = ["s8", "u8", "s32", "u32", "s64", "u64", "bf16", "f16", "f32", "f64"]
ODD = [-1, 127, 255, 2**24 + 1, 2**31, 2**62 + 1, -0.0, 0.5, 1e-40, 3e38, np.inf, np.nan]
BINARY = "add subtract multiply divide pow equal not_equal less less_equal greater greater_equal"


def random_node(b, op, random):
    """Its inputs have its own type, or an integer one as Nx's promotions allow."""
    dtype = random.choice(TYPES[6:] if op in ("divide", "exp", "sin", "cos") else TYPES)

    def some(shape=SHAPE, of=None):
        numbers = random.integers(0 if random.random() < 0.6 else -6, 7, shape).astype(object)
        if random.random() < 0.25:
            numbers[(0,) * len(shape)] = ODD[random.integers(len(ODD))]
        return b.constant(numbers.tolist(), of or random.choice([dtype, dtype, "u8"]))

    def make(*inputs, **attrs):
        return b.make(op, *inputs, **{"dtype": dtype} | attrs)

    axis, static = int(random.integers(2)), {"dynamic_axes": []}
    if "equal" in op or op in ("less", "greater"):
        return make(some(), some((3,), random.choice(TYPES)), dtype="u8")
    if op in BINARY.split():
        return make(some(), some((2, 1)))
    match op:
        case "as_type":
            return make(some(of=random.choice(TYPES)))
        case "select":
            return make(some(of=random.choice(TYPES)), some(), some(()))
        case "clip":
            return make(some(), some(()), some(()))
        case "reshape":
            return make(some((3, 2)))
        case "concatenate":
            return make(some(), some(), axis=axis, shape=[(4, 3), (2, 6)][axis])
        case "slice":
            return make(some((4, 7)), starts=[1, 9], lengths=[2, 5], strides=[1, 2], **static)
        case "put_slice":
            return make(some(), some((1, 2)), starts=[axis, 5], **static)
        case "take":
            return make(some((2, 7)), some((3,), "s32"), axis=1)
        case "cumulative":
            how = {"with": str(random.choice(["add", "add", "max"]))}
            return make(some(), axis=axis, reverse=random.random() < 0.2, **how)
        case "iota":
            return b.make("negate", make(axis=random.choice([None, 0, 1])), dtype=dtype)
    return make(some())


@pytest.mark.parametrize("op", sorted(evaluate.OPS - {"constant"}))
def test_each_op_agrees_with_xla_on_ordinary_and_odd_values(op):
    b, random = Tables(), np.random.default_rng(0)
    whole = b.program(*(random_node(b, op, random) for _ in range(40)))
    with jax.enable_x64():
        found, expected = (jitted(replace(whole, optimize=x))(np.uint8(1)) for x in (True, False))
    assert fired(whole) > 0
    for x, y in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        assert x.dtype == y.dtype
        if x.dtype.kind in "iu":
            np.testing.assert_array_equal(x, y)
        else:
            tolerance = 4 * float(ml_dtypes.finfo(x.dtype).eps)
            np.testing.assert_allclose(x.astype(float), y.astype(float), rtol=tolerance)
