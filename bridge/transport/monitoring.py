"""What an operator sees of a server: logs as JSON lines, and health and metrics over HTTP."""

import json
import logging
import socket
import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Metric = tuple[str, str, int]
"""A name, a description and a value. A name that ends in `_total` is a counter."""

_log = logging.getLogger("bridge.server")


def event(name: str, level: int = logging.INFO, **fields: object) -> None:
    _log.log(level, name, extra={"fields": fields})


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {"logger": record.name}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    _log.setLevel(logging.INFO)


def serve_http(
    listener: socket.socket, healthy: Callable[[], bool], metrics: Callable[[], Iterable[Metric]]
) -> None:
    """Answer `/health` and `/metrics` in the background."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/health" if healthy():
                    self._answer(HTTPStatus.OK, "ok\n")
                case "/health":
                    self._answer(HTTPStatus.SERVICE_UNAVAILABLE, "draining\n")
                case "/metrics":
                    self._answer(HTTPStatus.OK, "".join(_exposed(*metric) for metric in metrics()))
                case _:
                    self._answer(HTTPStatus.NOT_FOUND, "try /health or /metrics\n")

        def _answer(self, status: HTTPStatus, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, format: str, *args: object) -> None:
            """Scrapes are not events."""

    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, name="http", daemon=True).start()


def _exposed(name: str, description: str, value: int) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    name = f"nx_bridge_{name}"
    return f"# HELP {name} {description}\n# TYPE {name} {kind}\n{name} {value}\n"
