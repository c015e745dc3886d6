"""Starts JAX on a platform, and turns our layouts into JAX's. One for each process."""

import functools
import logging
import os

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from bridge.errors import BridgeError, Reason
from bridge.graph.sharding import Layout, Mesh
from bridge.lower import Target
from bridge.runtime import callbacks
from bridge.runtime.launcher import Launcher
from bridge.runtime.settings import Settings, cache_dir

log = logging.getLogger(__name__)

_DISK_CACHE_BYTES = 1 << 30

_XLA_FLAGS = (
    # A slow hook keeps the other CPU devices waiting at a collective, and XLA would abort.
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=600",
    "--xla_cpu_collective_call_terminate_timeout_seconds=86400",
)


class Platform:
    """The devices that programs run on. A device's id is its position in `devices`."""

    def __init__(self, name: str, devices: list[jax.Device]) -> None:
        self.name = name
        self.devices = devices
        self.launcher = Launcher()
        self.target = Target(self.mesh, name, host=callbacks.answer)
        self.sharding = functools.lru_cache(4096)(self._sharding)

    def device(self, id_: int) -> jax.Device:
        if not 0 <= id_ < len(self.devices):
            raise BridgeError(
                Reason.BAD_SHARDING,
                f"there is no device {id_}: the {self.name} platform has {len(self.devices)}",
            )
        return self.devices[id_]

    def mesh(self, mesh: Mesh) -> jax.sharding.Mesh:
        devices = np.array([self.device(id_) for id_ in mesh.devices])
        return jax.sharding.Mesh(devices.reshape(mesh.sizes), mesh.names)

    def _sharding(self, layout: Layout) -> jax.sharding.Sharding:
        if isinstance(layout, int):
            return SingleDeviceSharding(self.device(layout))
        spec = PartitionSpec(*(axes or None for axes in layout.spec))
        return NamedSharding(self.mesh(layout.mesh), spec)

    def describe(self) -> list[dict[str, object]]:
        return [
            {"id": id_, "platform": self.name, "kind": device.device_kind}
            for id_, device in enumerate(self.devices)
        ]


def start(settings: Settings) -> Platform:
    """Initialise JAX. A platform that was asked for and is absent is an error."""
    os.environ["XLA_FLAGS"] = " ".join([*_XLA_FLAGS, os.environ.get("XLA_FLAGS", "")])
    if settings.preallocate is not None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(settings.preallocate).lower()
    if settings.memory_fraction is not None:
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(settings.memory_fraction)
    if settings.devices:
        jax.config.update("jax_num_cpu_devices", settings.devices)
    if settings.platform:
        # Host callbacks need the CPU beside an accelerator.
        jax.config.update("jax_platforms", ",".join(dict.fromkeys([settings.platform, "cpu"])))
    _use_disk_cache()
    try:
        devices = jax.devices(settings.platform)
    except (RuntimeError, AssertionError) as error:
        raise BridgeError(
            Reason.PLATFORM,
            f"the {settings.platform or 'default'} platform is not available: install it with "
            f"`mix nx_bridge.install --accelerator {settings.platform or 'cpu'}` on a machine "
            f"that has its driver, or choose another platform ({error})",
        ) from None
    name = settings.platform or {"gpu": "cuda"}.get(devices[0].platform, devices[0].platform)
    return Platform(name, devices)


def _use_disk_cache() -> None:
    folder = cache_dir() / "executables"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Entries are machine code, so nobody else may be able to write them.
        if folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022:
            raise OSError("other users can write to it")
        if not os.access(folder, os.W_OK):
            raise OSError("it is read-only")
    except OSError as error:
        log.warning("not caching executables in %s (%s): set NX_BRIDGE_CACHE_DIR", folder, error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _DISK_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.25)
