"""Safetensors files, read block by block onto the devices that will hold them."""

import functools
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from bridge.errors import BridgeError, Reason
from bridge.fields import Fields
from bridge.ir.types import TensorType
from bridge.runtime import transfer, twins
from bridge.storage import blocks, progress, views

TYPES = {
    "BOOL": "u8",
    "BF16": "bf16",
    "F8_E5M2": "f8",
    "F8_E4M3": "f8_e4m3fn",
    "C64": "c64",
    **{f"F{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"s{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}

Checked = Callable[[str], Path]
"""The session's check of a path, which the files that an index names must pass too."""


@dataclass(frozen=True, slots=True)
class Stored:
    """Where one tensor's bytes are."""

    file: Path
    offset: int
    type: TensorType


@dataclass(frozen=True, slots=True)
class Catalogue:
    """`skipped` has the type, in words, of each tensor that Nx cannot hold."""

    tensors: dict[str, Stored]
    skipped: dict[str, str]


@dataclass(frozen=True, slots=True)
class Load:
    """A tensor to make from a view of a stored one, cast to `type`."""

    source: Stored
    type: TensorType
    sharding: jax.sharding.Sharding
    view: views.View = ()

    def read(self) -> dict[blocks.Bounds, transfer.Host]:
        """Only the blocks that this host's devices hold."""
        stored, source = self.source.type, self.source
        mapped = np.memmap(source.file, stored.dtype.storage, "r", source.offset, (stored.size,))
        whole = views.look(np.asarray(mapped).reshape(stored.shape), self.view)
        if whole.shape != self.type.shape:
            raise BridgeError(Reason.BAD_REQUEST, f"that view of {stored} is not {self.type}")
        # Copies, because a CPU device would go on reading the file.
        copies = {}
        for block in blocks.needed(self.type, self.sharding):
            part = np.asarray(whole[blocks.slices(block)])
            copy = transfer.allocate(part.shape, self.type.dtype.storage)
            views.assign(copy, part)
            copies[block] = twins.shared(copy)
        return copies


def load(loads: Sequence[Load], report: progress.Report = progress.silent) -> list[jax.Array]:
    # Largest first, so that what is mapped or in transit at the end adds little to the peak.
    order = sorted(enumerate(loads), key=lambda pair: -pair[1].type.nbytes)
    jobs = [(one.type.nbytes, one.read) for _, one in order]
    results = progress.in_parallel("reading", jobs, report, threads=4)
    placed = {
        position: blocks.place(one.type, one.sharding, data)
        for data, (position, one) in zip(results, order, strict=True)
    }
    return [placed[position] for position in range(len(loads))]


def index_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.index.json")


def catalogue(path: Path, checked: Checked) -> Catalogue:
    """The tensors in a file, or those that a Hugging Face `.index.json` names.

    A file that was saved in shards is found by its index. Shards lie beside `path` as it was
    given: in Hugging Face's cache, that is a link to a nameless blob.
    """
    if not checked(str(path)).exists() and path.name and checked(str(index_of(path))).exists():
        path = index_of(path)
    if path.suffix.lower() == ".json":
        header = functools.cache(lambda shard: _header(checked(str(path.parent / shard))))
        entries = {}
        for name, shard in read_index(checked(str(path))).items():
            if name not in header(shard):
                raise BridgeError(
                    Reason.BAD_FILE,
                    f"{path} puts {name!r} in {shard}, which does not have it: the index and its "
                    "files are from different saves, so download or copy them all again",
                )
            entries[name] = header(shard)[name]
    else:
        entries = _header(checked(str(path)))
    return Catalogue(
        {name: entry for name, entry in entries.items() if isinstance(entry, Stored)},
        {name: entry for name, entry in entries.items() if isinstance(entry, str)},
    )


def read_index(path: Path) -> dict[str, str]:
    """The file that holds each tensor."""
    try:
        index = json.loads(path.read_bytes(), object_pairs_hook=_unambiguous)
        files = Fields(Fields(index, "the index").get("weight_map", dict), "weight_map")
        return {name: files.get(name, str) for name in files}
    except (OSError, ValueError, RecursionError, BridgeError) as error:
        raise _unreadable(path, error) from None


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    last = dict(pairs)
    for key, value in pairs:
        if value is not last[key] and value != last[key]:
            raise ValueError(f"it gives {key!r} twice")
    return last


def _header(file: Path) -> dict[str, Stored | str]:
    try:
        # The library checks the header against the file's size, but its NumPy reader has no
        # 8-bit floats and it doesn't tell the offsets.
        with safe_open(file, "numpy"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
    except (OSError, SafetensorError) as error:
        raise _unreadable(file, error) from None
    header.pop("__metadata__", None)
    found: dict[str, Stored | str] = {}
    for name, entry in header.items():
        found[name] = f"{entry['dtype']}{entry['shape']}"
        if entry["dtype"] in TYPES and 0 not in entry["shape"]:
            with suppress(BridgeError):
                type_ = TensorType.decode([TYPES[entry["dtype"]], entry["shape"]])
                found[name] = Stored(file, start + entry["data_offsets"][0], type_)
    return found


def _unreadable(path: Path, error: Exception) -> BridgeError:
    return BridgeError(
        Reason.BAD_FILE,
        f"cannot read {path} as safetensors ({error}): check the path, or download the file again",
    )
