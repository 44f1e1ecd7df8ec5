"""The kernels of exponentials, logarithms, roots and error functions."""

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ops.functions import is_natural, log_of_base
from graphsdk.runtime.engines.kernels.conversions import with_halves_in_fp32
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel, overwriting_kernel


@kernel(ops.Exp)
def exp(node: Node) -> Kernel:
    if is_natural(node.attrs):
        return torch.exp
    scale, shift = node.attrs["scale"], node.attrs["shift"]
    log_base = log_of_base(node.attrs)
    return with_halves_in_fp32(lambda x: torch.exp((x * scale + shift) * log_base), node.type.dtype)


@overwriting_kernel(ops.Exp)
def exp_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.exp_ if is_natural(node.attrs) else exp(node)


@kernel(ops.Log)
def log(node: Node) -> Kernel:
    if is_natural(node.attrs):
        return torch.log
    scale, shift = node.attrs["scale"], node.attrs["shift"]
    log_base = log_of_base(node.attrs)
    return with_halves_in_fp32(lambda x: torch.log(x * scale + shift) / log_base, node.type.dtype)


@overwriting_kernel(ops.Log)
def log_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.log_ if is_natural(node.attrs) else log(node)


@kernel(ops.Expm1)
def expm1(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.expm1, node.type.dtype)


@kernel(ops.Log1p)
def log1p(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.log1p, node.type.dtype)


@kernel(ops.Sqrt)
def sqrt(node: Node) -> Kernel:
    return torch.sqrt


@overwriting_kernel(ops.Sqrt)
def sqrt_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.sqrt_


@kernel(ops.Rsqrt)
def rsqrt(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.rsqrt, node.type.dtype)  # torch's kernel for half types is less exact.


@kernel(ops.Reciprocal)
def reciprocal(node: Node) -> Kernel:
    return torch.reciprocal


@kernel(ops.Erf)
def erf(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.erf, node.type.dtype)  # torch's kernel for half types is less exact.


@kernel(ops.Erfc)
def erfc(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.erfc, node.type.dtype)
