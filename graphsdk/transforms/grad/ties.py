"""Gradients of values that several stages of a pipeline share, such as an embedding that is also the output layer.

Each stage has a graph of its own, so such a gradient cannot be summed in the middle of the backward pass, as one is
between ranks that do the same work. It is summed when the stage's backward pass is over.

A builder cannot see whether a group joins different stages or copies of one stage. So the run counts the members that
have the loss. The loss must be equal on those members, and each contributes an equal share of it.
"""

from collections.abc import Collection, Iterable, Sequence

from graphsdk import ops
from graphsdk.analysis.communication import reduction_of
from graphsdk.builder import GraphDraft, node_of, with_provenance
from graphsdk.ir import Node, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.hcom import HcomCheckLoss
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, sum_all


class Ties:
    """Sums the gradients of tied values, which several stages hold, over the groups that join those stages."""

    def __init__(self, draft: GraphDraft, groups: Iterable[str], y: Tensor | None, summed: Collection[str]) -> None:
        """Add the nodes that count the losses in each group. In the groups of `summed`, each rank's y is its own."""
        self._loss_counts: dict[str, Tensor] = {}  # for the groups that share this rank's y
        for group in sorted(groups):
            if y is None or group in summed:
                _count_losses(draft, group, None)
            else:
                self._loss_counts[group] = _count_losses(draft, group, y)

    def share_of(self, seed: Tensor) -> Tensor:
        """Divide the gradient of y by the number of ranks that have this loss, so that it counts once in a sum."""
        for count in self._loss_counts.values():
            seed = as_dtype(seed / count, seed.data_type)
        return seed

    def join(self, xs: Sequence[Tensor], dxs: Sequence[Tensor], groups_of: Sequence[Collection[str]]) -> list[Tensor]:
        """Return the whole gradient of each of xs, from this rank's part of it and the groups that hold that x.

        The gradients are summed in the order of their names, because that is an order on which the stages agree.
        """
        whole = list(dxs)
        for index in sorted(range(len(xs)), key=lambda index: _tied_name(xs[index])):
            whole[index] = self._whole_gradient(xs[index], dxs[index], groups_of[index])
        return whole

    def _whole_gradient(self, x: Tensor, dx: Tensor, groups: Collection[str]) -> Tensor:
        for group in sorted(groups):
            with with_provenance(tied_variable=_tied_name(x)):
                dx = ops.HcomAllReduce(dx, "sum", group)
        for group, count in self._loss_counts.items():
            if group not in groups:
                # Each rank with the loss has an x of its own, so no sum makes up for the division in `share_of`.
                dx = as_dtype(dx * count, dx.data_type)
        return dx


def is_loss_count(node: Node) -> bool:
    """Whether an earlier backward pass counts the losses at this node. Its group may join different stages."""
    is_backward = node.provenance.gradient_of is not None
    return is_backward and reduction_of(node) == "sum" and node.type.dtype not in dtypes.FLOATS


def _count_losses(draft: GraphDraft, group: str, y: Tensor | None) -> Tensor:
    """Count the members of a group that have a loss, and make the run check that those losses are equal."""
    count = ops.HcomAllReduce(draft.constant(0 if y is None else 1), "sum", group)
    loss = draft.constant(0.0) if y is None else as_dtype(sum_all(at_least_fp32(y)), dtypes.FP32)
    mean = ops.HcomAllReduce(loss, "sum", group) / ops.Maximum(count, 1)
    # A rank with no loss brings the mean, which passes the check exactly if the others agree.
    HcomCheckLoss(mean if y is None else loss, group)
    return count


def _tied_name(x: Tensor) -> str:
    """Return the name by which the stages know that they mean the same value."""
    node = node_of(x)
    if node.is_variable:
        return str(node.attrs["shared_name"]) or "a variable with no name"
    return node.name if node.is_input else "a computed value"
