"""Installs packages from conda-forge into a folder: conda.py FOLDER SPEC..."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def install_specs(folder: Path, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, folder.resolve(), show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    try:
        asyncio.run(install_specs(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:  # rattler's errors share no other base class
        sys.exit(f"conda-forge: {error}")
    # py-rattler 0.30's threads now and then crash the interpreter as it shuts down.
    os._exit(0)
