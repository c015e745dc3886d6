"""The commands, as a script would use them."""

import json
from pathlib import Path

import jax
import ml_dtypes
import msgpack
import numpy as np
import pytest
import safetensors.numpy
from jax import lax

from bridge.ir.ops import OPS
from bridge.ir.types import DTYPES
from bridge.lower import RULES
from tests.cli.process import python
from tests.stablehlo.samples import ADD, EXLA_SHARDED, identity

A, B = np.float32([1, 2, 3, 4]), np.float32([40, 30, 20, 10])
SUBTRACT = ADD.replace("stablehlo.add", "stablehlo.subtract")


@pytest.fixture
def files(bridge):
    Path("f.mlir").write_text(SUBTRACT)
    Path("sharded.mlir").write_text(EXLA_SHARDED)
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.mark.parametrize(
    ("save", "inputs"),
    [
        (lambda: np.save("b.npy", B.astype(">f4")), "a.npy b.npy"),
        (lambda: np.savez("in.npz", A, B), "in.npz"),
        (lambda: np.savez_compressed("in.npz", z=A, y=B), "in.npz"),
        (lambda: np.savez("in.npz", arg10=B, arg9=A), "in.npz"),
        (lambda: safetensors.numpy.save_file({"1": B, "0": A}, "in.st"), "in.st"),
        (lambda: safetensors.numpy.save_file({"b": B}, "in.st"), "a.npy in.st"),
    ],
)
def test_run_takes_its_arguments_in_order_from_any_files(bridge, files, save, inputs):
    save()
    assert bridge(f"run f.mlir {inputs} -o out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), A - B)


def test_run_matches_names_to_the_paths_in_a_program_file(bridge):
    a, b, difference = ([id_, "f32", [4]] for id_ in range(3))
    body = [[a, b], [["subtract", [0, 1], [difference], {}, [], ""]], [2]]
    names = ["argument 1 at z/kernel", "argument 1 at a/bias"]
    program = msgpack.packb({"body": body, "input_names": names})
    Path("f.nxb").write_bytes(b"NXBRIDGE" + (1).to_bytes(4, "big") + program)
    np.savez("in.npz", **{"a.bias": B, "z.kernel": A})
    assert json.loads(bridge("run f.nxb in.npz --json").out)[0]["data"] == list(A - B)


def test_the_manual_lists_every_op():
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    assert [op for op in OPS if not OPS[op].internal and f"`{op}`" not in manual] == []


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
@pytest.mark.parametrize(("name", "element"), [("bf16", "bf16"), ("f8", "f8E5M2")])
def test_run_reads_back_the_types_that_numpy_lacks(bridge, suffix, name, element):
    Path("f.mlir").write_text(identity(f"tensor<4x{element}>"))
    safetensors.numpy.save_file({"x": A.astype(DTYPES[name].storage)}, "in.safetensors")
    assert bridge(f"run f.mlir in.safetensors -o out.{suffix}").status == 0
    printed = json.loads(bridge(f"run f.mlir out.{suffix} --json").out)
    assert printed == [{"type": name, "shape": [4], "data": [1, 2, 3, 4]}]


def test_run_prints_strict_json(bridge):
    Path("f.mlir").write_text(identity("tensor<complex<f32>>"))
    np.save("z.npy", np.complex64(complex(1.5, -np.inf)))
    assert json.loads(bridge("run f.mlir z.npy --json").out)[0]["data"] == [1.5, "-inf"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.mlir", "missing.mlir: No such file"),
        ("empty", "cannot read empty: it is empty"),
        ("newer.nxb", "format version 9"),
        ("a.npy", "cannot read a.npy: this is not an NxBridge program"),
        ("f.mlir a.npy", "takes 2 tensors (f32[4], f32[4]), but was given 1"),
        ("f.mlir a.npy wide.npy", "argument 2 must be f32[4]"),
        ("f.mlir long.npy b.npy", "long.npy is float32 of shape (8,)"),
        ("f.mlir a.npy cut.npy", "cannot read cut.npy: it is cut short"),
        ("f.mlir a.npy objects.npy", "objects.npy: it holds Python objects"),
        ("f.mlir a.npy f.mlir", "it is not a .npy, .npz or safetensors file"),
        ("f.mlir named.safetensors", "cannot tell the order"),
        ("narrow.mlir big.npy", "has values that argument 1 (s4[1]) cannot hold"),
        ("f.mlir a.npy b.npy --platform abacus", "unknown platform 'abacus'"),
    ],
)
def test_bad_input_gives_one_message_and_leaves_the_output(bridge, files, line, message):
    Path("empty").touch()
    Path("newer.nxb").write_bytes(b"NXBRIDGE\0\0\0\x09\x80")
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-3])
    Path("narrow.mlir").write_text(identity("tensor<1xi4>"))
    Path("out.npy").write_text("before")
    np.save("wide.npy", A.astype(np.float64))
    np.save("long.npy", np.tile(A, 2))
    np.save("big.npy", np.int8([8]))
    np.save("objects.npy", np.array([{}]))
    safetensors.numpy.save_file({"x": A, "y": A.astype(ml_dtypes.bfloat16)}, "named.safetensors")
    assert message in bridge(f"run {line} -o out.npy").status
    assert Path("out.npy").read_text() == "before"


@pytest.mark.parametrize("output", ["out.csv", "nowhere/out.npy", "folder.npy"])
def test_an_output_that_cannot_be_written_is_named(bridge, files, output):
    Path("folder.npy").mkdir()
    before = set(Path().iterdir())
    assert output in bridge(f"run f.mlir a.npy b.npy -o {output}").status
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("format_", ["stablehlo", "artifact", "jax"])
def test_export_converts_to_a_file_that_runs(bridge, files, format_):
    assert bridge(f"export f.mlir --format {format_} --portable -o converted").status == 0
    assert json.loads(bridge("run converted a.npy b.npy --json").out)[0]["data"] == list(A - B)


def test_explain_finds_the_all_reduce_of_a_split_contraction(bridge, files):
    report = json.loads(bridge("explain sharded.mlir --json").out)
    assert [tensor["bytes"] for tensor in report["arguments"]] == [2 * 3 * 4, 3 * 2 * 4]
    assert report["collectives"] == [
        {"op": "all_reduce", "shapes": "f32[2,2]", "bytes": 16, "inserted": True, "count": 1}
    ]
    assert "axis 0 over axis_0, 1 over axis_1" in bridge("explain sharded.mlir").out


def test_doctor_fails_on_a_wrong_answer_and_not_on_an_optional_gap(bridge, monkeypatch):
    monkeypatch.setitem(RULES, "all_reduce", lambda context, node, x: lax.neg(x))
    monkeypatch.delitem(RULES, "fft")
    finished = bridge("doctor")
    rows = [" ".join(line.split()) for line in finished.out.splitlines()]
    assert finished.status == 1
    assert any(row.startswith("fft optional failed") for row in rows)
    assert f"jax {jax.__version__}" in rows[0]
    assert rows[-1] == "cpu is not ready: fix all_reduce"


def test_doctor_stops_at_a_fault_that_breaks_the_device(bridge, monkeypatch):
    def broken(context, node, x):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA error: CUDA_ERROR_ILLEGAL_ADDRESS")

    monkeypatch.setitem(RULES, "fft", broken)
    finished = bridge("doctor")
    assert finished.status == 1 and "triangular solve" not in finished.out
    assert finished.out.splitlines()[-1] == "cpu is not ready: fix fft"


def test_run_makes_the_devices_and_finds_lapack_in_a_fresh_process(tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    squares = np.float32([[[4]], [[9]]])
    text = jax.jit(lax.linalg.cholesky, in_shardings=split).lower(squares).as_text()
    (tmp_path / "f.mlir").write_text(text)
    np.save(tmp_path / "x.npy", squares)
    done = python("-m", "bridge", "run", tmp_path / "f.mlir", tmp_path / "x.npy", "--json")
    assert json.loads(done.stdout)[0]["data"] == [[[2]], [[3]]]


def test_help_does_not_import_jax():
    done = python("-X", "importtime", "-m", "bridge", "run", "--help")
    assert "--plugin" in done.stdout
    assert " jax" not in done.stderr
