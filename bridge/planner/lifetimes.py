"""When each tensor takes memory, by the rules of `ir.memory`.

That module counts whole tensors, one graph at a time. Here loops are flattened, and a tensor's size
is left open, because it depends on the plan.
"""

from dataclasses import dataclass

from bridge.ir.memory import SOURCES, VIEWS, is_stored, overwrites
from bridge.planner.steps import Step, Steps, Tensor

PORTS = frozenset(("argument", "result", "join"))

SCATTERS = frozenset(("indexed_add", "indexed_put"))

_QUICK = frozenset(("greater", "greater_equal", "less", "less_equal", "select", "max", "min"))
_POOLING = frozenset(("window_aggregate", "window_scatter_max", "window_scatter_min"))

_FEW_VECTORS = 64
"""A product of up to so many reads a quantized matrix as it is stored."""


@dataclass(frozen=True, slots=True)
class Lifetime:
    """The last time that a tensor is needed, and whether it has a buffer of its own until then."""

    end: int
    stored: bool

    written: bool
    """It is in memory at all, if only in the buffer of a result or of a loop's state."""


def lifetimes(steps: Steps) -> dict[Tensor, Lifetime]:
    found: dict[Tensor, Lifetime] = {}
    for step in reversed(steps.steps):
        for tensor in step.outputs:
            end = max(step.time, tensor.needed_until)
            for read in tensor.reads:
                made = [found[each] for each in read.step.outputs if each in found]
                if read.step.op not in PORTS and made and not made[0].written:
                    end = max(end, made[0].end)
                else:
                    outputs = read.step.outputs
                    reused = any(overwrites(read.step.op, x.type, tensor.type) for x in outputs)
                    end = max(end, read.time - reused)
            written = not _fused(tensor)
            stored = written and not tensor.held and not _lands(tensor)
            found[tensor] = Lifetime(end, stored, written)
    return found


def is_blank(step: Step) -> bool:
    """Whether it makes a tensor from nothing, and so in whichever layout its reader wants."""
    return step.op in SOURCES and not step.reads


def _fused(tensor: Tensor) -> bool:
    op = tensor.step.op
    if op in VIEWS:
        return True
    readers = _readers(tensor)
    if op == "dequantize":
        few = 2 * _FEW_VECTORS * tensor.type.size
        return all(reader.op == "dot" and reader.flops <= few for reader in readers)
    if op == "transpose" and all(reader.op == "dot" for reader in readers):
        return True
    if is_blank(tensor.step) and all(each.op in SCATTERS for each in readers):
        return True
    ops = [reader.op for reader in readers]
    if _quick_source(tensor) not in (None, tensor):
        # XLA computes it again in each reader that can fuse it, since that reads no more.
        return all(each in _POOLING or not is_stored(op, [each]) for each in ops)
    return not is_stored(op, ops)


def _quick_source(tensor: Tensor, depth: int = 2) -> Tensor | None:
    """The one tensor of which it is a quick function, as a ReLU and its mask are. Else itself."""
    if tensor.step.op in SOURCES:
        return None
    if tensor.step.op not in _QUICK or not depth:
        return tensor
    sources = {_quick_source(read.tensor, depth - 1) for read in tensor.step.reads} - {None}
    return sources.pop() if len(sources) == 1 else tensor


def _lands(tensor: Tensor) -> bool:
    """Whether it is made in the place of a result, or of a loop's state."""
    if tensor.step.op in PORTS:
        return False
    return any(reader.op in PORTS for reader in _readers(tensor))


def _readers(tensor: Tensor) -> set[Step]:
    found, waiting = set(), [tensor]
    while waiting:
        for read in waiting.pop().reads:
            if read.step.op in VIEWS and read.step.op != "after":
                waiting.extend(read.step.outputs)
            else:
                found.add(read.step)
    return found
