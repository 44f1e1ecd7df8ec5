"""The torch kernels, in files named as those of `graphsdk.ops`."""

from graphsdk.runtime.engines.kernels import (  # noqa: F401  (importing them registers their kernels)
    attention,
    attention_blocks,
    dropout,
    elementwise,
    fixed,
    indexing,
    linalg,
    loss,
    moe,
    nn,
    optimizers,
    reduce,
    shape,
)
from graphsdk.runtime.engines.kernels.registry import KERNELS, Kernel

__all__ = ["KERNELS", "Kernel"]
