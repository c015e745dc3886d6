"""Attention in blocks, for any platform: memory is linear in the sequence, and masked keys skipped.

Inside, heads are two axes: those of the keys, and the queries that share each.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from bridge.ir import threefry
from bridge.ir.attention import KEYS, QUERIES, is_one_block, skip_threshold
from bridge.ir.pattern import number
from bridge.ir.program import Node
from bridge.lower.casting import convert, truth
from bridge.lower.randomness import bits_of_block
from bridge.lower.table import Array, Context
from bridge.target import Quirk

_ROWS, _COLUMNS = 3, 4

LARGE_BLOCK = 1 << 25
"""The scores of a block on an accelerator, over all heads. Smaller ones would leave it idle."""


def _block_size(context: Context, node: Node) -> tuple[int, int]:
    """How many queries and keys."""
    (batch, heads, queries, features), (_, groups, keys, _) = (x.shape for x in node.inputs[:2])
    if is_one_block(node):
        return queries, keys
    if not context.target.has(Quirk.BLOCKING_LAUNCHES):
        return min(queries, QUERIES), min(keys, KEYS)
    # Skipping keys takes a loop whose every step waits for the host, so they are cut last.
    pairs = max(LARGE_BLOCK // (batch * heads), QUERIES * KEYS)
    worth_skipping = LARGE_BLOCK // max(batch * groups * features, 1)
    columns = _evenly(keys, max(KEYS, min(pairs // min(queries, QUERIES), worth_skipping)))
    return _evenly(queries, pairs // columns), columns


def _evenly(length: int, most: int) -> int:
    """The size of equal blocks that hardly overlap, in the multiples that matrix units take."""
    return min(length, 8 * math.ceil(length / math.ceil(length / most) / 8))


class _Attention:
    """One node's operands, cut into blocks on demand."""

    def __init__(self, context: Context, node: Node, args: Sequence[Array], key: Sequence[Array]):
        self._node, self._precision, self._key = node, context.precision, key
        self.dtype = node.type.dtype.storage
        self._groups = args[1].shape[1]
        self.q, self.k, self.v, self._first, self._end, self._keep, self._bias = map(
            self.split, args
        )
        self.queries, self.keys = self.q.shape[_ROWS], self.k.shape[_ROWS]
        self.rows, self.columns = _block_size(context, node)
        self.row_blocks = -(-self.queries // self.rows)
        self.blocks = -(-self.keys // self.columns)
        self.threshold = skip_threshold(node.attrs) if self._is_banded() else None
        # A GPU makes a whole softmax in one kernel.
        self.divides_first = self.blocks == 1 and context.target.has(Quirk.BLOCKING_LAUNCHES)

    def _is_banded(self) -> bool:
        return [number(x) for x in self._node.inputs[3:5]] != [0, self.keys]

    def split(self, x: Array) -> Array:
        groups = min(self._groups, x.shape[1])
        return x.reshape(x.shape[0], groups, -1, *x.shape[2:])

    def product(self, formula: str, x: Array, y: Array) -> Array:
        """Narrow floats stay narrow on the way in, for an accelerator's matrix units."""
        x, y = (x, y) if x.dtype == y.dtype else (convert(z, self.dtype) for z in (x, y))
        return jnp.einsum(
            formula, x, y, precision=self._precision, preferred_element_type=self.dtype
        )

    def of_rows(self, x: Array, i: Any) -> Array:
        return _block(x, _ROWS, i, self.rows)

    def of_keys(self, x: Array, j: Any) -> Array:
        """Of the keys or the values, without the axis of the heads that share them."""
        return _block(x, _ROWS, j, self.columns)[:, :, 0]

    def scores(self, i: Any, j: Any) -> tuple[Array, Array]:
        """Those of block (i, j), and which of them are visible."""
        attrs = self._node.attrs
        first, end, keep, bias = (
            _block(self.of_rows(x, i), _COLUMNS, j, self.columns)
            for x in (self._first, self._end, self._keep, self._bias)
        )
        positions = _start(j, self.columns, self.keys) + lax.iota(np.int32, self.columns)
        visible = (first <= positions) & (positions < end) & truth(keep)
        scaled = self.product("bgrqd,bgkd->bgrqk", self.of_rows(self.q, i), self.of_keys(self.k, j))
        scaled *= self.dtype.type(attrs["scale"])
        masked = jnp.asarray(attrs["fill"], self.dtype)
        masked += scaled if attrs["masked_scores"] else 0
        masked += bias if attrs["masked_bias"] else 0
        scores = jnp.where(visible, scaled + bias, masked)
        if self.keys % self.columns:
            # The last block overlaps the one before.
            scores = jnp.where(positions >= j * self.columns, scores, -np.inf)
        return scores, visible

    def dropping(self, i: Any, j: Any) -> Callable[[Array], Array]:
        """A function that zeroes the elements of block (i, j) that dropout does."""
        if not self._key:
            return lambda x: x
        heads, draw = self.q.shape[:_ROWS], map(np.uint32, self._node.attrs["draw"])
        starts = 0, 0, 0, _start(i, self.rows, self.queries), _start(j, self.columns, self.keys)
        shapes = (*heads, self.queries, self.keys), (*heads, self.rows, self.columns)
        kept = threefry.passes(bits_of_block(self._key, *shapes, starts), *draw)
        return lambda x: jnp.where(kept, x, 0)

    def visible_blocks(self, i: Any) -> tuple[Any, Any]:
        """The first block of keys that a block of queries may see, and how many."""
        if self.threshold is None or self.blocks == 1:
            return 0, self.blocks
        first = jnp.min(self.of_rows(self._first, i)) // self.columns
        end = -(-jnp.max(self.of_rows(self._end, i)) // self.columns)
        return first, jnp.maximum(end - first, 0)

    def blocks_needed(self, count: Any, peak: Array) -> Any:
        """All of them, if a row has seen nothing but masked keys."""
        assert self.threshold is not None
        return jnp.where(jnp.any(peak <= self.threshold), self.blocks, count)


def _start(index: Any, size: int, length: int) -> Any:
    return jnp.minimum(index * size, length - size) if size < length else 0


def _block(x: Array, axis: int, index: Any, size: int) -> Array:
    if x.shape[axis] in (1, size):
        return x
    return lax.dynamic_slice_in_dim(x, _start(index, size, x.shape[axis]), size, axis)


def _put(x: Array, part: Array, starts: dict[int, Any]) -> Array:
    """Block number `starts[axis]` along each of these axes."""
    at = [_start(starts.get(axis, 0), part.shape[axis], x.shape[axis]) for axis in range(x.ndim)]
    return lax.dynamic_update_slice(x, part, [jnp.int32(start) for start in at])


def _add(x: Array, part: Array, index: Any) -> Array:
    return _put(x, _block(x, _ROWS, index, part.shape[_ROWS]) + part, {_ROWS: index})


def _repeat(start: Any, stop: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
        return step(start, state)
    return lax.fori_loop(jnp.int32(start), jnp.int32(stop), step, state)


def _finite(peak: Array) -> Array:
    """A row that has seen only minus infinity subtracts nothing."""
    return jnp.where(peak == -np.inf, 0, peak)


def forward(
    context: Context, node: Node, args: Sequence[Array], key: Sequence[Array]
) -> list[Array]:
    return _joined(node, _attend(_Attention(context, node, args, key)))


def _attend(a: _Attention) -> list[Array]:
    def empty(rows: int) -> list[Array]:
        """The output before it is divided, the highest score, and the sum of exponentials."""
        starts = (a.v.shape[-1], 0), (1, -np.inf), (1, 0)
        return [lax.full((*a.q.shape[:_ROWS], rows, n), start, a.dtype) for n, start in starts]

    def row_block(i: Any, results: list[Array]) -> list[Array]:
        first, count = a.visible_blocks(i)

        def attend(step: Any, state: list[Array]) -> list[Array]:
            j, (output, before, total) = (first + step) % a.blocks, state
            scores, _ = a.scores(i, j)
            peak = jnp.maximum(before, scores.max(axis=-1, keepdims=True))
            weights, values = jnp.exp(scores - _finite(peak)), a.of_keys(a.v, j)
            added = weights.sum(axis=-1, keepdims=True)
            kept = a.dropping(i, j)(weights / added if a.divides_first else weights)
            more = a.product("bgrqk,bgkd->bgrqd", convert(kept, values.dtype), values)
            if a.blocks == 1:
                return [more, peak, added]
            decay = jnp.exp(before - _finite(peak))
            return [output * decay + more, peak, total * decay + added]

        state = _repeat(0, count, attend, empty(a.rows))
        if not isinstance(count, int):
            state = _repeat(count, a.blocks_needed(count, state[1]), attend, state)
        output, peak, total = state
        parts = output if a.divides_first else output / total, peak, total
        return [_put(x, part, {_ROWS: i}) for x, part in zip(results, parts, strict=True)]

    return list(_repeat(0, a.row_blocks, row_block, empty(a.queries)))


def backward(
    context: Context, node: Node, args: Sequence[Array], key: Sequence[Array], *, has_sums: bool
) -> list[Array]:
    """Unless the forward pass gave its peaks and totals, it is run again."""
    if context.target.has(Quirk.BLOCKING_LAUNCHES) and not is_one_block(node):
        # XLA would otherwise keep a large block's weights from the forward pass, in every layer.
        q, cotangent, key = lax.optimization_barrier((args[0], args[-1], key))
        args = q, *args[1:-1], cotangent
    a = _Attention(context, node, args[:7], key)
    outputs, peaks, totals, cotangents = map(a.split, args[7:])
    if not has_sums:
        outputs, peaks, totals = _attend(a)
    means = jnp.sum(outputs * convert(cotangents, a.dtype), axis=-1, keepdims=True)

    def row_block(i: Any, gradients: list[Array]) -> list[Array]:
        q, peak, total, mean, cotangent = (
            a.of_rows(x, i) for x in (a.q, peaks, totals, means, cotangents)
        )
        # The last block overlaps the one before, whose rows must not count twice.
        rows = _start(i, a.rows, a.queries) + lax.broadcasted_iota(np.int32, (a.rows, 1), 0)
        share = jnp.where(rows >= i * a.rows, 1 / total, 0)
        first, count = a.visible_blocks(i)

        def pull_back(step: Any, gradients: list[Array]) -> list[Array]:
            j, (dq, dk, dv, *whole) = (first + step) % a.blocks, gradients
            k, v = a.of_keys(a.k, j), a.of_keys(a.v, j)
            scores, visible = a.scores(i, j)
            weights = jnp.exp(scores - _finite(peak)) * share
            drop = a.dropping(i, j)
            d = weights * (drop(a.product("bgrqd,bgkd->bgrqk", cotangent, v)) - mean)
            if not node.attrs["masked_scores"]:
                d = jnp.where(visible, d, 0)
            for index, x in enumerate(whole):
                before = _block(a.of_rows(x, i), _COLUMNS, j, a.columns)
                whole[index] = _put(x, before + d, {_ROWS: i, _COLUMNS: j})
            d, weights = convert(d, k.dtype), convert(drop(weights), cotangent.dtype)
            return [
                _add(dq, a.product("bgrqk,bgkd->bgrqd", d, k), i),
                _add(dk, a.product("bgrqk,bgrqd->bgrkd", d, q), j),
                _add(dv, a.product("bgrqk,bgrqd->bgrkd", weights, cotangent), j),
                *whole,
            ]

        count = count if isinstance(count, int) else a.blocks_needed(count, peak)
        found: list[Array] = _repeat(0, count, pull_back, gradients)
        return found

    zeros = [a.split(lax.full(x.shape, 0, a.dtype)) for x in node.outputs]
    return _joined(node, _repeat(0, a.row_blocks, row_block, zeros))


def _joined(node: Node, arrays: list[Array]) -> list[Array]:
    return [x.reshape(value.shape) for x, value in zip(arrays, node.outputs, strict=True)]
