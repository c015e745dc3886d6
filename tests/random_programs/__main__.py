"""Runs random programs on large tensors, through the passes and the runtime, against NumPy.

    python -m tests.random_programs --count 10000 [--seed 1] [--first 0] [--without FIX ...]

A worker process runs them, so that a crash or a hang is reported as any other fault.
"""

import argparse
import faulthandler
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np

from bridge.ir.planning import HardwareChoice, Planning
from bridge.ir.program import Graph, Program
from bridge.ir.sharding import Mesh
from bridge.ir.text import program_text
from tests.random_programs.faults import FIXES
from tests.random_programs.steps import draw

PER_COMPILE = 10
MESHES = (None, {"a": 2}, None, {"a": 2, "b": 2}, {"a": 3}, None, {"a": 4}, {"a": 2, "b": 3})
PROGRESS = "running "
STARTED = time.monotonic()

EAGER = HardwareChoice(None, (("flops", 1e6), ("link_bandwidth", 1e10), ("latency", 1e-9)))
"""Slow arithmetic and quick links, for which the planner splits all that it can."""


def mesh_of(args, index):
    meshes = [*filter(None, MESHES), {"a": 6}] if args.tiny else MESHES
    axes = None if args.one_device else meshes[index // PER_COMPILE % len(meshes)]
    sizes = tuple(axes.values()) if axes else ()
    return axes and Mesh(tuple(axes), sizes, tuple(range(np.prod(sizes))))


def joined(cases, mesh, optimize=True):
    """One program that runs all of them."""

    def each(field, of=cases):
        return tuple(item for case in of for item in getattr(case, field))

    graphs = [case.graph for case in cases]
    body = Graph(*(each(field, graphs) for field in ("params", "nodes", "results")))
    donate = tuple(at for at, donated in enumerate(each("donated")) if donated)
    specs = each("input_specs"), each("output_specs")
    return Program(
        "random", body, mesh, ("",) * len(body.params), *specs, donate, optimize=optimize
    )


def faults(run, cases, mesh, optimize):
    """What is wrong with each of these programs, which are compiled as one."""
    arguments = [x.copy() for case in cases for x in case.arguments]
    try:
        results = iter(run(joined(cases, mesh, optimize), arguments))
    except Exception as error:
        if len(cases) == 1:
            return [[str(error)[:500]]]
        alone = [faults(run, [case], mesh, optimize)[0] for case in cases]
        return alone if any(alone) else [[f"with others: {error}"[:500]], *alone[1:]]
    return [list(differences(case, results)) for case in cases]


def differences(case, results):
    for position, (expected, rounded) in enumerate(zip(case.expected, case.rounded, strict=True)):
        got = next(results).astype(expected.dtype)
        alike = (got == expected) | (np.isnan(got) & np.isnan(expected))
        if rounded:
            alike |= np.isclose(got, expected, rtol=2**-7, atol=0)
        if not alike.all():
            at = tuple(np.argwhere(~alike)[0].tolist())
            yield (
                f"result {position}: {np.sum(~alike)} of {alike.size} are wrong; "
                f"at {at} expected {expected[at]}, got {got[at]}"
            )


def report(args, index, problems):
    mesh = mesh_of(args, index)
    case = draw(args.seed, index, mesh, args.tiny)
    print(f"FAULT in program {index} of seed {args.seed}", *problems, sep="\n")
    print(mesh, case.input_specs, "->", case.output_specs)
    print(program_text(joined([case], mesh)), flush=True)


def work(args):
    from bridge.runtime import startup
    from bridge.runtime.once import run_once
    from bridge.runtime.settings import Settings
    from tests.random_programs.loaded import as_module

    for fix in args.without:
        FIXES[fix]()
    platform = startup.start(Settings() if args.one_device else Settings(devices=6))

    if args.one_device:
        print(f"on {platform.name}: {platform.devices[0].device_kind}", flush=True)

    def run(program, arguments):
        program = as_module(program, platform.target) if args.loaded else program
        if args.planned and program.mesh:
            # Every other argument keeps the layout that it was drawn with.
            planning = Planning(frozenset(range(0, len(arguments), 2)), hardware=EAGER)
            program = replace(program, planning=planning)
        # An accelerator's default product keeps few bits of an f32, and the oracle is exact.
        precision = "default" if platform.name == "cpu" else "highest"
        return run_once(platform, replace(program, precision=precision), arguments)

    first, end = args.first, args.first + args.count
    while first < end:
        indices = range(first, min(end, (first // args.worker + 1) * args.worker))
        print(f"{PROGRESS}{indices.start} {indices.stop}", flush=True)
        faulthandler.dump_traceback_later(args.patience, exit=True)
        mesh, optimize = mesh_of(args, first), first // PER_COMPILE % 5 != 4
        cases = [draw(args.seed, index, mesh, args.tiny) for index in indices]
        for index, problems in zip(indices, faults(run, cases, mesh, optimize), strict=True):
            if problems:
                report(args, index, problems)
        first = indices.stop


def enough(args, faults, index):
    """Whether to stop before this program."""
    stop = faults >= args.most or time.monotonic() - STARTED > args.seconds
    if stop:
        args.count = min(args.count, index - args.first)
    return stop


def supervise(args, first, end, per_compile):
    """Run these programs in workers, and count their faults."""
    count = 0
    while first < end and not enough(args, count, first):
        command = [sys.executable, "-m", __package__, *sys.argv[1:], "--worker", str(per_compile)]
        command += ["--first", str(first), "--count", str(end - first)]
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as worker,
        ):
            running = None
            for line in worker.stdout:
                if not line.startswith(PROGRESS):
                    count += line.startswith("FAULT")
                    print(line, end="", flush=True)
                elif enough(args, count, int(line.split()[1])):
                    worker.kill()
                    return count
                else:
                    running = [int(word) for word in line.split()[1:]]
            if worker.wait() == 0:
                return count
            errors.seek(0)
            ending = f"exit status {worker.returncode}: {_cause(errors)}"
        if running is None:
            sys.exit(ending)
        start, first = running
        alone = supervise(args, start, first, 1) if first - start > 1 else 0
        if not alone:
            report(args, start, [f"{ending}\n(with the programs up to {first - 1})"])
        count += alone or 1
    return count


def _cause(log):
    """XLA's warnings about slow layouts would crowd it out."""
    return "".join(line for line in log if not line.startswith("W"))[:1200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--most", type=int, default=20, help="stop after this many faults")
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after this long")
    parser.add_argument("--patience", type=int, default=120, help="seconds until it is a hang")
    parser.add_argument("--without", nargs="+", default=(), choices=FIXES, help="switch fixes off")
    parser.add_argument(
        "--one-device", action="store_true", help="no meshes, on the platform of JAX_PLATFORMS"
    )
    parser.add_argument("--tiny", action="store_true", help="axes about as short as the mesh's")
    parser.add_argument("--loaded", action="store_true", help="run each as a StableHLO module")
    parser.add_argument("--planned", action="store_true", help="let the planner lay them out")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args)
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"NX_BRIDGE_CACHE_DIR": cache, "NX_BRIDGE_VERIFY": "1"}
        count = supervise(args, args.first, args.first + args.count, PER_COMPILE)
    print(f"{count} faults in {args.count} programs from {args.first} on")
    return sys.exit(count > 0)


if __name__ == "__main__":
    main()
