"""The kernels of operators on the bits of integers."""

import numpy as np
import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.arithmetic import binary, in_numpy
from graphsdk.runtime.engines.kernels.conversions import with_promotion, with_unsigned
from graphsdk.runtime.engines.kernels.registry import Kernel, kernel


@kernel(ops.BitwiseAnd)
def bitwise_and(node: Node) -> Kernel:
    return binary(node, torch.bitwise_and)


@kernel(ops.BitwiseOr)
def bitwise_or(node: Node) -> Kernel:
    return binary(node, torch.bitwise_or)


@kernel(ops.BitwiseXor)
def bitwise_xor(node: Node) -> Kernel:
    return binary(node, torch.bitwise_xor)


@kernel(ops.LeftShift)
def left_shift(node: Node) -> Kernel:
    return binary(node, torch.bitwise_left_shift)


@kernel(ops.RightShift)
def right_shift(node: Node) -> Kernel:
    return with_promotion(in_numpy(np.right_shift), node)  # torch cannot shift the wide unsigned dtypes.


@kernel(ops.Invert)
def invert(node: Node) -> Kernel:
    return with_unsigned(torch.bitwise_not, node.type.dtype)
