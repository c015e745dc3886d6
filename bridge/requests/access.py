"""Which handles and devices a request uses, so that independent requests can overlap."""

from collections.abc import Hashable
from dataclasses import replace

from bridge import limits
from bridge.errors import BridgeError
from bridge.fields import Fields
from bridge.runtime.buffers import Buffers
from bridge.runtime.executable import Executable
from bridge.runtime.work_queue import Access

LAUNCHING = frozenset({"run", "move", "reshape", "split", "assemble"})
"""The requests that start a program on a device."""


def outputs(fields: Fields) -> range:
    """The handles that a request makes."""
    try:
        first, count = fields.get("out", int), fields.get("count", int, 1)
    except BridgeError:
        return range(0)
    return range(first, first + min(count, limits.NODES))


def handles_used(op: str, fields: Fields, buffers: Buffers) -> Access:
    """A malformed request uses nothing. Its handler reports it."""
    try:
        reads = [fields.get(key, int) for key in ("id", "executable") if key in fields]
        reads += [i for key in ("ids", "inputs") if key in fields for i in fields.each(key, int)]
        for tensor in fields.each("tensors", dict) if "tensors" in fields else ():
            reads += [tensor["id"]] if type(tensor.get("id")) is int else []
        writes: list[Hashable] = [*outputs(fields)]
        if op == "free":
            return Access(writes=reads)
        if op == "run" and (executable := buffers.executables.get(fields.get("executable", int))):
            ids = fields.each("inputs", int)
            writes += [ids[at] for at in executable.donate if at < len(ids) and ids[at]]
    except BridgeError:
        return Access()
    return Access(reads, writes)


def with_devices(access: Access, op: str, fields: Fields, buffers: Buffers) -> Access:
    """Calls on one device are launched in the order that they came."""
    executable = executable_of(fields, buffers) if op == "run" else None
    return replace(access, writes=[*access.writes, *executable.devices]) if executable else access


def executable_of(fields: Fields, buffers: Buffers) -> Executable | None:
    id_ = fields.decode("executable", lambda value: value if type(value) is int else 0)
    return buffers.executables.get(id_)
