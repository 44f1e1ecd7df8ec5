"""Gradients as ordinary nodes. docs/architecture.md explains how."""

from graphsdk.transforms.grad import arithmetic, collectives, layers, movement  # noqa: F401  (they fill RULES)
from graphsdk.transforms.grad.backward import grad

__all__ = ["grad"]
