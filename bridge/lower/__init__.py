"""Lowers a program to JAX. Importing a family's module puts its rules in the table."""

import jax

from bridge.lower import (
    attention,
    binary,
    callbacks,
    collectives,
    contraction,
    control,
    creation,
    fourier,
    indexing,
    linalg,
    modules,
    ordering,
    python_calls,
    randomness,
    reductions,
    regions,
    scan,
    shapes,
    sorting,
    unary,
    views,
    weights,
    windows,
)
from bridge.lower.loop import as_function
from bridge.lower.table import RULES, Destination

# Without it, JAX silently truncates 64-bit values.
jax.config.update("jax_enable_x64", True)

__all__ = [
    "RULES",
    "Destination",
    "as_function",
    "attention",
    "binary",
    "callbacks",
    "collectives",
    "contraction",
    "control",
    "creation",
    "fourier",
    "indexing",
    "linalg",
    "modules",
    "ordering",
    "python_calls",
    "randomness",
    "reductions",
    "regions",
    "scan",
    "shapes",
    "sorting",
    "unary",
    "views",
    "weights",
    "windows",
]
