"""Calls the attention kernels from a function that JAX is tracing. Floats are f32.

Only the keys and values of a forward pass may be bf16; see `plan.WIDENED`.
"""

import math
from collections.abc import Collection, Sequence

import jax
import numpy as np
from jax import lax

from bridge.ir.attention import skip_threshold
from bridge.ir.attributes import Attrs
from bridge.kernels import library
from bridge.kernels.attention.plan import (
    FEATURE_GROUP,
    FEW_ROWS,
    INPUTS,
    ROWS,
    AttentionKernel,
    Sizes,
)
from bridge.kernels.views import Operand, copied


def attention(
    attrs: Attrs, *inputs: Operand, swapped: Collection[int] = (), key: Sequence[jax.Array] = ()
) -> list[jax.Array]:
    """Takes and gives what the op does, but for dropout's `key`.

    The inputs in `swapped` are read with positions before heads, which undoes their transposes.
    """
    (batch, heads, queries, _), (_, groups, _, features) = inputs[0].shape, inputs[2].shape
    rows = queries * heads // groups
    varying = (2,) if heads == groups else (1, 2)
    kernel = AttentionKernel(False, _is_dense(inputs, varying), rows <= FEW_ROWS, bool(key))
    shapes = [(batch, queries, heads, features), *[(batch, heads, queries, 1)] * 2]
    output, *others = _call(
        kernel, attrs, batch * groups * -(-rows // ROWS), inputs, key, shapes, swapped
    )
    return [lax.transpose(output, (0, 2, 1, 3)), *others]


def attention_grad(
    attrs: Attrs, *inputs: jax.Array, key: Sequence[jax.Array] = ()
) -> list[jax.Array]:
    q, k, v, *masks, output, peak, total, cotangent = inputs
    mean = (output * cotangent).sum(axis=-1, keepdims=True)
    *operands, cotangent = map(_padded, (q, k, v, cotangent))
    given = (*operands, *masks, peak, total, mean, cotangent)
    shapes = [(*q.shape[:2], *x.shape[2:]) for x in operands]
    kernel = AttentionKernel(True, _is_dense(given, (2,)), False, bool(key))
    gradients = zip(
        _call(kernel, attrs, math.prod(q.shape[:2]), given, key, shapes), (q, k, v), strict=True
    )
    return [lax.slice_in_dim(gradient, 0, x.shape[3], axis=3) for gradient, x in gradients]


def _padded(x: jax.Array) -> jax.Array:
    return lax.pad(x, np.float32(0), [*[(0, 0, 0)] * 3, (0, -x.shape[3] % FEATURE_GROUP, 0)])


def _is_dense(inputs: Sequence[Operand], axes: tuple[int, ...]) -> bool:
    return any(x.shape[axis] > 1 for x in inputs[5:7] for axis in axes)


def _call(
    kernel: AttentionKernel,
    attrs: Attrs,
    tasks: int,
    inputs: Sequence[Operand],
    key: Sequence[jax.Array],
    shapes: Sequence[tuple[int, ...]],
    swapped: Collection[int] = (),
) -> list[jax.Array]:
    (batch, heads, queries, features), (_, groups, keys, values) = inputs[0].shape, inputs[2].shape
    numbers = attrs["scale"], attrs["fill"], skip_threshold(attrs) or math.inf
    flags = attrs["masked_scores"], attrs["masked_bias"]
    bits = np.array(numbers, np.float32).view(np.int32)
    sizes = Sizes(tasks, heads, heads // groups, queries, keys, features, values, *flags, *bits)
    operands, strides = [], []
    for position, x in enumerate(inputs):
        order = (0, 2, 1, 3) if position in swapped else (0, 1, 2, 3)
        operands.append(x := lax.transpose(copied(x), order) if position in swapped else x)
        strides += [
            x.dtype.itemsize * math.prod(x.shape[axis + 1 :]) * (x.shape[axis] > 1)
            for axis in order
        ]
    dropping = [batch * heads * queries * keys, *attrs["draw"]] if key else []
    table = [*sizes, *strides[: 4 * len(INPUTS)], *dropping]
    return library.call(kernel.name, shapes, table, *operands, *key)
