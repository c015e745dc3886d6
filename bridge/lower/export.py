"""Writes a program as StableHLO, before partitioning. It needs none of the program's devices."""

from enum import StrEnum

import jax
from jax.extend.mlir import ir, serialize_portable_artifact
from jax.extend.mlir.dialects import stablehlo

from bridge.errors import BridgeError, Reason
from bridge.graph.program import Program
from bridge.graph.sharding import Mesh
from bridge.hlo.parse import call_target, operations, run_passes
from bridge.lower.prepare import Prepared, prepare
from bridge.lower.table import Host, Target


class Format(StrEnum):
    STABLEHLO = "stablehlo"
    ARTIFACT = "artifact"
    JAX = "jax"


def export_program(
    program: Program, format_: Format, platform: str, portable: bool, host: Host | None = None
) -> bytes:
    """The file's bytes. `host` lets hooks be shown, in a module that is only to be read."""
    try:
        prepared = prepare(program, Target(_abstract_mesh, platform, portable, host))
        lowered = prepared.trace().lower(lowering_platforms=(platform,))
        module = lowered.compiler_ir()
        assert isinstance(module, ir.Module)
        with module.context:
            if portable:
                _make_portable(module)
            match format_:
                case Format.STABLEHLO:
                    return str(module).encode()
                case Format.ARTIFACT:
                    return _artifact(module)
                case Format.JAX:
                    return _exported(prepared, platform)
    except Exception as error:
        raise BridgeError.of(error, Reason.COMPILE) from error


def _abstract_mesh(mesh: Mesh) -> jax.sharding.AbstractMesh:
    # JAX 0.12.1 would make the axes explicit, and then refuses to reshard on its own.
    auto = (jax.sharding.AxisType.Auto,) * len(mesh.names)
    return jax.sharding.AbstractMesh(mesh.sizes, mesh.names, axis_types=auto)


def _make_portable(module: ir.Module) -> None:
    """Spell out CHLO's ops, which only XLA knows, and check that no custom call is left."""
    run_passes(module, "func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo)")
    if targets := sorted({call_target(op) for op in operations(module)} - {""}):
        raise BridgeError(
            Reason.UNSUPPORTED,
            f"the program cannot be made portable, because it calls {', '.join(targets)}: "
            "export the function that it came from, or leave out the portable option",
        )


def _artifact(module: ir.Module) -> bytes:
    # Locations hold the paths of this machine.
    run_passes(module, "strip-debuginfo")
    oldest_reader = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    version = stablehlo.get_version_from_compatibility_requirement(oldest_reader)
    return serialize_portable_artifact(module, version, use_mixed_serialization=True)


def _exported(prepared: Prepared, platform: str) -> bytes:
    exported = jax.export.export(prepared.function, platforms=[platform])(*prepared.arguments)
    return bytes(exported.serialize())
