"""The loop over a graph. It knows no op."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import jax
import numpy as np

from bridge.errors import BridgeError, Reason
from bridge.ir.ops import READS_IN_PLACE
from bridge.ir.program import Graph, Node, Program, Value
from bridge.ir.sharding import Mesh
from bridge.kernels import library
from bridge.kernels.views import Operand, View, copied
from bridge.lower.casting import cast
from bridge.lower.table import RULES, TAKES_MASKS, Array, Destination
from bridge.target import Target


def as_function(program: Program, destination: Destination) -> Callable[..., list[Array]]:
    """The program as a function of its arguments, for JAX to trace. Its passes must have run."""
    precision = jax.lax.Precision(program.precision)

    def function(*args: Array) -> list[Array]:
        return _Lowering(destination, precision, program.mesh, program.optimize).run(
            program.body, *args
        )

    function.__name__ = function.__qualname__ = program.name
    return function


@dataclass(slots=True)
class _Lowering:
    destination: Destination
    precision: jax.lax.Precision
    mesh: Mesh | None
    optimize: bool
    _values: dict[Value, Operand] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.destination.target

    def run(self, graph: Graph, *args: Array) -> list[Array]:
        self._bind(graph.params, args, "a graph's parameters")
        with library.in_sequence():
            for node in graph.nodes:
                with jax.named_scope(node.label) if node.label else nullcontext():
                    self._bind(node.outputs, self._apply(node), node.op)
        return [self._read(value) for value in graph.results]

    def _apply(self, node: Node) -> Sequence[Operand]:
        masks, in_place = node.op in TAKES_MASKS, READS_IN_PLACE.get(node.op, ())
        inputs = [
            self._values[value]
            if position in in_place and isinstance(self._values[value], View)
            else self._read(value, masks=masks)
            for position, value in enumerate(node.inputs)
        ]
        try:
            result = RULES[node.op](self, node, *inputs)
        except BridgeError:
            raise
        except Exception as error:
            types = ", ".join(str(value.type) for value in node.inputs)
            message = f"cannot lower {node.op}({types}): {error}"
            raise BridgeError(Reason.BAD_PROGRAM, message) from error
        return result if isinstance(result, list | tuple) else (result,)

    def _bind(self, values: tuple[Value, ...], arrays: Sequence[Operand], what: str) -> None:
        declared = [value.type.shape for value in values]
        found = [array.shape for array in arrays]
        if declared != found:
            raise BridgeError(Reason.BAD_PROGRAM, f"{what}: declared {declared}, got {found}")
        for value, array in zip(values, arrays, strict=True):
            if isinstance(array, View) or (array.dtype == np.bool_ and value.dtype.name == "u8"):
                self._values[value] = array
            else:
                self._values[value] = cast(array, value.dtype)

    def _read(self, value: Value, *, masks: bool = False) -> Array:
        array = copied(self._values[value])
        return cast(array, value.type.dtype) if array.dtype == np.bool_ and not masks else array
