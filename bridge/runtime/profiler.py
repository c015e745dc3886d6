"""Records what the devices do, as a trace that Perfetto opens."""

import gzip
import json
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import jax

from bridge.errors import BridgeError, Reason
from bridge.runtime.executable import Executable

_MODULE = re.compile(r"HloModule ([^\s,]+)")
_OP = re.compile(r'^\s*(?:ROOT )?%?(\S+) = .*\bop_name="([^"]*)"', re.MULTILINE)

_recording = threading.Lock()


def record(work: Callable[[], Iterable[Executable]]) -> bytes:
    """A gzipped trace of `work`, which returns the executables whose ops are to be named."""
    if not _recording.acquire(blocking=False):
        raise BridgeError(Reason.LIMIT, "another profile is being recorded: wait for it to end")
    try:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
                executables = work()
            written = next(Path(folder).rglob("perfetto_trace.json.gz"))
            trace = json.loads(gzip.decompress(written.read_bytes()))
    finally:
        _recording.release()
    sources = _sources(executables)
    for event in trace["traceEvents"]:
        args = event.get("args", {})
        # Two executables of one function share a module name, and may disagree about an op.
        if len(found := sources.get((args.get("hlo_module"), args.get("hlo_op")), set())) == 1:
            (event["name"],) = found
    return gzip.compress(json.dumps(trace).encode())


def _sources(executables: Iterable[Executable]) -> dict[tuple[str, str], set[str]]:
    """Where each compiled op came from. The CPU's events carry only XLA's own name for it."""
    sources = defaultdict(set)
    for executable in executables:
        text = executable.call.as_text() if isinstance(executable.call, jax.stages.Compiled) else ""
        if text and (module := _MODULE.match(text)):
            for op, source in _OP.findall(text):
                sources[module[1], op].add(re.sub(r"^jit\((\w+)\)", r"\1", source))
    return sources
