"""Chooses how attention runs: in a kernel of ours, in cuDNN's, or in blocks of XLA's ops."""

from dataclasses import replace

import numpy as np

from bridge import kernels
from bridge.ir.attention import key_of
from bridge.ir.pattern import match, op
from bridge.ir.program import Node
from bridge.kernels.attention import call
from bridge.kernels.attention.plan import MOST_FEATURES, WIDENED
from bridge.kernels.views import Operand, View, copied
from bridge.lower.attention import blocks, cudnn
from bridge.lower.casting import as_bits, convert
from bridge.lower.partitioner import partitioned
from bridge.lower.table import Array, Context, rule

_SWAPPED = op("transpose", attrs={"axes": (0, 2, 1, 3)})


@rule("attention", "attention_grad", masks=True)
def _attention(context: Context, node: Node, *operands: Operand) -> list[Array]:
    is_forward, count = node.op == "attention", len(operands) - len(key_of(node))
    operands, key = operands[:count], tuple(map(copied, operands[count:]))
    if _has_kernel(context, node) and is_forward:
        return _forward_kernel(node, operands, key)
    if _has_kernel(context, node):
        given = (copied(_for_kernel(at, x)) for at, x in enumerate(operands))
        return call.attention_grad(node.attrs, *given, key=key)
    args = tuple(map(copied, operands))
    fused = not partitioned(context) and cudnn.fits(context, node)

    def blocked() -> list[Array]:
        if is_forward:
            return blocks.forward(context, node, args, key)
        # cuDNN may have run the forward pass, and keeps its sums to itself.
        return blocks.backward(context, node, args, key, has_sums=not fused)

    return cudnn.attend(node, args, blocked) if fused else blocked()


def _has_kernel(context: Context, node: Node) -> bool:
    """The partitioner cannot split a kernel, and would gather its operands."""
    features = (x.shape[3] for x in node.inputs[1:3])
    return (
        kernels.run_on(context.target)
        and not partitioned(context)
        and node.type.dtype.name == "f32"
        and len(node.outputs) == 3
        and all(0 < size <= MOST_FEATURES for size in features)
    )


def _for_kernel(position: int, x: Operand) -> Operand:
    dtype = np.dtype({3: np.int32, 4: np.int32, 5: np.uint8}.get(position, np.float32))
    return x if x.dtype == dtype else convert(copied(x), dtype)


def _as_stored(x: Operand) -> Operand:
    return replace(x, arrays=tuple(map(as_bits, x.arrays))) if isinstance(x, View) else as_bits(x)


def _forward_kernel(
    node: Node, operands: tuple[Operand, ...], key: tuple[Array, ...]
) -> list[Array]:
    swapped = [at for at, x in enumerate(node.inputs[:3]) if match(_SWAPPED, x) is not None]
    is_bf16 = all(x.dtype.name == "bf16" and x.shape[3] % WIDENED == 0 for x in node.inputs[1:3])
    given = [
        _as_stored(x) if is_bf16 and at in (1, 2) else _for_kernel(at, x)
        for at, x in enumerate(operands)
    ]
    return call.attention(node.attrs, *given, swapped=swapped, key=key)
