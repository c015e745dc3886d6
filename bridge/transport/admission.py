"""Whom a server lets in, and what it lets them reach. No JAX."""

import hashlib
import secrets
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from bridge.errors import BridgeError, Reason
from bridge.fields import Fields


@dataclass(frozen=True, slots=True)
class Policy:
    token: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None
    data_dir: Path | None = None
    max_connections: int = 4096
    """Admitted ones, of every kind."""
    hello_seconds: float = 10

    def check_token(self, hello: Fields) -> None:
        if self.token is None:
            return
        given = hello.get("token", str, "")
        # Digests have one length, so the comparison doesn't tell the token's either.
        if not secrets.compare_digest(digest(given), digest(self.token)):
            raise BridgeError(
                Reason.UNAUTHORIZED,
                f"the token is {'wrong' if given else 'missing'}: give the server's token in the "
                "client's `token:` or in NX_BRIDGE_TOKEN",
            )


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise BridgeError(
            Reason.BAD_FILE,
            f"cannot load the certificate {certificate} ({error}): give a PEM certificate and its "
            "unencrypted key",
        ) from None
    return context
