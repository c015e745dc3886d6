"""Faults of JAX that the runtime works around. When one fails here, its workaround can go."""

import gc
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest

from bridge import compat
from bridge.runtime import transfer
from bridge.target import Quirk, Target

HOME = jax.sharding.make_single_device_sharding(jax.devices()[0])


def test_a_freed_tensor_keeps_its_host_memory_until_it_is_released():
    host = transfer.allocate((1 << 16,), np.dtype(np.uint8))
    array, memory = transfer.put(host, HOME).block_until_ready(), weakref.ref(host)
    del host, array
    assert memory() is not None
    compat.release_host_memory()
    assert memory() is None


def test_an_array_that_was_copied_to_the_host_keeps_the_copy():
    # The CPU copies only types that it packs, where an accelerator copies all.
    array = transfer.put(np.zeros(64, jax.numpy.int4), HOME)
    assert not np.shares_memory(transfer.read(array), transfer.read(array))
    assert np.shares_memory(np.asarray(array), np.asarray(array))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_executable_takes_memory_mappings():
    def mappings():
        return Path("/proc/self/maps").read_text().count("r-xp 00000000 00:00 0")

    gc.collect()
    before = mappings()
    kept = [jax.jit(lambda x, n=n: x * n + 1).lower(np.ones(3)).compile() for n in range(2, 7)]
    assert mappings() - before >= len(kept)


def test_an_update_in_bf16_is_widened_where_the_quirk_says():
    x = np.zeros((100, 8), jax.numpy.bfloat16)
    update = jax.jit(lambda x, i: jax.lax.dynamic_update_slice(x, x[:1] + 1, (i, i)))
    widens = "f32[100,8]" in update.lower(x, 1).compile().as_text()
    assert widens == Target.of("cpu", jax.__version_info__).has(Quirk.WIDENS_UPDATES)


def test_jax_has_no_setting_for_the_address_that_gloo_listens_on():
    assert not [name for name in jax.config.values if "gloo" in name and "enable" not in name]
