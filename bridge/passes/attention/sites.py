"""Finds each softmax that is part of an attention, with all that reads it, forward and backward."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from bridge.ir.pattern import made_by, number
from bridge.ir.program import Graph, Node, Value
from bridge.passes.attention.algebra import (
    Expansion,
    Kept,
    Polynomial,
    RowSum,
    atom,
    constant,
    is_plain_float,
    plus,
    power,
    ratio,
    row_sum,
    term,
    times,
)
from bridge.passes.attention.gains import Gain, read_gain
from bridge.passes.attention.scores import Operand, Product, Scores, free_axes, read_scores

Result = Literal["output", "queries", "keys", "values", "scores"]

_LONGEST_GAIN = 6


@dataclass(frozen=True, slots=True)
class Use:
    """A node that computes `factor` times the attention's output, or one of its gradients."""

    node: Node
    result: Result
    factor: float
    gain: Gain
    values: Operand | None
    cotangent: Operand | None = None
    features_first: bool = False
    """The node's product has its operands the other way round."""


@dataclass(frozen=True, slots=True)
class Site:
    """Once its uses are replaced, nothing reads the softmax."""

    scores: Scores
    exponential: Value
    uses: list[Use]


def find_sites(graph: Graph) -> Iterator[Site]:
    if not any(node.op == "exp" for node in graph.nodes):
        return
    readers: dict[Value, list[int]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        for value in node.reads:
            readers[value].append(position)
    results = set(graph.results)
    for node in graph.nodes:
        if node.op == "exp" and node.type.shape[-1:] > (1,) and node.type.size:
            scores = read_scores(_unshifted(node.inputs[0]))
            if scores and (uses := _Search(node.outputs[0], scores).uses(graph, readers, results)):
                yield Site(scores, node.outputs[0], uses)


def _unshifted(x: Value) -> Value:
    """Without the subtraction of each row's maximum, which changes no softmax."""
    node = made_by(x, "subtract")
    if node is None:
        return x
    scores, peak = node.inputs
    rank = len(scores.shape)
    if len(peak.shape) != rank:
        return x
    while view := made_by(peak, "reshape", "broadcast"):
        leading = view.attrs.get("axes") in (None, tuple(range(len(view.inputs[0].shape))))
        if not leading or peak.shape[: rank - 1] != scores.shape[:-1]:
            return x
        (peak,) = view.inputs
    found = made_by(peak, "aggregate")
    is_peak = found and (found.inputs, found.attrs["axes"]) == ((scores,), (rank - 1,))
    return scores if found and is_peak and found.attrs["with"] == "max" else x


def _products(value: Value, depth: int) -> Iterator[tuple[Product, Polynomial]]:
    """Each way to read it as a `dot` of its own shape, times a single term."""
    node = value.producer
    if product := Product.of(value):
        yield product, constant(1)
    if node is None or not depth or not is_plain_float(value):
        return
    for at, x in enumerate(node.inputs):
        if x.shape != value.shape or not (by := _multiplier(node, at)):
            continue
        for product, multiplier in _products(x, depth - 1):
            if both := times(multiplier, by):
                yield product, both


def _multiplier(node: Node, at: int) -> Polynomial | None:
    """What the node multiplies this input by, if that is all that it does."""
    match node.op, at:
        case "as_type", 0:
            return constant(1)
        case "multiply", _:
            return term(node.inputs[1 - at])
        case "divide", 0:
            return power(term(node.inputs[1]), -1)
        case "select", 1 | 2 if number(node.inputs[3 - at]) == 0:
            return atom(Kept(node.inputs[0], at == 1))
    return None


class _Search:
    def __init__(self, exponential: Value, scores: Scores) -> None:
        self._exponential, self._scores = exponential, scores
        self._expansion = Expansion(exponential)
        total = RowSum(frozenset({(exponential, 1)}))
        self._weights = times(atom(exponential), atom(total, -1))
        self._inverse = times(atom(exponential, -1), atom(total))

    def uses(
        self, graph: Graph, readers: dict[Value, list[int]], results: set[Value]
    ) -> list[Use] | None:
        """None if something needs the weights themselves."""
        known, uses = self._expansion.polynomials, []
        needed: set[Value] = set()
        # In the graph's order, so that a node is expanded after all its inputs.
        waiting, seen = sorted(readers[self._exponential]), set()
        while waiting:
            position = heapq.heappop(waiting)
            if position in seen:
                continue
            seen.add(position)
            node = graph.nodes[position]
            if self._expansion.extend(node):
                for reader in readers[node.outputs[0]]:
                    heapq.heappush(waiting, reader)
            elif use := self._product_use(node):
                uses.append(use)
            else:
                needed.update(node.reads)
        for value in reversed(known):
            if value not in needed and value not in results:
                continue
            if value is self._exponential or value.producer is None:
                return None
            if gradient := self._gradient(value):
                factor, gain, made = gradient
                uses.append(Use(value.producer, "scores", factor, gain, made.right, made.left))
            else:
                needed.update(value.producer.inputs)
        return uses if any(use.values for use in uses) else None

    def _product_use(self, node: Node) -> Use | None:
        known, product = self._expansion.polynomials, self._scores.product
        if node.op != "dot" or sum(x in known for x in node.inputs) != 1:
            return None
        side = int(node.inputs[1] in known)
        weights, x = node.inputs[side], node.inputs[1 - side]
        batch, summed = (node.attrs[key][side] for key in ("batch", "contract"))
        taken = node.attrs["batch"][1 - side], node.attrs["contract"][1 - side]
        free, key = free_axes(x, taken[0] + taken[1]), len(weights.shape) - 1
        over_keys = summed == (key,)
        if (
            weights.shape != self._exponential.shape
            or batch != tuple(range(product.batch))
            or not (over_keys or summed == tuple(range(product.batch, key)))
            or len(free) != 1
            or x.dtype.kind != "float"
        ):
            return None
        other = Operand(x, (*taken[0], *taken[1], *free))
        if weighing := self._weighing(known[weights]):
            if over_keys:
                return Use(node, "output", *weighing, other, None, bool(side))
            return Use(node, "values", *weighing, None, other, bool(side))
        gradient = self._gradient(weights)
        if gradient is None or other != (product.right if over_keys else product.left):
            return None
        factor, gain, made = gradient
        result: Result = "queries" if over_keys else "keys"
        return Use(node, result, factor, gain, made.right, made.left, bool(side))

    def _weighing(self, found: Polynomial) -> tuple[float, Gain] | None:
        """If it is the weights times a number and a gain, those two."""
        if len(found) != 1:
            return None
        (rest,) = times(found, self._inverse)
        factor = ratio(found, times(self._weights, {rest: 1.0}))
        gain = read_gain(rest, self._exponential.shape)
        return None if factor is None or gain is None else (factor, gain)

    def _gradient(self, value: Value) -> tuple[float, Gain, Product] | None:
        """For a multiple of the scores' gradient: that, a gain, and cotangent times values."""
        found, shape = self._expansion.polynomials[value], self._exponential.shape
        for unknown in {x for monomial in found for x, _ in monomial if isinstance(x, Value)}:
            if not value.shape == unknown.shape == shape:
                continue
            factor = ratio(found, self._softmax_gradient(atom(unknown)))
            if not factor:
                continue
            for product, multiplier in _products(unknown, _LONGEST_GAIN):
                ((rest, scale),) = multiplier.items()
                gain = read_gain(rest, shape)
                if gain and product.batch == self._scores.product.batch:
                    return factor * scale, gain, product
        return None

    def _softmax_gradient(self, cotangent: Polynomial) -> Polynomial:
        mean = row_sum(times(self._weights, cotangent), self._exponential.shape[-1])
        centred = plus(cotangent, times(constant(-1), mean))
        return times(self._weights, centred, *map(atom, self._scores.selects))
