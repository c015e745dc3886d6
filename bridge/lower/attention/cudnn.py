"""Attention by cuDNN's fused kernel.

It is used only after it has given the right numbers once on this machine, so a GPU or a cuDNN that
lacks it, or gets it wrong, leaves the blocked form in its place.
"""

import functools
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bridge.ir.attention import ABSORBING, key_of
from bridge.ir.evaluate import known
from bridge.ir.pattern import number
from bridge.ir.program import Node
from bridge.lower.casting import truth
from bridge.lower.table import Array, Context

log = logging.getLogger(__name__)

IMPLEMENTATION: Any = "cudnn"

Kind = Literal["full", "causal", "masked", "biased"]
"""The last two are given a tensor with an element for each pair of positions."""

MOST_PAIRS = 1 << 27
"""Of such a tensor. Past that, attention runs in blocks, so that memory stays linear."""

WORTH_ASKING = 1 << 26
"""With so many scores, it pays to wait for the device to say whether anything is padded."""

_MOST_FEATURES = 128
_TRIAL_LENGTH = 128
_HIDING = -1e4
"""Adding this or less hides a key from a query that sees any other."""

_LOWEST_BIAS = -3e4
"""It hides a key, and f16 holds it."""

_WORTH_SHIFTING = 1e3


def fits(context: Context, node: Node) -> bool:
    """Whether the kernel may run the forward pass. A gradient's node gives the same answer."""
    target, (q, k, v, *_, bias) = context.target, node.inputs[:7]
    features, attrs = q.shape[3], node.attrs
    # Where a mask replaces scores by a modest number, a bias could bring the others as low.
    is_additive = attrs["masked_scores"] or attrs["fill"] <= ABSORBING or number(bias) == 0
    return (
        target.platform == "cuda"
        and not (target.foreign or target.portable or key_of(node))
        and q.dtype.name in ("bf16", "f16")
        and q.dtype is k.dtype is v.dtype
        and features == v.shape[3] <= _MOST_FEATURES
        and features % 8 == 0
        and q.shape[2] > 1
        and attrs["scale"] > 0
        and attrs["fill"] <= _HIDING
        and is_additive
    )


def attend(node: Node, args: tuple[Array, ...], blocked: Callable[[], list[Array]]) -> list[Array]:
    """The results of an `attention` or its gradient, of which `fits` holds."""
    q, k, _, first, end, keep, bias = args[:7]
    has_bias, trained = number(node.inputs[6]) != 0, node.op == "attention_grad"
    if trained and (has_bias or len(node.outputs) > 3):
        return blocked()

    def choose(kind: Kind) -> Callable[[], list[Array]]:
        # What the kernel takes depends on how the lengths are aligned.
        lengths = (_TRIAL_LENGTH + x.shape[2] % 8 for x in (q, k))
        serves = _is_available(IMPLEMENTATION, kind, trained, q.dtype, *lengths, q.shape[3])
        return functools.partial(_fused, node, kind, args) if serves else blocked

    def with_pairs() -> list[Array]:
        shape = lax.broadcast_shapes(*(x.shape for x in (first, end, keep, bias)))
        pairs = math.prod(shape[:2]) * q.shape[2] * k.shape[2]
        return choose("biased" if has_bias else "masked")() if pairs <= MOST_PAIRS else blocked()

    causal = end.shape[2] > 1
    if has_bias or (causal and q.shape[2] != k.shape[2]):
        return with_pairs()
    ends = np.arange(1, q.shape[2] + 1)[:, None] if causal else k.shape[2]

    def is_plain(first: Any, end: Any, keep: Any) -> Any:
        return (first == 0).all() & (end == ends).all() & (keep != 0).all()

    kind: Kind = "causal" if causal else "full"
    masks = [known(x) for x in node.inputs[3:6]]
    if all(mask is not None for mask in masks):
        return choose(kind)() if is_plain(*masks) else with_pairs()
    if math.prod(q.shape[:3]) * k.shape[2] < WORTH_ASKING:
        return with_pairs()
    return list(lax.cond(is_plain(first, end, keep), choose(kind), with_pairs))


def _fused(node: Node, kind: Kind, args: tuple[Array, ...]) -> list[Array]:
    (q, k, v), scale, dtype = args[:3], node.attrs["scale"], node.type.dtype.storage
    pairs, blind, undefined = None, jnp.bool_(False), jnp.bool_(False)
    if kind in ("masked", "biased"):
        pairs, blind, undefined = _pairs(node, args)
        pairs = pairs == 0 if kind == "masked" else jnp.maximum(pairs, _LOWEST_BIAS).astype(q.dtype)
    # A query that sees no key weighs them without regard to its products, as one of zeros does.
    seeing = jnp.where(blind, 0, q)
    kernel = functools.partial(_kernel, IMPLEMENTATION, kind, scale, pairs)
    if node.op == "attention":
        output = jnp.where(undefined, np.nan, kernel(seeing, k, v).astype(dtype))
        return [output, *(jnp.zeros(x.shape, dtype) for x in node.outputs[1:])]
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    cotangent = args[-1].astype(q.dtype)
    dq, dk, dv = (x.astype(dtype) for x in jax.vjp(kernel, seeing, k, v)[1](cotangent))
    dq, dk = dq / scale, dk / scale
    if pairs is not None and node.attrs["masked_scores"]:
        # The keys' gradient through such queries. Their weights are even, so it factors.
        product = functools.partial(jnp.einsum, preferred_element_type=dtype)
        moments = product("bhqv,bhqd->bhvd", cotangent, jnp.where(blind, q, 0))
        centred = v - v.mean(axis=2, keepdims=True, dtype=dtype)
        dk += product("bhkv,bhvd->bhkd", centred, moments) / k.shape[2]
    elif pairs is not None:
        dq = jnp.where(blind, 0, dq)
    return [dq, dk, dv]


def _pairs(node: Node, args: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    """What to add to the products, the rows in which they are lost, and the rows that are NaN."""
    (q, k, _, first, end, keep, bias), attrs = args[:7], node.attrs
    positions = lax.broadcasted_iota(np.int32, (q.shape[2], k.shape[2]), 1)
    visible = (first <= positions) & (positions < end) & truth(keep)
    added = jnp.where(visible, bias, (bias if attrs["masked_bias"] else 0) + attrs["fill"])
    top = added.max(axis=3, keepdims=True)
    blind = top <= (ABSORBING if attrs["masked_scores"] or number(node.inputs[6]) != 0 else _HIDING)
    # A softmax ignores this shift, without which the kernel's sums would overflow.
    shifted = added - jnp.where(jnp.abs(top) < _WORTH_SHIFTING, 0, top)
    undefined = ~jnp.isfinite(top)
    return jnp.where(undefined, 0, shifted), blind, undefined


def _kernel(implementation: Any, kind: Kind, scale: float, pairs: Any, *operands: Array) -> Array:
    q, k, v = (x.swapaxes(1, 2) for x in operands)
    output: Array = jax.nn.dot_product_attention(
        q,
        k,
        v,
        bias=pairs if kind == "biased" else None,
        mask=pairs if kind == "masked" else None,
        scale=scale,
        is_causal=kind == "causal",
        implementation=implementation,
    )
    return output.swapaxes(1, 2)


def _trial(implementation: Any, kind: Kind, trained: bool, pairs: Array, *qkv: Array) -> list[Any]:
    """The output, and if `trained` its gradients, with the queries for a cotangent."""
    given = pairs > 0 if kind == "masked" else pairs
    kernel = functools.partial(_kernel, implementation, kind, qkv[0].shape[3] ** -0.5, given)
    if not trained:
        return [kernel(*qkv)]
    output, pull_back = jax.vjp(kernel, *qkv)
    return [output, *pull_back(qkv[0])]


@functools.cache
def _is_available(
    implementation: Any, kind: Kind, trained: bool, dtype: np.dtype[Any], *sizes: int
) -> bool:
    # Another thread is outside the trace that this one is making.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_check, implementation, kind, trained, dtype, *sizes).exception()
    if error:
        log.info("attention runs in blocks, because cuDNN's kernel does not serve: %s", error)
    return error is None


def _check(
    implementation: Any, kind: Kind, trained: bool, dtype: np.dtype[Any], *sizes: int
) -> None:
    """Against NumPy, which unlike XLA takes no seconds to tune its products."""
    (queries, keys, features), random = sizes, np.random.default_rng(0)
    shapes = (2, 1, queries, keys), *((2, 2, n, features) for n in (queries, keys, keys))
    given = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    found = jax.jit(functools.partial(_trial, implementation, kind, trained))(*given)
    (bias, q, k, v), scale = (x.astype(float) for x in given), features**-0.5
    gain = {"full": 1, "causal": np.tri(queries), "masked": bias > 0, "biased": np.exp(bias)}[kind]
    weights = np.exp(scale * q @ k.mT) * gain
    weights /= weights.sum(-1, keepdims=True)
    d = q @ v.mT
    d = scale * weights * (d - (weights * d).sum(-1, keepdims=True))
    wanted = weights @ v, d @ k, d.mT @ q, weights.mT @ q
    for actual, expected in zip(found, wanted, strict=False):
        np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=0.05, atol=0.05)
