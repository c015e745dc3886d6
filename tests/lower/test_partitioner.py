"""Programs that XLA's partitioner gets wrong or aborts on, lowered by our rules and loaded."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from bridge.ir.program import Program, Value
from bridge.ir.rewrite import Builder
from bridge.ir.sharding import Mesh
from bridge.ir.types import DTYPES, TensorType
from bridge.runtime.once import run_once
from bridge.runtime.platform import Platform
from tests.random_programs.loaded import as_module
from tests.random_programs.oracle import Oracle
from tests.stablehlo.test_module import run

PLATFORM = Platform("cpu", jax.devices())
NAMES = {np.dtype(np.float32): "f32", np.dtype(np.int32): "s32", np.dtype(np.int64): "s64"}


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def scatter(b, x, indices, updates):
    return [b.op("indexed_add", x, indices, updates, axes=tuple(range(indices.shape[1])))]


def window(b, x, how="add", size=3, stride=3, edges=(1, 0)):
    steps = {"window": (size,), "strides": (stride,), "window_dilations": (1,)}
    return [b.op("window_aggregate", x, padding=(edges,), **steps, **{"with": how})]


def row(b, x):
    place = {"starts": (1, 0), "dynamic_axes": (), "lengths": (1, 3), "strides": (1, 1)}
    return [b.op("slice", x, **place), x]


def strided(b, x):
    place = {"dynamic_axes": (), "lengths": (1,), "strides": (5,)}
    return [b.op("slice", x, starts=(start,), **place) for start in (1, 3)]


def slice_of_slice(b, x, start):
    for length in (6, 2):
        x = b.op("slice", x, start, starts=(0,), dynamic_axes=(0,), lengths=(length,), strides=(1,))
    return [x]


def one_index_into_a_slice(b, x, start, index, update):
    x = b.op("slice", x, start, starts=(0,), dynamic_axes=(0,), lengths=(6,), strides=(1,))
    return [b.op("gather", x, index, axes=(0,)), *scatter(b, x, index, update)]


def spread(*config):
    return lambda b, x: [b.op("pad", x, b.constant(1, x.dtype), config=config)]


# The mesh's sizes, the function, and each argument and result with the mesh axes of each axis.
CASES = {
    "starts out of range": ((1,), slice_of_slice, [(ramp(12), [""]), (np.array(-3), [])], [None]),
    "one index out of range": (
        (1,),
        one_index_into_a_slice,
        [(ramp(12), [""]), (np.array(2), []), (np.int32([[7]]), ["", ""]), (ramp(1), [""])],
        [None, None],
    ),
    "one row into a tensor that is being split": (
        (2,),
        scatter,
        [(ramp(8, 3), ["", ""]), (np.int32([[1]]), ["", ""]), (ramp(1, 3), ["", ""])],
        [["a", ""]],
    ),
    "a reshape to a lower rank": (
        (3,),
        lambda b, x: [b.reshape(x, (1, 1, 1, 504))],
        [(ramp(7, 1, 3, 8, 1, 1, 3), ["a", *[""] * 6])],
        [["a", "", "", ""]],
    ),
    "s64 indices": (
        (3,),
        scatter,
        [(ramp(4), [""]), (np.int64([[0], [2**32 + 1], [3], [1]]), ["a", ""]), (ramp(4), ["a"])],
        [None],
    ),
    "uneven updates": (
        (2,),
        lambda b, x, i, updates: scatter(b, x, i, b.op("add", updates, b.constant(1, x.dtype))),
        [(ramp(4), [""]), (np.int32([[0], [2], [3]]), ["a", ""]), (ramp(3), ["a"])],
        [None],
    ),
    "a split index": (
        (2, 2),
        scatter,
        [
            (ramp(4, 4), ["a", ""]),
            (np.int32([[0, 1], [2, 3], [3, 0], [1, 2]]), ["b", "a"]),
            (ramp(4), ["b"]),
        ],
        [None],
    ),
    "a split index of a gather": (
        (2, 2),
        lambda b, x, index: [b.op("gather", x, index, axes=(1, 3))],
        [(ramp(8, 2, 1, 2), ["", "", "", "a"]), (np.int32([[1, 5]]), ["", "ba"])],
        [None],
    ),
    "uneven indices, between a table and a result that are split on different axes": (
        (2, 2),
        lambda b, x, index: [b.op("gather", x, index, axes=(2,))],
        [(ramp(4, 8, 3), ["", "a", ""]), (np.int32([[0], [2], [1], [1], [0]]), ["a", ""])],
        [["", "b", ""]],
    ),
    "a split index of one part": (
        (2, 2),
        lambda b, x, index: [b.op("gather", x, index, axes=(0,))],
        [(ramp(8, 4, 3), ["b", "", ""]), (np.int32(ramp(8, 5, 1) % 8), ["", "", "a"])],
        [["a", "b", "", ""]],
    ),
    "a padded window": ((2, 2), window, [(ramp(3), ["b"])], [["ba"]]),
    "a window of single rows": (
        (4,),
        lambda b, x: window(b, x, "min", edges=(0, 0)) * 2,
        [(np.float32([3, 0, 2]), ["a"])],
        [["a"], [""]],
    ),
    "one row with a stride": ((4,), strided, [(ramp(4), ["a"])], [["a"], ["a"]]),
    "interior padding": ((3,), spread((1, -1, 1)), [(ramp(33), [""])], [["a"]]),
    "a row beside its tensor": ((2,), row, [(ramp(4, 3), ["a", ""])], [["", ""], ["", ""]]),
    "NaN on one device": (
        (2,),
        lambda b, x: [b.aggregate(how, x, [0]) for how in ("max", "min")],
        [(np.float32([1, 2, np.nan, 0]), ["a"])],
        [None, None],
    ),
    "axes of 2 and 3 exchanged": (
        (2, 3),
        lambda b, x, index: [b.op("take", x, index, axis=0)],
        [(ramp(12, 12), ["", "b"]), (np.int32(ramp(12, 12) * 7 % 12), ["ba", ""])],
        [["a", "", ""]],
    ),
    "axes of 2 and 3 regrouped": (
        (2, 3),
        spread((-1, 0, 1), (0, 0, 0)),
        [(ramp(33, 1), ["b", "a"])],
        [["ab", ""]],
    ),
}


@pytest.mark.parametrize("loaded", [False, True], ids=["lowered", "loaded"])
@pytest.mark.parametrize("name", CASES)
def test_a_split_op_agrees_with_numpy(name, loaded):
    sizes, function, inputs, outputs = CASES[name]
    arrays, specs = zip(*inputs, strict=True)
    params = [Value(TensorType(DTYPES[NAMES[x.dtype]], x.shape)) for x in arrays]
    builder, oracle = Builder(), Oracle(zip(params, arrays, strict=True))
    body = builder.finish(params, function(builder, *params))
    mesh = Mesh(("a", "b")[: len(sizes)], sizes, tuple(range(np.prod(sizes))))
    layouts = (
        tuple(s if s is None else tuple(map(tuple, s)) for s in side) for side in (specs, outputs)
    )
    program = Program("split", body, mesh, ("",) * len(params), *layouts)
    results = run_once(PLATFORM, as_module(program, PLATFORM.target) if loaded else program, arrays)
    for result, value in zip(results, body.results, strict=True):
        np.testing.assert_array_equal(result, oracle[value])


def test_a_module_may_have_guarded_ops_in_a_region():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))

    @jax.jit
    def block(x):
        sums = lax.reduce_window(x, np.float32(0), lax.add, (2,), (1,), [(1, 0)])
        return sums.at[np.array([0, 1, 1])].add(x.max())

    def everywhere(x):
        specs = {"mesh": mesh, "in_specs": P("a"), "out_specs": P("a")}
        return [jax.shard_map(block, axis_names=set(axes), **specs)(x) for axes in ("a", "ab")]

    for result in run(jax.jit(everywhere).lower(ramp(4)).as_text(), ramp(4)):
        np.testing.assert_array_equal(result, [3, 7, 7, 15])
