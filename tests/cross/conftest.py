import shutil
import subprocess

import pytest

from tests.cross import beam
from tests.cross.transports import TRANSPORTS


@pytest.fixture(scope="session")
def ebin():
    """Compiles the link alone, which fails if it needs Nx or gives a warning."""
    if not shutil.which("mix"):
        pytest.skip("Elixir is not on PATH: run scripts/test, which installs it")
    command = ["mix", "compile", "--warnings-as-errors"]
    subprocess.run(command, cwd=beam.HERE, env=beam.environment(), check=True, timeout=300)
    return beam.HERE / "_build/test/lib/cross/ebin"


@pytest.fixture(scope="module", params=TRANSPORTS, ids=lambda transport: transport.__name__)
def vm(request, ebin, tmp_path_factory):
    """One VM for all of a transport's scenarios."""
    folder = tmp_path_factory.mktemp(request.param.__name__)
    with request.param(folder) as transport, beam.started(ebin, transport) as running:
        yield running
