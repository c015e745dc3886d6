import pytest

from bridge.client import Client


@pytest.fixture(scope="session")
def client():
    """One sidecar for all tests of requests, so each also shows that the last one did no harm."""
    with Client.spawn(platform="cpu", devices=4) as spawned:
        yield spawned
