"""Raises attention to the ops `attention` and `attention_grad`, which never hold all the weights.

Nx differentiates before the sidecar sees a graph, so the forward and the backward pass are matched
together. A softmax that anything else reads, as when the user asks for the weights, stays.
"""

import math
from dataclasses import replace
from functools import cached_property, reduce

from bridge.ir.attributes import Attrs
from bridge.ir.program import Graph, Node, Program, Value
from bridge.ir.rewrite import Builder, Compilation, clone
from bridge.ir.types import DTYPES, Shape, TensorType
from bridge.passes.attention.gains import Gain
from bridge.passes.attention.masks import Placed, Visibility
from bridge.passes.attention.scores import Operand
from bridge.passes.attention.sites import Site, Use, find_sites


def raise_attention(program: Program, compilation: Compilation) -> Program:
    body = _raise(program.body, compilation)
    return program if body is program.body else replace(program, body=clone(body))


def _raise(graph: Graph, compilation: Compilation) -> Graph:
    if not (graph.contains("exp") and graph.contains("dot")):
        return graph
    positions = {value: at for at, node in enumerate(graph.nodes) for value in node.outputs}
    replaced: dict[Node, tuple[Node, ...]] = {}
    for site in find_sites(graph):
        compilation.rewrites["attention"] += 1
        compilation.rewrites.update({"attention_gradient" for use in site.uses if use.cotangent})
        for use in site.uses:
            replaced[use.node] = _Writer(site).replacement(_with_values(use, site, positions))
    for node in graph.nodes:
        graphs = tuple(_raise(inner, compilation) for inner in node.graphs)
        if graphs != node.graphs:
            replaced[node] = (replace(node, graphs=graphs),)
    if not replaced:
        return graph
    return replace(graph, nodes=tuple(n for old in graph.nodes for n in replaced.get(old, (old,))))


def _with_values(use: Use, site: Site, positions: dict[Value, int]) -> Use:
    """The values' gradient does not depend on them. With them, one node gives all the gradients."""
    for other in site.uses if use.values is None else ():
        ready = (
            other.values and positions.get(other.values.value, -1) < positions[use.node.outputs[0]]
        )
        if ready and (other.cotangent, other.gain) == (use.cotangent, use.gain):
            return replace(use, values=other.values)
    return use


class _Writer:
    """Writes one use. Equal nodes of a site's uses are merged afterwards.

    The ops take four axes: batch, heads, positions and features. The product's last batch axis
    counts the heads of the keys, and any more axes of the queries count those that share one.
    """

    def __init__(self, site: Site) -> None:
        self._b, self._scores, self._shape = Builder(), site.scores, site.exponential.shape
        self._batch = site.scores.product.batch
        wide = site.exponential.dtype.bits > 32
        self._dtype = DTYPES["f64" if wide else "f32"]

    def replacement(self, use: Use) -> tuple[Node, ...]:
        b = self._b
        b.label = use.node.label
        result = self._result(use)
        if use.factor != 1:
            result = b.op("multiply", result, b.constant(use.factor, self._dtype))
        return (*b.finish((), [result]).nodes, Node("as_type", (result,), use.node.outputs))

    def _result(self, use: Use) -> Value:
        b, shape, batch = self._b, self._shape, self._batch
        q, k = (self._operand(x) for x in (self._scores.product.left, self._scores.product.right))
        cotangent = use.cotangent and self._operand(use.cotangent)
        if use.values:
            v = self._operand(use.values)
        else:
            assert cotangent
            v = b.constant(0, k.dtype, (*k.shape[:3], cotangent.shape[3]))
        inputs, dropout = (q, k, v, *self._masks), use.gain.dropout
        key = dropout.key if dropout else ()
        attrs = self._attrs | {"draw": dropout and tuple(dropout.draw)}
        types = [self._type(q.shape[:3], size) for size in (v.shape[3], 1, 1)]
        outputs = b.emit("attention", (*inputs, *key), types, attrs)
        found = self._gained(outputs[0], use.gain)
        if cotangent:
            heads = (*q.shape[:2], k.shape[2])
            types = [self._type(q.shape[:3], q.shape[3])]
            types += [self._type(heads, x.shape[3]) for x in (k, v)]
            types += [self._type(q.shape[:3], k.shape[2])] * (use.result == "scores")
            given = *inputs, *outputs, self._gained(cotangent, use.gain), *key
            gradients = b.emit("attention_grad", given, types, attrs)
            found = gradients[("queries", "keys", "values", "scores").index(use.result)]
        if use.result in ("keys", "values"):
            found = b.reshape(found, (*shape[:-2], *found.shape[2:]))
            if shared := tuple(range(batch, len(shape) - 2)):
                found = b.aggregate("add", found, shared)
        else:
            found = b.reshape(found, (*shape[:-1], found.shape[3]))
        last = len(found.shape) - 1
        order = (*range(batch), last, *range(batch, last))
        return b.transpose(found, order) if use.features_first else found

    def _gained(self, x: Value, gain: Gain) -> Value:
        """What multiplies a whole row of weights may as well multiply its output or cotangent."""
        if gain.rows is None:
            return x
        b = self._b
        by = b.cast(self._spread(gain.rows.with_rank(b, len(self._shape))), self._dtype)
        by = by if gain.power == 1 else b.op("integer_pow", by, exponent=gain.power)
        return b.op("multiply", b.cast(x, self._dtype), by)

    def _type(self, leading: Shape, last: int) -> TensorType:
        return TensorType(self._dtype, (*leading, last))

    def _operand(self, operand: Operand) -> Value:
        x = self._b.transpose(operand.value, operand.order)
        return self._b.reshape(x, self._merged(x.shape))

    def _merged(self, shape: Shape) -> Shape:
        heads = max(self._batch - 1, 0)
        return math.prod(shape[:heads]), math.prod(shape[heads:-2]), *shape[-2:]

    def _spread(self, x: Value) -> Value:
        """A tensor that broadcasts against the scores, as one that does against their four axes."""
        heads, sizes = max(self._batch - 1, 0), list(x.shape)
        for group in (slice(0, heads), slice(heads, len(sizes) - 2)):
            if math.prod(sizes[group]) > 1:
                sizes[group] = self._shape[group]
        return self._b.reshape(self._b.broadcast(x, tuple(sizes)), self._merged(tuple(sizes)))

    @cached_property
    def _masks(self) -> tuple[Value, ...]:
        b, rank, biases = self._b, len(self._shape), []
        for x, factor in self._scores.biases:
            bias = b.cast(Placed.broadcast(x, rank).with_rank(b, rank), self._dtype)
            biases.append(
                bias if factor == 1 else b.op("multiply", bias, b.constant(factor, self._dtype))
            )
        none = b.constant(0, self._dtype, (1,) * rank)
        bias = reduce(lambda x, y: b.op("add", x, y), biases or [none])
        visible = Visibility(b, self._shape, self._scores.masks).tensors()
        return tuple(map(self._spread, (*visible, bias)))

    @property
    def _attrs(self) -> Attrs:
        keys = ("scale", "fill", "masked_scores", "masked_bias")
        return Attrs({key: getattr(self._scores, key) for key in keys})
