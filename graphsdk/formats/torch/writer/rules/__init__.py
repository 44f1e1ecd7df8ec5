"""The rules that write operators as torch code, by family. An operator with none is written as its decomposition."""

from graphsdk.formats.torch.writer.rules import (
    attention,
    collectives,
    elementwise,
    images,
    indexing,
    nn,
    products,
    reductions,
    shapes,
    training,
)
from graphsdk.formats.torch.writer.rules.registry import RULES, has_rule

_FAMILIES = (attention, collectives, elementwise, images, indexing, nn, products, reductions, shapes, training)

__all__ = ["RULES", "has_rule"]
