"""The torch kernels, in files named as those of `graphsdk.ops`."""

from graphsdk.runtime.kernels import (  # noqa: F401  (they fill KERNELS)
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
from graphsdk.runtime.kernels.registry import KERNELS, Kernel

__all__ = ["KERNELS", "Kernel"]
