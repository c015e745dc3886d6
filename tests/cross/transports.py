"""The transports that every scenario of the link runs on.

Each is a context manager that is given a temporary folder, starts what it needs, and yields a
`Transport` to four CPU devices.
"""

import contextlib

from tests.cross.beam import Transport


@contextlib.contextmanager
def port(folder):
    yield Transport("platform: :cpu, devices: 4")


TRANSPORTS = [port]
