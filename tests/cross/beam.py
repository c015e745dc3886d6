"""An Erlang VM that runs the real Elixir link, and the scenarios in lib/ that it can run."""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Transport:
    """`config` is the client's, as Elixir source. `env` is added to the VM's environment."""

    config: str
    env: dict[str, str] = field(default_factory=dict)


def environment():
    """Without Nx, and with the sidecar on the Python that runs the tests."""
    inherited = {key: value for key, value in os.environ.items() if key != "ERL_LIBS"}
    inherited.pop("MIX_BUILD_PATH", None)
    return inherited | {"NX_BRIDGE_PYTHON": sys.executable, "MIX_ENV": "test"}


def scenarios(file):
    """The scenarios in a file of lib/scenarios/, as pytest parameters."""
    source = (HERE / "lib/scenarios" / file).read_text()
    module = re.search(r"defmodule (\S+)", source)[1]
    names = re.findall(r'^  scenario "(.+)" do$', source, re.MULTILINE)
    assert len(names) == source.count("\n  scenario ")
    return [pytest.param(f"{module} {name}", id=name) for name in names]


class VM:
    def __init__(self, process):
        self.process = process

    def start(self, scenario):
        print(scenario, file=self.process.stdin, flush=True)

    def expect(self, prefix):
        """The rest of the next line with this prefix. Other lines go to the test's report."""
        for line in self.process.stdout:
            if line.startswith(prefix):
                return line.removeprefix(prefix).strip()
            print(line, end="")
        pytest.fail("the VM ended")

    def run(self, scenario):
        self.start(scenario)
        if self.expect("scenario: ") != "passed":
            pytest.fail(f"{scenario}: see the captured output", pytrace=False)


@contextlib.contextmanager
def started(ebin, transport):
    with subprocess.Popen(
        ["elixir", "-pa", ebin, "-e", f"Cross.Driver.main({transport.config})"],
        env=environment() | transport.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            yield VM(process)
        finally:
            process.kill()
