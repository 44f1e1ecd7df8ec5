"""The two ways to choose each token's experts from its logits, which are [tokens, experts] in fp32."""

import math
from typing import NamedTuple

from graphsdk import ops
from graphsdk.ir import dtypes
from graphsdk.models.decoder import Decoder, Tensor
from graphsdk.models.llama.experts import ExpertChoice

_SMALLEST_TOTAL = 1e-20  # Sigmoids, unlike the largest values of a softmax, can all be 0.


class SoftmaxRouter(NamedTuple):
    """Takes the likeliest experts, and weights them by their probabilities."""

    choices: int
    normalizes: bool  # whether a token's weights are scaled to a sum of 1

    def choose(self, model: Decoder, name: str, logits: Tensor) -> ExpertChoice:
        weights, experts = ops.TopKV2(ops.SoftmaxV2(logits), self.choices)
        if self.normalizes:
            weights = weights / ops.ReduceSum(weights, [1], keep_dims=True)
        return ExpertChoice(experts, weights)


class GroupedRouter(NamedTuple):
    """Takes the best experts from the best groups of experts, and weights them by their sigmoids."""

    choices: int
    normalizes: bool
    groups: int
    group_size: int
    kept_groups: int
    scale: float  # the factor on the weights

    def choose(self, model: Decoder, name: str, logits: Tensor) -> ExpertChoice:
        scores = ops.Sigmoid(logits)
        # The bias decides only the indices. No gradient reaches it, so `inline(trainable=True)` leaves it a constant.
        bias_name = f"{name}.e_score_correction_bias"
        bias = model.checkpoint.tensor(bias_name, (self.groups * self.group_size,))
        # Half types cannot tell its entries apart, so transformers keeps it in fp32 too.
        merits = scores + model.builder.create_const(bias, name=bias_name, data_type=dtypes.FP32)
        if self.kept_groups < self.groups:
            merits = self._in_best_groups(merits)
        experts = ops.TopKV2(merits, self.choices).indices
        weights = ops.GatherElements(scores, experts, dim=1)
        if self.normalizes:
            weights = weights / (ops.ReduceSum(weights, [1], keep_dims=True) + _SMALLEST_TOTAL)
        return ExpertChoice(experts, weights * self.scale)

    def _in_best_groups(self, merits: Tensor) -> Tensor:
        """Return the merits with -inf outside the kept groups. A group is as good as its two best experts."""
        by_group = ops.Reshape(merits, [-1, self.groups, self.group_size])
        group_merits = ops.ReduceSum(ops.TopKV2(by_group, 2).values, [2])
        best = ops.TopKV2(group_merits, self.kept_groups)
        marks = ops.ScatterElements(ops.ZerosLike(group_merits), best.indices, ops.ZerosLike(best.values) + 1, axis=1)
        masked = ops.MaskedFill(by_group, ops.Unsqueeze(ops.Equal(marks, 0), axes=[2]), -math.inf)
        return ops.Reshape(masked, [-1, self.groups * self.group_size])
