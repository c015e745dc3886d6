"""One layer's part of what a loop over layers reads."""

from jax import lax

from bridge.ir.program import Node
from bridge.kernels import library
from bridge.kernels.views import View
from bridge.lower.table import Array, Context, rule


@rule("pick", "row")
def _view(context: Context, node: Node, index: Array, *arrays: Array) -> View:
    return View(index, arrays, stacked=node.op == "row")


@rule("addresses")
def _addresses(context: Context, node: Node, *arrays: Array) -> Array:
    return library.addresses(*arrays)


@rule("look_up")
def _look_up(context: Context, node: Node, index: Array, table: Array, *arrays: Array) -> View:
    return View(index, arrays, stacked=False, addresses=table)


@rule("stack")
def _stack(context: Context, node: Node, *rows: Array) -> Array:
    """Nx's own stacks have become concatenations by now."""
    return lax.concatenate([lax.expand_dims(row, [0]) for row in rows], 0)


@rule("unstack")
def _unstack(context: Context, node: Node, stack: Array) -> list[Array]:
    return [lax.index_in_dim(stack, row, keepdims=False) for row in range(stack.shape[0])]
