"""Every change of element type."""

from jax import lax

from bridge.graph.types import DType
from bridge.lower.table import Array


def cast(x: Array, dtype: DType) -> Array:
    """Convert `x` to an Nx type."""
    return x if x.dtype == dtype.storage else lax.convert_element_type(x, dtype.storage)
