"""Correct ways to split a model by hand, some of which look like mistakes. Each is run, to prove that it is correct."""

import numpy as np
import pytest
from hand_written import FEEDS, Layer, ranks_of
from support import WORLD

import graphsdk as gs
from graphsdk import DataType, ops, training

rng = np.random.default_rng(0)
X, UP, DOWN = (rng.standard_normal(shape) / 3 for shape in [(4, 8, 12), (12, 16), (16, 12)])
BIAS, GAMMA, ROUTER, WK, WV = (rng.standard_normal(shape) for shape in [12, 4, (12, 4), (12, 16), (12, 16)])
EXPERTS = rng.standard_normal((4, 12, 12)) / 3
HIDDEN = np.tanh(X @ UP)
MLP = HIDDEN @ DOWN
DESIGNS = {}


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(heads, norm=False):
    q, k, v = ((X @ w).reshape(4, 8, heads, -1).swapaxes(1, 2) for w in (UP, WK, WV))
    if norm:
        q = q / np.sqrt((q * q).mean(-1, keepdims=True) + 1e-6) * np.resize(GAMMA, q.shape[-1])
    return (softmax(q @ k.swapaxes(2, 3)) @ v).swapaxes(1, 2).reshape(4, 8, 16) @ DOWN


class Rank:
    def __init__(self, rank, count, is_declared):
        self.b, self.rank, self.count = gs.GraphBuilder(), rank, count
        self.x = self.b.create_input(0, name="x", data_type=DataType.DT_DOUBLE, shape=X.shape, replicated=is_declared)

    def part(self, array, dim):
        return np.array_split(array, self.count, dim)[self.rank]

    def own(self, size):
        return slice(self.rank * size // self.count, (self.rank + 1) * size // self.count)

    def hidden(self, x=None):
        return ops.Tanh((self.x if x is None else x) @ self.part(UP, 1))

    def partial(self, x=None):
        return self.hidden(x) @ self.part(DOWN, 0)

    def gather(self, x):
        return ops.HcomAllGather(x, self.count, WORLD)

    def scatter(self, x):
        return ops.HcomReduceScatter(x, "sum", WORLD, self.count)

    def gather_along(self, x, dim):
        return ops.ConcatV2(ops.Split(0, self.gather(x), self.count, num_split=self.count), dim)

    def scatter_along(self, x, dim):
        return self.scatter(ops.ConcatV2(ops.Split(dim, x, self.count, num_split=self.count), 0))

    def pass_round(self, x):
        """Send to the next rank and receive from the one before. Even ranks send first."""
        if self.rank % 2 == 0:
            ops.HcomSend(x, WORLD, 0, (self.rank + 1) % self.count)
        received = ops.HcomReceive(self.b, WORLD, 0, (self.rank - 1) % self.count, x.shape, x.data_type)
        if self.rank % 2:
            ops.HcomSend(x, WORLD, 0, (self.rank + 1) % self.count)
        return received


def total(x, reduction="sum"):
    return ops.HcomAllReduce(x, reduction, WORLD)


def design(expected):
    def register(function):
        DESIGNS[function.__name__] = function, expected
        return function

    return register


@design(np.tanh(MLP + BIAS))
def bias_on_the_first_rank(r):
    return ops.Tanh(total(r.partial() + BIAS if r.rank == 0 else r.partial()))


@design(np.tanh(MLP + BIAS))
def bias_in_the_product_of_the_first_rank(r):
    return ops.Tanh(total(ops.BatchMatMulV2(r.hidden(), r.part(DOWN, 0), BIAS if r.rank == 0 else None)))


@design(np.tanh(MLP + BIAS))
def bias_times_one_or_zero(r):
    return ops.Tanh(total(r.partial() + r.b.create_const(BIAS) * float(r.rank == 0)))


@design(np.tanh(MLP + BIAS))
def bias_chosen_by_rank_id(r):
    partial = r.partial()
    return ops.Tanh(total(ops.SelectV2(ops.Equal(ops.HcomRankId(r.b, WORLD), 0), partial + BIAS, partial)))


@design(np.tanh(MLP + BIAS))
def bias_masked_by_rank_id(r):
    is_first = ops.Cast(ops.Equal(ops.HcomRankId(r.b, WORLD), 0), dst_type=DataType.DT_DOUBLE)
    return ops.Tanh(total(r.partial() + is_first * BIAS))


@design(np.tanh(MLP + BIAS))
def fused_product_and_all_reduce(r):
    return ops.Tanh(
        ops.MatmulAllReduce(r.hidden(), r.part(DOWN, 0).T, BIAS * (r.rank == 0), group=WORLD, is_trans_b=True)
    )


@design(np.tanh(MLP + BIAS + X))
def shares_of_the_bias_and_the_residual(r):
    return ops.Tanh(total(r.partial() + r.b.create_const(BIAS) / r.count + r.x / ops.HcomRankSize(r.b, WORLD)))


@design(np.cumsum(np.pad((2 * MLP * BIAS)[:, 1:], [(0, 0), (1, 0), (0, 0)]), 1) @ UP / 3)
def linear_steps_before_the_sum(r):
    both = (r.partial() + r.partial()) * BIAS
    return total(ops.Cumsum(ops.PadV3(both[:, 1:], [0, 0, 1, 0, 0, 0]), 1) @ UP / 3)


@design(MLP)
def all_gather_and_sum_for_an_all_reduce(r):
    return ops.ReduceSum(ops.Reshape(r.gather(r.partial()), [r.count, *X.shape]), [0])


@design(np.tanh(X + MLP))
def gathered_terms_added_to_the_residual_one_by_one(r):
    return ops.Tanh(sum(ops.Split(0, r.gather(r.partial()), r.count, num_split=r.count), r.x))


@design(np.tanh(MLP))
def activations_scaled_by_each_ranks_own_maximum(r):
    hidden = r.hidden()
    scale = ops.ReduceMax(ops.Abs(hidden), [-1], keep_dims=True)
    return ops.Tanh(total((hidden / scale) @ r.part(DOWN, 0) * scale))


@design(np.tanh(MLP))
def activations_scaled_by_one_number_on_each_rank(r):
    hidden = r.hidden()
    scale = ops.ReduceMax(ops.Abs(hidden), [0, 1, 2]) / 127
    return ops.Tanh(total((hidden / scale) @ r.part(DOWN, 0) * scale))


@design(np.tanh(MLP))
def reduce_scatter_and_all_gather_for_an_all_reduce(r):
    return ops.Reshape(r.gather(ops.Tanh(r.scatter(ops.Reshape(r.partial(), [-1])))), X.shape)


@design(softmax(HIDDEN))
def padding_and_all_reduce_for_an_all_gather(r):
    own = r.own(16)
    return ops.SoftmaxV2(total(ops.PadV3(r.hidden(), [0, 0, 0, 0, own.start, 16 - own.stop])))


@design(softmax(HIDDEN))
def zeros_and_all_reduce_for_an_all_gather(r):
    own = r.own(16)
    before, after = np.zeros((4, 8, own.start)), np.zeros((4, 8, 16 - own.stop))
    return ops.SoftmaxV2(total(ops.ConcatV2([before, r.hidden(), after], 2)))


@design(softmax(HIDDEN))
def gather_by_reshape_and_transpose(r):
    stacked = ops.Reshape(r.gather(r.hidden()), [r.count, 4, 8, -1])
    return ops.SoftmaxV2(ops.Reshape(ops.Transpose(stacked, [1, 2, 0, 3]), [4, 8, 16]))


@design(softmax(HIDDEN[:1, :1]))
def gather_of_one_row_needs_no_transpose(r):
    return ops.SoftmaxV2(ops.Reshape(r.gather(r.hidden()[:1, :1]), [1, 1, 16]))


@design(HIDDEN.sum(-1))
def all_reduce_before_the_sum_of_each_row(r):
    return ops.ReduceSum(total(r.hidden()), [-1])


@design(softmax(HIDDEN))
def online_softmax(r):
    hidden = r.hidden()
    own_max = ops.ReduceMax(hidden, [-1], keep_dims=True)
    weights = ops.Exp(hidden - own_max)
    correction = ops.Exp(own_max - total(own_max, "max"))
    return r.gather_along(weights * correction / total(ops.ReduceSum(weights, [-1], keep_dims=True) * correction), 2)


@design(softmax(HIDDEN))
def local_softmax_weighted_by_its_log_sum_exp(r):
    hidden = r.hidden()
    log_sum = ops.Log(ops.ReduceSum(ops.Exp(hidden), [-1], keep_dims=True))
    share = ops.SoftmaxV2(r.gather_along(log_sum, 2))[..., r.rank : r.rank + 1]
    return r.gather_along(ops.SoftmaxV2(hidden) * share, 2)


@design(np.log(np.exp(HIDDEN).sum(-1)))
def log_sum_exp_from_a_local_log_softmax(r):
    hidden = r.hidden()
    return ops.Log(total(ops.Exp((hidden - ops.LogSoftmaxV2(hidden))[..., 0])))


@design(-np.sort(-HIDDEN)[..., :2])
def distributed_top_k(r):
    return ops.TopKV2(r.gather_along(ops.TopKV2(r.hidden(), 2).values, 2), 2).values


@design(HIDDEN.argmax(-1))
def distributed_argmax(r):
    hidden = r.hidden()
    own_max, own_index = ops.ReduceMax(hidden, [-1]), ops.ArgMax(hidden, -1) + r.own(16).start
    return total(ops.SelectV2(ops.Equal(own_max, total(own_max, "max")), own_index, 0))


@design(np.linalg.norm(HIDDEN, axis=-1))
def norm_from_the_ranks_norms(r):
    hidden = r.hidden()
    return ops.Sqrt(total(ops.Sqrt(ops.ReduceSum(hidden * hidden, [-1])) ** 2))


@design(-np.log(softmax(HIDDEN))[..., 5])
def vocabulary_parallel_cross_entropy(r):
    logits, own = r.hidden(), r.own(16)
    labels = r.b.create_const(np.full((4, 8, 1), 5))
    shifted = logits - total(ops.StopGradient(ops.ReduceMax(logits, [-1], keep_dims=True)), "max")
    is_own = ops.LogicalAnd(labels >= own.start, labels < own.stop)
    picked = ops.GatherElements(shifted, ops.SelectV2(is_own, labels - own.start, 0), dim=-1)
    return ops.Log(total(ops.ReduceSum(ops.Exp(shifted), [-1]))) - total(ops.SelectV2(is_own, picked, 0))[..., 0]


@design(attention(4, norm=True))
def norm_of_each_head(r):
    q, k, v = (ops.Transpose(ops.Reshape(r.x @ r.part(w, 1), [4, 8, -1, 4]), [0, 2, 1, 3]) for w in (UP, WK, WV))
    heads = ops.SoftmaxV2(ops.BatchMatMul(ops.RmsNorm(q, GAMMA).y, k, adj_x2=True)) @ v
    return total(ops.Reshape(ops.Transpose(heads, [0, 2, 1, 3]), [4, 8, -1]) @ r.part(DOWN, 0))


@design(attention(4))
def heads_merged_into_the_batch(r):
    def heads_of(w):
        return ops.Reshape(ops.Transpose(ops.Reshape(r.x @ r.part(w, 1), [4, 8, -1, 4]), [0, 2, 1, 3]), [-1, 8, 4])

    heads = ops.SoftmaxV2(ops.BatchMatMul(heads_of(UP), heads_of(WK), adj_x2=True)) @ heads_of(WV)
    joined = ops.Reshape(ops.Transpose(ops.Reshape(heads, [4, -1, 8, 4]), [0, 2, 1, 3]), [4, 8, -1])
    return total(joined @ r.part(DOWN, 0))


@design(attention(4))
def fused_qkv(r):
    fused = np.concatenate([r.part(w, 1) for w in (UP, WK, WV)], 1)
    qkv = ops.Transpose(ops.Reshape(r.x @ fused, [4, 8, 3, -1, 4]), [2, 0, 3, 1, 4])
    heads = ops.SoftmaxV2(ops.BatchMatMul(qkv[0], qkv[1], adj_x2=True)) @ qkv[2]
    return total(ops.Reshape(ops.Transpose(heads, [0, 2, 1, 3]), [4, 8, -1]) @ r.part(DOWN, 0))


@design(lambda count: attention(count, norm=True))
def one_head_on_each_rank_and_no_dimension_for_it(r):
    q, k, v = (r.x @ r.part(w, 1) for w in (UP, WK, WV))
    q = ops.RmsNorm(q, np.resize(GAMMA, q.shape[-1])).y
    return total(ops.SoftmaxV2(ops.BatchMatMul(q, k, adj_x2=True)) @ v @ r.part(DOWN, 0))


@design(lambda count: attention(count))
def one_head_on_each_rank_with_a_mask(r):
    q, k, v = (r.x @ r.part(w, 1) for w in (UP, WK, WV))
    scores = ops.BatchMatMul(q, k, adj_x2=True) * 1.0 + np.arange(8.0)[:, None]
    return total(ops.SoftmaxV2(scores) @ v @ r.part(DOWN, 0))


@design(X + MLP)
def sequence_parallel_with_the_tokens_out_of_order(r):
    own = r.x[:, r.own(8)]
    return r.gather_along(own + r.scatter(r.partial(r.gather(own))), 1)


@design(X + MLP)
def sequence_parallel_by_split_and_concatenation(r):
    own = r.x[:, r.own(8)]
    return r.gather_along(own + r.scatter_along(r.partial(r.gather_along(own, 1)), 1), 1)


@design(np.tanh(MLP + BIAS) @ UP)
def reduce_scatter_along_the_features(r):
    return total(ops.Tanh(r.scatter_along(r.partial(), 2) + r.part(BIAS, 0)) @ r.part(UP, 0))


@design(X + MLP)
def reduce_scatter_of_stacked_slices(r):
    partial, size = r.partial(), 8 // r.count
    stacked = ops.ConcatV2([partial[:, start : start + size][None] for start in range(0, 8, size)], 0)
    return r.gather_along(r.x[:, r.own(8)] + r.scatter(stacked)[0], 1)


@design(X + MLP)
def reduce_scatter_by_reshape_and_transpose(r):
    stacked = ops.Transpose(ops.Reshape(r.partial(), [4, r.count, -1, 12]), [1, 0, 2, 3])
    return r.gather_along(r.x[:, r.own(8)] + ops.Reshape(r.scatter(stacked), [4, -1, 12]), 1)


@design(X + MLP)
def reduce_scatter_by_transpose_with_the_blocks_in_the_batch(r):
    stacked = ops.Transpose(ops.Reshape(r.partial(), [4, r.count, -1, 12]), [1, 0, 2, 3])
    return r.gather_along(r.x[:, r.own(8)] + r.scatter(ops.Reshape(stacked, [4 * r.count, -1, 12])), 1)


@design(X + MLP)
def sequence_parallel_on_flattened_tokens(r):
    own = r.x[:, r.own(8)]
    flat = r.scatter(r.partial(r.gather(ops.Reshape(own, [-1, 12]))))
    return r.gather_along(own + ops.Reshape(flat, own.shape), 1)


@design(np.tanh(MLP))
def blocks_of_the_batch_in_the_shape_of_blocks_of_tokens(r):
    own = ops.Reshape(r.scatter(ops.Reshape(r.partial(), [-1, 12])), [4, -1, 12])
    return ops.Reshape(r.gather(ops.Reshape(ops.Tanh(own), [-1, 12])), X.shape)


@design(X + MLP)
def sequence_parallel_by_rank_id(r):
    by_rank = ops.Reshape(ops.Transpose(r.x, [1, 0, 2]), [r.count, -1, 4, 12])
    own = ops.GatherV2(by_rank, ops.HcomRankId(r.b, WORLD), 0)
    return ops.Transpose(r.gather(own + r.scatter(r.partial(r.gather(own)))), [1, 0, 2])


@design(attention(4))
def context_parallel_with_gathered_keys(r):
    own = r.x[:, r.own(8)]
    k, v = (r.gather_along(own @ w, 1) for w in (WK, WV))
    return r.gather_along(ops.PromptFlashAttention(own @ UP, k, v, num_heads=4) @ DOWN, 1)


@design(attention(1))
def ring_attention(r):
    own = r.x[:, r.own(8)]
    q, k, v = (own @ w for w in (UP, WK, WV))
    weighted = normalizer = 0
    for step in range(r.count):
        k, v = (r.pass_round(k), r.pass_round(v)) if step else (k, v)
        weights = ops.Exp(ops.BatchMatMul(q, k, adj_x2=True))
        weighted, normalizer = weights @ v + weighted, ops.ReduceSum(weights, [-1], keep_dims=True) + normalizer
    return r.gather_along(weighted / normalizer @ DOWN, 1)


@design(attention(4))
def all_to_all_between_tokens_and_heads(r):
    def by_heads(x):
        blocks = ops.Transpose(ops.Reshape(x, [4, 8 // r.count, r.count, -1]), [2, 1, 0, 3])
        return ops.Transpose(ops.Reshape(ops.HcomAllToAll(blocks, WORLD), [8, 4, -1]), [1, 0, 2])

    own = r.x[:, r.own(8)]
    heads = ops.PromptFlashAttention(*(by_heads(own @ w) for w in (UP, WK, WV)), num_heads=4 // r.count)
    blocks = ops.HcomAllToAll(ops.Reshape(ops.Transpose(heads, [1, 0, 2]), [r.count, 8 // r.count, 4, -1]), WORLD)
    return r.gather_along(ops.Reshape(ops.Transpose(blocks, [2, 1, 0, 3]), [4, -1, 16]) @ DOWN, 1)


@design(MLP)
def ring_all_reduce(r):
    result = passing = r.partial()
    for _ in range(r.count - 1):
        passing = r.pass_round(passing)
        result = result + passing
    return result


@design(MLP)
def fully_sharded_weights(r):
    flat = r.gather(r.b.create_variable(r.part(np.concatenate([UP.ravel(), DOWN.ravel()]), 0), name="flat"))
    up, down = ops.Reshape(flat[: UP.size], UP.shape), ops.Reshape(flat[UP.size :], DOWN.shape)
    return r.gather(ops.Tanh(r.x[r.own(4)] @ up) @ down)


@design(MLP)
def weights_sharded_by_rows_and_by_columns(r):
    up, down = r.gather(r.b.create_const(r.part(UP, 0))), r.gather_along(r.b.create_const(r.part(DOWN, 1)), 1)
    return r.gather(ops.Tanh(r.x[r.own(4)] @ up) @ down)


@design(np.einsum("bte,btk,ekn->btn", softmax(X @ ROUTER), X, EXPERTS))
def linear_experts_weighted_by_their_gates(r):
    gates = ops.SoftmaxV2(r.x @ ROUTER)
    return total(sum(gates[..., e : e + 1] * (r.x @ EXPERTS[e]) for e in range(4)[r.own(4)]))


@design(sum(softmax(X @ ROUTER)[..., [e]] * np.tanh(np.tanh(X @ w) @ w.T + w[0]) for e, w in enumerate(EXPERTS)))
def deep_experts_weighted_by_their_gates(r):
    gates = ops.SoftmaxV2(r.x @ ROUTER)
    results = {e: ops.Tanh(ops.Tanh(r.x @ EXPERTS[e]) @ EXPERTS[e].T + EXPERTS[e, 0]) for e in range(4)[r.own(4)]}
    return total(sum(gates[..., e][..., None] * result for e, result in results.items()))


@design(np.einsum("bte,ebtn->btn", softmax(X @ ROUTER), np.tanh(X @ EXPERTS[:, None]) @ EXPERTS[:, None]))
def experts_in_a_batch(r):
    rows, own = ops.Reshape(r.x, [1, 32, 12]), r.part(EXPERTS, 0)
    gates = ops.Transpose(ops.SoftmaxV2(rows @ ROUTER), [2, 1, 0])[r.own(4)]
    return ops.Reshape(total(ops.ReduceSum(ops.Tanh(rows @ own) @ own * gates, [0])), X.shape)


@design(MLP)
def adapter_that_starts_at_zero(r):
    hidden = ops.Tanh(r.x @ r.part(UP, 1) + r.x @ ROUTER @ r.part(np.zeros((4, 16)), 1))
    return total(hidden @ r.part(DOWN, 0) + r.x @ r.part(np.zeros((12, 16)), 1) @ r.part(DOWN, 0))


@design((HIDDEN * np.tile(GAMMA, 4)) @ DOWN)
def table_that_repeats_for_each_head(r):
    return total((r.hidden() * np.tile(GAMMA, 4 // r.count)) @ r.part(DOWN, 0))


@design(np.tanh(X @ UP + np.tile(GAMMA, 4)) @ DOWN)
def bias_that_repeats_for_each_head(r):
    return total(ops.Tanh(r.x @ r.part(UP, 1) + np.tile(GAMMA, 4 // r.count)) @ r.part(DOWN, 0))


@design(UP @ np.tanh(DOWN @ X.swapaxes(1, 2)))
def weights_on_the_left(r):
    return total(
        r.b.create_const(r.part(UP, 1)) @ ops.Tanh(r.b.create_const(r.part(DOWN, 0)) @ ops.Transpose(r.x, [0, 2, 1]))
    )


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", DESIGNS)
def test_a_correct_design_is_clean(name, count, is_declared):
    function, expected = DESIGNS[name]
    ranks = [Rank(rank, count, is_declared) for rank in range(count)]
    graphs = [rank.b.build_and_reset([function(rank)]) for rank in ranks]
    assert gs.check(graphs) == []
    for (result,) in gs.simulate(graphs, {"x": X}) if is_declared else ():
        np.testing.assert_allclose(result, expected(count) if callable(expected) else expected, atol=1e-9)


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("name", sorted(DESIGNS.keys() - {"distributed_argmax", "online_softmax"}))
def test_so_is_its_gradient(name, is_declared):
    def build(rank):
        y = DESIGNS[name][0](rank)
        sum_over = WORLD if name.startswith("ring") else ()
        return rank.b.build_and_reset(gs.grad(ops.Sin(y), [rank.x, *rank.b.variables.values()], sum_over=sum_over))

    assert gs.check([build(Rank(rank, 2, is_declared)) for rank in range(2)]) == []


@pytest.mark.parametrize("flattens", [False, True])
def test_tokens_that_are_fed_split_and_gathered_out_of_order(flattens):
    def build(rank):
        r = Rank(rank, 2, is_declared=False)
        own = ops.Reshape(r.x, [-1, 12]) if flattens else r.x
        y = r.x + ops.Reshape(r.scatter(r.partial(r.gather(own))), X.shape)
        return r.b.build_and_reset([r.gather_along(y, 1), ops.ReduceMean(y, [0])])

    graphs = [build(0), build(1)]
    assert gs.check(graphs) == []
    (result, _), _ = gs.simulate(graphs, [{"x": X}, {"x": -X}])
    np.testing.assert_allclose(result, np.concatenate([X + MLP, -X - MLP], 1), atol=1e-9)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("count", [2, 4])
def test_a_whole_layer_is_clean(count, sequence_parallel):
    graphs = ranks_of(count, sequence_parallel=sequence_parallel)
    assert gs.check(graphs) == []
    assert gs.compare(Layer().graph, graphs, FEEDS).ok


def test_stages_of_a_pipeline_that_are_tensor_parallel():
    def build(rank, has_sum=True):
        r = Rank(rank % 2, 2, is_declared=False)
        tp = r.b.create_group("tp", [[0, 1], [2, 3]])
        x = r.x if rank < 2 else ops.HcomReceive(r.b, WORLD, 0, rank - 2, X.shape, DataType.DT_DOUBLE)
        up, down = (
            r.b.create_variable(r.part(w, dim) + rank // 2, name=f"{rank // 2}.{dim}")
            for w, dim in ((UP, 1), (DOWN, 0))
        )
        y = ops.Tanh(x @ up) @ down
        y = ops.Tanh(ops.HcomAllReduce(y, "sum", tp) if has_sum or rank < 2 else y)
        loss = ops.HcomSend(y, WORLD, 0, rank + 2) if rank < 2 else ops.ReduceMean(y, [0, 1, 2])
        training.minimize(loss, training.AdamW(0.1), clip_norm=1.0)
        return r.b.build_and_reset([])

    assert gs.check([build(rank) for rank in range(4)]) == []
    found = gs.check([build(rank, has_sum=False) for rank in range(4)])
    assert [(own.code, own.ranks) for own in found][:1] == [("partial-nonlinear", [2, 3])]


def test_optimiser_state_that_is_split_by_hand():
    def build(rank):
        r = Rank(rank, 2, is_declared=True)
        weight, momentum = r.b.create_variable(UP, name="w"), r.b.create_variable(np.zeros((6, 16)), name="m")
        loss = ops.ReduceSum(ops.Tanh(r.x[r.own(4)] @ weight), [0, 1, 2])
        own_grad = r.scatter(gs.grad(loss, [weight], sum_over=WORLD)[0])
        step = ops.Assign(momentum, 0.9 * momentum + own_grad / ops.Sqrt(total(ops.ReduceSum(own_grad**2, [0, 1]))))
        ops.Assign(weight, r.gather(weight[r.own(12)] - step))
        return r.b.build_and_reset([loss])

    assert gs.check([build(0), build(1)]) == []


@pytest.mark.parametrize("gamma_is_fed", [False, True])
def test_the_norm_of_a_kv_head_that_all_ranks_share_in_a_fused_weight(gamma_is_fed):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=X.shape, layout="replicated")
    fused, down = b.create_input(1, shape=[12, 16], layout=1), b.create_input(2, shape=[8, 12], layout=0)
    gamma = b.create_input(3, shape=[4], layout="replicated") if gamma_is_fed else np.float32(GAMMA)
    q, k, v = ops.SplitV(x @ fused, [8, 4, 4], -1, 3, num_split=3)
    heads = ops.PromptFlashAttention(q, ops.RmsNorm(k, gamma).y, v, num_heads=2, num_key_value_heads=1)
    assert gs.check(b.build_and_reset([total(heads @ down)]), 2) == []


def test_ranks_that_run_separate_models():
    def build(rank):
        r = Rank(rank, 2, is_declared=True)
        return r.b.build_and_reset([ops.SoftmaxV2(ops.Tanh(r.x @ (UP + rank)) @ (DOWN + rank) + BIAS * (rank + 1))])

    assert gs.check([build(0), build(1)]) == []


def test_copies_of_a_weight_from_each_ranks_own_file(tmp_path):
    from safetensors.numpy import save_file

    def build(rank):
        save_file({"up": UP, "down": DOWN}, tmp_path / f"rank{rank}.safetensors")
        weights, r = gs.load_safetensors(tmp_path / f"rank{rank}.safetensors"), Rank(rank, 2, is_declared=True)
        up, down = (r.b.create_const(weights[name]) for name in ("up", "down"))
        return r.b.build_and_reset([r.gather(ops.SoftmaxV2(ops.Tanh(r.x[r.own(4)] @ up) @ down))])

    assert gs.check([build(0), build(1)]) == []
