"""Turns the transpose of a product into the product of its operands in the other order.

That is how Nx writes every weight's gradient. XLA's own rewrite of it copies an operand and misses
the CPU's quickest kernel (JAX 0.10.2).
"""

from bridge.ir.pattern import op
from bridge.ir.program import Node, Value
from bridge.ir.rewrite import Builder, Rules

RULES = Rules()

_HUGE = 2**24


@RULES.on(op("transpose", op("dot", "x", "y", name="dot")))
def _swapped_product(b: Builder, node: Node, dot: Value, x: Value, y: Value) -> Value | None:
    """A product's axes are the batch, then the free ones of each operand in turn."""
    assert dot.producer
    contract, batch = dot.producer.attrs["contract"], dot.producer.attrs["batch"]
    first, second = len(batch[0]), len(x.shape) - len(contract[0])
    swap = (*range(first), *range(second, len(dot.shape)), *range(first, second))
    if node.attrs["axes"] != swap or b.uses(dot) > 1:
        return None
    return b.op("dot", y, x, dtype=dot.dtype, contract=contract[::-1], batch=batch[::-1])


@RULES.on(op("dot", "x", "y", where=lambda x: x.inputs[0].type.size >= _HUGE), "swapped_product")
def _smaller_operand_first(b: Builder, node: Node, x: Value, y: Value) -> Value | None:
    """XLA transposes a first operand whose summed axes lead, such as the gradient of all logits."""
    contract, size = node.attrs["contract"], node.type.size
    if (
        b.partitioned
        or node.attrs["batch"][0]
        or len(x.shape) - 1 in contract[0]
        or x.type.size < 1.5 * (y.type.size + size)
    ):
        return None
    swapped = b.op("dot", y, x, dtype=node.type.dtype, contract=contract[::-1], batch=((), ()))
    first, rank = len(y.shape) - len(contract[1]), len(swapped.shape)
    # Otherwise XLA would fold the transpose, and so would the rule above.
    return b.transpose(b.op("after", swapped, y), (*range(first, rank), *range(first)))
