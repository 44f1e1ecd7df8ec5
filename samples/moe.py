"""An expert-parallel layer with int8 experts. Tokens travel to the ranks of their experts, and back."""

import numpy as np

import graphsdk as gs
from graphsdk import DataType, ops

WORLD = "hccl_world_group"
RANKS, OWN_EXPERTS, TOP_K, WIDTH = 2, 2, 2, 32
EXPERTS = RANKS * OWN_EXPERTS

rng = np.random.default_rng(0)
router = rng.standard_normal((WIDTH, EXPERTS), np.float32) / WIDTH**0.5
weights = rng.integers(-127, 128, (EXPERTS, WIDTH, WIDTH), np.int8)
weight_scales = rng.uniform(1e-3, 3e-3, (EXPERTS, WIDTH)).astype(np.float32)


def sort_order(keys):
    return ops.TopKV2(keys, ops.Shape(keys)[0], largest=False).indices


def count_each(b, keys, kinds):
    return ops.ScatterElements(
        b.create_const(np.zeros(kinds, np.int32)), keys, ops.ZerosLike(keys) + 1, reduction="add"
    )


def exchange(rows, sent, received, width):
    """Send `sent[r]` rows to each rank r, and return the `received[r]` rows that come from each."""
    earlier_ranks = np.tril(np.ones((RANKS, RANKS), np.int32), -1)
    sent, received = sent * width, received * width  # HcomAllToAllV counts elements, not rows.
    send_starts, receive_starts = (ops.ReduceSum(counts * earlier_ranks, [1]) for counts in (sent, received))
    flat = ops.HcomAllToAllV(rows, sent, send_starts, received, receive_starts, WORLD)
    return flat if width == 1 else ops.Reshape(flat, [-1, width])


def build_graph(rank):
    b = gs.GraphBuilder(f"moe_rank{rank}")
    x = b.create_input(0, name="x", shape=["tokens", WIDTH])
    preference = b.create_input(1, name="preference", shape=[EXPERTS], replicated=True)
    gates = ops.MoeGatingTopKSoftmax(x @ router + preference, k=TOP_K)

    # One row for each pair of a token and its expert, sorted by expert and so by rank.
    experts = ops.Reshape(gates.expert_idx, [-1])
    order = sort_order(experts)
    sent = count_each(b, experts / OWN_EXPERTS, RANKS)
    received = ops.HcomAllToAll(sent, WORLD)
    quantized = ops.DynamicQuant(x, dst_type=DataType.DT_INT8)
    rows = exchange(ops.GatherV2(quantized.y, order / TOP_K, 0), sent, received, WIDTH)
    scales = exchange(ops.GatherV2(quantized.scale, order / TOP_K, 0), sent, received, 1)
    own_experts = exchange(ops.GatherV2(experts, order, 0), sent, received, 1) - rank * OWN_EXPERTS

    by_expert = sort_order(own_experts)
    own = slice(rank * OWN_EXPERTS, (rank + 1) * OWN_EXPERTS)
    results = ops.GroupedMatmulFinalizeRouting(
        ops.GatherV2(rows, by_expert, 0),
        weights[own],
        scale=weight_scales[own],
        pertoken_scale=ops.GatherV2(scales, by_expert, 0),
        group_list=count_each(b, own_experts, OWN_EXPERTS),
        row_index=by_expert,  # back into the order in which the rows came
    )

    returned = ops.GatherV2(exchange(results, received, sent, WIDTH), sort_order(order), 0)
    y = ops.ReduceSum(ops.Reshape(returned, ["tokens", TOP_K, WIDTH]) * gates.y[..., None], [1])
    return b.build_and_reset([y, ops.ReduceSum(received, [0])])


def one_device(x, preference):
    x = x.astype(np.float64)
    odds = np.exp(x @ router + preference)
    gates = odds / odds.sum(1, keepdims=True)
    gates[gates < np.sort(gates)[:, [-TOP_K]]] = 0
    scale = np.abs(x).max(1, keepdims=True) / 127
    return np.einsum("te,tk,ekn,en->tn", gates, np.round(x / scale) * scale, weights, weight_scales)


graphs = [build_graph(rank) for rank in range(RANKS)]
with gs.Executor(nproc=RANKS) as executor:
    for title, preference in (("free routing", [0.0, 0, 0, 0]), ("rank 1's experts shunned", [0.0, 0, -30, -30])):
        feeds = [{"x": rng.standard_normal((n, WIDTH), np.float32), "preference": preference} for n in (12, 7)]
        for rank, (y, load) in enumerate(executor.run(graphs, feeds)):
            expected = one_device(**feeds[rank])
            np.testing.assert_allclose(y, expected, atol=1e-5)
            print(f"{title}: rank {rank} got {load} rows; largest error {np.abs(y - expected).max():.1e}")
print("[Success] every token has one device's result")
