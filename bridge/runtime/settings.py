"""How a sidecar sets up its devices. Importable before JAX is, which reads the environment once."""

import os
from dataclasses import dataclass
from pathlib import Path

from bridge.fields import Fields

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclass(frozen=True, slots=True)
class Settings:
    """`platform` None takes the best one that works. `devices` counts CPU devices."""

    platform: str | None = None
    devices: int | None = None
    preallocate: bool | None = None
    memory_fraction: float | None = None

    @classmethod
    def decode(cls, fields: Fields) -> "Settings":
        return cls(
            platform=fields.optional("platform", str),
            devices=fields.optional("devices", int),
            preallocate=fields.optional("preallocate", bool),
            memory_fraction=fields.optional("memory_fraction", float),
        )


def cache_dir() -> Path:
    if chosen := os.environ.get("NX_BRIDGE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nx_bridge"
