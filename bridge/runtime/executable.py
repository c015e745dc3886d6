"""Compiles programs, and runs them."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from bridge.errors import BridgeError, Reason
from bridge.ir.memory import boundary_bytes, temporary_bytes
from bridge.ir.program import Program
from bridge.ir.sharding import Spec
from bridge.ir.text import program_text
from bridge.ir.types import TensorType
from bridge.kernels import library
from bridge.lower.prepare import Prepared, prepare
from bridge.lower.uneven import stored
from bridge.passes.pipeline import FOR_RUNTIME
from bridge.passes.uneven import keep_uneven_results
from bridge.runtime import allocator, callbacks, compile_count
from bridge.runtime.compile_cache import Entry
from bridge.runtime.cpu import threads
from bridge.runtime.group import turns
from bridge.runtime.hardware import for_devices
from bridge.runtime.launcher import Launcher
from bridge.runtime.memory_limit import Attempt, within_limit
from bridge.runtime.packed_weights import with_packed_weights
from bridge.runtime.platform import Platform
from bridge.stablehlo.parse import call_target, operations
from bridge.target import Quirk, Target

# A donated argument that fits no result is still freed, so there is nothing to act on.
warnings.filterwarnings("ignore", "Some donated buffers were not usable")

_WORTH_TRIMMING = 256 << 20


@dataclass(frozen=True, slots=True)
class Executable:
    """A compiled program. `call` may return more arrays than the program has results."""

    call: Callable[..., list[jax.Array]]
    input_types: tuple[TensorType, ...]
    input_shardings: tuple[jax.sharding.Sharding, ...]
    output_specs: tuple[Spec | None, ...]
    donate: tuple[int, ...] = ()
    has_hooks: bool = False
    launcher: Launcher | None = None
    """Set for a program on several devices."""
    on_mesh: bool = False
    planned_specs: tuple[Spec | None, ...] | None = None
    """Its arguments' specs, if the planner chose them."""
    plan_digest: int | None = None
    devices: tuple[jax.Device, ...] = ()
    result_bytes: tuple[int, ...] = ()
    """What each result takes, over all devices."""
    hook_mode: callbacks.Mode = callbacks.Mode.DIRECT
    trims: bool = False
    """The heap is trimmed before each call, since it could still hold the last one's results."""
    only_enqueues: bool = False
    """On a client's one accelerator, launching it waits for nothing that it computes."""
    entry: Entry | None = None
    """Its place in the disk cache. All these fields are stored there too, so they must pickle."""

    def run(self, args: Sequence[object]) -> list[jax.Array]:
        """Start the program, and return its results without waiting for them."""
        if self.trims:
            allocator.trim()
        if self.launcher is None:
            return self.call(*args)
        return self.launcher.launch(self.call, args, self.devices)[:-1]

    def run_to_end(
        self,
        args: Sequence[object],
        handler: callbacks.Handler,
        others_wait: Callable[[], bool] = bool,
    ) -> list[jax.Array]:
        """Run the program and wait for it, while `handler` answers its callbacks."""
        mode = self.hook_mode if self.has_hooks else callbacks.Mode.DIRECT
        with callbacks.routed_to(handler, mode, turns.number(), others_wait) as token:
            if self.launcher is None:
                turns.pass_on()
            results = self.run([*args, np.uint32(token)] if self.has_hooks else args)
            turns.pass_on()
            for result in results:
                result.block_until_ready()
        return results[: len(self.output_specs)]


@dataclass(frozen=True, slots=True)
class Stages:
    """A program at each step of compiling, and the layouts that its results ended up with."""

    prepared: Prepared
    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled
    output_specs: tuple[Spec | None, ...]
    entry: Entry | None = None


def compile_program(platform: Platform, program: Program, device: int = 0) -> Executable:
    """Compile for the program's mesh, or for `device` if it has none."""
    several = program.mesh is not None and len(program.mesh.devices) > 1
    # Equal scalars share a buffer, so a program may not take one over.
    taken = tuple(i for i in program.donate if program.body.params[i].type.shape)
    devices = platform.devices_of(program.mesh or device)
    if program.mesh and not several:
        # JAX would otherwise give the results no mesh, and with no arguments put them on device 0.
        program = _replicating(program, program.output_specs)
    stages = compile_stages(platform, replace(program, donate=taken), device, witness=several)
    elsewhere = not several and devices[0].process_index != jax.process_index()
    tune_threads(platform)
    result_bytes = _result_bytes(program, stages.output_specs)
    call = with_packed_weights(stages.compiled, stages.prepared.program)
    return Executable(
        call=_idle(stages.compiled) if elsewhere else call,
        input_types=tuple(value.type for value in program.body.params),
        input_shardings=tuple(argument.sharding for argument in stages.prepared.arguments),
        output_specs=stages.output_specs,
        donate=program.donate,
        has_hooks=stages.prepared.has_hooks,
        launcher=platform.launcher if several else None,
        on_mesh=program.mesh is not None,
        planned_specs=stages.prepared.program.input_specs if program.planning else None,
        plan_digest=forecast.digest if (forecast := stages.prepared.program.forecast) else None,
        devices=devices,
        result_bytes=result_bytes,
        trims=not elsewhere and _is_worth_trimming(platform, program, stages, sum(result_bytes)),
        hook_mode=callbacks.Mode.of(program.body, platform.target),
        only_enqueues=_only_enqueues(platform, stages.lowered),
        entry=None if elsewhere else stages.entry,
    )


def _only_enqueues(platform: Platform, lowered: jax.stages.Lowered) -> bool:
    """With several devices, a full queue on one must not hold up the others."""
    if not platform.target.has(Quirk.BLOCKING_LAUNCHES) or len(platform.devices) > 1:
        return False
    module: Any = lowered.compiler_ir()
    return not any(
        each.name.endswith((".while", ".case", ".if"))
        or call_target(each).partition("$")[0] not in ("", "__cudnn")
        for each in operations(module)
    )


def _is_worth_trimming(
    platform: Platform, program: Program, stages: Stages, result_bytes: int
) -> bool:
    """Results then take fresh pages. That costs little where the temporaries take as many."""
    if result_bytes <= _WORTH_TRIMMING or platform.target.has(Quirk.SEPARATE_MEMORY):
        return False
    if program.memory_limit is not None:
        return True
    # A plugin need not be able to count.
    if platform.target.foreign or (counted := stages.compiled.memory_analysis()) is None:
        return False
    fresh = counted.output_size_in_bytes - counted.alias_size_in_bytes
    return bool(_WORTH_TRIMMING < fresh <= counted.temp_size_in_bytes)


def _result_bytes(program: Program, specs: tuple[Spec | None, ...]) -> tuple[int, ...]:
    """From the program, because a plugin need not say how its results are laid out."""
    mesh, sizes = program.mesh, []
    for value, spec in zip(program.body.results, specs, strict=True):
        block = mesh.local_shape(value.shape, spec, "a result") if mesh and spec else value.shape
        copies = len(mesh.devices) if mesh else 1
        sizes.append(math.prod(block) * value.dtype.storage.itemsize * copies)
    return tuple(sizes)


def _idle(compiled: jax.stages.Compiled) -> Callable[..., list[jax.Array]]:
    """For a program on one device of another host, whose second call crashes JAX 0.10.2."""

    def call(*_args: object) -> list[jax.Array]:
        return [
            jax.make_array_from_single_device_arrays(out.shape, out.sharding, [], dtype=out.dtype)
            for out in compiled.out_info
        ]

    return call


def tune_threads(platform: Platform) -> None:
    if platform.target.has(Quirk.EAGER_THREAD_POOL):
        threads.use_batch_scheduling()


def device_bytes(array: jax.Array) -> int:
    """The memory that an array takes, over all its devices."""
    shard = array.sharding.shard_shape(stored(array).shape)
    return math.prod(shard) * int(array.dtype.itemsize * array.sharding.num_devices)


def compile_stages(
    platform: Platform, program: Program, device: int, witness: bool = False
) -> Stages:
    if program.memory_limit is None:
        return _compile_stages(platform, program, device, witness, {})
    known: dict[str, Stages] = {}

    def attempt(variant: Program) -> Attempt[Stages]:
        stages = _compile_stages(platform, variant, device, witness, known)
        final, counted = stages.prepared.program, stages.compiled.memory_analysis()
        fixed, estimate = boundary_bytes(final, stages.output_specs), temporary_bytes(final.body)
        if counted is None:
            devices = len(final.mesh.devices) if final.mesh else 1
            return Attempt(stages, fixed, estimate // devices, estimate, final.forecast)
        fixed -= counted.alias_size_in_bytes
        return Attempt(stages, fixed, counted.temp_size_in_bytes, estimate, final.forecast)

    return within_limit(program, attempt)


def _compile_stages(
    platform: Platform,
    program: Program,
    device: int,
    witness: bool,
    known: dict[str, Stages],
    target: Target | None = None,
) -> Stages:
    """`known` has the attempts to meet a memory limit, many of which come to the same program."""
    for name, value in zip(program.argument_names(), program.body.params, strict=True):
        platform.require(value.type, name)
    program = keep_uneven_results(program)
    if program.mesh and not program.planning and not platform.abilities.optimized_program:
        # JAX learns the partitioner's choice from it, and otherwise builds broken arrays.
        program = _replicating(program, program.output_specs)
    placement = None if program.mesh else platform.sharding(device)
    started, cache = time.monotonic(), platform.disk_cache
    destination = replace(platform.destination, target=target or platform.target)
    try:
        placed = for_devices(program, platform)
        prepared = prepare(placed, destination, placement, witness, passes=FOR_RUNTIME)
        text = program_text(prepared.program) if program.memory_limit else ""
        text += repr((prepared.program.input_specs, prepared.program.output_specs)) if text else ""
        if text in known:
            return known[text]
        with library.in_background() if platform.awaits_kernels else nullcontext():
            lowered = prepared.trace().lower()
        # Its request counts it, whether it comes from the disk or from XLA.
        with compile_count.counting_in(None):
            if cache and not prepared.has_hooks:
                devices = platform.devices_of(program.mesh or device)
                compiled, entry = cache.compile(lowered, devices, started)
            else:
                compiled, entry = lowered.compile(), None
    except Exception as error:
        if program.mesh and target is None and "hlo verifier" in str(error):
            wary = platform.target.having(Quirk.SPLIT_INDICES_FAIL)
            return _compile_stages(platform, program, device, witness, known, wary)
        raise BridgeError.of(error, Reason.COMPILE) from error
    if program.planning:
        program = replace(program, output_specs=prepared.program.output_specs)
    specs = _output_specs(program, compiled)
    if program.mesh and None in specs:
        # The partitioner chose a layout that no spec can say.
        replicating = _replicating(program, specs)
        return _compile_stages(platform, replicating, device, witness, known, target)
    return known.setdefault(text, Stages(prepared, lowered, compiled, specs, entry))


def _replicating(program: Program, specs: tuple[Spec | None, ...]) -> Program:
    """The program with these output specs, and its other results replicated."""
    whole = [((),) * len(value.type.shape) for value in program.body.results]
    specs = tuple(w if spec is None else spec for spec, w in zip(specs, whole, strict=True))
    return replace(program, output_specs=specs)


def _output_specs(program: Program, compiled: jax.stages.Compiled) -> tuple[Spec | None, ...]:
    if program.mesh is None or None not in program.output_specs:
        return program.output_specs
    mesh = program.mesh

    def chosen(sharding: jax.sharding.Sharding, rank: int) -> Spec | None:
        if sharding.is_fully_replicated:
            return ((),) * rank if len(sharding.device_set) == len(mesh.devices) else None
        if not isinstance(sharding, NamedSharding) or sharding.mesh.shape_tuple != tuple(
            zip(mesh.names, mesh.sizes, strict=True)
        ):
            return None
        axes = [(axis,) if isinstance(axis, str) else tuple(axis or ()) for axis in sharding.spec]
        return (*axes, *[()] * (rank - len(axes)))

    results = zip(
        program.body.results, program.output_specs, compiled.output_shardings, strict=False
    )
    return tuple(
        chosen(sharding, len(value.type.shape)) if spec is None else spec
        for value, spec, sharding in results
    )
