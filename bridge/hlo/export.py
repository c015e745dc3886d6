"""Writes a program as StableHLO, before partitioning. It needs none of the program's devices."""

import jax

from bridge.errors import BridgeError, Reason
from bridge.graph.program import Program
from bridge.graph.sharding import Mesh
from bridge.lower import Target
from bridge.lower.prepare import prepare


def export_program(program: Program, platform: str, portable: bool) -> bytes:
    prepared = prepare(program, Target(_abstract_mesh, platform, portable))
    try:
        return prepared.trace().lower(lowering_platforms=(platform,)).as_text().encode()
    except Exception as error:
        raise BridgeError.of(error, Reason.COMPILE) from error


def _abstract_mesh(mesh: Mesh) -> jax.sharding.AbstractMesh:
    return jax.sharding.AbstractMesh(mesh.sizes, mesh.names)
