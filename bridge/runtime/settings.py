"""How a sidecar sets up its devices. Importable before JAX is, which reads the environment once."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bridge.errors import BridgeError, Reason
from bridge.fields import Fields

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

PluginValue = str | int | float | bool | list[int]


@dataclass(frozen=True, slots=True)
class Plugin:
    """A PJRT library, the platform name to give it, and the options for its client."""

    name: str
    path: str
    options: Mapping[str, PluginValue] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name) or self.name in (*PLATFORMS, "gpu"):
            raise BridgeError(
                Reason.PLATFORM,
                f"cannot name a plugin {self.name!r}: use lower-case letters, digits and _, and "
                "not the name of a built-in platform",
            )
        for key, value in self.options.items():
            integers = isinstance(value, list) and all(type(item) is int for item in value)
            if not (integers or isinstance(value, str | int | float)):
                raise BridgeError(
                    Reason.PLATFORM,
                    f"expected the plugin's option {key!r} to be a string, a number, a boolean or "
                    f"a list of integers, got {value!r}",
                )

    @classmethod
    def decode(cls, value: object) -> "Plugin":
        fields = Fields(value, "the plugin", Reason.PLATFORM)
        return cls(
            fields.get("name", str), fields.get("path", str), fields.get("options", dict, {})
        )


@dataclass(frozen=True, slots=True)
class Settings:
    """With neither `platform` nor `devices`, the best platform that works is taken."""

    platform: str | None = None
    devices: int | None = None
    """How many devices the CPU is shown as. With no `platform`, it also asks for the CPU."""
    preallocate: bool | None = None
    memory_fraction: float | None = None
    plugin: Plugin | None = None
    local_devices: tuple[int, ...] = ()
    """Which of this host's GPUs to use. By default, all."""
    python_modules: tuple[str, ...] = ()
    """The modules, by name or by file, whose functions programs may call."""
    default_devices: int | None = None
    """Stands in for `devices` if the platform turns out to be the CPU, without asking for it."""

    def __post_init__(self) -> None:
        if self.platform and self.plugin:
            raise BridgeError(Reason.PLATFORM, "give either a platform or a plugin, not both")
        if self.platform not in (None, *PLATFORMS):
            raise BridgeError(
                Reason.PLATFORM,
                f"unknown platform {self.platform!r}: use one of {', '.join(PLATFORMS)}",
            )

    @property
    def wanted_platform(self) -> str | None:
        return self.platform or ("cpu" if self.devices else None)

    @classmethod
    def decode(cls, fields: Fields) -> "Settings":
        return cls(
            platform=fields.optional("platform", str),
            devices=fields.optional("devices", int),
            preallocate=fields.optional("preallocate", bool),
            memory_fraction=fields.optional("memory_fraction", float),
            plugin=fields.decode("plugin", Plugin.decode) if "plugin" in fields else None,
            python_modules=fields.each("python_modules", str) if "python_modules" in fields else (),
        )


def is_tuned() -> bool:
    """NX_BRIDGE_TUNING=off turns off spin-waiting, `SCHED_BATCH`, packed copies and the like."""
    return os.environ.get("NX_BRIDGE_TUNING", "").lower() not in ("off", "0", "false")


def cache_dir() -> Path:
    if chosen := os.environ.get("NX_BRIDGE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nx_bridge"
