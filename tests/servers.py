"""Runs `bridge serve` for tests, on a private socket or on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

from bridge.wire import Channel

TOKEN = "only-for-tests"
ENV = {"NX_BRIDGE_TOKEN": TOKEN}
COMMAND = [sys.executable, "-m", "bridge", "serve"]
ROOT = Path(__file__).parents[1]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def dial(address):
    """A bare channel to a server on loopback."""
    with (
        socket.create_connection(("127.0.0.1", int(address.split(":")[1])), timeout=60) as peer,
        peer.makefile("rb") as reader,
    ):
        yield Channel(reader, peer.sendall)


def request(channel, op, fields):
    channel.send([op, 1, fields])
    return channel.receive()


def certificates(folder, name="IP:127.0.0.1"):
    """The flags that give a server a certificate, and the file of the authority that signed it."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for rest in (
        "-subj /CN=authority -keyout authority.key -out authority.pem",
        "-subj /CN=bridge -keyout key.pem -out cert.pem -CA authority.pem -CAkey authority.key "
        f"-addext subjectAltName={name} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {rest}".split(), cwd=folder, check=True, capture_output=True)
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
    return flags, folder / "authority.pem"


class Server:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    def events(self, name):
        lines = self.log.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if event["event"] == name]

    def listening(self):
        eventually(lambda: self.process.poll() is not None or self.events("listening"))
        return self.events("listening")[0]

    @property
    def address(self):
        return self.listening()["address"]

    def get(self, path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.listening()['metrics']}{path}", timeout=30) as response:
            return response.read().decode()

    def metric(self, name):
        rows = (line.split() for line in self.get("/metrics").splitlines())
        return next(int(row[1]) for row in rows if row[0] == f"nx_bridge_{name}")


@contextlib.contextmanager
def running(*flags, listen=None):
    """A server that is starting. Its `address` waits until it listens. TCP takes `TOKEN`."""
    # The path of a Unix socket must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        tcp = listen is not None and not listen.startswith("unix:")
        env = os.environ | {"XDG_RUNTIME_DIR": folder, "NX_BRIDGE_TOKEN": TOKEN if tcp else ""}
        command = [*COMMAND, "--platform", "cpu", *map(str, flags)]
        command += ["--listen", listen] if listen else []
        with subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log) as process:
            server = Server(process, Path(log.name))
            try:
                yield server
            finally:
                process.kill()
                print(server.log.read_text())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def group(size, *flags):
    """The servers of a group, on TCP."""
    flags = [*flags, "--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", size]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(running(*flags, "--process-id", index, listen="127.0.0.1:0"))
            for index in range(size)
        ]
