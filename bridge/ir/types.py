"""Nx's element types, and tensor types."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from bridge import limits
from bridge.errors import BridgeError, Reason
from bridge.fields import expect, expect_list, expect_row

Shape = tuple[int, ...]
Kind = Literal["signed", "unsigned", "float", "complex"]


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type under Nx's name. Each exists once, in `DTYPES`.

    Types narrower than a byte are stored a byte each, on the link and on devices, because XLA's
    2-bit types give garbage in gather, sort and reshard (JAX 0.10.2 and 0.12.1).
    """

    name: str
    kind: Kind
    bits: int
    storage: np.dtype[Any]

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")


def _dtypes() -> dict[str, DType]:
    found = [
        DType("f8", "float", 8, np.dtype(ml_dtypes.float8_e5m2)),
        DType("f8_e4m3fn", "float", 8, np.dtype(ml_dtypes.float8_e4m3fn)),
        DType("bf16", "float", 16, np.dtype(ml_dtypes.bfloat16)),
        *(DType(f"f{n}", "float", n, np.dtype(f"float{n}")) for n in (16, 32, 64)),
        *(DType(f"c{n}", "complex", n, np.dtype(f"complex{n}")) for n in (64, 128)),
    ]
    for n in (2, 4, 8, 16, 32, 64):
        found.append(DType(f"s{n}", "signed", n, np.dtype(f"int{max(n, 8)}")))
        found.append(DType(f"u{n}", "unsigned", n, np.dtype(f"uint{max(n, 8)}")))
    return {dtype.name: dtype for dtype in found}


DTYPES = _dtypes()


@dataclass(frozen=True, slots=True)
class TensorType:
    """An element type and a shape."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.storage.itemsize

    def __str__(self) -> str:
        return self.dtype.name + "".join(f"[{size}]" for size in self.shape)

    def encode(self) -> list[object]:
        return [self.dtype.name, list(self.shape)]

    @classmethod
    def decode(cls, value: object) -> "TensorType":
        """Read `[type name, shape]`."""
        name, sizes = expect_row(value, 2, "a tensor type")
        return cls._within_limits(
            expect(name, str, "an element type"), expect_list(sizes, int, "a shape")
        )

    @classmethod
    @functools.lru_cache(1024)
    def _within_limits(cls, name: str, shape: Shape) -> "TensorType":
        """A program of thousands of values has a few dozen types."""
        dtype = DTYPES.get(name)
        if dtype is None:
            raise BridgeError(Reason.BAD_PROGRAM, f"unknown element type {name!r}")
        if len(shape) > limits.RANK:
            raise BridgeError(
                Reason.LIMIT,
                f"a tensor has {len(shape)} axes, over the limit of {limits.RANK}: merge some "
                "with Nx.reshape/2 on another backend first",
            )
        if any(size < 0 for size in shape):
            raise BridgeError(Reason.BAD_PROGRAM, f"invalid shape {shape}")
        decoded = cls(dtype, shape)
        if math.prod(size or 1 for size in shape) * dtype.storage.itemsize > limits.TENSOR_BYTES:
            raise BridgeError(
                Reason.LIMIT, f"{decoded} is over the limit of {limits.TENSOR_BYTES} bytes a tensor"
            )
        return decoded
