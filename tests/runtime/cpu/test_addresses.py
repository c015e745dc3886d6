"""A table of addresses compiles only if it lists arguments that outlive the call."""

import jax
import jax.numpy as jnp
import pytest

from bridge.kernels import library
from bridge.runtime.cpu.addresses import check_tables
from tests.runtime.cpu.passes import applying


@pytest.fixture(autouse=True)
def checked():
    with applying(check_tables):
        yield


def test_it_holds_each_arguments_address():
    arrays = jnp.ones((64, 64)), jnp.zeros(3, jnp.bfloat16), jnp.arange(5)
    table = jax.jit(library.addresses)(*arrays)
    assert table.tolist() == [x.unsafe_buffer_pointer() for x in arrays]


@pytest.mark.parametrize(
    ("function", "donated"),
    [
        (lambda x, y: library.addresses(x, y + 1), ()),
        (lambda x, y: (library.addresses(x, y), x + 1), (1,)),
        (lambda x, y: (library.addresses(x, y), (x + 1).reshape(2, 4)), (1,)),
        (lambda x, y: jax.lax.map(lambda row: library.addresses(row, y), x), ()),
    ],
    ids=["temporary", "donated", "donated to another shape", "in a loop"],
)
def test_anything_else_is_refused(function, donated):
    with pytest.raises(Exception, match="XLA may move the weights"):
        jax.jit(function, donate_argnums=donated)(jnp.ones(8), jnp.ones(8))
