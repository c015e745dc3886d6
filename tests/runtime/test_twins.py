"""Equal large tensors share the host's memory, and nothing that is done to one shows in another."""

import jax
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding

from bridge.runtime import transfer, twins

COUNT = twins.LEAST_BYTES // 4


def upload(values):
    array = transfer.allocate(values.shape, values.dtype)
    array[...] = values
    return transfer.put(array, make_single_device_sharding(jax.devices()[0]))


def test_equal_tensors_are_kept_once():
    first, second = (upload(np.arange(COUNT, dtype=np.float32)) for _ in range(2))
    assert first.unsafe_buffer_pointer() == second.unsafe_buffer_pointer()


@pytest.mark.parametrize("position", [1, COUNT // 2 + 1, COUNT - 1])
def test_one_bit_keeps_tensors_apart(position):
    zeros, other = np.zeros((2, COUNT), np.float32)
    other[position] = -0.0
    first, second = upload(zeros), upload(other)
    assert np.asarray(first).tobytes() == zeros.tobytes()
    assert np.asarray(second).tobytes() == other.tobytes()


def test_the_same_bytes_keep_their_own_type_and_shape():
    arrays = np.zeros(COUNT, np.float32), np.zeros(COUNT, np.int32), np.zeros((2, COUNT // 2), "f4")
    uploaded = [upload(array) for array in arrays]
    assert [(x.shape, x.dtype) for x in uploaded] == [(x.shape, x.dtype) for x in arrays]


def test_updating_one_in_place_spares_the_others():
    values = np.arange(COUNT, dtype=np.float32)
    first, second, third = (upload(values) for _ in range(3))
    changed = jax.jit(lambda x, y: (x + 1, y.at[0].set(7)), donate_argnums=(0, 1))(first, second)
    np.testing.assert_array_equal(changed[0], values + 1)
    np.testing.assert_array_equal(changed[1], [7, *values[1:]])
    np.testing.assert_array_equal(third, values)
    np.testing.assert_array_equal(upload(values), values)
