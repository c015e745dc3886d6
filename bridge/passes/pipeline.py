"""The passes, in the order that they run."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bridge.errors import BridgeError, Reason
from bridge.ir.program import Program
from bridge.ir.rewrite import Compilation, Rule, may_fire, rewrite
from bridge.ir.text import program_text
from bridge.ir.verify import check_types, verify
from bridge.passes import (
    canonical,
    layers,
    loops,
    randomness,
    repeats,
    rotary,
    simplify,
    slices,
    sparse_gradients,
    transposes,
    weights,
)
from bridge.passes.attention import raise_attention
from bridge.passes.constants import precompute
from bridge.passes.dead_ports import drop_dead_ports
from bridge.passes.layouts import plan_layouts
from bridge.passes.microbatches import accumulate
from bridge.passes.open_regions import open_regions
from bridge.passes.packing import mark_packable
from bridge.passes.partial_sums import sums_over_devices
from bridge.passes.recompute import recompute
from bridge.passes.residuals import save_residuals
from bridge.passes.rolling import roll_layers
from bridge.passes.rolling.tables import list_addresses
from bridge.passes.tokens import thread_token
from bridge.passes.variance import check_regions
from bridge.target import Quirk, Target

Transform = Callable[[Program, Compilation], Program]


@dataclass(frozen=True, slots=True)
class Pass:
    name: str
    run: Transform

    required: bool = False
    """Correctness needs it, so it also runs under `optimize: false`."""

    quirk: Quirk | None = None
    """It runs only for a target that has this one."""


def applying(rules: Sequence[Rule], if_optimizing: Sequence[Rule] = ()) -> Transform:
    """A pass that is a set of rules. Each pass copies the graph, so rules share one if they can."""

    def run(program: Program, compilation: Compilation) -> Program:
        chosen = [*rules, *if_optimizing] if program.optimize else rules
        if not may_fire(program.body, chosen):
            return program
        return replace(program, body=rewrite(program.body, chosen, compilation))

    return run


def _settle_arguments(program: Program, compilation: Compilation) -> Program:
    """Plan beforehand: a gradient's reduction can wait only if its weight's layout is known."""
    found = (node for node in program.body.nodes if sums_over_devices(node, program.mesh))
    if program.planning is None or not any(node.attrs["length"] > 1 for node in found):
        return program
    last = [each.run for each in PASSES].index(plan_layouts)
    planned, _ = run_passes(program, compilation.target, PASSES[1 : last + 1])
    planning = replace(program.planning, free=frozenset())
    return replace(program, input_specs=planned.input_specs, planning=planning)


PASSES: tuple[Pass, ...] = (
    Pass("accumulated_layouts", _settle_arguments),
    Pass("microbatches", accumulate, required=True),
    Pass("regions", check_regions, required=True),
    Pass("residuals", save_residuals, required=True),
    Pass("dead_ports", drop_dead_ports, required=True),
    Pass("canonical", applying(canonical.RULES, simplify.RULES), required=True),
    Pass("layers", applying(layers.RULES + rotary.RULES + randomness.RULES)),
    Pass("attention", raise_attention),
    Pass("generation", applying(simplify.RULES + repeats.RULES + loops.RULES + slices.RULES)),
    Pass("sparse_gradients", applying(sparse_gradients.RULES)),
    Pass("hoisting", applying(loops.HOISTING)),
    Pass("transposes", applying(transposes.RULES), quirk=Quirk.SLOW_TRANSPOSED_PRODUCT),
    Pass("layouts", plan_layouts, required=True),
    Pass("weights", weights.read_as_stored),
    Pass("open_regions", open_regions, required=True),
    Pass("recompute", recompute, required=True),
    Pass("rolling", roll_layers),
    Pass("constants", precompute),
    Pass("tokens", thread_token, required=True),
)

OUTERMOST = (*PASSES, Pass("addresses", list_addresses))
"""For a program whose parameters are an executable's arguments, as a called module's are not."""

FOR_RUNTIME = (*PASSES, Pass("packing", mark_packable), OUTERMOST[-1])
"""For one that our runtime calls, which may give it an argument more."""


def run_passes(
    program: Program, target: Target, passes: Sequence[Pass] = PASSES
) -> tuple[Program, Counter[str]]:
    """The program as it is lowered, and how often each rewrite fired.

    `NX_BRIDGE_VERIFY` checks the program after each pass, and `NX_BRIDGE_DUMP` names a folder in
    which to write it.
    """
    compilation, dump = Compilation(target, program.mesh), _dumper(program.name)
    dump("00-input", program)
    check_types(program.body)
    for number, each in enumerate(passes, 1):
        if (each.required or program.optimize) and (each.quirk is None or target.has(each.quirk)):
            before, program = program, each.run(program, compilation)
            dump(f"{number:02}-{each.name}", program)
            if program is not before and os.environ.get("NX_BRIDGE_VERIFY"):
                _verify(each, before, program)
    return program, compilation.rewrites


def _verify(culprit: Pass, before: Program, after: Program) -> None:
    try:
        verify(after.body)
    except BridgeError as error:
        message = f"the pass {culprit.name} broke the program: {error.message}"
        raise BridgeError(Reason.INTERNAL, message) from None
    results = zip(before.body.results, after.body.results, strict=False)
    if any(old.type != new.type for old, new in results):
        raise BridgeError(Reason.INTERNAL, f"the pass {culprit.name} changed a result's type")


def _dumper(name: str) -> Callable[[str, Program], object]:
    """Writes each stage of one program into a new folder."""
    root = os.environ.get("NX_BRIDGE_DUMP")
    if not root:
        return lambda stage, program: None
    try:
        Path(root).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=re.sub(r"\W", "_", name)[:60] + "-", dir=root))
    except OSError as error:
        message = f"cannot write to NX_BRIDGE_DUMP ({error}): name a folder, or unset it"
        raise BridgeError(Reason.BAD_FILE, message) from None
    return lambda stage, program: (folder / f"{stage}.txt").write_text(program_text(program))
