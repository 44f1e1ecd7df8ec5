"""The kernel of the cross-entropy loss."""

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.indexing import checked_indices
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.tensors import TORCH


@kernel(ops.SparseSoftmaxCrossEntropyWithLogits)
def cross_entropy(node: Node) -> Kernel:
    """The kernel returns the loss, and its gradient with respect to the features."""
    dtype = TORCH[node.type.dtype]

    def run(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        label_index = checked_indices(labels, features.shape[-1], "labels", allow_negative=False).unsqueeze(-1)
        if not features.numel():
            return features.new_empty(labels.shape, dtype=dtype), features.to(dtype)
        features = features.to(dtype)
        logits = features - features.amax(-1, keepdim=True)
        label_logit = logits.gather(-1, label_index)
        # The other classes are summed apart from the label's, so that a loss near 0 keeps its digits.
        exponentials = logits.exp_().scatter_(-1, label_index, 0)
        sum_of_others = exponentials.sum(-1, keepdim=True)
        loss = (sum_of_others + label_logit.expm1()).log1p_().sub_(label_logit)
        gradient = exponentials.scatter_(-1, label_index, -sum_of_others).div_(sum_of_others + label_logit.exp())
        return loss.squeeze(-1), gradient

    return run
