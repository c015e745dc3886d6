"""One side of the benchmark, in processes of its own: ours.exs or peer.py.

A request is a line of JSON, and so is its reply, after the word `reply`. The requests are `load` (a
model), `prepare` (a row), `time` (so many calls, each of them awaited), `save` (the outputs) and
`device_peak` (the most memory that a GPU has held).
"""

import contextlib
import json
import os
import re
import subprocess
import sys
from concurrent import futures
from pathlib import Path
from typing import Any

import psutil
from rows import OURS, ROOT

_SAMPLE_SECONDS = 0.05


class Failure(Exception):
    """A side could not run a row."""


class Worker:
    def __init__(self, side: str, disk_cache: Path | None) -> None:
        here = Path(__file__).parent
        ours = ["mix", "run", "--no-compile", str(here / "ours.exs")]
        self.side = side
        self._peak_kib = 0
        self._process = subprocess.Popen(
            ours if side == OURS else [sys.executable, str(here / "peer.py"), side],
            cwd=ROOT / "elixir_client",
            env=os.environ | ({"NX_BRIDGE_CACHE_DIR": str(disk_cache)} if disk_cache else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, op: str, **fields: Any) -> None:
        print(json.dumps({"op": op, **fields}, default=str), file=self._process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        for line in self._process.stdout:
            if line.startswith("reply "):
                reply = json.loads(line.removeprefix("reply "))
                if "unsupported" in reply:
                    raise Failure(f"unsupported: {reply['unsupported']}")
                return reply
            if line.strip():
                print(line, end="", file=sys.stderr)
        raise Failure(f"FAILED: {self.side} exited with status {self._process.wait()}")

    def ask(self, op: str, **fields: Any) -> dict[str, Any]:
        self.send(op, **fields)
        return self.receive()

    def time(self, count: int = 1) -> float:
        return self.ask("time", count=count)["seconds"]

    def time_first(self) -> float:
        """Also notes the memory of processes that end before the call does, as a compiler may."""
        with futures.ThreadPoolExecutor(1) as pool:
            call = pool.submit(self.time)
            while not call.done():
                self.peak_mib()
                futures.wait([call], _SAMPLE_SECONDS)
        return call.result()

    def reset_peak(self) -> None:
        self._peak_kib = 0
        for folder in self._tree():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                (folder / "clear_refs").write_text("5")

    def peak_mib(self) -> int:
        """The largest sum so far of the high-water marks of processes that were alive together."""
        statuses = ""
        for folder in self._tree():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                statuses += (folder / "status").read_text()
        marks = map(int, re.findall(r"VmHWM:\s+(\d+)", statuses))
        self._peak_kib = max(self._peak_kib, sum(marks))
        return self._peak_kib // 1024

    def device_peak_mib(self) -> int:
        return self.ask("device_peak")["bytes"] >> 20

    def stop(self) -> None:
        """The sidecar ends with its VM."""
        self._process.kill()
        self._process.wait()

    def _tree(self) -> list[Path]:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            return [Path(f"/proc/{each.pid}") for each in (root, *root.children(recursive=True))]
        return []
