"""The rules of the native engine, a file for each family. `registry` says what a rule does."""

from graphsdk.runtime.engines.native.rules import (  # noqa: F401  (importing them registers their rules)
    attention,
    collectives,
    elementwise,
    indexing,
    layout,
    products,
    rows,
)
from graphsdk.runtime.engines.native.rules.registry import RULES

__all__ = ["RULES"]
