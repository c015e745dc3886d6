"""Hooks and runtime calls. Their last input and output is the token of `graph.effects`."""

from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from numpy.typing import NDArray

from bridge.errors import BridgeError, Reason
from bridge.graph.program import Node
from bridge.lower.table import Array, Context, rule


@rule("callback")
def _callback(context: Context, node: Node, *args: Array) -> list[Array]:
    host = context.target.host
    if host is None:
        raise BridgeError(
            Reason.UNSUPPORTED,
            f"{node.attrs.get('name', str)} calls back into Elixir, which an exported program or "
            "a platform without host callbacks cannot do: remove it, or return the value instead",
        )

    def call(*values: Array) -> list[NDArray[Any]]:
        *inputs, token = (np.asarray(value) for value in values)
        return [*host(int(token), node, inputs), token]

    shapes = [jax.ShapeDtypeStruct(v.type.shape, v.type.dtype.storage) for v in node.outputs]
    return list(io_callback(call, shapes, *args))
