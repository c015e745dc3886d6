"""Planned products whose sums are reduce-scattered, against NumPy."""

import jax
import numpy as np
import pytest

from bridge.ir.planning import HardwareChoice, Planning
from bridge.ir.program import Program, Value
from bridge.ir.rewrite import Builder
from bridge.ir.sharding import Mesh
from bridge.ir.types import DTYPES, TensorType
from bridge.passes.pipeline import run_passes
from bridge.runtime.once import run_once
from bridge.runtime.platform import Platform

PLATFORM = Platform("cpu", jax.devices())
QUICK_LINKS = HardwareChoice(None, (("flops", 1e6), ("latency", 1e-9)))


def split(letters, mesh, chosen):
    """Each mesh axis splits the tensor axis with the letter that was chosen for it."""
    return tuple(tuple(n for n in mesh.names if chosen[n] == letter) for letter in letters)


def product(rng, dtype):
    """b is a batch axis, j and k are summed, and the operands have their axes in any order."""
    shape = [(4,), (2, 2), (2, 4), (4, 2), (2, 2, 2)][rng.integers(5)]
    mesh = Mesh(tuple("xyz"[: len(shape)]), shape, tuple(range(np.prod(shape))))
    sizes = dict(zip("bjkmn", rng.choice([8, 8, 16, 14], 5).tolist(), strict=True))
    left, right = ("".join(rng.permutation(list(each))) for each in ("bjkm", "bjkn"))
    before = {name: rng.choice(list("jkjkbmn")) for name in mesh.names}
    after = {n: rng.choice(list("bmmn-")) if at in "jk" else at for n, at in before.items()}

    b = Builder()
    params = [Value(TensorType(dtype, tuple(map(sizes.get, x)))) for x in (left, right)]
    contract, batch = (
        tuple(tuple(map(x.index, letters)) for x in (left, right)) for letters in ("jk", "b")
    )
    body = b.finish(params, [b.op("dot", *params, contract=contract, batch=batch)])
    specs = (split(left, mesh, before), split(right, mesh, before)), (split("bmn", mesh, after),)
    planning = Planning(frozenset(), hardware=QUICK_LINKS)
    program = Program("main", body, mesh, ("", ""), *specs, planning=planning)
    return program, f"{left},{right}->bmn"


@pytest.mark.parametrize("name", ["f32", "bf16", "f64"])
def test_they_are_exact_on_small_integers(name):
    rng, dtype, scattered = np.random.default_rng(len(name) + int(name[-2:])), DTYPES[name], 0
    for _ in range(25):
        program, formula = product(rng, dtype)
        args = [rng.integers(-1, 2, x.shape) for x in program.body.params]
        [result] = run_once(PLATFORM, program, [x.astype(dtype.storage) for x in args])
        np.testing.assert_array_equal(result.astype(int), np.einsum(formula, *args))
        scattered += run_passes(program, PLATFORM.target)[0].body.contains("scattered_dot")
    assert scattered >= 5
