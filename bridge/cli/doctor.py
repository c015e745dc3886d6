"""`bridge doctor`."""

import dataclasses
import json
import sys
from importlib import metadata
from platform import python_version
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.text import Text

import bridge
from bridge.cli import options

if TYPE_CHECKING:
    from bridge.doctor.trial import Outcome
    from bridge.runtime.platform import Platform

_CPU_DEVICES = 4
_COLOURS = {"ok": "green", "absent": "yellow", "failed": "red", "wrong": "red"}


def doctor(
    platform: options.PlatformOption = None,
    devices: options.DevicesOption = None,
    plugin: options.PluginOption = None,
    plugin_option: options.PluginOptionsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Run each family of ops and each collective on the devices, and check the answers.

    Exits with 0 if every required check passes, and none gives a wrong answer or breaks a device.
    """
    from bridge.doctor.trial import try_everything
    from bridge.runtime.startup import start

    settings = options.settings(platform, devices, plugin, plugin_option)
    started = start(dataclasses.replace(settings, default_devices=_CPU_DEVICES))
    console = Console(markup=False, highlight=False, soft_wrap=True, quiet=as_json)
    versions = _versions(started)
    console.print(", ".join(f"{name} {version}" for name, version in versions.items()))
    kinds = ", ".join(dict.fromkeys(device.device_kind for device in started.devices))
    console.print(f"{started.name}: {len(started.devices)} devices ({kinds})\n")
    console.print(f"{'check':<24}{'need':<10}result", style="bold")
    outcomes = []
    # Each row is shown at once, so that a plugin that crashes shows how far it came.
    for outcome in try_everything(started):
        console.print(_row(outcome))
        outcomes.append(outcome)
    broken = [outcome.name for outcome in outcomes if outcome.is_fatal]
    verdict = f"is not ready: fix {', '.join(broken)}" if broken else "is ready"
    console.print(f"\n{started.name} {verdict}")
    if as_json:
        checks = list(map(dataclasses.asdict, outcomes))
        report = {"ok": not broken, "versions": versions, "devices": started.describe()}
        json.dump(report | {"checks": checks}, sys.stdout)
        print()
    raise typer.Exit(1 if broken else 0)


def _versions(platform: "Platform") -> dict[str, str]:
    from jax.extend.mlir.dialects import stablehlo

    return {
        "nx-bridge": bridge.__version__,
        "python": python_version(),
        **{name: metadata.version(name) for name in ("jax", "jaxlib")},
        "stablehlo": stablehlo.get_current_version(),
        "pjrt": " ".join(platform.devices[0].client.platform_version.split()),
    }


def _row(outcome: "Outcome") -> Text:
    need = "required" if outcome.required else "optional"
    status = (outcome.status, _COLOURS[outcome.status])
    detail = f": {outcome.detail.splitlines()[0]}" if outcome.detail else ""
    return Text.assemble(f"{outcome.name:<24}{need:<10}", status, detail)
