"""Where a server listens. No JAX, so that a wrong address is refused at once."""

import errno
import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from bridge.errors import BridgeError, Reason


@dataclass(frozen=True, slots=True)
class Tcp:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Tcp":
        host, _, port = text.rpartition(":")
        if not (host.strip("[]") and port.isdecimal() and int(port) < 1 << 16):
            raise BridgeError(Reason.BAD_ARGUMENT, f"expected HOST:PORT, got {text!r}")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self) -> tuple[socket.AddressFamily, str]:
        """The IP address to use. IPv4 is preferred, as it is by the client."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise BridgeError(Reason.BAD_ARGUMENT, f"cannot resolve {self}: {error}") from None
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, str(address[0])

    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.resolve()[1]).is_loopback


Address = Tcp | Path


def parse(text: str) -> Address:
    """Read `unix:PATH` or `HOST:PORT`."""
    return Path(text.removeprefix("unix:")) if text.startswith("unix:") else Tcp.parse(text)


def describe(listener: socket.socket) -> str:
    """The address that a client connects to, with the port that was picked for port 0."""
    name = listener.getsockname()
    return f"unix:{name}" if listener.family == socket.AF_UNIX else str(Tcp(*name[:2]))


def listen(address: Address) -> socket.socket:
    try:
        if isinstance(address, Path):
            return _listen_privately(address)
        family, host = address.resolve()
        return socket.create_server((host, address.port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise BridgeError(
            Reason.BAD_ARGUMENT,
            f"cannot listen on {address} ({error.strerror or error}): choose another address",
        ) from None


def _listen_privately(path: Path) -> socket.socket:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.is_socket():
        # A killed server leaves its socket behind.
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
    mask = os.umask(0o177)
    try:
        return socket.create_server(
            str(path.absolute()), family=socket.AF_UNIX, backlog=socket.SOMAXCONN
        )
    finally:
        os.umask(mask)
