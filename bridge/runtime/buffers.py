"""What one client holds, by the ids that it picked."""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator, Sequence

import jax

from bridge.errors import BridgeError, Reason
from bridge.runtime.executable import Executable

_HOLDS = "This client holds"

EARLY_FREES = 16_384
"""How many frees of unknown ids are remembered, at least. Most are of donated tensors."""


class Buffers:
    """An id names a tensor, an executable, or the failure of the request that was to make one."""

    def __init__(self) -> None:
        self.arrays: dict[int, jax.Array] = {}
        self.executables: dict[int, Executable] = {}
        self.failures: dict[int, BridgeError] = {}
        self.moved: dict[int, jax.Array] = {}
        """A tensor's copy in the layout that a call last needed, so it is moved only once."""
        self._lock = threading.RLock()
        self._wanted: set[int] = set()
        self._early: set[int] = set()
        self._earlier: set[int] = set()

    def array(self, id_: int) -> jax.Array:
        try:
            return self.arrays[id_]
        except KeyError:
            raise self._missing(id_, "tensor") from None

    def executable(self, id_: int) -> Executable:
        try:
            return self.executables[id_]
        except KeyError:
            raise self._missing(id_, "executable") from None

    def store(self, first: int, arrays: Iterable[jax.Array]) -> None:
        self.arrays.update(enumerate(arrays, first))

    @contextlib.contextmanager
    def making(self, ids: range) -> Iterator[None]:
        """Surrounds a request that is not ordered with frees.

        If its caller dies, the frees of `ids` may arrive while it runs, or even before it does.
        """
        with self._lock:
            self._wanted.update(i for i in ids if i not in self._early and i not in self._earlier)
        try:
            yield
        finally:
            with self._lock:
                self.free([id_ for id_ in ids if id_ not in self._wanted])
                self._wanted.difference_update(ids)

    def free(self, ids: Sequence[int]) -> None:
        """An id that names nothing is no error."""
        with self._lock:
            if self._wanted:
                self._wanted.difference_update(ids)
            pop = self.arrays.pop
            others = [id_ for id_ in ids if pop(id_, None) is None]
            for table in (self.executables, self.failures):
                for id_ in table.keys() & others:
                    table.pop(id_, None)
            for id_ in self.moved.keys() & ids if self.moved else ():
                self.moved.pop(id_, None)
            if len(self._early) >= EARLY_FREES:
                self._early, self._earlier = set(), self._early
            self._early.update(others)

    def clear(self) -> None:
        for table in (self.arrays, self.executables, self.failures, self.moved, self._wanted):
            table.clear()

    def device_bytes(self) -> int:
        """The memory that the tensors take, over all devices."""
        return sum(
            math.prod(array.sharding.shard_shape(array.shape))
            * array.dtype.itemsize
            * len(array.sharding.device_set)
            for array in [*self.arrays.values(), *self.moved.values()]
        )

    def explain(self, error: BridgeError) -> BridgeError:
        """Add what is held to an error of memory, unless it is passing on an earlier one."""
        if _HOLDS in error.message:
            return error
        return BridgeError(
            error.reason,
            f"{error.message.rstrip('.')}. {_HOLDS} {len(self.arrays)} tensors of "
            f"{self.device_bytes() / 2**20:.1f} MiB in all: deallocate or donate what is no longer "
            "needed, shard over more devices, or use smaller tensors",
        )

    def _missing(self, id_: int, what: str) -> BridgeError:
        if failure := self.failures.get(id_):
            return BridgeError.of(failure)
        return BridgeError(
            Reason.UNKNOWN_HANDLE,
            f"{what} {id_} does not exist: it was deallocated, donated or garbage collected",
        )
