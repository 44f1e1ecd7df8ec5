"""Recomputation keeps less, also after the compiler's passes, and gives the same bits with dropout."""

import numpy as np
import pytest
from scheme_models import HEADS, WIDTH, Decoder, batch, peak_bytes

import graphsdk as gs
from graphsdk import ops
from graphsdk.ops.dropout import DropoutMask, DropoutMaskRows
from graphsdk.transforms.optimize.basic import merge_common_subexpressions

ROWS, LENGTH = 2, 64


class SpelledOut(Decoder):
    def attention(self, x, layer):
        def heads(name):
            projected = x @ self.weight(f"{layer}.{name}", WIDTH, WIDTH)
            return ops.Transpose(ops.Reshape(projected, [ROWS, LENGTH, HEADS, -1]), [0, 2, 1, 3])

        scores = ops.BatchMatMul(heads("q"), heads("k"), adj_x2=True) * 0.5
        attended = ops.Dropout(ops.SoftmaxV2(scores), self.seed, p=0.2) @ heads("v")
        merged = ops.Reshape(ops.Transpose(attended, [0, 2, 1, 3]), [ROWS, LENGTH, WIDTH])
        return merged @ self.weight(f"{layer}.o", WIDTH, WIDTH)


class Fused(Decoder):
    def attention(self, x, layer):
        query, key, value = (x @ self.weight(f"{layer}.{name}", WIDTH, WIDTH) for name in "qkv")
        attended = ops.DropoutAttention(query, key, value, self.seed, p=0.2, num_heads=HEADS)
        return attended @ self.weight(f"{layer}.o", WIDTH, WIDTH)


def step(kind, layers, recompute):
    (graph,) = gs.shard(kind(layers=layers, shape=(ROWS, LENGTH)).step(), recompute=recompute).graphs
    return graph


@pytest.mark.parametrize("kind", [SpelledOut, Fused])
@pytest.mark.parametrize("recompute", ["full", "attention"])
def test_the_results_have_the_same_bits(kind, recompute):
    feeds = batch(3, ROWS, LENGTH)
    got, want = (gs.simulate(step(kind, 2, own), feeds, disable_passes="all") for own in (recompute, None))
    assert got == want


@pytest.mark.parametrize("kind", [SpelledOut, Fused])
def test_what_a_layer_keeps(kind):
    def kept(recompute):
        fewer, more = (peak_bytes(merge_common_subexpressions(step(kind, layers, recompute))) for layers in (2, 3))
        return more - fewer

    residual, score_count = 4 * ROWS * LENGTH * WIDTH, ROWS * HEADS * LENGTH * LENGTH
    gradients = 4 * (10 * WIDTH * WIDTH + 3 * WIDTH)  # They wait for the update.
    assert kept("full") <= residual + gradients
    bytes_per_score = 9 if kind is SpelledOut else 1  # the softmax before and after dropout, and the mask
    assert kept(None) - kept("attention") == bytes_per_score * score_count


@pytest.mark.parametrize("rows", [[0, 1], [3, 4, 5], [6], [5, 1, 1], []])
def test_rows_of_a_mask_are_those_of_the_whole_mask(rows):
    b = gs.GraphBuilder()
    seed, numbers = b.create_const([7, 1]), b.create_const(np.array(rows, np.int64))
    masks = DropoutMask([7, 3, 5], seed, p=0.5, stream=2), DropoutMaskRows(numbers, [7, 3, 5], seed, p=0.5, stream=2)
    whole, part = gs.simulate(b.build_and_reset(list(masks)))[0]
    assert 0.3 < whole.mean() < 0.7
    np.testing.assert_array_equal(part, whole[rows])
