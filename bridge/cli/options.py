"""The options that several commands share."""

import json
from typing import Annotated

import typer

from bridge.runtime.settings import PLATFORMS, Plugin, PluginValue, Settings

_PANEL = "Devices"

PlatformOption = Annotated[
    str | None,
    typer.Option(
        "--platform",
        help=f"One of {', '.join(PLATFORMS)}. By default, the best that works.",
        rich_help_panel=_PANEL,
    ),
]
DevicesOption = Annotated[
    int | None,
    typer.Option(
        "--devices",
        min=1,
        envvar="NX_BRIDGE_DEVICES",
        help="How many devices the CPU is shown as.",
        rich_help_panel=_PANEL,
    ),
]
PluginOption = Annotated[
    str | None,
    typer.Option(
        "--plugin", metavar="NAME=PATH", help="A PJRT library to run on.", rich_help_panel=_PANEL
    ),
]
PluginOptionsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin-option",
        metavar="KEY=VALUE",
        help="An option for the plugin's client; repeat it for more. "
        "VALUE is read as JSON if it is JSON, and otherwise as a string.",
        rich_help_panel=_PANEL,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def settings(
    platform: str | None, devices: int | None, plugin: str | None, plugin_options: list[str] | None
) -> Settings:
    """What the four options above ask for."""
    if plugin is None:
        if plugin_options:
            raise typer.BadParameter("it needs --plugin", param_hint="--plugin-option")
        return Settings(platform=platform, devices=devices)
    pairs = (_pair(option, "--plugin-option", "KEY=VALUE") for option in plugin_options or ())
    name, path = _pair(plugin, "--plugin", "NAME=PATH")
    chosen = Plugin(name, path, {key: _value(text) for key, text in pairs})
    return Settings(platform=platform, devices=devices, plugin=chosen)


def _pair(text: str, option: str, form: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise typer.BadParameter(f"expected {form}, got {text!r}", param_hint=option)
    return key, value


def _value(text: str) -> PluginValue:
    try:
        value: PluginValue = json.loads(text)
    except ValueError:
        return text
    return value
