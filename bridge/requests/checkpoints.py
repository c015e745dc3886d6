"""Requests that move tensors between devices and files. They are slow: use a side channel."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path

import jax

from bridge.errors import BridgeError, Reason
from bridge.fields import Fields
from bridge.ir.sharding import Sharding, decode_layout
from bridge.ir.types import TensorType
from bridge.requests.table import Reply, Request, handles
from bridge.runtime import transfer, warm_up
from bridge.runtime.group import mirror, turns
from bridge.storage import checkpoints, progress, views, weights, weights_writer
from bridge.storage.folders import Bucket, Disk, Folder
from bridge.wire import Closed

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def _folder(request: Request) -> Folder:
    name = request.fields.get("path", str)
    if not _URL.match(name):
        return Disk(request.client.path(name))
    bucket, shared = Bucket.parse(name), os.environ.get("NX_BRIDGE_BUCKETS", "").split(",")
    if not any(url and f"{bucket}/".startswith(f"{url.strip().rstrip('/')}/") for url in shared):
        try:
            request.client.path("/")  # A client that may use every file may use every bucket.
        except BridgeError:
            raise BridgeError(
                Reason.UNAUTHORIZED,
                f"cannot use {name}: start the server with a prefix of it in NX_BRIDGE_BUCKETS",
            ) from None
    return bucket


def _place(request: Request) -> checkpoints.Place:
    return checkpoints.Place(_folder(request), request.fields.optional("step", int))


def _file(fields: Fields) -> Path:
    if _URL.match(name := fields.get("path", str)):
        raise BridgeError(
            Reason.UNSUPPORTED, f"cannot use {name}: safetensors files must be on a disk"
        )
    return Path(name)


def _each(fields: Fields, key: str) -> tuple[Fields, ...]:
    return fields.decode_each(key, lambda entry: Fields(entry, "a tensor", Reason.BAD_REQUEST))


def _entries(request: Request) -> list[tuple[str, TensorType, Fields]]:
    entries = _each(request.fields, "tensors")
    return [(e.get("name", str), e.decode("type", TensorType.decode), e) for e in entries]


def _sharding(
    request: Request, name: str, type_: TensorType, entry: Fields
) -> jax.sharding.Sharding:
    layout = entry.decode("layout", decode_layout)
    if isinstance(layout, Sharding):
        layout.mesh.local_shape(type_.shape, layout.spec, name)
    return request.client.platform.sharding(layout)


def _wanted(request: Request) -> checkpoints.Wanted:
    return {
        name: (type_, _sharding(request, name, type_, entry))
        for name, type_, entry in _entries(request)
    }


def _tell(request: Request, value: object) -> None:
    """The work goes on if the caller has left, since other hosts may be waiting for this one."""
    with suppress(Closed):
        request.ask(value, [])


def _report(request: Request) -> progress.Report:
    if not request.fields.get("progress", bool, False) or jax.process_index() > 0:
        return progress.silent
    return lambda stage, done, total: _tell(request, {"stage": stage, "done": done, "total": total})


@handles("save_checkpoint")
def _save(request: Request) -> None:
    fields, place = request.fields, _place(request)
    tensors = {
        name: (type_, request.client.buffers.array(entry.get("id", int)))
        for name, type_, entry in _entries(request)
    }
    if (keep := fields.optional("keep", int)) is not None and keep < 1:
        raise BridgeError(Reason.BAD_REQUEST, f"cannot keep {keep} steps: keep at least one")

    def released() -> None:
        tensors.clear()
        turns.pass_on()
        if fields.get("background", bool, False):
            _tell(request, {"released": True, "mirrored": True})

    checkpoints.save(
        place,
        tensors,
        structure=fields.decode("structure", lambda structure: structure),
        keep=keep,
        released=released,
        report=_report(request),
    )


@handles("restore_checkpoint")
def _restore(request: Request) -> None:
    fields = request.fields
    arrays = checkpoints.restore(
        _place(request),
        _wanted(request),
        under=None if fields.get("partial", bool, False) else fields.get("under", str, ""),
        identity=fields.optional("identity", int),
        report=_report(request),
    )
    _store(request, arrays)


@handles("check_checkpoint")
def _check(request: Request) -> None:
    checkpoints.check(_place(request), _report(request))


@handles("describe_checkpoint")
def _describe(request: Request) -> Reply:
    found = checkpoints.describe(_place(request))
    tensors = [[name, type_.encode()] for name, type_ in found.tensors.items()]
    return Reply({"tensors": tensors, "structure": found.structure, "identity": found.identity})


@handles("list_checkpoints")
def _list_checkpoints(request: Request) -> Reply:
    unnumbered, steps = checkpoints.survey(_folder(request))
    return Reply({"unnumbered": unnumbered, "steps": steps})


@handles("list_safetensors")
def _list_safetensors(request: Request) -> Reply:
    found = weights.catalogue(_file(request.fields), request.client.path)
    tensors = [[name, stored.type.encode()] for name, stored in found.tensors.items()]
    if request.fields.get("skipped", bool, False):
        return Reply({"tensors": tensors, "skipped": found.skipped})
    return Reply(tensors)


@handles("load_safetensors")
def _load_safetensors(request: Request) -> None:
    stored = weights.catalogue(_file(request.fields), request.client.path).tensors
    wanted = _wanted(request)
    checkpoints.check_wanted({name: tensor.type for name, tensor in stored.items()}, wanted)
    _load(request, [weights.Load(stored[name], *target) for name, target in wanted.items()])


@handles("load_views")
def _load_views(request: Request) -> None:
    catalogue = functools.cache(lambda path: weights.catalogue(path, request.client.path))
    loads = []
    for name, type_, entry in _entries(request):
        if (stored := catalogue(_file(entry)).tensors.get(name)) is None:
            raise BridgeError(Reason.BAD_FILE, f"{_file(entry)} has no tensor {name!r}")
        sharding = _sharding(request, name, type_, entry)
        loads.append(weights.Load(stored, type_, sharding, entry.decode("view", views.decode)))
    _load(request, loads)


def _load(request: Request, loads: list[weights.Load]) -> None:
    _store(request, weights.load(loads, _report(request)))


def _store(request: Request, arrays: list[jax.Array]) -> None:
    warm_up.anticipate(request.client.platform, arrays)
    request.client.buffers.store(request.fields.get("out", int), arrays)


@handles("save_safetensors")
def _save_safetensors(request: Request) -> None:
    client, fields, path = request.client, request.fields, _file(request.fields)
    beside = Fields(fields.get("beside", dict, {}), "beside", Reason.BAD_REQUEST)
    for name in [path.name, *beside]:
        if name in ("", ".", "..") or "/" in name:
            raise BridgeError(
                Reason.BAD_ARGUMENT, f"cannot save {path}: {name!r} is no file's name"
            )

    def part(fields: Fields) -> tuple[jax.Array, views.View]:
        return client.buffers.array(fields.get("id", int)), fields.decode("view", views.decode)

    def gather(array: jax.Array) -> transfer.Host:
        alone = jax.process_count() == 1
        return transfer.read(array if alone else mirror.mirrored(client.platform, array))

    weights_writer.save(
        # A link is replaced, and what it points to, such as Hugging Face's cache, is left alone.
        client.path(str(path.parent)) / path.name,
        [
            weights_writer.Entry(name, type_, list(map(part, _each(entry, "parts"))))
            for name, type_, entry in _entries(request)
        ],
        gather,
        shard_bytes=fields.get("shard_bytes", int, weights_writer.SHARD_BYTES),
        beside={name: beside.get(name, str) for name in beside},
        report=_report(request),
    )
