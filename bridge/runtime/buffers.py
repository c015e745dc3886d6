"""What one client holds, by the ids that it picked."""

import math
from collections.abc import Iterable, Sequence

import jax

from bridge.errors import BridgeError, Reason
from bridge.runtime.executable import Executable

_HOLDS = "This client holds"


class Buffers:
    """An id names a tensor, an executable, or the failure of the request that was to make one."""

    def __init__(self) -> None:
        self.arrays: dict[int, jax.Array] = {}
        self.executables: dict[int, Executable] = {}
        self.failures: dict[int, BridgeError] = {}
        self.moved: dict[int, jax.Array] = {}
        """A tensor's copy in the layout that a call last needed, so it is moved only once."""
        self.wanted: set[int] = set()
        """Ids that a side channel is making. A free takes its id out, even before it exists."""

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

    def free(self, ids: Sequence[int]) -> None:
        """Ids that name nothing are ignored."""
        if self.wanted:
            self.wanted.difference_update(ids)
        pop = self.arrays.pop
        for id_ in [id_ for id_ in ids if pop(id_, None) is None]:
            self.executables.pop(id_, None)
            self.failures.pop(id_, None)
        for id_ in self.moved.keys() & ids if self.moved else ():
            self.moved.pop(id_, None)

    def clear(self) -> None:
        for table in (self.arrays, self.executables, self.failures, self.moved, self.wanted):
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
