"""The requests that compile, run, export and inspect programs, against a real sidecar."""

import contextlib
import gzip
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from bridge.errors import BridgeError
from tests import programs

X = np.array([3, 4], np.int32)
ON_MESH = {"mesh": programs.MESH, "input_specs": [[["a"]], [["a"]]]}


@pytest.mark.parametrize("fields", [{}, ON_MESH])
def test_calls_chain_without_a_wait_wherever_their_arguments_live(client, fields):
    add, x = client.compile(programs.add(2, **fields)), client.put(X, 2)
    total = x
    for _ in range(100):
        (total,) = client.run(add, total, x)
    np.testing.assert_array_equal(client.read(total), 101 * X)


def test_a_compile_says_how_results_are_laid_out(client):
    (out,) = client.reserve(None)
    reply, _ = client.call("compile", [programs.add(2, **ON_MESH)], out=out.id)
    assert reply["output_specs"] == [[["a"]]]


def test_an_argument_can_travel_in_the_call(client):
    add, x = client.compile(programs.add(2)), client.put(X)
    (out,) = client.reserve(x.type)
    fields = {"executable": add.id, "inputs": [x.id, 0], "prepare": [1], "out": out.id}
    client.cast("run", [(10 * X).tobytes()], **fields)
    np.testing.assert_array_equal(client.read(out), 11 * X)


@pytest.mark.parametrize("twice", [False, True])
def test_a_donated_argument_is_gone(client, twice):
    x = client.put(X)
    (total,) = client.run(
        client.compile(programs.add(2, donate=[0])), x, x if twice else client.put(X)
    )
    np.testing.assert_array_equal(client.read(total), 2 * X)
    with pytest.raises(BridgeError, match="does not exist"):
        client.read(x)


def test_a_freed_executable_poisons_its_results(client):
    add, x = client.compile(programs.add(2)), client.put(X)
    client.free(add)
    with pytest.raises(BridgeError, match=f"executable {add.id} does not exist"):
        client.read(*client.run(add, x, x))


def test_the_client_refuses_arguments_that_do_not_fit(client):
    with pytest.raises(BridgeError, match=r"expected \(s32\[2\], s32\[2\]\), got \(s32\[2\]\)"):
        client.run(client.compile(programs.add(2)), client.put(X))


def test_a_hook_can_make_requests(client):
    add, ask = client.compile(programs.add(2)), client.compile(programs.ask())

    def double(name, array):
        x = client.put(array)
        return [client.read(*client.run(add, x, x))]

    np.testing.assert_array_equal(client.read(*client.run(ask, client.put(X), hook=double)), 3 * X)


def test_a_failed_hook_fails_only_its_call(client):
    ask, x = client.compile(programs.ask()), client.put(X)
    with pytest.raises(ZeroDivisionError):
        client.run(ask, x, hook=lambda name, array: 1 / 0)
    (result,) = client.run(ask, x, hook=lambda name, array: [array])
    np.testing.assert_array_equal(client.read(result), 2 * X)


def test_hooks_are_refused_on_the_main_channel(client):
    with pytest.raises(BridgeError, match="side channel"):
        client.read(*client.run(client.compile(programs.ask()), client.put(X)))


def test_an_export_has_the_programs_signature(client):
    _, text = client.call("export", [programs.add(2)], format="stablehlo")
    assert b"stablehlo.add" in text
    signature, _ = client.call("signature", [text])
    assert (signature["inputs"], signature["outputs"]) == ([["s32", [2]]] * 2, [["s32", [2]]])


def test_explain_gives_each_devices_bytes(client):
    explanation, _ = client.call("explain", [programs.add(6, **ON_MESH)])
    assert [argument["bytes"] for argument in explanation["arguments"]] == [3 * 4, 3 * 4]


def test_a_profile_records_until_its_callback_is_answered(client):
    add, x = client.compile(programs.add(2, name="profiled")), client.put(X)
    with client.aside():
        client.call("profile")
        client.read(*client.run(add, x, x))
        _, trace = client.call("resume")
    assert "profiled" in str(json.loads(gzip.decompress(trace))["traceEvents"])


@pytest.mark.skipif(
    sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER,
    reason="needs Linux's default scheduling policy",
)
def test_the_kernels_threads_do_not_displace_the_thread_that_serves_calls(client):
    client.compile(programs.add(2))
    pid = client.stats()["os_pid"]
    pool = []
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        # A compile's own threads may be ending.
        with contextlib.suppress(OSError):
            pool += [int(name.parent.name)] if "XLAEigen" in name.read_text() else []
    assert {os.sched_getscheduler(thread) for thread in pool} == {os.SCHED_BATCH}
    assert os.sched_getscheduler(pid) == os.SCHED_OTHER
