"""From a program to a jitted function with its shardings, ready to lower."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from bridge.ir.program import Program, Value
from bridge.ir.sharding import Spec
from bridge.lower import uneven
from bridge.lower.loop import as_function
from bridge.lower.regions import partition_spec
from bridge.lower.table import Array, Destination
from bridge.passes.pipeline import OUTERMOST, Pass, run_passes
from bridge.target import Quirk, Target


@dataclass(frozen=True, slots=True)
class Prepared:
    """`function` takes arguments like `arguments`: the program's, then any that passes added."""

    function: jax.stages.Wrapped
    arguments: tuple[jax.ShapeDtypeStruct | Array, ...]
    has_hooks: bool
    rewrites: Mapping[str, int]
    program: Program
    """As the passes left it."""

    def trace(self) -> jax.stages.Traced:
        return self.function.trace(*self.arguments)


def prepare(
    program: Program,
    destination: Destination,
    device: jax.sharding.Sharding | None = None,
    witness: bool = False,
    padded: bool = True,
    passes: Sequence[Pass] = OUTERMOST,
) -> Prepared:
    """`device` places a program without a mesh. `witness` adds a last, scalar result.

    Unless `padded`, an argument or a result is whole along an axis that it would split unevenly.
    """
    program, rewrites = run_passes(program, destination.target, passes)
    mesh = destination.mesh(program.mesh) if program.mesh else None

    def sharding(spec: Spec | None) -> jax.sharding.Sharding | None:
        if mesh is None:
            return device
        if spec is None:
            return None
        return NamedSharding(mesh, partition_spec(spec))

    def outer(value: Value, spec: Spec | None) -> Spec | None:
        if padded or program.mesh is None or spec is None:
            return spec
        axes = zip(value.shape, spec, strict=True)
        return tuple(() if size % program.mesh.axis_size(names) else names for size, names in axes)

    def argument(value: Value, spec: Spec | None) -> Array:
        layout = sharding(outer(value, spec))
        shape = uneven.padded_shape(value.shape, layout)
        held = jax.ShapeDtypeStruct(shape, value.dtype.storage, sharding=layout)
        return uneven.standing_for(held, value.shape)

    params, results = program.body.params, program.body.results
    arguments = tuple(argument(*pair) for pair in zip(params, program.input_specs, strict=True))
    output_specs = [outer(*pair) for pair in zip(results, program.output_specs, strict=True)]
    function = as_function(program, destination)
    if mesh is not None:
        layouts = [*map(sharding, program.input_specs)], [*map(sharding, output_specs)]
        function = _with_uneven_splits(function, *layouts)
    if witness:
        function, output_specs = _with_witness(function), [*output_specs, ()]
    jitted = jax.jit(
        function,
        out_shardings=[sharding(spec) for spec in output_specs],
        donate_argnums=program.donate,
        keep_unused=True,
        compiler_options=_compiler_options(program, destination.target),
    )
    return Prepared(jitted, arguments, program.body.contains("callback"), rewrites, program)


def _compiler_options(program: Program, target: Target) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    if target.has(Quirk.DROPPED_BARRIERS) and not target.foreign and program.body.contains("after"):
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if target.has(Quirk.SKIPS_ROUNDING) and not target.foreign:
        options["xla_allow_excess_precision"] = False
    if program.body.contains("look_up"):
        # Our kernels do a rolled model's work, and the rest runs no faster for a slower compile.
        options["xla_backend_optimization_level"] = 1
    return options or None


def _with_uneven_splits(
    function: Callable[..., list[Array]],
    inputs: Sequence[jax.sharding.Sharding | None],
    outputs: Sequence[jax.sharding.Sharding | None],
) -> Callable[..., list[Array]]:
    def split(*args: Array) -> list[Array]:
        results = function(*map(uneven.without_padding, args, inputs))
        return list(map(uneven.with_padding, results, outputs))

    split.__name__ = split.__qualname__ = function.__name__
    return split


def _with_witness(function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    def witnessed(*args: Array) -> list[Array]:
        return [*function(*args), jax.lax.full((), 0, np.uint8)]

    witnessed.__name__ = witnessed.__qualname__ = function.__name__
    return witnessed
