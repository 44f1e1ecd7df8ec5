"""Gradients as ordinary nodes. docs/architecture.md explains how."""

from graphsdk.transforms.gradients import arithmetic, collectives, layers, movement  # noqa: F401  (they fill RULES)
from graphsdk.transforms.gradients.backward import grad

__all__ = ["grad"]
