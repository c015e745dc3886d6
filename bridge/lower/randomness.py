"""The bits of `Nx.Random`, each from its own index, so that XLA can fuse them and split them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from bridge.ir import threefry
from bridge.ir.program import Node
from bridge.ir.types import Shape
from bridge.lower.table import Array, Context, rule


@rule("random_bits")
def _random_bits(context: Context, node: Node, *key: Array) -> Array:
    shape = node.type.shape
    # What made the key must not be repeated for each element.
    return bits_of_block(lax.optimization_barrier(key), shape, shape, (0,) * len(shape))


def bits_of_block(key: Sequence[Array], whole: Shape, block: Shape, starts: Sequence[Any]) -> Array:
    """A slice of what `random_bits` gives for the shape `whole`."""
    count, index = np.uint32(math.prod(whole)), lax.full(block, 0, np.uint32)
    for axis, (size, start) in enumerate(zip(whole, starts, strict=True)):
        along = lax.broadcasted_iota(np.uint32, block, axis)
        index = index * np.uint32(size) + along + lax.convert_element_type(start, np.uint32)
    bits: Array = threefry.bits_at(index, count, key, lax.select, odd=bool(count % 2))
    return bits
