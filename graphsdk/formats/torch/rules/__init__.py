"""The rules that translate torch's operators, by family. An operator that has none is decomposed by torch."""

from graphsdk.formats.torch.rules import (  # noqa: F401 (importing them registers their rules)
    activations,
    attention,
    complex_numbers,
    convolution,
    creation,
    elementwise,
    indexing,
    linalg,
    norms,
    pooling,
    reductions,
    resizing,
    scattering,
    searching,
    shape,
    strided,
)
from graphsdk.formats.torch.rules.call import COMPLEX_RULES, RULES, WRITE_BACKS

__all__ = ["COMPLEX_RULES", "RULES", "WRITE_BACKS"]
