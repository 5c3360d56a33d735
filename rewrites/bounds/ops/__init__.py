"""One entry per op, by family. Importing a family registers it."""

from halfcheck.rewrites.bounds.ops import (
    activations,
    arithmetic,
    attention,
    generators,
    logic,
    lookups,
    moves,
    norms,
    products,
    reductions,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "generators",
    "logic",
    "lookups",
    "moves",
    "norms",
    "products",
    "reductions",
    "windows",
]
