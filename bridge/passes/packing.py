"""Finds the weights that the runtime may pack once, and so spare their kernels on every call.

The program gains a last argument, which says whether those weights come packed or as stored. A
packed copy has the same shape, so one executable serves both.
"""

import math
from collections import defaultdict
from dataclasses import replace

from bridge.ir.pattern import made_by, op
from bridge.ir.program import Node, Packable, Program, Value
from bridge.ir.rewrite import Builder, Compilation, Rule, count_uses, rewrite
from bridge.ir.types import DTYPES, TensorType
from bridge.kernels.products.plan import GROUP, Method, method_for, suits_winograd

MOST_VECTORS = 256
"""With more, packing is too small a part of a product to be worth a second copy of its weights."""


def mark_packable(program: Program, compilation: Compilation) -> Program:
    body = program.body
    if program.mesh or program.memory_limit or not body.contains("weight_product", "conv_layer"):
        return program
    readings = {} if any(map(_decodes, body.nodes)) else _readings(program)
    if not readings:
        return program
    flag = Value(TensorType(DTYPES["u8"], ()))

    def told(b: Builder, node: Node) -> tuple[Value, ...] | None:
        x, weights, *rest = node.inputs
        if rest[0] is flag or _columns(weights)[0] not in readings:
            return None
        return b.emit(node.op, (x, weights, flag, *rest), [node.type], node.attrs)

    rules = [Rule("packed_once", op("weight_product conv_layer"), told)]
    return replace(
        program,
        body=rewrite(replace(body, params=(*body.params, flag)), rules, compilation),
        input_names=(*program.input_names, "packed"),
        input_specs=(*program.input_specs, None),
        packable=tuple(
            Packable(at, *readings[param])
            for at, param in enumerate(body.params)
            if param in readings
        ),
    )


def _decodes(node: Node) -> bool:
    """Such a loop reads its weights as they are stored, and takes most of a program's time."""
    products = (n for graph in node.graphs for n in graph.walk() if n.op == "weight_product")
    return any(method_for(math.prod(n.type.shape[:-1])) is Method.STREAMED for n in products)


def _readings(program: Program) -> dict[Value, tuple[bool, int]]:
    """The arguments that nothing but such kernels read, and all in one way."""
    body, others = program.body, count_uses(program.body)
    ways: defaultdict[Value, set[tuple[bool, int]]] = defaultdict(set)
    picks = [node for node in body.walk() if node.op == "pick"]
    for node in body.walk():
        if way := _way(node):
            others[node.inputs[1]] -= 1
            for weights in _columns(node.inputs[1]):
                ways[weights].add(way)
    for pick in picks:
        if not others[pick.outputs[0]]:
            others.subtract(pick.inputs[1:])
    found = {x for x in program.lasting_params() if not others[x] and len(ways[x]) == 1}
    # One kernel reads all the weights of a pick, so they are packed together or not at all.
    while mixed := [x for pick in picks for x in _some_of(found, pick.inputs[1:])]:
        found.difference_update(mixed)
    return {x: next(iter(ways[x])) for x in found}


def _some_of(found: set[Value], columns: tuple[Value, ...]) -> set[Value]:
    return set() if found.issuperset(columns) else found.intersection(columns)


def _columns(weights: Value) -> tuple[Value, ...]:
    """In a loop over layers, those of each layer."""
    pick = made_by(weights, "pick")
    return pick.inputs[1:] if pick else (weights,)


def _way(node: Node) -> tuple[bool, int] | None:
    """For a kernel that can read packed weights: whether it transposes them, and its vectors."""
    if node.op not in ("weight_product", "conv_layer") or node.inputs[1].dtype.name != "f32":
        return None
    *leading, made = node.type.shape
    vectors = math.prod(leading)
    if made % GROUP or vectors > MOST_VECTORS or method_for(vectors) is not Method.PACKED:
        return None
    if node.op == "weight_product":
        return node.attrs["transposed"], vectors
    # Winograd's weights would grow by seven ninths, and so take longer to read.
    may_transform = suits_winograd(node.inputs[1].shape[:-2], node.attrs["strides"])
    return None if may_transform else (False, vectors)
