"""The transports that every scenario of the link runs on.

Each is a context manager that is given a temporary folder, starts what it needs, and yields a
`Transport` to four CPU devices.
"""

import contextlib
import json
import os
from pathlib import Path

import pytest

from tests import servers
from tests.cross.beam import Transport


@contextlib.contextmanager
def port(folder):
    yield Transport("platform: :cpu, devices: 4")


@contextlib.contextmanager
def unix(folder):
    with servers.running("--devices", 4) as server:
        yield Transport(f'connect: "{server.address}"')


@contextlib.contextmanager
def tls(folder):
    flags, authority = servers.certificates(folder)
    with servers.running("--devices", 4, *flags, listen="127.0.0.1:0") as server:
        yield Transport(
            f'connect: "{server.address}", tls: [cacertfile: "{authority}"]', servers.ENV
        )


@contextlib.contextmanager
def group(folder):
    with servers.group(2, "--devices", 2) as hosts:
        yield Transport(f"connect: {json.dumps([host.address for host in hosts])}", servers.ENV)


@contextlib.contextmanager
def erlport(folder):
    """Of the libraries at hand, the VM gets erlport alone."""
    libraries = [*os.environ.get("ERL_LIBS", "").split(":"), "~/.local/share/erlang/lib"]
    found = [app for lib in libraries if lib for app in Path(lib).expanduser().glob("erlport*")]
    found += Path(servers.ROOT).glob("elixir_client/_build/test/lib/erlport")
    if not found:
        pytest.skip("erlport is not installed")
    (folder / "erlport").symlink_to(found[0])
    yield Transport("platform: :cpu, devices: 4, transport: :erlport", {"ERL_LIBS": str(folder)})


TRANSPORTS = [port, unix, tls, group, erlport]
