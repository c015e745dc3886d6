"""Which weights are packed once, and what becomes of the copies."""

import gc
import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest

from bridge.passes.pipeline import FOR_RUNTIME, run_passes
from bridge.runtime import packed_weights
from bridge.runtime.executable import compile_program
from bridge.runtime.packed_weights import CALLS_BEFORE_PACKING, held_bytes
from bridge.runtime.platform import Platform
from tests.passes.test_rolling import DEPTH, WIDTH, Model, residual_layers
from tests.regions import program
from tests.targets import CPU

MATRIX_BYTES = 4 * WIDTH * WIDTH


def positions(model, *results, **fields):
    done, _ = run_passes(replace(program(model.graph(*results)), **fields), CPU, FOR_RUNTIME)
    return [each.position for each in done.packable]


class Compiled:
    def __init__(self, model, result):
        self.expected = model.known[result]
        whole = program(model.graph(result))
        self.executable = compile_program(Platform("cpu", jax.devices()), whole)
        self.args = [jax.device_put(x, jax.devices()[0]) for x in model.args]
        gc.collect()
        self._before = held_bytes()

    def run(self, calls=CALLS_BEFORE_PACKING + 1):
        """Gives how many matrices have copies."""
        results = [np.asarray(self.executable.run(self.args)[0]) for _ in range(calls)]
        np.testing.assert_allclose(results[0], self.expected, atol=1e-4, rtol=1e-4)
        np.testing.assert_array_equal(results, results[:1] * calls)
        return (held_bytes() - self._before) / MATRIX_BYTES


def one_layer(vectors=16):
    model = Model()
    x, w = model.noise(vectors, WIDTH), model.noise(WIDTH, WIDTH)
    return model, x, w, model.dense(x, w, 16)


def test_weights_are_packed_once_they_have_come_often_and_freed_with_their_tensors():
    model = Model()
    compiled = Compiled(model, residual_layers(model, vectors=16)[-1])
    assert compiled.run(CALLS_BEFORE_PACKING - 1) == 0
    assert compiled.run() == DEPTH
    compiled.args.clear()
    assert held_bytes() == compiled._before


def test_new_weights_are_never_taken_for_the_packed_ones():
    model, *_, y = one_layer()
    compiled = Compiled(model, y)
    for _ in range(4):
        assert compiled.run() == 1
        negated = -np.asarray(compiled.args.pop())
        compiled.args.append(jax.device_put(negated, jax.devices()[0]))
        compiled.expected = -compiled.expected


def test_nothing_is_packed_past_the_limit_or_without_tuning(monkeypatch):
    model = Model()
    compiled = Compiled(model, residual_layers(model, vectors=16)[-1])
    with monkeypatch.context() as patch:
        patch.setattr(packed_weights, "MOST_BYTES", DEPTH * MATRIX_BYTES - 1)
        assert compiled.run() == 0
    monkeypatch.setenv("NX_BRIDGE_TUNING", "off")
    assert compiled.run() == 0


def test_the_disk_cache_can_keep_what_is_to_be_packed():
    model, *_, y = one_layer()
    call = replace(Compiled(model, y).executable.call, call=None)
    assert pickle.loads(pickle.dumps(call)) == call


@pytest.mark.parametrize(("vectors", "packable"), [(3, []), (4, [1]), (256, [1]), (257, [])])
def test_it_is_for_a_modest_number_of_vectors(vectors, packable):
    model, *_, y = one_layer(vectors)
    assert positions(model, y) == packable


@pytest.mark.parametrize(
    "fields", [{"donate": (1,)}, {"memory_limit": 1 << 30}, {"optimize": False}]
)
def test_it_is_not_for_donated_weights_or_under_a_limit(fields):
    model, *_, y = one_layer()
    assert positions(model, y, **fields) == []


def test_weights_that_are_also_read_in_any_other_way_stay_as_stored():
    model, _, w, y = one_layer()
    others = w, model.apply("sin", w), model.dense(w, w, 16), model.dense(model.noise(40, WIDTH), w)
    assert [positions(model, y, other) for other in others] == [[]] * 4


def test_a_loop_over_layers_packs_all_of_a_kernels_weights_or_none(monkeypatch):
    monkeypatch.setattr("bridge.passes.rolling.layers.LEAST_SAVED_NODES", 1)
    model = Model()
    last = residual_layers(model, vectors=16)[-1]
    assert model.rolled(last) == DEPTH == len(positions(model, last))
    assert positions(model, last, model.params[5]) == []
