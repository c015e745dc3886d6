"""The environment builder, run as Elixir runs it, with real installers and a tiny package."""

import os
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from bridge import install

TOOLS = Path(sys.executable).parent


class Machine:
    """A sidecar source that depends on one local wheel, and an empty cache."""

    def __init__(self, root):
        self.root = root
        self.folder = root / "cache é/python/cpu"
        self.script = root / "source é/bridge/install.py"
        self.script.parent.mkdir(parents=True)
        shutil.copy(install.__file__, self.script)
        self.depend_on("tiny>=1.0")
        for name in ("bin", "wheels"):
            (root / name).mkdir()
        with zipfile.ZipFile(root / "wheels/tiny-1.2-py3-none-any.whl", "w") as wheel:
            wheel.writestr("tiny.py", "print('tiny')")
            info = "tiny-1.2.dist-info"
            wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.2\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
        self.env = {"PATH": str(root / "bin"), "HOME": str(root), "UV_NO_CONFIG": "1"}
        self.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
        self.env |= {f"{tool}_FIND_LINKS": str(root / "wheels") for tool in ("PIP", "UV")}

    def depend_on(self, requirement):
        text = f'[project]\ndependencies = ["{requirement}"]\noptional-dependencies = {{}}\n'
        (self.script.parents[1] / "pyproject.toml").write_text(text)

    def with_uv(self, script=f'exec "{TOOLS}/uv" "$@"'):
        uv = self.root / "bin/uv"
        uv.write_text(f"#!/bin/sh\n{script}\n")
        uv.chmod(0o755)
        return self

    def start(self):
        return subprocess.Popen(
            [sys.executable, "-P", self.script, "build", self.folder],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def build(self):
        return finish(self.start())

    def python(self, *arguments):
        command = [self.folder / "bin/python", "-P", *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def finish(process):
    with process:
        lines = process.stdout.read().splitlines()
        assert process.wait() == (1 if lines and lines[-1].startswith("error") else 0)
    return lines


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_builds_with_venv_and_pip_where_there_is_no_uv(machine):
    assert "Installing collected packages: tiny" in machine.build()
    assert machine.python("-c", "import tiny") == "tiny"


def test_two_builds_at_once_install_once(machine):
    machine.with_uv()
    lines = [line for process in [machine.start(), machine.start()] for line in finish(process)]
    assert sum(line.startswith("installing JAX") for line in lines) == 1
    assert machine.python("-c", "import tiny") == "tiny"


def test_an_install_ends_with_its_caller_and_the_next_starts_afresh(machine):
    leftover = machine.folder / "leftover"
    machine.with_uv(f'PATH=/bin:/usr/bin; mkdir -p "{leftover}"; sleep 60')
    with machine.start() as process:
        while not leftover.exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.stdin.close()
        process.wait(10)
    assert not (machine.folder / "ready").exists()

    started = time.monotonic()
    assert machine.with_uv().build()[-1] == "the Python environment is ready"
    assert time.monotonic() - started < 50, "the first installer kept the lock"
    assert not leftover.exists()


def test_rebuilds_once_the_base_interpreter_is_gone(machine):
    machine.with_uv().build()
    (machine.folder / "bin/python").unlink()
    machine.build()
    assert machine.python("-c", "import tiny") == "tiny"


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_no_network_is_named_and_leaves_nothing(machine, installer):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{closed.getsockname()[1]}"
        machine.env = {k: v for k, v in machine.env.items() if "CONFIG" in k or "_" not in k}
        machine.env |= {"PIP_INDEX_URL": index, "UV_DEFAULT_INDEX": index, "UV_HTTP_RETRIES": "0"}
        last = (machine.with_uv() if installer == "uv" else machine).build()[-1]
    assert last.startswith("error: cannot download JAX") and "mix nx_bridge.install" in last
    assert not machine.folder.exists()


@pytest.mark.parametrize(
    ("output", "cause", "fix"),
    [
        ("No space left on device (os error 28)", "the disk filled up", "NX_BRIDGE_CACHE_DIR"),
        ("because ensurepip is not available", sys.executable, "python3-venv"),
        ("no wheel for this platform", "cannot install JAX", "no wheel for this platform"),
    ],
)
def test_an_installers_failure_becomes_one_message(machine, output, cause, fix):
    last = machine.with_uv(f"echo '{output}' >&2; exit 2").build()[-1]
    assert last.startswith(f"error: {cause}") and fix in last


def test_a_cache_that_cannot_be_written_is_named(machine):
    machine.folder.parents[1].write_text("a file, so that even root cannot write below it")
    (last,) = machine.build()
    assert last.startswith("error: cannot write to") and "NX_BRIDGE_CACHE_DIR" in last


@pytest.mark.parametrize(
    ("requirement", "met"),
    [("pytest>=2.10", True), ("pytest", True), ("pytest>=1000.1", False), ("tiny", False)],
)
def test_check_names_what_an_interpreter_lacks(machine, requirement, met):
    machine.depend_on(requirement)
    command = [sys.executable, "-P", machine.script, "check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode == 0) == met
    assert (requirement in result.stdout) != met
