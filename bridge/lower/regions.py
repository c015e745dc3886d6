"""Sharding constraints, and regions whose body is written for one device."""

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from bridge.errors import BridgeError, Reason
from bridge.ir.ports import Port, ports
from bridge.ir.program import Node
from bridge.ir.sharding import Spec
from bridge.lower.casting import cast, truth
from bridge.lower.table import Array, Context, rule

INSERTED = "inserted_sum"
"""The scope of a collective that we write where the partitioner would, and the user did not."""


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


@rule("constrain")
def _constrain(context: Context, node: Node, x: Array) -> Array:
    if context.mesh is None:
        raise BridgeError(Reason.BAD_PROGRAM, "constrain needs a program with a mesh")
    spec = node.attrs["spec"]
    context.mesh.local_shape(x.shape, spec, "the tensor given to constrain")
    sharding = NamedSharding(context.destination.mesh(context.mesh), partition_spec(spec))
    constrained: Array = lax.with_sharding_constraint(x, sharding)
    return constrained


@rule("shard_map")
def _shard_map(context: Context, node: Node, *args: Array) -> list[Array]:
    def specs(side: list[Port]) -> tuple[PartitionSpec, ...]:
        return tuple(partition_spec(port.tag) for port in side)

    def body(*blocks: Array) -> tuple[Array, ...]:
        return tuple(context.run(node.graphs[0], *blocks))

    inputs, outputs = ports(node)
    region = jax.shard_map(
        body,
        mesh=context.destination.mesh(node.attrs["mesh"]),
        in_specs=specs(inputs),
        out_specs=specs(outputs),
        axis_names=frozenset(node.attrs["manual"]),
        # JAX's check refuses ordinary loops; passes.variance has done ours.
        check_vma=False,
    )
    return list(region(*args))


@rule("select_branch")
def _select_branch(context: Context, node: Node, predicate: Array, *args: Array) -> list[Array]:
    """A `cond` of which every device runs both branches, so that all reach their collectives."""
    chosen = truth(predicate)
    on_true, on_false = (context.run(graph, *args) for graph in node.graphs)
    return [
        lax.select(chosen, cast(a, value.type.dtype), cast(b, value.type.dtype))
        for a, b, value in zip(on_true, on_false, node.outputs, strict=True)
    ]
