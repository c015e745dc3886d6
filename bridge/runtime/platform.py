"""The devices of a started platform, and our layouts on them as JAX's."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

from bridge.errors import BridgeError, Reason
from bridge.ir.sharding import Layout, Mesh
from bridge.ir.types import TensorType
from bridge.lower import Destination
from bridge.runtime import callbacks, device_faults
from bridge.runtime.compile_cache import CompileCache
from bridge.runtime.disk_cache import DiskCache
from bridge.runtime.launcher import Launcher
from bridge.runtime.plugin import Abilities, holds, probe
from bridge.runtime.settings import PLATFORMS
from bridge.target import Quirk, Target


class Platform:
    """The devices that programs run on. A device's id is its position in `devices`."""

    def __init__(self, name: str, devices: list[jax.Device], quirks: Iterable[Quirk] = ()) -> None:
        """`quirks` are assumed besides those that the platform is known to have."""
        self.name = name
        self.devices = devices
        self.disk_cache: CompileCache | None = None
        self.files: DiskCache | None = None
        """Where executables and kernels are kept."""
        self.awaits_kernels = False
        """Whether XLA's pipeline waits for kernels that are compiled in the background."""
        self.give_up: Callable[[str], None] = device_faults.end_process
        """Called with the reason when the devices can serve this process no more."""
        local = next(d for d in devices if d.process_index == d.client.process_index())
        self.abilities = Abilities() if name in PLATFORMS else probe(local)
        known = Target.of(
            # JAX lowers for the platform that a plugin says it is, whatever we call it.
            name if name in PLATFORMS else local.platform,
            jax.__version_info__,
            portable=not self.abilities.linear_algebra,
            foreign=name not in PLATFORMS,
        )
        self.target = replace(known, quirks=known.quirks.union(quirks))
        self.launcher = Launcher(self.target)
        host = callbacks.answer if self.abilities.callbacks else None
        self.destination = Destination(self.target, self.mesh, host)
        self._holds = functools.cache(functools.partial(holds, local))
        self.sharding = functools.lru_cache(4096)(self._sharding)

    def device(self, id_: int) -> jax.Device:
        if not 0 <= id_ < len(self.devices):
            raise BridgeError(
                Reason.BAD_SHARDING,
                f"there is no device {id_}: the {self.name} platform has {len(self.devices)}",
            )
        return self.devices[id_]

    def require(self, type_: TensorType, what: str) -> None:
        """Refuse a type that the devices lack. Each is tried once, when it is first used."""
        doubtful = self.target.foreign or self.target.has(Quirk.MISSING_TYPES)
        if doubtful and not self._holds(type_.dtype.storage):
            raise BridgeError(
                Reason.UNSUPPORTED,
                f"{what} is {type_}, and {self.name} devices have no {type_.dtype.name}: "
                "convert it with Nx.as_type/2 on another backend first",
            )

    def mesh(self, mesh: Mesh) -> jax.sharding.Mesh:
        devices = np.array([self.device(id_) for id_ in mesh.devices])
        return jax.sharding.Mesh(devices.reshape(mesh.sizes), mesh.names)

    def devices_of(self, home: Mesh | int) -> tuple[jax.Device, ...]:
        """The devices of a mesh in its order, or the one that a device id means on this host."""
        if isinstance(home, int):
            return tuple(self.sharding(home).device_set)
        return tuple(map(self.device, home.devices))

    def arrange(self, sizes: tuple[int, ...]) -> list[int]:
        """The first devices' ids, in an order that makes a mesh's neighbours physical ones."""
        count = math.prod(sizes)
        self.device(count - 1)
        try:
            arranged = mesh_utils.create_device_mesh(
                sizes, self.devices[:count], allow_split_physical_axes=True
            )
        except (AssertionError, NotImplementedError, ValueError):
            # They are no box of the torus, or are in several slices. Any order gives right results.
            return list(range(count))
        ids = {device: id_ for id_, device in enumerate(self.devices)}
        return [ids[device] for device in arranged.flat]

    def _sharding(self, layout: Layout) -> jax.sharding.Sharding:
        if isinstance(layout, int):
            # In a group, each host keeps its own copy of a tensor that is on one device.
            self.device(layout)
            local = [d for d in self.devices if d.process_index == d.client.process_index()]
            alone: jax.sharding.Sharding = make_single_device_sharding(local[layout % len(local)])
            return alone
        spec = PartitionSpec(*(axes or None for axes in layout.spec))
        return NamedSharding(self.mesh(layout.mesh), spec)

    def describe(self) -> list[dict[str, object]]:
        return [
            {"id": id_, "platform": self.name, "kind": device.device_kind}
            for id_, device in enumerate(self.devices)
        ]
