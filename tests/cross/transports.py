"""The transports that every scenario of the link runs on.

Each is a context manager that is given a temporary folder, starts what it needs, and yields a
`Transport` to four CPU devices.
"""

import contextlib
import json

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


TRANSPORTS = [port, unix, tls, group]
