"""Reads weights as they are stored, so that a narrow one is never widened as a whole.

On the CPU such products go to our kernels, as do those of a large f32 matrix.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from bridge import kernels
from bridge.ir.pattern import made_by, op
from bridge.ir.program import Node, Program, Value
from bridge.ir.rewrite import Builder, Compilation, Rule, Rules, rewrite
from bridge.ir.sharding import Mesh, Spec
from bridge.ir.types import DTYPES, DType
from bridge.kernels.products.plan import FORMATS, GROUP
from bridge.passes import folding

_RULES = Rules()

_F32 = DTYPES["f32"]

LEAST_ELEMENTS = 1 << 16
"""A smaller matrix stays in the processor's cache, where XLA's products are as quick."""

_FEW_VECTORS = 64
"""Up to so many, a product's time goes into reading its weights."""


def read_as_stored(program: Program, compilation: Compilation) -> Program:
    if not program.body.contains("dot", "dequantize"):
        return program
    rules = list(_RULES)
    if kernels.run_on(compilation.target):
        specs = dict(zip(program.body.params, program.input_specs, strict=True))
        product = op("dot", where=_is_plain_product)
        rules.insert(0, Rule("weight_kernel", product, partial(_kernel, specs)))
        rules += folding.RULES
    return replace(program, body=rewrite(program.body, rules, compilation))


def dequantize_late(program: Program, compilation: Compilation) -> Program:
    """The part of this pass that the planner must see, and that does not need the layouts."""
    if not program.body.contains("dequantize"):
        return program
    return replace(program, body=rewrite(program.body, _RULES, compilation))


@dataclass(frozen=True, slots=True)
class _Weight:
    """A matrix as the kernels take it. `transposed` says that its last axis is the summed one."""

    format: str
    stored: tuple[Value, ...]
    shape: tuple[int, ...]
    transposed: bool


def _weight(value: Value, transposed: bool, result: DType) -> _Weight | None:
    """Looks through exact casts. A product may also skip rounding its operand to its own type."""
    node = value.producer
    if node and value.dtype in (_F32, result):
        if node.op == "dequantize" and _fits_kernels(node):
            return _Weight(f"scaled_s{node.attrs['bits']}", node.inputs, value.shape, transposed)
        if node.op == "as_type":
            found = _weight(node.inputs[0], transposed, result)
            if found and found.format != "f32":
                return found
    if node and node.op == "transpose" and node.inputs[0].dtype is value.dtype:
        return _weight(node.inputs[0], transposed != (node.attrs["axes"] == (1, 0)), result)
    if value.dtype.name in FORMATS:
        return _Weight(value.dtype.name, (value,), value.shape, transposed)
    return None


def _fits_kernels(dequantize: Node) -> bool:
    types = [value.dtype.name for value in dequantize.inputs]
    return types == ["s8", "bf16"] and dequantize.attrs["group"] == GROUP


def _is_worth_a_kernel(weight: _Weight, vectors: int, in_order: bool) -> bool:
    """`in_order` says that neither the other operand nor the result has to be transposed."""
    if FORMATS[weight.format].scaled:
        return True
    is_large = math.prod(weight.shape) >= LEAST_ELEMENTS and min(weight.shape) >= GROUP
    return is_large and (vectors <= _FEW_VECTORS or in_order)


def _is_plain_product(node: Node) -> bool:
    return (
        node.type.dtype.name in ("f32", "bf16", "f16")
        and len(node.attrs["contract"][0]) == 1
        and not node.attrs["batch"][0]
        and all(value.type.size and value.dtype.kind != "complex" for value in node.inputs)
    )


def _runs_in_blocks(weight: _Weight, vectors: int, mesh: Mesh, spec: Spec | None) -> bool:
    """The partitioner cannot split a kernel, so each device runs it on the block that it holds.

    Every device gets all the vectors, which suits only a few. f32 is left to the partitioner.
    """
    if spec is None or vectors > _FEW_VECTORS or weight.format == "f32":
        return False
    (rows, columns), (down, across) = weight.shape, map(mesh.axis_size, spec)
    unit = GROUP if across > 1 and FORMATS[weight.format].scaled else 1
    return rows % down == 0 and columns % (across * unit) == 0


def _kernel(specs: Mapping[Value, Spec | None], b: Builder, node: Node) -> Value | None:
    choices = []
    for side in (1, 0):
        w, x = node.inputs[side], node.inputs[1 - side]
        [w_axis], [x_axis] = node.attrs["contract"][side], node.attrs["contract"][1 - side]
        weight = _weight(w, w_axis == 1, node.type.dtype) if len(w.shape) == 2 else None
        vectors, in_order = x.type.size // x.shape[x_axis], side == 1 and x_axis == len(x.shape) - 1
        if weight and _is_worth_a_kernel(weight, vectors, in_order):
            choices.append((FORMATS[weight.format].scaled, w.type.size, side, weight, x, x_axis))
    if not choices:
        return None
    *_, side, weight, x, x_axis = max(choices, key=lambda choice: choice[:3])
    mesh, spec = b.compilation.mesh, specs.get(weight.stored[0]) if b.partitioned else None
    vectors = x.type.size // x.shape[x_axis]
    if mesh and b.partitioned and not _runs_in_blocks(weight, vectors, mesh, spec):
        return None

    free = [axis for axis in range(len(x.shape)) if axis != x_axis]
    x = b.cast(b.transpose(x, (*free, x_axis)), _F32)
    leading = x.shape[:-1]
    rows, columns = weight.shape
    made = rows if weight.transposed else columns
    product = b.op(
        "weight_product",
        x,
        *weight.stored,
        *folding.unchanged(b, made),
        shape=(*leading, made),
        format=weight.format,
        transposed=weight.transposed,
        spec=spec,
    )
    return product if side == 1 else b.transpose(product, (len(leading), *range(len(leading))))


@_RULES.on(op("dot conv"), "dequantized_in_place")
def _dequantize_here(b: Builder, node: Node) -> Value | None:
    """Without a kernel. Outside a loop, all of a model's weights would be widened at once."""
    inputs = tuple(_again(b, value) for value in node.inputs)
    if inputs == node.inputs:
        return None
    return b.emit(node.op, inputs, [node.type], node.attrs)[0]


def _again(b: Builder, value: Value) -> Value:
    """A dequantized value, written in the current graph if it is not there already."""
    node = made_by(value, "dequantize", "as_type", "transpose")
    if node is None:
        return value
    inputs = node.inputs if node.op == "dequantize" else (_again(b, node.inputs[0]),)
    if node.op != "dequantize" and inputs == node.inputs:
        return value
    return b.emit(node.op, inputs, [value.type], node.attrs)[0]


_QUANTIZED = op("dequantize", name="table")


@_RULES.on(op("take gather", (_QUANTIZED, op("as_type", _QUANTIZED)), "indices"), "quantized_rows")
def _rows(b: Builder, node: Node, table: Value, indices: Value) -> Value | None:
    """An embedding dequantizes only the rows that it picks."""
    axes = node.attrs["axes"] if node.op == "gather" else (node.attrs["axis"],)
    if len(table.shape) - 1 in axes:
        return None
    assert table.producer
    parts = [b.op(node.op, part, indices, **node.attrs) for part in table.producer.inputs]
    rows = b.op("dequantize", *parts, dtype=table.dtype, **table.producer.attrs)
    return b.cast(rows, node.inputs[0].dtype)
