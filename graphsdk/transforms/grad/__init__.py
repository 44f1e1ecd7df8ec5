"""Gradients as ordinary nodes. Each operator's rule stands with it in `graphsdk.ops`, and this package applies them."""

from graphsdk.transforms.grad.differentiation import grad

__all__ = ["grad"]
