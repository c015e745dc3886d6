"""Control flow. A node's inputs go to its graphs' parameters; the rest they read from outside."""

from collections.abc import Sequence

from jax import lax

from bridge.ir import effects
from bridge.ir.program import Graph, Node, Value
from bridge.lower.casting import as_bits, cast, from_bits
from bridge.lower.table import Array, Context, rule
from bridge.target import Quirk


def _truth(x: Array) -> Array:
    return lax.ne(x, lax.full_like(x, 0))


@rule("call")
def _call(context: Context, node: Node, *args: Array) -> list[Array]:
    return context.run(node.graphs[0], *args)


@rule("cond")
def _cond(context: Context, node: Node, predicate: Array, *args: Array) -> list[Array]:
    def branch(graph: Graph) -> list[Array]:
        return _as_outputs(node, context.run(graph, *args))

    on_true, on_false = node.graphs
    return list(lax.cond(_truth(predicate), lambda: branch(on_true), lambda: branch(on_false)))


@rule("while")
def _while(context: Context, node: Node, *initial: Array) -> list[Array]:
    condition, body = node.graphs
    can_end_early = effects.can_end_early(node)
    # What is updated in place is carried in the form that its update takes.
    widens = context.target.has(Quirk.WIDENS_UPDATES)
    in_bits = [widens and _is_updated(value) for value in body.results]

    def packed(values: Sequence[Array]) -> list[Array]:
        pairs = zip(_as_outputs(node, list(values)), in_bits, strict=True)
        return [as_bits(x) if is_packed else x for x, is_packed in pairs]

    def unpacked(carry: list[Array]) -> list[Array]:
        rows = zip(carry, node.outputs, in_bits, strict=True)
        return [from_bits(x, value.dtype) if is_packed else x for x, value, is_packed in rows]

    def step(carry: list[Array]) -> list[Array]:
        return packed(context.run(body, *unpacked(carry)))

    def test(carry: list[Array]) -> tuple[Array, list[Array]]:
        # A condition with callbacks also returns the token, which replaces the carry's.
        predicate, *token = context.run(condition, *unpacked(carry))
        carry = [*carry[: len(carry) - len(token)], *token]
        if can_end_early:
            # Its callbacks' answers may be all that would have ended the loop.
            return _truth(predicate) & (carry[-1] != effects.FAILED), carry
        return _truth(predicate), carry

    carry = packed(initial)
    if condition.contains("callback"):
        # Callbacks cannot run in a loop's own condition, so the body computes it.
        _, carry = lax.while_loop(lambda state: state[0], lambda s: test(step(s[1])), test(carry))
    else:
        carry = lax.while_loop(lambda state: test(state)[0], step, carry)
    return unpacked(carry)


def _is_updated(value: Value) -> bool:
    """Whether it is the result of an update in place, or of a loop of them."""
    node = value.producer
    if node and node.op == "while":
        return _is_updated(node.graphs[1].results[node.outputs.index(value)])
    return node is not None and node.op == "put_slice"


def _as_outputs(node: Node, arrays: list[Array]) -> list[Array]:
    return [cast(x, value.type.dtype) for x, value in zip(arrays, node.outputs, strict=True)]
