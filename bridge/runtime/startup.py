"""Starts JAX on the platform that the settings ask for. A process does this once."""

import logging
import os

import jax

from bridge.errors import BridgeError, Reason
from bridge.kernels import library
from bridge.lower import python_calls
from bridge.runtime import allocator, plugin
from bridge.runtime.compile_cache import CompileCache
from bridge.runtime.cpu import flags, passes, threads
from bridge.runtime.disk_cache import DiskCache
from bridge.runtime.platform import Platform
from bridge.runtime.settings import Settings, cache_dir, is_tuned
from bridge.target import Quirk

log = logging.getLogger(__name__)

_GPUS = ("cuda", "rocm")


def start(settings: Settings) -> Platform:
    """Initialise JAX. A platform that was asked for and is absent is an error."""
    platform = _start_platform(settings)
    # A module may use JAX as it is imported, so it comes last.
    python_calls.allow(settings.python_modules)
    return platform


def _start_platform(settings: Settings) -> Platform:
    allocator.tune()
    _configure_gpus(settings)
    # These come first on every platform: the default one may fall back to the CPU, and a plugin may
    # be XLA's CPU back end.
    flags.apply()
    if settings.plugin:
        # It gets no disk cache, whose keys would not tell one build of the library from the next.
        return Platform(settings.plugin.name, plugin.load(settings.plugin), _assumed_quirks())
    if count := settings.devices or settings.default_devices:
        jax.config.update("jax_num_cpu_devices", count)
    threads.reserve_one_for_hooks()
    wanted = settings.wanted_platform
    # A GPU's id follows the network's topology, and JAX's order follows the hosts' numbers.
    devices = sorted(_devices_of(wanted), key=lambda device: device.id)
    platform = Platform(wanted or _name(devices[0]), devices, _assumed_quirks())
    passes.register(platform.target, len(devices))
    platform.awaits_kernels = True
    if settings.local_devices and platform.name not in _GPUS:
        raise BridgeError(
            Reason.PLATFORM,
            f"--local-devices chooses among GPUs, and the platform is {platform.name}: use "
            "--devices on the CPU, or TPU_VISIBLE_CHIPS on a TPU",
        )
    # JAX's own, which a user's variable may turn on, does not know of our passes.
    jax.config.update("jax_enable_compilation_cache", False)
    platform.files = files = DiskCache.open(cache_dir() / "executables.2")
    if files:
        platform.disk_cache = CompileCache(files, platform.target, devices)
    library.configure(files, spin=is_tuned())
    return platform


def _assumed_quirks() -> list[Quirk]:
    """NX_BRIDGE_QUIRKS turns on workarounds by name: for a plugin, or to try them on the CPU."""
    try:
        names = os.environ.get("NX_BRIDGE_QUIRKS", "").replace(",", " ").split()
        return [Quirk[name.upper()] for name in names]
    except KeyError as unknown:
        raise BridgeError(
            Reason.PLATFORM,
            f"NX_BRIDGE_QUIRKS names {unknown}: use any of {', '.join(Quirk.__members__)}",
        ) from None


def _configure_gpus(settings: Settings) -> None:
    for gpu in _GPUS if settings.local_devices else ():
        jax.config.update(f"jax_{gpu}_visible_devices", ",".join(map(str, settings.local_devices)))
    if settings.preallocate is not None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(settings.preallocate).lower()
    if settings.memory_fraction is not None:
        # JAX refuses to start a GPU when this variable is set under both its names.
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(settings.memory_fraction)


def _devices_of(platform: str | None) -> list[jax.Device]:
    try:
        if platform is None:
            return _best_devices()
        # Host callbacks need the CPU beside an accelerator.
        jax.config.update("jax_platforms", ",".join(dict.fromkeys([platform, "cpu"])))
        return jax.devices(platform)
    except (RuntimeError, AssertionError) as error:
        raise BridgeError(
            Reason.PLATFORM,
            f"the {platform or 'default'} platform is not available: install it with "
            f"`mix nx_bridge.install --accelerator {platform or 'cpu'}` on a machine "
            f"that has its driver, or choose another platform ({error})",
        ) from None


def _best_devices() -> list[jax.Device]:
    """An accelerator's if one is installed and starts, and otherwise the CPU's."""
    try:
        return jax.devices()
    except RuntimeError as error:
        if os.environ.get("JAX_PLATFORMS"):
            raise
        log.warning("running on the CPU, because an accelerator did not start: %s", error)
        jax.config.update("jax_platforms", "cpu")
        return jax.devices("cpu")


def _name(device: jax.Device) -> str:
    """JAX calls both NVIDIA's and AMD's platforms "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version else "cuda"
