"""Compiles kernels into a disk cache, in a process of its own. It takes a folder and names."""

import sys
from pathlib import Path

from bridge.kernels import objects
from bridge.runtime.disk_cache import DiskCache

if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    for name in names:
        objects.machine_code(name, DiskCache(Path(folder)))
