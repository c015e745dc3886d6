"""A bounded folder of files that processes share. A damaged file reads as an absent one."""

import contextlib
import logging
import os
import secrets
import zlib
from pathlib import Path

log = logging.getLogger(__name__)

_HEADER = b"NxBridge cache\x01"
"""Ends with the format's version. A zlib stream follows, whose checksum shows any damage."""


class DiskCache:
    """Files are replaced in one step, so readers need no lock. The least recently used go first."""

    def __init__(self, folder: Path, capacity: int = 1 << 30) -> None:
        self.folder = folder
        self._capacity = capacity

    @classmethod
    def open(cls, folder: Path) -> "DiskCache | None":
        """None, with a warning, unless the folder is private: what it holds is run as code."""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022:
                raise OSError("other users can write to it")
            if not os.access(folder, os.W_OK):
                raise OSError("it is read-only")
        except OSError as error:
            log.warning(
                "not caching executables in %s (%s): set NX_BRIDGE_CACHE_DIR", folder, error
            )
            return None
        return cls(folder)

    def get(self, name: str) -> bytes | None:
        path = self.folder / name
        try:
            stored = path.read_bytes()
            if not stored.startswith(_HEADER):
                return None
            os.utime(path)
            return zlib.decompress(memoryview(stored)[len(_HEADER) :])
        except (OSError, zlib.error):
            return None

    def put(self, name: str, data: bytes) -> bool:
        """Whether it was stored. A full disk only costs a compile after the next start."""
        stored = _HEADER + zlib.compress(data, 1)
        if len(stored) > self._capacity:
            return False
        # One that a killed process leaves behind is evicted like any other file.
        partial = self.folder / f"{secrets.token_hex(8)}.partial"
        try:
            self._evict(self._capacity - len(stored))
            partial.write_bytes(stored)
            partial.replace(self.folder / name)
        except OSError as error:
            log.warning("cannot cache an executable in %s: %s", self.folder, error)
            with contextlib.suppress(OSError):
                partial.unlink()
            return False
        return True

    def _evict(self, room: int) -> None:
        files = []
        for path in self.folder.iterdir():
            # Another process may be evicting too.
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)
