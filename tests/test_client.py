"""The Python client on sockets, and the page that documents it and the protocol."""

import re
import ssl
from pathlib import Path

import numpy as np
import pytest

from bridge import wire
from bridge.client import Client
from bridge.errors import BridgeError, Reason
from bridge.requests import HANDLERS
from tests import programs, servers

PAGE = (Path(__file__).parents[1] / "docs/protocol.md").read_text()


def test_a_session_over_tls_needs_the_token_and_ends_with_the_server(tmp_path):
    flags, authority = servers.certificates(tmp_path)
    tls = ssl.create_default_context(cafile=authority)
    # Python 3.13 asks for extensions that the test's authority lacks.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with servers.running(*flags, listen="127.0.0.1:0") as server:
        refused = pytest.raises(BridgeError, match="token is wrong")
        with refused, Client.connect(server.address, "wrong", tls):
            pass
        with Client.connect(server.address, servers.TOKEN, tls) as client:
            ask, x = client.compile(programs.ask()), client.put(np.array([3, 4], np.int32))
            (result,) = client.run(ask, x, hook=lambda name, array: [10 * array])
            assert client.read(result).tolist() == [33, 44]
            server.process.kill()
            server.process.wait()
            with pytest.raises(ConnectionError):
                client.stats()


def test_the_page_names_every_request_and_reason():
    assert [name for name in [*HANDLERS, *Reason] if f"`{name}`" not in PAGE] == []


def test_the_pages_frame_is_what_is_sent():
    sent = []
    wire.Channel(None, sent.append).send(["stats", 1, {}])
    assert b"".join(sent) == bytes.fromhex(re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1])


def test_the_pages_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("add.nxb").write_bytes(programs.add(2))
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "[2 4]\n"
