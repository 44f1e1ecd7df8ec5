"""Gradients of values that several stages of a pipeline share, such as an embedding that is also the output layer.

Each stage has a graph of its own, so such a gradient cannot be summed in the middle of the backward pass, as one is
between ranks that do the same work. It is summed when the stage's backward pass is over.

A builder cannot see whether a group joins different stages or copies of one stage. So the run counts the members that
have the loss, which must be equal on those, and each contributes its share of it.
"""

from collections.abc import Collection, Iterable, Sequence

from graphsdk import ops
from graphsdk.builder import GraphDraft, node_of, with_provenance
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.hcom import HcomCheckLoss
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, sum_all


class Ties:
    def __init__(self, draft: GraphDraft, groups: Iterable[str], y: Tensor | None, summed: Collection[str]) -> None:
        """Add the nodes that count the losses in each group. In the groups of `summed`, each rank's y is its own."""
        self._loss_counts: dict[str, Tensor] = {}  # for the groups that share this rank's y
        for group in sorted(groups):
            if y is None or group in summed:
                _count_losses(draft, group, None)
            else:
                self._loss_counts[group] = _count_losses(draft, group, y)

    def share_of(self, seed: Tensor) -> Tensor:
        """This rank's part of the gradient of y."""
        for count in self._loss_counts.values():
            seed = as_dtype(seed / count, seed.data_type)
        return seed

    def join(self, xs: Sequence[Tensor], dxs: Sequence[Tensor], groups_of: Sequence[Collection[str]]) -> list[Tensor]:
        """The whole gradients. They are summed in the order of the names, on which the stages agree."""
        whole = list(dxs)
        for at in sorted(range(len(xs)), key=lambda at: _tied_name(xs[at])):
            for group in sorted(groups_of[at]):
                with with_provenance(tied_variable=_tied_name(xs[at])):
                    whole[at] = ops.HcomAllReduce(whole[at], "sum", group)
            for group, count in self._loss_counts.items():
                if group not in groups_of[at]:  # Each copy of the loss has a copy of this value to itself.
                    whole[at] = as_dtype(whole[at] * count, whole[at].data_type)
        return whole


def _count_losses(draft: GraphDraft, group: str, y: Tensor | None) -> Tensor:
    count = ops.HcomAllReduce(draft.constant(0 if y is None else 1), "sum", group)
    loss = draft.constant(0.0) if y is None else as_dtype(sum_all(at_least_fp32(y)), dtypes.FP32)
    mean = ops.HcomAllReduce(loss, "sum", group) / ops.Maximum(count, 1)
    HcomCheckLoss(mean if y is None else loss, group)
    return count


def _tied_name(x: Tensor) -> str:
    node = node_of(x)
    if node.is_variable:
        return str(node.attrs["shared_name"]) or "a variable with no name"
    return node.name if node.is_input else "a computed value"
