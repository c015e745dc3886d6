"""Holds a value back until another has been computed."""

from jax import lax

from bridge.ir.program import Node
from bridge.lower.table import Array, Context, rule


@rule("after", masks=True)
def _after(context: Context, node: Node, x: Array, anchor: Array) -> Array:
    """XLA does not see through it, so what reads it is not merged with what reads `x`."""
    held: Array = lax.optimization_barrier((x, anchor))[0]
    return held
