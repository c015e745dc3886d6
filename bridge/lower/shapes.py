"""Ops that move elements without reading them."""

from jax import lax

from bridge.graph.program import Node
from bridge.lower.casting import cast
from bridge.lower.table import Array, Context, rule


def broadcast_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Nx's implicit broadcast, which aligns the last axes."""
    if x.shape == shape:
        return x
    return lax.broadcast_in_dim(x, shape, tuple(range(len(shape) - x.ndim, len(shape))))


def move_axes(x: Array, sources: tuple[int, ...], targets: tuple[int, ...]) -> Array:
    """Move some axes, and keep the others in order."""
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return lax.transpose(x, order)


@rule("reshape", masks=True)
def _reshape(context: Context, node: Node, x: Array) -> Array:
    return lax.reshape(x, node.type.shape)


@rule("broadcast", masks=True)
def _broadcast(context: Context, node: Node, x: Array) -> Array:
    return lax.broadcast_in_dim(x, node.type.shape, node.attrs.each("axes", int))


@rule("transpose", masks=True)
def _transpose(context: Context, node: Node, x: Array) -> Array:
    return lax.transpose(x, node.attrs.each("axes", int))


@rule("reverse", masks=True)
def _reverse(context: Context, node: Node, x: Array) -> Array:
    return lax.rev(x, node.attrs.each("axes", int))


@rule("pad")
def _pad(context: Context, node: Node, x: Array, value: Array) -> Array:
    config = [(low, high, between) for low, high, between in node.attrs.rows("config", int)]
    return lax.pad(cast(x, node.type.dtype), cast(value, node.type.dtype), config)


@rule("concatenate")
def _concatenate(context: Context, node: Node, *parts: Array) -> Array:
    return lax.concatenate([cast(x, node.type.dtype) for x in parts], node.attrs.get("axis", int))


@rule("stack")
def _stack(context: Context, node: Node, *parts: Array) -> Array:
    axis = node.attrs.get("axis", int)
    return _concatenate(context, node, *(lax.expand_dims(x, (axis,)) for x in parts))
