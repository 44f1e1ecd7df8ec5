"""The steps of attention in plain operators, which the attention operators' decompositions share."""

import math

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.attention_types import (
    SOFT_MASK_WEIGHT,
    Attributes,
    input_layout_of,
    is_present,
    kv_head_count,
    output_layout_of,
    window,
)
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, count_up_to, known_shape, size_of, sum_along

_POSITIONS = 3  # the dimension of a grouped tensor that has the queries or the keys
_DIMS_THAT_A_MASK_LACKS = {2: [0, 1, 2], 3: [1, 2], 4: [2]}  # by its rank


class AttentionSteps:
    """The steps work on grouped tensors: [batch, KV heads, query heads of each, positions, size].

    Unlike the kernels, they hold all the scores at once.
    """

    def __init__(self, attrs: Attributes) -> None:
        self.attrs = attrs
        self.input_layout = input_layout_of(attrs["input_layout"])
        self.output_layout = output_layout_of(attrs["input_layout"])
        self.heads = attrs["num_heads"]
        self.kv_heads = kv_head_count(attrs)

    def grouped(self, x: Tensor, heads: int, layout: str) -> Tensor:
        """Return a tensor with this many heads in the grouped form, in fp32 or better."""
        if layout == "BSH":
            x = ops.Reshape(x, [heads, -1], axis=2, num_axes=1)
        if layout != "BNSD":
            x = ops.Transpose(x, [0, 2, 1, 3])
        return ops.Reshape(at_least_fp32(x), [self.kv_heads, heads // self.kv_heads], axis=1, num_axes=1)

    def ungrouped(self, x: Tensor, layout: str) -> Tensor:
        x = ops.Reshape(x, [-1], axis=1, num_axes=2)
        if layout != "BNSD":
            x = ops.Transpose(x, [0, 2, 1, 3])
        return ops.Reshape(x, [-1], axis=2, num_axes=2) if layout == "BSH" else x

    def grouped_operands(
        self, query: Tensor, key: Tensor, value: Tensor, key_lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        query = self.grouped(query, self.heads, self.input_layout)
        key = self.grouped(key, self.kv_heads, self.input_layout)
        value = self.grouped(value, self.kv_heads, self.input_layout)
        if key_lengths is not None:  # Past its length a cache may hold anything, and 0 times NaN is NaN.
            is_unused = count_up_to(key, size_of(key, _POSITIONS))[:, None] >= _for_each_batch(key_lengths, query)
            key, value = ops.MaskedFill(key, is_unused, 0), ops.MaskedFill(value, is_unused, 0)
        return query, key, value

    def weights(
        self,
        query: Tensor,
        key: Tensor,
        *,
        mask: Tensor | None,
        shift: Tensor | None = None,
        query_lengths: Tensor | None = None,
        key_lengths: Tensor | None = None,
    ) -> Tensor:
        """Return the softmax of the masked scores. A row that is fully masked gives zeros."""
        queries, keys = size_of(query, _POSITIONS), size_of(key, _POSITIONS)
        scores = ops.BatchMatMul(query, key, adj_x2=True) * self.attrs["scale_value"]
        query_position = count_up_to(query, queries)[:, None]
        key_position = count_up_to(query, keys)
        used_queries = queries if query_lengths is None else _for_each_batch(query_lengths, query)
        used_keys = keys if key_lengths is None else _for_each_batch(key_lengths, query)
        is_hidden = ops.LogicalOr(query_position >= used_queries, key_position >= used_keys)
        if shift is not None:
            shift = self._grouped_shift(ops.Slice(shift, [0] * 4, [-1, -1, queries, keys]))
            is_shifted_out = ops.Equal(shift, -math.inf)  # It counts as a mask, because it may hide a whole row.
            scores += ops.MaskedFill(shift, is_shifted_out, 0)
            is_hidden = ops.LogicalOr(is_hidden, is_shifted_out)
        if mask is None or not is_present(type_of(mask)):
            return _masked_softmax(scores, is_hidden, is_hidden)

        sparse_mode = self.attrs.get("sparse_mode", 1)
        distance = key_position - query_position
        if sparse_mode >= 3:  # The last query lines up with the last key.
            distance = distance - used_keys + used_queries
        back, ahead = window(sparse_mode, self.attrs)
        if back != math.inf:
            is_hidden = ops.LogicalOr(is_hidden, distance < -back)
        if ahead != math.inf:
            is_hidden = ops.LogicalOr(is_hidden, distance > ahead)
        if sparse_mode >= 2:  # The mask is the fixed triangle, and the window has said all that it says.
            return _masked_softmax(scores, is_hidden, is_hidden)

        mask = ops.Unsqueeze(mask, axes=_DIMS_THAT_A_MASK_LACKS[len(known_shape(mask))])
        mask = ops.Slice(mask, [0] * 5, [-1, -1, -1, queries, keys])
        if mask.data_type is dtypes.FP16:
            scores += as_dtype(ops.StopGradient(mask), scores.data_type) * SOFT_MASK_WEIGHT
            return _masked_softmax(scores, is_hidden, ops.LogicalOr(is_hidden, mask >= 1))
        is_hidden = ops.LogicalOr(is_hidden, as_dtype(mask, dtypes.BOOL))
        return _masked_softmax(scores, is_hidden, is_hidden)

    def _grouped_shift(self, shift: Tensor) -> Tensor:
        heads = known_shape(shift)[1]
        if heads == 1:
            return ops.Unsqueeze(at_least_fp32(shift), axes=[1])
        if heads != self.heads:  # Only a feed tells whether all heads share it.
            shift = ops.BroadcastTo(shift, [size_of(shift, 0), self.heads, size_of(shift, 2), size_of(shift, 3)])
        return self.grouped(shift, self.heads, "BNSD")

    def with_dropout(self, weights: Tensor, keep: Tensor | None) -> Tensor:
        if keep is None:
            return weights
        rate: float = self.attrs["p"]
        return weights * self.grouped(keep, self.heads, "BNSD") / (1 - rate)

    def output(
        self, weights: Tensor, value: Tensor, scale: Tensor | None = None, offset: Tensor | None = None
    ) -> Tensor:
        """Return the weighted values in the output's layout. With a scale, they are whole numbers that fit int8."""
        output = ops.BatchMatMul(weights, value)
        if scale is not None:
            output = output * self._for_each_channel(scale, output)
            if offset is not None:
                output = output + self._for_each_channel(offset, output)
            output = ops.Minimum(ops.Maximum(ops.Round(output), -128), 127)
        return self.ungrouped(output, self.output_layout)

    def _for_each_channel(self, numbers: Tensor, output: Tensor) -> Tensor:
        """Return one number, or one for each element of each head, in a shape that broadcasts to the output."""
        head_size = size_of(output, -1)
        flat = ops.Reshape(as_dtype(numbers, output.data_type), [-1])
        channels = ops.BroadcastTo(flat, [head_size * self.heads])
        return ops.Reshape(channels, [self.kv_heads, self.heads // self.kv_heads, 1, head_size])


def _masked_softmax(scores: Tensor, is_hidden: Tensor, is_masked: Tensor) -> Tensor:
    """Hidden scores count as -inf. `is_masked` also holds the scores that a float mask has only lowered."""
    is_fully_masked_row = sum_along(as_dtype(ops.LogicalNot(is_masked), dtypes.FP32), [-1]) < 1
    is_hidden = ops.LogicalAnd(is_hidden, ops.LogicalNot(is_fully_masked_row))  # A row of -inf would give NaN.
    return ops.MaskedFill(ops.SoftmaxV2(ops.MaskedFill(scores, is_hidden, -math.inf)), is_fully_masked_row, 0)


def _for_each_batch(lengths: Tensor, query: Tensor) -> Tensor:
    flat = ops.StridedSlice(ops.Reshape(lengths, [-1]), [0], [size_of(query, 0)], [1])
    return ops.Reshape(flat, [-1, 1, 1, 1, 1])
