"""`bridge run`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from bridge.cli import files, options


def run(
    file: files.FileArgument,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(help="The arguments, in order: .npy, .npz or safetensors files."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .npy, .npz or .safetensors file. By default, print them."
        ),
    ] = None,
    platform: options.PlatformOption = None,
    devices: options.DevicesOption = None,
    plugin: options.PluginOption = None,
    plugin_option: options.PluginOptionsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Run a program or a StableHLO module on whole tensors, and give its results."""
    from bridge.cli import tensors
    from bridge.runtime.once import run_once

    settings = options.settings(platform, devices, plugin, plugin_option)
    program = files.read(file)
    types = [value.type for value in program.body.results]
    if output:
        tensors.check_output(output, types)
    arguments = tensors.read_arguments(program, inputs or [])
    results = run_once(files.start_for(program, settings), program, arguments)
    if output:
        files.write(output, tensors.encode_results(output.suffix, results))
    pairs = list(zip(types, results, strict=True))
    if as_json:
        listed = [
            {"type": type_.dtype.name, "shape": type_.shape}
            | ({} if output else {"data": tensors.as_json(result)})
            for type_, result in pairs
        ]
        print(json.dumps(listed))
    elif not output:
        for index, (type_, result) in enumerate(pairs):
            print(f"result{index}: {type_}\n{result}")
