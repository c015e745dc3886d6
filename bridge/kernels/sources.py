"""What a call tells a kernel about its operands. It needs no JAX or LLVM."""

from typing import NamedTuple


class Source(NamedTuple):
    """Where an operand is among a call's buffers. If the buffer at `chooser` holds i,
    it is i times `buffer_step` buffers after the `first`, and i times `byte_step` into that one.
    If it is `listed`, only its address is there.
    """

    first: int
    chooser: int = -1
    buffer_step: int = 0
    byte_step: int = 0
    listed: bool = False
