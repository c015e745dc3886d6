"""Measures the programs that run.exs writes: `compare.py compile|time|table FOLDER...`.

A folder is one case on some devices, and keeps its figures. `compile` plans it with room and under
a limit, and counts each program's bytes. `time` runs them in turns, and needs an idle machine.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import msgpack
import numpy as np

from bridge.explain import hlo
from bridge.explain.prediction import predict
from bridge.ir.decode import MAGIC, decode_program
from bridge.lower import uneven
from bridge.runtime.executable import Executable
from bridge.runtime.platform import Platform
from bridge.runtime.reload import load_or_compile
from bridge.runtime.settings import Settings
from bridge.runtime.startup import start

Figures = dict[str, dict[str, Any]]

BY_HAND = ("data", "FSDP", "tensor", "mixed")
PLANNED = ("room", "tight")

TIGHT = 0.75
"""The limit's share of what data parallelism needs."""

ROUNDS, SECONDS, BEHIND = 100, 45, 1.5
"""Turns end after so many rounds, or else after four once this time has passed."""

MEMORY = 0.6 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
"""What all CPU devices may take together. A larger program is not run."""


def compile_all(platform: Platform, folder: Path) -> Figures:
    figures = {name: count(platform, folder / f"{name}.nxb") for name in BY_HAND}
    data, header = (folder / "auto.nxb").read_bytes(), len(MAGIC) + 4
    fields = msgpack.unpackb(data[header:])
    for name, limit in zip(PLANNED, (None, round(TIGHT * figures["data"]["memory"])), strict=True):
        asked = fields | ({"memory_limit": limit} if limit else {})
        plan = predict(platform, decode_program(data[:header] + msgpack.packb(asked)), True)
        mesh, path = plan.costs.mesh, folder / f"{name}.nxb"
        path.write_bytes(data[:header] + msgpack.packb(asked | {"mesh": mesh.encode()}))
        predicted = {"sent": plan.solution.sent, "memory": plan.solution.peak.bytes}
        figures[name] = count(platform, path) | {"limit": limit, "predicted": predicted}
        figures[name]["mesh"] = " by ".join(map(str, mesh.sizes))
    return figures


def count(platform: Platform, path: Path) -> dict[str, Any]:
    """Programs of one `form` have the same blocks of their float arguments, and collectives."""
    executable = load_or_compile(platform, path.read_bytes(), 0)
    compiled: Any = executable.call
    found, stats = list(hlo.collectives(compiled.as_text(), "")), compiled.memory_analysis()
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    arguments = zip(executable.input_types, executable.input_shardings, strict=True)
    blocks = [uneven.block_shape(x.shape, at) for x, at in arguments if not x.dtype.is_integer]
    parts = sorted((each.op, part.bytes) for each in found for part in each.parts)
    return {
        "sent": sum(each.bytes for each in found),
        "memory": held + stats.temp_size_in_bytes,
        "form": repr((blocks, parts)),
    }


def time_all(platform: Platform, folder: Path, figures: Figures) -> Figures:
    """Each form runs once. Those that do not fit the machine together run one after another."""
    devices, turns, room = int(folder.name), list[list[str]](), 0.0
    for name in reversed({each["form"]: name for name, each in figures.items()}.values()):
        if (size := devices * figures[name]["memory"]) > MEMORY:
            continue
        if size > room:
            turns.append([])
            room = MEMORY
        turns[-1].append(name)
        room -= size
    seconds = {}
    for names in turns:
        medians = in_turns({name: caller(platform, folder / f"{name}.nxb") for name in names})
        seconds |= {figures[name]["form"]: median for name, median in medians.items()}
    return {name: each | {"seconds": seconds.get(each["form"])} for name, each in figures.items()}


def in_turns(calls: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Each one's median time, without its first. A hand plan that is far behind drops out.

    The order is shuffled, because a call is slower after one that takes much memory. Each round is
    scaled to the typical one, because a shared machine's speed drifts.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    running, end = list(calls), time.monotonic() + SECONDS
    for done in range(1, ROUNDS + 1):
        random.Random(done).shuffle(running)
        for name in running:
            times[name].append(calls[name]())
        if done > 2:
            bar = max((min(times[name]) for name in PLANNED if name in times), default=np.inf)
            running = [name for name in running if min(times[name]) < BEHIND * bar]
        if done > 3 and time.monotonic() > end:
            break
    rounds = np.mean([times[name][1:] for name in running], axis=0)
    paces = rounds / np.median(rounds)
    return {name: float(np.median(x[1:] / paces[: len(x) - 1])) for name, x in times.items()}


def caller(platform: Platform, path: Path) -> Callable[[], float]:
    """A function that times one step, and gives its state to the next."""
    executable = load_or_compile(platform, path.read_bytes(), 0)
    args = arguments(executable)
    if not executable.donate:
        assert np.all(executable.run(args)[0]), "the generation ended early"

    def call() -> float:
        started = time.perf_counter()
        results = jax.block_until_ready(executable.run(args))
        elapsed = time.perf_counter() - started
        for index, result in zip(executable.donate, results, strict=False):
            args[index] = result
        return elapsed

    return call


def arguments(executable: Executable) -> list[jax.Array]:
    """Tensors that start alike would make the first token 0, which ends a generation at once."""
    random = np.random.default_rng(0)

    def made(type_: Any, sharding: Any) -> jax.Array:
        pool = np.ones(1024) if type_.dtype.is_integer else random.uniform(0, 0.002, 100_003)
        whole = np.resize(pool.astype(type_.dtype.storage), type_.shape)
        return uneven.make_array(type_.shape, sharding, lambda at: whole[at].copy(), whole.dtype)

    return list(map(made, executable.input_types, executable.input_shardings))


def row(folder: Path, figures: Figures, name: str) -> str:
    """Beside the quickest hand plan that fits, or without times the one that sends least."""
    ours = figures[name]
    fitting = [x for x in BY_HAND if figures[x]["memory"] <= (ours["limit"] or np.inf)]
    best = min(
        fitting, key=lambda x: (figures[x].get("seconds") or np.inf, figures[x]["sent"]), default=""
    )
    theirs, same = figures.get(best, {}), best and figures[best]["form"] == ours["form"]
    cells = [folder.parent.name, folder.name, name, ours["mesh"], best or "none fits"]
    cells += ["same" if same else ratio(ours, theirs, key) for key in ("seconds", "sent")]
    cells += [ratio(ours["predicted"], ours, key) for key in ("sent", "memory")]
    return f"| {' | '.join(cells)} |"


def ratio(ours: dict[str, Any], theirs: dict[str, Any], key: str) -> str:
    x, y = ours.get(key), theirs.get(key)
    if x is None or y is None:
        return ""
    return f"{x / y:.2f}" if y else "∞" if x else "1.00"


def main(command: str, *names: str) -> None:
    paths = {Path(name): Path(name, "figures.json") for name in names}
    if command == "table":
        print(
            "| Case | Devices | Limit | Mesh | Best by hand | Time, to its | Bytes, to its "
            "| Bytes, predicted to compiled | Memory, predicted to compiled |\n|" + "---|" * 9
        )
        for folder, path in paths.items():
            print(*(row(folder, json.loads(path.read_text()), x) for x in PLANNED), sep="\n")
        return
    platform = start(Settings(devices=8))
    for folder, path in paths.items():
        if command == "compile":
            figures = compile_all(platform, folder)
        else:
            figures = time_all(platform, folder, json.loads(path.read_text()))
        path.write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
