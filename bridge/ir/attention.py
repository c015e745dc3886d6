"""What the ops `attention` and `attention_grad` mean.

`attention` takes, each with the axes batch, heads, positions and features:

- queries, keys and values. Keys and values may have fewer heads, each shared by adjacent queries;
- `first` and `end`, the range of keys that each query may see, and `keep`, a mask over those;
- `bias`. These last four broadcast against the scores.

A visible score is `scale * q . k + bias`. Any other is `fill`, plus the scaled product if
`masked_scores`, plus the bias if `masked_bias`. The outputs are the softmax's product with the
values, each row's highest score, and each row's sum of `exp(score - highest)`.

`attention_grad` takes the same inputs, those outputs and the cotangent of the first. With `d` the
gradient of the scores, it gives `d . k`, `d . q` and the values' gradient, the last two for each
head of the queries. A fourth output, if there is one, is `d` itself.

With dropout, both ops also take the two words of a key, last. A weight then counts only if its
element of `random_bits`, in the shape of the scores, passes the attribute `draw`.
"""

from bridge.ir.attributes import Attrs
from bridge.ir.program import Node, Value
from bridge.ir.signature import Labels, Signature

QUERIES, KEYS = 256, 512
"""The positions in a block of XLA's ops. A head's scores then fit in a core's cache."""

ABSORBING = -1e8
"""A score that is added to this, or to less, is lost in the rounding."""


def key_of(node: Node) -> tuple[Value, ...]:
    """The key of its dropout, or nothing."""
    return node.inputs[-2:] if node.attrs["draw"] else ()


def is_one_block(node: Node) -> bool:
    """One block needs no loop, so it is worth a somewhat larger one."""
    queries, keys = (x.shape[2] for x in node.inputs[:2])
    return queries * keys <= 2 * QUERIES * KEYS and keys <= 2 * KEYS


def skip_threshold(attrs: Attrs) -> float | None:
    """Masked keys weigh nothing in a row whose highest score is above this. None if they might.

    A row with no such score, like that of a padding token, attends to its masked keys too.
    """
    fill: float = attrs["fill"]
    exact = not (attrs["masked_scores"] or attrs["masked_bias"])
    return fill / 2 if fill <= (-1000 if exact else ABSORBING) else None


def signature(node: Node) -> Signature:
    """It splits by batch and by head. With shared heads, a split must divide both counts."""
    q = node.inputs[0]

    def labels(x: Value) -> Labels:
        if not x.shape:
            return ()
        batch, heads = (
            axis if x.shape[axis] > 1 or q.shape[axis] == 1 else None for axis in (0, 1)
        )
        return batch, heads, None, None

    return Signature(tuple(map(labels, node.inputs)), tuple(map(labels, node.outputs)))


def flops(node: Node) -> int:
    q, k, v = node.inputs[:3]
    pairs = q.type.size // max(q.shape[3], 1) * k.shape[2]
    return pairs * (q.shape[3] + v.shape[3]) * (2 if node.op == "attention" else 5)
