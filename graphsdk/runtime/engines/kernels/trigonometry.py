"""The kernels of trigonometric and hyperbolic functions."""

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.conversions import with_halves_in_fp32, with_promotion
from graphsdk.runtime.engines.kernels.registry import Kernel, kernel


@kernel(ops.Sin)
def sin(node: Node) -> Kernel:
    return torch.sin


@kernel(ops.Cos)
def cos(node: Node) -> Kernel:
    return torch.cos


@kernel(ops.Tan)
def tan(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.tan, node.type.dtype)


@kernel(ops.Asin)
def asin(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.asin, node.type.dtype)


@kernel(ops.Acos)
def acos(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.acos, node.type.dtype)


@kernel(ops.Atan)
def atan(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.atan, node.type.dtype)


@kernel(ops.Atan2)
def atan2(node: Node) -> Kernel:
    return with_promotion(with_halves_in_fp32(torch.atan2, node.type.dtype), node)


@kernel(ops.Sinh)
def sinh(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.sinh, node.type.dtype)


@kernel(ops.Cosh)
def cosh(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.cosh, node.type.dtype)


@kernel(ops.Asinh)
def asinh(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.asinh, node.type.dtype)


@kernel(ops.Acosh)
def acosh(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.acosh, node.type.dtype)


@kernel(ops.Atanh)
def atanh(node: Node) -> Kernel:
    return with_halves_in_fp32(torch.atanh, node.type.dtype)
