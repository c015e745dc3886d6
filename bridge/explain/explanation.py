"""What a program costs each device: its layouts, its collectives and its memory."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax

from bridge.explain import hlo
from bridge.explain.layers import Layer, layers
from bridge.explain.origins import tagged
from bridge.explain.traffic import Traffic, grouped, traffic
from bridge.ir.planning import HardwareChoice
from bridge.ir.program import Program, Value
from bridge.ir.sharding import Mesh, Spec
from bridge.planner.hardware import resolve
from bridge.runtime.executable import compile_stages
from bridge.runtime.hardware import at_hand
from bridge.runtime.platform import Platform


@dataclass(frozen=True, slots=True)
class Tensor:
    """An argument or a result, and the bytes of it that each device holds."""

    name: str
    type: str
    spec: Spec | None
    bytes: int


@dataclass(frozen=True, slots=True)
class Collective:
    """`count` alike in the program's text, each leaving `bytes` on each device."""

    op: str
    shapes: str
    bytes: int
    inserted: bool
    """By the partitioner, rather than written in a region."""
    count: int


@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes on each device. `reused` are in both the arguments and the results, by donation."""

    arguments: int
    results: int
    temporaries: int
    reused: int
    total: int


@dataclass(frozen=True, slots=True)
class Explanation:
    """`collectives` and `memory` are None if the platform does not tell; `notes` then says so."""

    mesh: dict[str, int]
    arguments: list[Tensor]
    results: list[Tensor]
    collectives: list[Collective] | None
    memory: Memory | None
    notes: list[str]
    rewrites: dict[str, int]
    """How often each rewrite fired."""

    traffic: list[Traffic]
    """The collectives again, by layer and cause."""

    layers: list[Layer]


def explain(
    platform: Platform, program: Program, device: int = 0, result_names: Sequence[str] = ()
) -> Explanation:
    """Compile the program, and report on it without running it."""
    names = result_names or [f"result {i + 1}" for i in range(len(program.body.results))]
    labelled, origins = tagged(program, names) if program.mesh else (program, [])
    stages, mesh = compile_stages(platform, labelled, device), program.mesh
    specs = stages.prepared.program.input_specs[: len(program.body.params)]
    arguments = _tensors(mesh, program.argument_names(), program.body.params, specs)
    names = result_names or [f"result {i + 1}" for i in range(len(program.body.results))]
    results = _tensors(mesh, names, program.body.results, stages.output_specs)
    collectives, memory, notes = None, _memory(stages.compiled, arguments, results), []
    sent: list[Traffic] = []
    if optimized := stages.compiled.as_text():
        instructions = list(hlo.collectives(optimized, stages.lowered.as_text()))
        collectives = _counted(instructions)
        choice = at_hand(
            program.planning.hardware if program.planning else HardwareChoice(), platform
        )
        sent = traffic(instructions, origins, mesh, resolve(choice, platform.name)) if mesh else []
    else:
        notes.append(
            f"{platform.name} does not show its optimized programs, so the collectives are "
            "unknown, and results without a spec are replicated"
        )
    if memory is None:
        notes.append(f"{platform.name} does not report the memory that a program needs")
    axes = dict(zip(mesh.names, mesh.sizes, strict=True)) if mesh else {}
    rewrites = dict(sorted(stages.prepared.rewrites.items()))
    shares = layers(((tensor.name, tensor.bytes) for tensor in arguments), sent)
    return Explanation(
        axes, arguments, results, collectives, memory, notes, rewrites, grouped(sent), shares
    )


def _tensors(
    mesh: Mesh | None, names: Sequence[str], values: Sequence[Value], specs: Sequence[Spec | None]
) -> list[Tensor]:
    def held(value: Value, spec: Spec | None, name: str) -> int:
        shape = mesh.local_shape(value.shape, spec, name) if mesh and spec else value.shape
        return math.prod(shape) * value.dtype.storage.itemsize

    return [
        Tensor(name, str(value.type), spec, held(value, spec, name))
        for name, value, spec in zip(names, values, specs, strict=True)
    ]


def _memory(
    compiled: jax.stages.Compiled, arguments: list[Tensor], results: list[Tensor]
) -> Memory | None:
    stats = compiled.memory_analysis()
    if stats is None:
        return None
    given, made = (sum(tensor.bytes for tensor in side) for side in (arguments, results))
    temporaries, reused = stats.temp_size_in_bytes, stats.alias_size_in_bytes
    return Memory(given, made, temporaries, reused, given + made + temporaries - reused)


def _counted(instructions: Iterable[hlo.Instruction]) -> list[Collective]:
    found = Counter(
        (each.op, ", ".join(part.shape for part in each.parts), each.bytes, each.inserted)
        for each in instructions
    )
    listed = [Collective(*key, count) for key, count in found.items()]
    return sorted(listed, key=lambda collective: -collective.bytes * collective.count)
