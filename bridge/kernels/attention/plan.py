"""Which attention kernels there are, and what they are told. It needs no LLVM."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from bridge.kernels.names import PREFIX

ROWS, KEYS = 128, 96
"""The queries and the keys of a block."""

MOST_FEATURES = 256
FEW_ROWS = 8

FEATURE_GROUP = 32
"""The gradient's kernel takes features that are padded to a multiple of this."""

WIDENED = 8
"""Keys and values may be the bits of bf16, if their features are a multiple of this."""

INPUTS = ("q", "k", "v", "first", "end", "keep", "bias")
OUTPUTS = ("output", "peak", "total")
GRADIENT_INPUTS = ("peak", "total", "mean", "cotangent")
GRADIENTS = ("dq", "dk", "dv")
KEY = ("first_word", "second_word")


@dataclass(frozen=True, slots=True)
class AttentionKernel:
    backward: bool

    dense: bool
    """`keep` or `bias` differs between the rows of a block, so each lane reads its own."""

    narrow: bool
    """There are at most `FEW_ROWS` queries for a head of the keys, as in decoding."""

    drops: bool = False
    """It takes `KEY` after its other inputs. Their strides are followed by the count of all the
    weights, and the three numbers of a draw."""

    @property
    def key(self) -> tuple[str, ...]:
        return KEY if self.drops else ()

    @property
    def name(self) -> str:
        flags = (flag for flag in ("backward", "dense", "narrow", "drops") if getattr(self, flag))
        return "_".join([f"{PREFIX}attention", *flags])


KERNELS = {
    kernel.name: kernel
    for backward, narrow in ((False, False), (False, True), (True, False))
    for dense in (False, True)
    for drops in (False, True)
    for kernel in [AttentionKernel(backward, dense, narrow, drops)]
}

N = TypeVar("N")


class Sizes(NamedTuple, Generic[N]):
    """Four strides, in bytes, follow for each of `INPUTS`."""

    tasks: N
    heads: N
    shared: N
    """How many heads of the queries share one of the keys."""
    queries: N
    keys: N
    features: N
    value_features: N
    masked_scores: N
    masked_bias: N
    scale: N
    """This and the next two hold the bits of a float."""
    fill: N
    threshold: N
