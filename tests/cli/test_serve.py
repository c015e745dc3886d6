"""`bridge serve` as an operator runs it."""

import signal
import socket
import stat
import tempfile
import time
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import typer

from bridge.cli.serve import check_exposure
from bridge.client import Client
from bridge.errors import BridgeError
from bridge.transport import address
from bridge.transport.admission import Policy, tls_context
from tests import programs, servers


def test_tcp_needs_a_token_and_beyond_loopback_tls(tmp_path):
    (_, certificate, _, key), _ = servers.certificates(tmp_path)
    local, everywhere = address.parse("127.0.0.1:1"), address.parse("0.0.0.0:1")
    with pytest.raises(typer.BadParameter, match="needs a token"):
        check_exposure(local, Policy(), no_tls=True)
    with pytest.raises(typer.BadParameter, match="needs TLS"):
        check_exposure(everywhere, Policy("token"), no_tls=False)
    check_exposure(local, Policy("token"), no_tls=False)
    check_exposure(everywhere, Policy("token"), no_tls=True)
    check_exposure(everywhere, Policy("token", tls_context(certificate, key)), no_tls=False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen", "127.0.0.1:0"], "needs a token"),
        (["--listen", "7000"], "expected HOST:PORT"),
        (["--token-file", "/dev/null"], "is empty"),
        (["--tls-cert", "/dev/null"], "cannot load the certificate"),
        (["--process-id", 0], "together"),
        (["--coordinator", "127.0.0.1:1", "--num-processes", 2, "--process-id", 2], "under 2"),
    ],
)
def test_a_mistake_is_one_message(flags, words):
    with servers.running(*flags) as server:
        assert server.process.wait(60) != 0
        log = " ".join(server.log.read_text().replace("│", " ").split())
        assert words in log
        assert "Traceback" not in log


def test_a_socket_is_replaced_only_if_its_server_is_gone():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "socket"
        with address.listen(path), pytest.raises(BridgeError, match="in use"):
            address.listen(path)
        with address.listen(path), socket.socket(socket.AF_UNIX) as client:
            client.connect(str(path))
        (file := Path(folder) / "file").write_text("kept")
        with pytest.raises(BridgeError, match="in use"):
            address.listen(file)
        assert file.read_text() == "kept"


def test_sigterm_finishes_the_calls_in_progress(tmp_path):
    (tmp_path / "token").write_text("from-a-file\n")
    with servers.running("--metrics", "127.0.0.1:0", "--token-file", tmp_path / "token") as server:
        path = Path(server.address.removeprefix("unix:"))
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert server.get("/health") == "ok\n"

        def hook(name, array):
            server.process.send_signal(signal.SIGTERM)
            servers.eventually(lambda: server.events("draining"))
            time.sleep(1.5)
            with pytest.raises(urllib.error.HTTPError, match="503"):
                server.get("/health")
            with pytest.raises(BridgeError, match="shutting down"):
                Client.connect(server.address, "from-a-file").__enter__()
            return [array]

        with pytest.raises(BridgeError, match="wrong"):
            Client.connect(server.address, "from-a-file?").__enter__()
        with Client.connect(server.address, "from-a-file") as client:
            ask, x = client.compile(programs.ask()), client.put(np.array([3, 4], np.int32))
            assert (server.metric("clients"), server.metric("compiles_total")) == (1, 1)
            (result,) = client.run(ask, x, hook=hook)
            # Longer than the server takes to notice that the call has ended.
            time.sleep(0.2)
            assert client.read(result).tolist() == [6, 8]
            assert server.process.wait(30) == 0
        assert server.events("stopped")[0]["drained"]
        assert not path.exists()
        assert "from-a-file" not in server.log.read_text()


def test_an_endless_program_ends_a_server_with_max_run_seconds():
    with (
        servers.running("--max-run-seconds", 2) as server,
        Client.connect(server.address) as client,
    ):
        endless = client.compile(programs.endless())
        assert client.read(client.run(endless, client.put(np.array(0, np.int32)))[0]) == 0
        time.sleep(2.5)
        client.run(endless, client.put(np.array(1, np.int32)))
        assert server.process.poll() is None
        assert server.process.wait(30) == 1
        assert "--max-run-seconds" in server.events("gave up")[0]["why"]
