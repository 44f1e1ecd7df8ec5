"""The rules that translate torch's operators, by family. An operator that has none is decomposed by torch."""

from graphsdk.formats.torch.rules import (  # noqa: F401 (importing them registers their rules)
    attention,
    creation,
    elementwise,
    indexing,
    linalg,
    norms,
    reductions,
    scattering,
    shape,
    spatial,
)
from graphsdk.formats.torch.rules.call import RULES, WRITE_BACKS

__all__ = ["RULES", "WRITE_BACKS"]
