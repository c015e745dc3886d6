"""Faults of a sidecar that the client owns."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.cross import beam


@pytest.fixture(scope="module")
def owner(ebin, tmp_path_factory):
    # A cache that cannot be made puts a known line in the log, and keeps compiles slow.
    env = {"NX_BRIDGE_CACHE_DIR": os.devnull, "FOLDER": str(tmp_path_factory.mktemp("faults"))}
    with beam.started(ebin, beam.Transport("platform: :cpu", env)) as vm:
        yield vm


@pytest.mark.parametrize("scenario", beam.scenarios("faults.ex"))
def test_fault(owner, scenario):
    if "out of memory" in scenario and sys.platform != "linux":
        pytest.skip("only Linux can limit another process's address space")
    owner.run(scenario)


def running(pid):
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def test_no_sidecar_outlives_a_killed_vm(owner):
    owner.start("Cross.Faults compute_for_ever")
    sidecar = int(owner.expect("sidecar: "))
    assert running(sidecar)
    owner.process.kill()
    deadline = time.monotonic() + 2
    while running(sidecar):
        if time.monotonic() > deadline:
            os.kill(sidecar, signal.SIGKILL)
            pytest.fail("the sidecar still runs")
        time.sleep(0.05)
