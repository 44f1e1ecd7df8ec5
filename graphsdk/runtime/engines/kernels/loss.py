from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, checked_indices, kernel
from graphsdk.runtime.engines.tensors import TORCH


@kernel(ops.SparseSoftmaxCrossEntropyWithLogits)
def cross_entropy(node: Node) -> Kernel:
    dtype = TORCH[node.type.dtype]

    def run(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        index = checked_indices(labels, features.shape[-1], "labels", negative=False).unsqueeze(-1)
        if not features.numel():
            return features.new_empty(labels.shape, dtype=dtype), features.to(dtype)
        features = features.to(dtype)
        shifted = features - features.amax(-1, keepdim=True)
        picked = shifted.gather(-1, index)
        # The other classes are summed apart from the label's, so that a loss near 0 keeps its digits.
        weights = shifted.exp_().scatter_(-1, index, 0)
        others = weights.sum(-1, keepdim=True)
        loss = (others + picked.expm1()).log1p_().sub_(picked)
        return loss.squeeze(-1), weights.scatter_(-1, index, -others).div_(others + picked.exp())

    return run
