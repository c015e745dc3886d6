"""Kernels are compiled ahead of their use when a model's weights arrive, and for nothing else."""

import threading
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from bridge.kernels import names, objects
from bridge.kernels.products.plan import FORMATS, Kernel, Method
from bridge.runtime import warm_up
from bridge.runtime.disk_cache import DiskCache
from tests.targets import CPU, CUDA

MODEL = [(256, 256), (256, 512), (512, 256)]


@pytest.fixture
def arrive(monkeypatch, tmp_path):
    """Gives the cache, once whatever the tensors started has ended."""
    monkeypatch.setattr(warm_up, "_shapes", set())

    def arrive(shapes, dtype=jnp.bfloat16, target=CPU):
        platform = SimpleNamespace(target=target, files=DiskCache(tmp_path))
        warm_up.anticipate(platform, [jnp.zeros(shape, dtype) for shape in shapes])
        for thread in threading.enumerate():
            if thread.name == "warm_up":
                thread.join()
        return platform.files

    return arrive


def test_a_models_kernels_are_in_the_disk_cache_before_any_program(arrive):
    files = arrive(MODEL)
    product = Kernel(FORMATS["bf16"], False, Method.STREAMED).name
    assert all(objects.cached(name, files) for name in (names.POOL, names.NORMALIZATION, product))


@pytest.mark.parametrize(
    "tensors",
    [
        {"shapes": MODEL[:2] * 3},
        {"shapes": [(8, 8), (8, 16), (16, 8)]},
        {"shapes": MODEL, "dtype": jnp.int32},
        {"shapes": MODEL, "target": CUDA},
    ],
)
def test_other_tensors_start_nothing(arrive, tensors):
    assert not objects.cached(names.POOL, arrive(**tensors))


def test_it_does_no_harm_where_no_process_can_be_started(arrive, monkeypatch):
    monkeypatch.setattr(warm_up.sys, "executable", "/no/such/python")
    assert not objects.cached(names.POOL, arrive(MODEL))
