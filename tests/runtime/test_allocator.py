"""Freed memory returns to the system when it is trimmed."""

import platform
import subprocess
import sys
import threading
from dataclasses import replace

import jax
import pytest

from bridge.runtime import allocator
from bridge.runtime.executable import compile_program
from bridge.runtime.platform import Platform
from tests.regions import Body, program, value

FREES_IN_A_THREAD = """
import pathlib, resource, threading
from bridge.runtime import allocator

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

allocator.tune()
before = resident()
worker = threading.Thread(target=lambda: b"x" * (30 << 20))
worker.start()
worker.join()
kept = resident()
allocator.trim()
print((kept - before) >> 20, (resident() - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc's allocator")
def test_trimming_reaches_what_another_thread_freed():
    output = subprocess.check_output([sys.executable, "-c", FREES_IN_A_THREAD])
    kept, left = map(int, output.split())
    assert kept >= 28
    assert left < 8


def test_frees_are_followed_by_a_trim_only_while_tensors_pile_up(monkeypatch):
    trims, settler = [], allocator.Settler()
    monkeypatch.setattr(allocator, "trim", lambda: trims.append(None))
    monkeypatch.setattr(allocator, "_GROWING_SECONDS", 1e-6)

    def trims_after(*levels):
        trims.clear()
        for mib in levels:
            settler.note_free(mib << 20)
        for thread in threading.enumerate():
            if thread.name == "settle":
                thread.join()
        return len(trims)

    assert not trims_after(1, 30)
    assert trims_after(1000)
    assert not trims_after(1000, 0, 1100, 1000)
    assert trims_after(1200)


@pytest.mark.parametrize(
    ("rows", "products", "fields", "trims"),
    [
        (10_240, 3, {}, True),
        (1_024, 3, {}, False),
        (10_240, 1, {}, False),
        (10_240, 3, {"donate": (0,)}, False),
        (10_240, 1, {"memory_limit": 1 << 32}, True),
    ],
)
def test_large_results_are_trimmed_under_a_limit_or_beside_as_many_temporaries(
    rows, products, fields, trims
):
    body = Body(x := value((rows, rows)), w := value((rows, rows)))
    for _ in range(products):
        x = body.op("dot", x, w, contract=[[1], [0]], batch=[[], []])
    whole = replace(program(body.graph(x)), **fields)
    assert compile_program(Platform("cpu", jax.devices()), whole).trims == trims
