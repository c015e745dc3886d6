import os
import subprocess
import sys
from pathlib import Path


def python(*args, **environment):
    """Runs Python in a process of its own, where JAX has not started."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
