"""The rule table, and what a rule is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax
from numpy.typing import NDArray

from bridge.ir.program import Graph, Node
from bridge.ir.sharding import Mesh
from bridge.kernels.views import Operand
from bridge.target import Target

Array = jax.Array
JaxMesh = jax.sharding.Mesh | jax.sharding.AbstractMesh

Host = Callable[[int, Node, Sequence[NDArray[Any]]], Sequence[NDArray[Any]] | None]
"""Answers a `callback` node, given the token's value and its other inputs. None is a failure."""


@dataclass(frozen=True, slots=True)
class Destination:
    """What a program is lowered for: a target, and its devices or their stand-ins."""

    target: Target

    mesh: Callable[[Mesh], JaxMesh]
    """Makes JAX's mesh from ours: over real devices to run, or abstract to export."""

    host: Host | None = None
    """None where callbacks cannot run."""


class Context(Protocol):
    """The lowering in progress."""

    @property
    def destination(self) -> Destination: ...

    @property
    def target(self) -> Target: ...

    @property
    def precision(self) -> jax.lax.Precision: ...

    @property
    def mesh(self) -> Mesh | None:
        """The program's mesh."""

    @property
    def optimize(self) -> bool:
        """The program's option."""

    def run(self, graph: Graph, *args: Array) -> list[Array]:
        """Lower a nested graph. Arguments are cast to the types of its parameters."""


Rule = Callable[..., Operand | Sequence[Array]]
"""`rule(context, node, *inputs)`. The loop casts what it returns to the node's output types."""

RULES: dict[str, Rule] = {}

TAKES_MASKS: set[str] = set()
"""The ops whose rules may be given a `u8` input as the booleans that a comparison returned."""

R = TypeVar("R", bound=Rule)


def rule(*ops: str, masks: bool = False) -> Callable[[R], R]:
    """Register the rule for one op or several."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(ops, function))
        if masks:
            TAKES_MASKS.update(ops)
        return function

    return register
