"""Keeps packed copies of the weights that a program is called with again and again.

A copy lives as long as its tensor. The kernels add in the same order with it as without it, so a
result never depends on whether there is one.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from bridge.ir.program import Program
from bridge.kernels.products.call import Packing, pack, packing_for
from bridge.runtime import transfer
from bridge.runtime.settings import is_tuned

CALLS_BEFORE_PACKING = 8
"""Packing takes as long as several calls, which weights that keep changing would never repay."""

MOST_BYTES = 512 << 20
"""Of all the copies in the process."""

_MOST_SETS = 64

Call = Callable[..., list[jax.Array]]

_copies: dict[int, dict[Packing, jax.Array]] = {}
"""By the identity of a live array, and then by how a kernel reads it."""

_packing = threading.Lock()


def with_packed_weights(call: Call, program: Program) -> Call:
    """`call`, without the last argument that `passes.packing` may have given its program."""
    ways = tuple(
        (at, packing_for(program.body.params[at].shape, transposed, vectors))
        for at, transposed, vectors in program.packable
    )
    return _Packer(call, ways) if ways else call


@dataclass(slots=True)
class _Packer:
    call: Call
    packable: tuple[tuple[int, Packing], ...]
    _seen: dict[int, int] = field(default_factory=dict)
    """How often it has had each of a few sets of weights, by a hash. It is only a guide."""

    def __call__(self, *args: Any) -> list[jax.Array]:
        given = self._with_copies(args)
        if given is None and self._is_due(args):
            self._pack(args)
        sharding = args[self.packable[0][0]].sharding
        flag = transfer.scalar(bytes([given is not None]), np.dtype(np.uint8), sharding)
        return self.call(*(given or args), flag)

    def _with_copies(self, args: Sequence[Any]) -> list[Any] | None:
        given = list(args)
        try:
            for position, way in self.packable:
                given[position] = _copies[id(args[position])][way]
        except KeyError:
            return None
        return given

    def _is_due(self, args: Sequence[Any]) -> bool:
        key = hash(tuple(id(args[at]) for at, _ in self.packable))
        if len(self._seen) > _MOST_SETS:
            self._seen.clear()
        self._seen[key] = calls = self._seen.get(key, 0) + 1
        return calls % CALLS_BEFORE_PACKING == 0 and is_tuned()

    def _pack(self, args: Sequence[Any]) -> None:
        with _packing:
            wanted = {(id(args[at]), way): args[at] for at, way in self.packable}
            lacking = {key: x for key, x in wanted.items() if key[1] not in _copies.get(key[0], ())}
            arrays = lacking.values()
            size = sum(array.nbytes for array in arrays)
            if held_bytes() + size > MOST_BYTES or not all(map(transfer.is_ready, arrays)):
                return
            for (identity, way), array in lacking.items():
                if identity not in _copies:
                    _copies[identity] = {}
                    weakref.finalize(array, _copies.pop, identity)
                packed = transfer.allocate(array.shape, array.dtype)
                with memoryview(array) as stored:
                    pack(np.asarray(stored), way, packed)
                _copies[identity][way] = transfer.put(packed, array.sharding)


def held_bytes() -> int:
    return sum(copy.nbytes for ways in _copies.copy().values() for copy in ways.values())
