"""The torch kernels, in files named as those of `graphsdk.ops`."""

from graphsdk.runtime.kernels import attention, elementwise, indexing, linalg, moe, nn, reduce, shape  # noqa: F401
from graphsdk.runtime.kernels.registry import KERNELS, Kernel

__all__ = ["KERNELS", "Kernel"]
