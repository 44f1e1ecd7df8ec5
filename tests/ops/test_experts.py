"""GroupedMatmul and MoeInitRouting, alone and as a layer of experts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_cases_arranging import grouped, grouped_product
from support import TARGETS, assert_close, compute, compute_on, feed_of, graph_of, random_array

import graphsdk as gs
from graphsdk import ops
from graphsdk.builder import draft_of
from graphsdk.runtime.engines.kernels import grouped_matmul

TOKENS, HIDDEN, INNER, EXPERTS, CHOSEN = 7, 16, 24, 4, 2
GATES = {
    "SwiGlu": ops.SwiGlu,
    "Split": lambda x: ops.Swish((halves := ops.Split(-1, x, 2, num_split=2))[0]) * halves[1],
    "slices": lambda x: ops.Swish(x[:, :INNER]) * x[:, INNER:],
}


def layer_weights():
    rng = np.random.default_rng(0)
    shapes = [(HIDDEN, EXPERTS), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, 2 * INNER), (EXPERTS, HIDDEN, INNER)]
    return [rng.standard_normal(shape) / 4 for shape in [*shapes, (EXPERTS, HIDDEN)]]


def expert_layer(x, router, gate_up, gate_up_bias, down, down_bias, gate=ops.SwiGlu):
    shares, experts, row_idx = ops.MoeGatingTopKSoftmax(x @ router, k=CHOSEN)
    rows, places, sorted_experts = ops.MoeInitRouting(x, row_idx, experts, active_num=0)
    counts = ops.ReduceSum(ops.OneHot(sorted_experts, EXPERTS, 1, 0), [0])
    settings = {"transpose_weight": True, "group_list_type": 1}
    (inner,) = grouped(rows, gate_up, gate_up_bias, counts, **settings)
    (results,) = grouped(gate(inner), down, down_bias, counts, **settings)
    by_token = ops.GatherV2(results, ops.GatherV2(places, row_idx, 0), 0)
    return ops.ReduceSum(by_token * shares[..., None], [1])


def layer_in_torch(x, router, gate_up, gate_up_bias, down, down_bias):
    """One token and one expert at a time."""
    results = []
    for token, shares, experts in zip(x, *(x @ router).softmax(-1).topk(CHOSEN), strict=True):
        total = 0
        for share, expert in zip(shares, experts, strict=True):
            gate, linear = F.linear(token, gate_up[expert], gate_up_bias[expert]).chunk(2)
            total = total + share * F.linear(F.silu(gate) * linear, down[expert], down_bias[expert])
        results.append(total)
    return torch.stack(results)


def tokens(count=TOKENS):
    return np.random.default_rng(1).standard_normal((count, HIDDEN))


def named_tokens(*_):
    return ["tokens", HIDDEN]


@pytest.mark.parametrize(("gate", "nproc"), [("SwiGlu", 2), ("Split", 3), ("slices", 5)])
def test_a_layer_of_experts_is_split_with_one_all_reduce(gate, nproc):
    weights = layer_weights()

    def function(x):
        return expert_layer(x, *map(draft_of(x).constant, weights), gate=GATES[gate])

    program = gs.shard(graph_of(function, [tokens()], named_tokens), nproc=nproc)
    for graph in program.graphs:
        collectives = [(node.op, node.type.shape) for node in graph.nodes if node.traits.collective]
        assert collectives == [(ops.HcomAllReduce, ("tokens", HIDDEN))]  # It comes after the experts are combined.
    held = [
        node.type.nbytes
        for graph in program.graphs
        for node in graph.nodes
        if len(node.type.shape) == 3 and node.is_constant
    ]
    assert sum(held) == weights[1].nbytes + weights[3].nbytes
    assert gs.check(program) == []
    for count in (1, TOKENS):
        want = layer_in_torch(*map(torch.tensor, [tokens(count), *weights]))
        for (got,) in gs.simulate(program, feed_of([tokens(count)])):
            assert_close(got, want.numpy())


@pytest.mark.parametrize(
    ("step", "is_linear"),
    [
        (lambda y: ops.SelectV2(np.eye(6, 8, dtype=bool), 0, y), True),
        (lambda y: ops.SelectV2(np.eye(6, 8, dtype=bool), 1, y), False),
        (
            lambda y: ops.ScatterNdUpdate(
                ops.Fill([6, 8], draft_of(y).constant(0, y.data_type)), [[0]] * 6, y, reduction="add"
            ),
            True,
        ),
        (
            lambda y: ops.ScatterNdUpdate(
                ops.Fill([6, 8], draft_of(y).constant(0, y.data_type)), [[0]] * 6, y, reduction="max"
            ),
            False,
        ),
        (lambda y: y * y, False),
        (lambda y: y + 1, False),
        (lambda y: ops.Cast(y, dst_type=np.int32), False),
    ],
)
def test_parts_are_joined_late_only_after_linear_steps(step, is_linear):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((6, 4)) * 5, rng.standard_normal((2, 4, 8))]
    graph = graph_of(lambda x, weight: ops.ReduceSum(step(grouped(x, weight, None, [2, 6])[0]), [0]), arrays)
    program = gs.shard(graph, nproc=2, hints={"x1": 1})
    (all_reduce,) = [node for node in program.graphs[0].nodes if node.traits.collective]
    assert all_reduce.type.shape == ((8,) if is_linear else (6, 8))
    np.testing.assert_allclose(gs.simulate(program, feed_of(arrays))[1], gs.simulate(graph, feed_of(arrays))[0])


@pytest.mark.parametrize("target", ["torch", "export", "two ranks"])
def test_the_gradients_of_a_layer_of_experts_match_autograd(target):
    weights = layer_weights()

    def function(x):
        variables = [draft_of(x).variable(weight) for weight in weights]
        return gs.grad(ops.Sin(expert_layer(x, *variables)), [x, *variables])

    leaves = [torch.tensor(array, requires_grad=True) for array in [tokens(), *weights]]
    expected = torch.autograd.grad(layer_in_torch(*leaves).sin().sum(), leaves)
    if target == "two ranks":
        results = gs.simulate(gs.shard(graph_of(function, [tokens()]), nproc=2), feed_of([tokens()]))[1]
    else:
        results = compute_on(target, function, tokens())
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want.numpy())


def test_a_part_of_a_product_in_fp16_does_not_overflow():
    x, weight = np.float16([[300, -300]]), np.full((1, 2, 1), 300, np.float16)
    graph = graph_of(lambda x, weight: grouped(x, weight, np.float16([[3]]), [1]), [x, weight])
    for (got,) in gs.simulate(gs.shard(graph, nproc=2, hints={"x1": 1}), feed_of([x, weight])):
        assert got.dtype == np.float16 and got.tolist() == [[3]]


@pytest.mark.parametrize("target", TARGETS)
def test_rows_after_the_last_group_give_zero_and_unused_weights_are_not_read(target):
    x, weight = np.float32([[1], [np.nan]]), np.float32([[[np.nan]], [[2]]])

    def function(x, weight):
        (y,) = grouped(x, weight, None, [0, 1])
        return [y, *gs.grad(y, [x, weight])]

    assert [got.ravel().tolist() for got in compute_on(target, function, x, weight)] == [[2, 0], [2, 0], [0, 1]]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_large_weights_on_onednn(monkeypatch, is_transposed):
    monkeypatch.setattr(grouped_matmul, "prefers_onednn", lambda: torch.backends.mkldnn.is_available())
    monkeypatch.setattr(grouped_matmul, "_MIN_ONEDNN_WEIGHT_ELEMENTS", 1)
    rng = np.random.default_rng(0)
    x, weight, bias = (random_array(rng, shape) for shape in [(30, 8), (3, 8, 5), (3, 5)])
    stored = [np.ascontiguousarray(array.mT if is_transposed else array) for array in (x, weight)]
    settings = {"transpose_x": is_transposed, "transpose_weight": is_transposed}
    (got,) = compute(lambda *inputs: grouped(*inputs, [9, 11, 28], **settings), *stored, bias)
    assert_close(got, grouped_product(x, weight, bias, [9, 2, 17]))


@pytest.mark.parametrize("split_item", [0, 3])
def test_lists_with_a_tensor_for_each_group(split_item):
    rng = np.random.default_rng(0)
    arrays = [random_array(rng, shape) for shape in [(2, 3), (4, 6), (3, 5), (6, 5), (5,), (5,)]]
    results = compute(lambda *x: ops.GroupedMatmul(x[:2], x[2:4], x[4:], split_item=split_item), *arrays)
    assert len(results) == (1 if split_item else 2)
    assert_close(np.concatenate(results), np.concatenate([arrays[i] @ arrays[2 + i] + arrays[4 + i] for i in (0, 1)]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_list": None}, "needs a group_list"),
        ({"group_list": [1, 2]}, "the length of group_list must be equal, but they are 3 and 2"),
        ({"group_type": 2}, "group_type = 2 is not implemented"),
        ({"group_type": -1}, "a group_list needs group_type=0"),
        ({"split_item": 0}, "split_item must be 2 or 3"),
        ({"act_type": 1}, "act_type = 1 is not implemented"),
        ({"scale": [np.ones((3, 5))]}, "scale is for integer weights"),
        ({"transpose_weight": True}, "contracted dimensions must be equal"),
        ({"bias": [np.ones(5)]}, r"bias must have the shape \[3, 5\]"),
        ({"bias": np.ones((3, 5))}, "bias must be a list"),
    ],
)
def test_refusals(arguments, message):
    settings = {"group_list": [1, 2, 3], "split_item": 3, "group_type": 0} | arguments
    with pytest.raises(gs.GraphError, match=message):
        graph_of(lambda x, weight: ops.GroupedMatmul([x], [weight], **settings), [np.ones((6, 4)), np.ones((3, 4, 5))])


@pytest.mark.parametrize("ends", [[2, 1], [1, 7], [-1, 2]])
def test_impossible_running_totals_are_refused(ends):
    with pytest.raises(gs.RunError, match="they must never fall, nor pass the 6 rows"):
        compute(lambda x, weight, ends: grouped(x, weight, None, ends), np.ones((6, 4)), np.ones((2, 4, 5)), ends)
