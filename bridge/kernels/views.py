"""Operands that a kernel finds by an index when it runs, so that nothing is copied."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from bridge.kernels.sources import Source


@dataclass(frozen=True, slots=True, eq=False)
class View:
    """One of `arrays`, or one row of the only one if it is `stacked`. `index` is s32, in range."""

    index: jax.Array
    arrays: tuple[jax.Array, ...]
    stacked: bool
    addresses: jax.Array | None = None
    """Those of the arrays, which a kernel then takes in their place."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape[self.stacked :]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.arrays[0].dtype


Operand = jax.Array | View


def copied(x: Operand) -> jax.Array:
    """As an array, for what is not a kernel."""
    if not isinstance(x, View):
        return x
    chosen: jax.Array = (
        lax.dynamic_index_in_dim(x.arrays[0], x.index, keepdims=False)
        if x.stacked
        else lax.switch(x.index, [lambda each=each: each for each in x.arrays])
    )
    return chosen


def flattened(operands: Sequence[Operand | None]) -> tuple[list[jax.Array], tuple[Source, ...]]:
    """A call's buffers, and the source of each operand."""
    buffers: list[jax.Array] = []
    sources = {id(None): Source(0)}
    for x in operands:
        if x is None or id(x) in sources:
            continue
        first = len(buffers)
        if isinstance(x, View) and x.addresses is not None:
            sources[id(x)] = Source(first, first + 1, 0, x.addresses.dtype.itemsize, listed=True)
            buffers += [x.addresses, x.index]
        elif isinstance(x, View):
            row = x.arrays[0].size // x.arrays[0].shape[0] * x.dtype.itemsize if x.stacked else 0
            sources[id(x)] = Source(first, first + len(x.arrays), int(not x.stacked), row)
            buffers += [*x.arrays, x.index]
        else:
            sources[id(x)] = Source(first)
            buffers.append(x)
    return buffers, tuple(sources[id(x)] for x in operands)
