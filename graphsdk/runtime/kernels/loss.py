import torch

from graphsdk.ir import Node
from graphsdk.runtime.kernels.registry import Kernel, Tensor, checked_indices, kernel
from graphsdk.runtime.tensors import TORCH


@kernel("SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(node: Node) -> Kernel:
    dtype = TORCH[node.type.dtype]

    def run(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        index = checked_indices(labels, features.shape[-1], "labels", negative=False).unsqueeze(-1)
        logs = torch.log_softmax(features, -1, dtype)
        picked = logs.gather(-1, index)
        return picked.squeeze(-1).neg(), logs.exp_().scatter_(-1, index, picked.expm1())

    return run
