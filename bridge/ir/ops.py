"""The op table: each op's attributes, the type of its result, and how its axes correspond."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge.errors import BridgeError, Reason
from bridge.fields import expect
from bridge.ir import attention, shapes
from bridge.ir import signature as axes
from bridge.ir.attributes import (
    BOOL,
    BYTES,
    INT,
    INTS,
    MESH,
    NO_ATTRS,
    PAIRS,
    PULLBACK,
    ROLES,
    SPEC,
    STR,
    STRS,
    SUMMED,
    Attribute,
    Attrs,
    Role,
    list_of,
    one_of,
    single,
)
from bridge.ir.program import Node, Value
from bridge.ir.signature import Signature, along
from bridge.ir.types import DTYPES, DType, Shape


def _of_first(inputs: Sequence[Value]) -> DType:
    return inputs[0].dtype


@dataclass(frozen=True, slots=True)
class Op:
    """What is true of every node with this op. How to compute it is in `bridge.lower`."""

    inputs: int | None = None
    """How many it takes, if that is fixed."""

    attrs: Mapping[str, Attribute] = field(default_factory=dict)

    shape: Callable[..., Shape] | None = None
    """`shape(attrs, *input_shapes)`. None where only the node's own outputs can say."""

    signature: Callable[[Node], Signature] = axes.opaque

    dtype: Callable[[Sequence[Value]], DType] = _of_first
    """The element type that a builder gives by default. A result is cast to any other."""

    outputs: int | None = 1
    graphs: int | None = 0
    commutative: bool = False

    internal: bool = False
    """Only passes make it, and a program file may not."""


OPS: dict[str, Op] = {}


def _define(names: str, *args: Any, **fields: Any) -> tuple[str, ...]:
    OPS.update(dict.fromkeys(names.split(), Op(*args, **fields)))
    return tuple(names.split())


def _elementwise(names: str, inputs: int, **fields: Any) -> tuple[str, ...]:
    return _define(names, inputs, shape=shapes.elementwise, signature=axes.elementwise, **fields)


def _mask(inputs: Sequence[Value]) -> DType:
    return DTYPES["u8"]


def _index(inputs: Sequence[Value]) -> DType:
    return DTYPES["s32"]


ELEMENTWISE = (
    *_elementwise(
        """abs acos acosh asin asinh atan atanh bitwise_not cbrt ceil conjugate cos cosh
        count_leading_zeros erf erf_inv erfc exp expm1 floor imag log log1p negate population_count
        real round rsqrt sigmoid sign sin sinh sqrt tan tanh as_type bitcast""",
        1,
    ),
    *_elementwise("is_infinity is_nan", 1, dtype=_mask),
    *_elementwise("integer_pow", 1, attrs={"exponent": INT}),
    *_elementwise("add multiply max min bitwise_and bitwise_or bitwise_xor", 2, commutative=True),
    *_elementwise("subtract divide exact_divide quotient remainder pow atan2", 2),
    *_elementwise("left_shift right_shift", 2),
    *_elementwise("equal not_equal", 2, dtype=_mask, commutative=True),
    *_elementwise("logical_and logical_or logical_xor", 2, dtype=_mask, commutative=True),
    *_elementwise("greater greater_equal less less_equal", 2, dtype=_mask),
    *_elementwise("select", 3, dtype=lambda inputs: inputs[1].dtype),
    *_elementwise("clip", 3),
)
"""Their inputs broadcast to the declared shape."""

_AXES, _AXIS = {"axes": INTS}, {"axis": INT}
_ALONG_AXES = along(lambda node: node.attrs["axes"])
_ALONG_AXIS = along(lambda node: [node.attrs["axis"]])
_WITH = {"with": one_of("add", "multiply", "max", "min")}

# Tensors made from nothing.
_define("constant", 0, {"data": BYTES}, signature=axes.elementwise)
_define("iota", 0, {"axis": INT.optional()}, signature=axes.elementwise)
_define("eye", 0, signature=axes.elementwise)

# Moving elements.
_define("reshape", 1, signature=axes.reshape)
_define("broadcast", 1, _AXES, signature=axes.broadcast)
_define("transpose", 1, _AXES, shapes.transpose, axes.transpose)
_define("reverse", 1, _AXES, shapes.same, _ALONG_AXES)
_define("pad", None, {"config": list_of(list_of(INT, 3))}, shapes.pad, along(axes.padded_axes))
_define("concatenate", None, _AXIS, shapes.concatenate, _ALONG_AXIS)
_define("stack", None, _AXIS, shapes.stack)

# Indexing.
_STARTS = {"starts": INTS, "dynamic_axes": INTS}
_SLICE = _STARTS | {"lengths": INTS, "strides": INTS}
_PUT_SLICE = _STARTS | {"overlap": BOOL.optional(False)}
_define("slice", None, _SLICE, shapes.slice_, along(axes.resized_axes))
_define("put_slice", None, _PUT_SLICE, shapes.put_slice, along(axes.resized_axes))
_define("gather", 2, _AXES, shapes.gather, axes.gather)
_define("take", 2, _AXIS, shapes.take, axes.take)
_define("take_along_axis", 2, _AXIS, shapes.take_along_axis, axes.take_along_axis)
_define("indexed_add indexed_put", 3, _AXES, shapes.same, axes.scatter)

_POSITION = {"axis": INT.optional(), "tie_break": one_of("low", "high")}
REDUCTIONS = (
    *_define("aggregate", 1, _AXES | _WITH, shapes.reduction, axes.reduction),
    *_define("all any", 1, _AXES, shapes.reduction, axes.reduction, _mask),
    *_define("argmax argmin", 1, _POSITION, shapes.position, axes.reduction, _index),
    *_define("reduce", 2, _AXES, shapes.reduction, axes.reduction, graphs=1),
)
"""Their declared shape may keep the reduced axes, with size 1."""

# Windows, running totals and order.
_WINDOW = {"window": INTS, "strides": INTS, "padding": PAIRS}
_DILATED = _WINDOW | {"window_dilations": INTS}
_ORDER = {
    "axis": INT.optional(0),
    "direction": one_of("asc", "desc").optional("asc"),
    "stable": BOOL.optional(False),
}
_define("window_aggregate", 1, _DILATED | _WITH, shapes.window, along(axes.window_axes))
_define("window_reduce", 2, _DILATED, shapes.window, along(axes.window_axes), graphs=1)
_define("window_scatter_max window_scatter_min", 3, _WINDOW, shapes.same, along(axes.window_axes))
_define("cumulative", 1, _AXIS | _WITH | {"reverse": BOOL}, shapes.same, _ALONG_AXIS)
_define("sort", 1, _ORDER, shapes.same, _ALONG_AXIS)
_define("argsort", 1, _ORDER, shapes.same, _ALONG_AXIS, _index)
_define("top_k", 1, signature=along(axes.last_axes(1)), outputs=2)

# Products, transforms and linear algebra. A decomposition's graph is Nx's expression for it.
_CONV = {
    **dict.fromkeys(("strides", "input_dilation", "kernel_dilation"), INTS),
    **dict.fromkeys(("input_permutation", "kernel_permutation", "output_permutation"), INTS),
    **dict.fromkeys(("feature_group_size", "batch_group_size"), INT),
    "padding": PAIRS,
}
_TRIANGLE = {
    "left_side": BOOL,
    "lower": BOOL,
    "transform_a": one_of("none", "transpose", "conjugate"),
}
_MATRICES = along(axes.last_axes(2))
_DOT = dict.fromkeys(("contract", "batch"), list_of(INTS, 2))
_define("dot", 2, _DOT, shapes.dot, axes.dot)
# Each device multiplies its blocks, and a reduce-scatter sums the products along `axis`.
_SCATTERED = {"in": list_of(SPEC, 2), "out": SPEC, "axis": INT, "axes": STRS, "others": STRS}
_define("scattered_dot", 2, _DOT | _SCATTERED, shapes.dot, axes.dot, internal=True)
_define("conv", 2, _CONV, shapes.conv, axes.conv)
_define("fft ifft rfft irfft", 1, _AXES | {"lengths": INTS}, signature=_ALONG_AXES)
_define("cholesky determinant eigh lu qr", 1, signature=_MATRICES, outputs=None, graphs=None)
_define("svd", 1, {"full_matrices": BOOL}, signature=_MATRICES, outputs=3, graphs=None)
_define("solve", 2, signature=_MATRICES, graphs=None)
_define("triangular_solve", 2, _TRIANGLE, signature=_MATRICES)

# What passes raise from the ops above.
_SCORES = {
    "scale": single(float),
    "fill": single(float),
    "masked_scores": BOOL,
    "masked_bias": BOOL,
    "draw": INTS.optional(),
}
_define("repeat", 1, _AXIS | {"count": INT}, shapes.repeat, along(lambda _: ()), internal=True)
# A layer's last inputs are a scale and a shift for each channel, and any tensor that `joins` it.
_LAYER = {"activation": STR.optional("none"), "joins": STR.optional("none")}
_define("conv_layer", attrs=_LAYER | {"strides": INTS, "padding": PAIRS}, internal=True)
_NORM = {"epsilon": single(float), "centred": BOOL}
_define("normalize", 3, _NORM, shapes.same, internal=True)
_define("rotate", 3, {"sharing": INT}, shapes.same, internal=True)
_define("random_bits", 2, signature=axes.elementwise, internal=True)
_define("attention", None, _SCORES, signature=attention.signature, outputs=3, internal=True)
_define("attention_grad", None, _SCORES, signature=attention.signature, outputs=None, internal=True)

# Narrow weights. A `weight_product` is a layer of f32 vectors and what its next inputs store,
# which lie on the mesh as `spec` says, if it is given.
_QUANTIZED = dict.fromkeys(("bits", "group", "columns"), INT)
_define("dequantize", 2, _QUANTIZED, shapes.dequantize, axes.dequantize)
_STORED = {"format": STR, "transposed": BOOL, "spec": SPEC.optional()}
_define("weight_product", None, _LAYER | _STORED, internal=True)

READS_IN_PLACE = {"weight_product": range(1, 6), "normalize": (1, 2), "attention": (1, 2)}
"""The kernels that can be in a loop over layers, and which inputs may be a `pick` or a `row`."""

# In a loop over layers. The first input is an index: into the other inputs, or into a stack.
_define("pick", internal=True)
_define("row", 2, shape=lambda _attrs, _index, stack: stack[1:], internal=True)
# A `look_up` is a `pick` whose second input is the `addresses` of the rest.
_define("addresses look_up", internal=True)
_define("unstack", 1, outputs=None, internal=True)

# Control flow, and calls out of the program.
_SCAN = {"in": ROLES, "out": ROLES, "length": INT, "reverse": BOOL.optional(False)}
_CALLBACK = {"index": INT, "name": STR.optional("a hook"), "observes": BOOL.optional(True)}
_define("after", 2, shape=lambda _attrs, x, _anchor: x, signature=axes.held)
_define("call", outputs=None, graphs=1)
_define("cond select_branch while", outputs=None, graphs=2)
_define("scan", attrs=_SCAN | {"pullback": PULLBACK}, outputs=None, graphs=1)
_define("module", attrs={"data": BYTES}, outputs=None)
_GRADIENT_OF = {"wanted": INTS.optional(), "seeded": INTS.optional(())}
_define("python_call", attrs={"function": STR, "options": BYTES} | _GRADIENT_OF, outputs=None)
_define("callback", attrs=_CALLBACK, outputs=None)

# Gradient accumulation and pipelines. The first pass, or `bridge.stages`, replaces both ops.
_MICROBATCHES = {
    "length": INT,
    "in": ROLES,
    "out": list_of(one_of(Role.STACKED, Role.CARRIED, SUMMED)),
    "of": INTS,
    "batch_axes": STRS.optional(()),
    "mesh": MESH.optional(),
    "axis": STR.optional(),
    "schedule": one_of("one_f_one_b", "gpipe", "interleaved", "zero_bubble").optional(
        "one_f_one_b"
    ),
    "chunks": INT.optional(1),
    "cuts": list_of(INTS).optional(()),
    "recompute": BOOL.optional(False),
}
_define("microbatches", attrs=_MICROBATCHES, outputs=None, graphs=1)
_define("place", outputs=None, graphs=1)

# Sharding. `gradient` marks a collective of a backward pass, and `copied` one that Nx may have
# copied into the branches of a `cond`.
_REGION = {"mesh": MESH, "in": list_of(SPEC), "out": list_of(SPEC), "names": STRS.optional(())}
_GROUP = {"axes": STRS, "gradient": BOOL.optional(False), "copied": BOOL.optional(False)}
_REDUCER = {"op": one_of("sum", "product", "max", "min", "and", "or"), "copies": INT.optional(1)}
_define("constrain", 1, {"spec": SPEC}, shapes.same, axes.elementwise)
_OPEN = {"open": BOOL.optional(False), "manual": STRS.optional(())}
_define("shard_map", attrs=_REGION | _OPEN | {"pullback": PULLBACK}, outputs=None, graphs=1)
_define("axis_index", attrs=_GROUP, dtype=_index)

COLLECTIVES = (
    *_define("all_reduce", attrs=_GROUP | _REDUCER, outputs=None),
    *_define("all_gather reduce_scatter", attrs=_GROUP | _AXIS, outputs=None),
    *_define("all_to_all", attrs=_GROUP | {"split_axis": INT, "concat_axis": INT}, outputs=None),
    *_define("permute", attrs=_GROUP | {"pairs": PAIRS}, outputs=None),
)
"""The ops in which a region's devices wait for each other."""


def parse_attributes(op: str, raw: object) -> Attrs:
    """From the wire's map. Keys that the op does not have are ignored."""
    if op not in OPS or OPS[op].internal:
        raise BridgeError(Reason.UNSUPPORTED, f"unknown op {op!r}: upgrade nx-bridge")
    given, known = expect(raw, dict, f"op {op}"), OPS[op].attrs
    if not known:
        return NO_ATTRS
    return Attrs(
        {key: each.read(given.get(key), f"{key!r} of op {op}") for key, each in known.items()}
    )


def attributes(op: str, given: Mapping[str, object]) -> Attrs:
    """From values that a pass has made, with the op's defaults for the rest."""
    defaults = {key: each.default for key, each in OPS[op].attrs.items() if not each.required}
    return Attrs({**defaults, **given}) if defaults or given else NO_ATTRS


def signature(node: Node) -> Signature:
    return OPS[node.op].signature(node)


def flops(node: Node) -> int:
    """Its arithmetic, not counting that of its graphs. Most ops cost one for each element."""
    if node.op in ("dot", "scattered_dot"):
        summed = (node.inputs[0].shape[axis] for axis in node.attrs["contract"][0])
        return 2 * node.type.size * math.prod(summed)
    if node.op == "weight_product":
        return 2 * node.type.size * node.inputs[0].shape[-1]
    if node.op in ("attention", "attention_grad"):
        return attention.flops(node)
    if node.op == "conv_layer":
        return 2 * node.type.size * math.prod(node.inputs[1].shape[:-1])
    if node.op == "conv":
        kernel, order = node.inputs[1], node.attrs["kernel_permutation"]
        return 2 * node.type.size * math.prod(kernel.shape[axis] for axis in order[1:])
    counted = node.inputs[:1] if node.op in REDUCTIONS else node.outputs
    return sum(value.type.size for value in counted)
