"""Bytes, weights, FLOPs and memory are those of real runs, of torch's counter, and of the graphs that shard writes."""

import functools

import numpy as np
import pytest
import torch
from scheme_models import BATCH, LENGTH, Decoder, batch
from support import WORLD
from torch.utils.flop_counter import FlopCounterMode

import graphsdk as gs
from graphsdk import DataType, ops, training

SIZES = {"batch": BATCH, "length": LENGTH}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.cache
def step(mlp="dense"):
    return Decoder(mlp).step()


@pytest.mark.parametrize(
    ("mlp", "split"),
    [
        ("dense", {"tp": 3, "pp": 2, "microbatches": 4}),
        ("sorted_mixture", {"ep": 2, "zero": 1}),
        slow("dense", {"microbatches": 8}),
        slow("dense", {"pp": 2, "microbatches": 8, "chunks": 2, "recompute": "full"}),
        slow("dense", {"dp": 2, "pp": 3, "microbatches": 4, "zero": 3}),
        slow("dense", {"tp": 2, "dp": 2, "sequence_parallel": True, "zero": 2, "microbatches": 2}),
        slow("dense", {"tp": 8}),
        slow("routed_mixture", {"ep": 2, "dp": 2, "tp": 2, "pp": 2, "microbatches": 4}),
    ],
    ids=str,
)
def test_a_folded_estimate_equals_that_of_the_written_program(mlp, split):
    folded = gs.estimate(step(mlp), SIZES, "a100-80g", split=split)
    written = gs.estimate(gs.shard(step(mlp), **split), SIZES, "a100-80g")
    for got, want in zip(folded.ranks, written.ranks, strict=True):
        assert (got.weights_bytes, got.state_bytes, got.flops) == (want.weights_bytes, want.state_bytes, want.flops)
        assert got.sent_by_group == want.sent_by_group
        assert got.peak_activation_bytes == pytest.approx(want.peak_activation_bytes, rel=0.02)
    assert folded.seconds == pytest.approx(written.seconds, rel=0.03)


@pytest.mark.parametrize(
    "split",
    [
        {"tp": 2, "sequence_parallel": True},
        {"pp": 2, "microbatches": 4},
        slow({"tp": 2, "recompute": "full"}),
        slow({"pp": 2, "microbatches": 4, "chunks": 2}),
        *(slow({"dp": 2, "zero": zero, "microbatches": 2}) for zero in range(4)),
    ],
    ids=str,
)
def test_bytes_are_those_that_real_ranks_send_and_hold(world, own_name, split):
    graph, profile = Decoder(prefix=own_name("")).step(), gs.Profile()
    program, executor = gs.shard(graph, **split), world(2)
    executor.run(program, batch(0), profile=profile)
    estimate = gs.estimate(graph, SIZES, split=split)
    assert [rank.sent_bytes for rank in estimate.ranks] == list(profile.bytes_sent.values())
    for rank, own in zip(estimate.ranks, program.graphs, strict=True):
        arrays = [node.attrs["value"].read() for node in own.nodes if node.is_variable]
        assert 0 <= rank.weights_bytes + rank.state_bytes - sum(array.nbytes for array in arrays) < 100  # some scalars


def test_experts_that_get_equal_shares_send_what_is_estimated(world):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[16, 8])
    experts, order = ops.Sort(b.create_input(1, name="expert", data_type=DataType.DT_INT64, shape=[16]))
    counts = ops.UnsortedSegmentSum(experts * 0 + 1, experts, 4)
    weight = b.create_const(np.ones((4, 8, 6), np.float32))
    (y,) = ops.GroupedMatmul(
        [ops.GatherV2(x, order, 0)], [weight], group_list=counts, split_item=3, group_type=0, group_list_type=1
    )
    program, profile = gs.shard(b.build_and_reset([ops.UnsortedSegmentSum(y, order, 16)]), ep=2), gs.Profile()
    world(2).run(program, {"x": np.ones((16, 8)), "expert": np.arange(16) % 4}, profile=profile)
    estimate = gs.estimate(program)
    assert [rank.sent_bytes for rank in estimate.ranks] == list(profile.bytes_sent.values())
    assert [rank.flops for rank in estimate.ranks] == [2 * 8 * 8 * 6] * 2
    assert "as many rows in an all-to-all as it sends" in str(estimate)


@pytest.mark.parametrize(
    ("collective", "sent"),
    [
        (lambda x: ops.HcomAllReduce(x, "sum", WORLD), [192] * 4),
        (lambda x: ops.HcomAllGather(x, 4, WORLD), [384] * 4),
        (lambda x: ops.HcomReduceScatter(x, "sum", WORLD, 4), [96] * 4),
        (lambda x: ops.HcomAllToAll(x, WORLD), [96] * 4),
        (lambda x: ops.HcomAllToAllV(x, [2] * 4, [0] * 4, [2] * 4, [0, 2, 4, 6], WORLD), [24] * 4),
        (lambda x: ops.HcomBroadcast([x], 1, 1, WORLD)[0], [0, 128, 128, 128]),
        (lambda x: ops.HcomReduce(x, 1, "sum", WORLD), [128, 0, 128, 128]),
        (lambda x: ops.MatmulAllReduce(x, np.ones((4, 2), "f"), group=WORLD), [96] * 4),
        (lambda x: ops.MatmulReduceScatter(x, np.ones((4, 2), "f"), group=WORLD, rank_size=4), [48] * 4),
    ],
)
def test_each_collective_sends_what_a_ring_would(collective, sent):
    b = gs.GraphBuilder()
    graph = b.build_and_reset([collective(b.create_input(0, name="x", shape=[8, 4]))])
    assert [rank.sent_bytes for rank in gs.estimate(graph, nproc=4).ranks] == sent
    with pytest.raises(gs.ConfigError, match="can run on any number of ranks"):
        gs.estimate(graph)


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.images = torch.nn.Sequential(
            torch.nn.Conv2d(4, 6, 3, stride=2), torch.nn.ReLU(), torch.nn.ConvTranspose2d(6, 4, 2, stride=2)
        )
        self.linear = torch.nn.Linear(8, 12)

    def forward(self, x):
        heads = self.linear(self.images(x))
        return torch.tanh(heads @ heads.transpose(-1, -2)) @ heads


@pytest.mark.slow
def test_flops_are_those_that_torch_counts():
    module, x = Mixed(), torch.randn(3, 4, 9, 9)
    with FlopCounterMode(display=False) as counter:
        module(x).sum().backward()
    b = gs.GraphBuilder()
    (y,) = b.inline(gs.from_torch(module, (x,)), [b.create_input(0, name="x", shape=x.shape)], trainable=True)
    (rank,) = gs.estimate(b.build_and_reset([y, *gs.grad(y, list(b.variables.values()))])).ranks
    assert rank.flops == counter.get_total_flops()


def test_attention_takes_two_products_forward_and_five_backward():
    b = gs.GraphBuilder()
    query, key = (b.create_input(index, shape=[2, 10, width]) for index, width in enumerate([32, 16]))
    y = ops.PromptFlashAttention(query, key, key, num_heads=4, num_key_value_heads=2)
    (rank,) = gs.estimate(b.build_and_reset([y, *gs.grad(y, [query])])).ranks
    assert rank.flops == 7 * 2 * (2 * 4 * 10 * 10 * 8)


def peak_in_tensors(function):
    """The peak of a function of one input, in tensors of that input's size."""
    b = gs.GraphBuilder()
    x, w = b.create_input(0, name="x", shape=[64, 64]), b.create_const(np.ones((64, 64), np.float32))
    return gs.estimate(b.build_and_reset([function(x, w)])).ranks[0].peak_activation_bytes / (4 * 64 * 64)


@pytest.mark.parametrize(
    ("function", "tensors"),
    [
        (lambda x, w: x @ w @ w @ w @ w, 3),
        (lambda x, w: ops.Tanh(ops.Relu(x @ w) + x), 2),
        (lambda x, w: ops.Transpose(ops.Reshape(x, [8, 8, 64]), [1, 0, 2])[1:], 1),
        (lambda x, w: ops.Reshape(ops.Transpose(x, [1, 0]), [-1]), 2),
        (lambda x, w: (x @ w)[:1] + (x @ w @ w)[:1], 4),
    ],
    ids=["freed", "overwritten", "views", "a view that is copied", "a view keeps its tensor"],
)
def test_the_peak_follows_each_tensor_s_life(function, tensors):
    assert peak_in_tensors(function) == tensors


@pytest.mark.parametrize(("dtype", "bytes_a_weight"), [(np.float32, (4, 8)), (np.float16, (2, 12))])
def test_an_optimiser_s_state_is_told_from_the_weights(dtype, bytes_a_weight):
    b = gs.GraphBuilder()
    y = b.create_variable(np.ones((1000, 100), dtype), name="w") * b.create_input(0, name="x", shape=[])
    training.minimize(y, training.AdamW(0.1), master_weights=True)
    (rank,) = gs.estimate(b.build_and_reset([y])).ranks
    assert (rank.weights_bytes // 100_000, rank.state_bytes // 100_000) == bytes_a_weight


def test_an_if_counts_as_its_costlier_branch_and_an_open_size_at_its_largest():
    def branch(count):
        b = gs.GraphBuilder(f"branch{count}")
        x = b.create_input(0, shape=["n", 4])
        return b.build_and_reset([functools.reduce(lambda y, _: y @ np.ones((4, 4), "f"), range(count), x)])

    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["n", 4])
    (y,) = ops.If(ops.ReduceSum(x, [0, 1]), [x], 1, branch(1), branch(3))
    estimate = gs.estimate(b.build_and_reset([ops.NonZero(y)]), {"n": 5})
    assert estimate.ranks[0].flops == 3 * 2 * 5 * 4 * 4
    assert "costlier branch" in str(estimate) and "taken at its largest, first at NonZero_0" in str(estimate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "no value for the named size 'batch' or 'length'; give one with --size batch=N"),
        ({"sizes": {**SIZES, "lenght": 4}}, "no size named 'lenght' .did you mean 'length'"),
        ({"sizes": {**SIZES, "batch": 2.5}}, "'batch' must be a whole number"),
        ({"sizes": [4, 4]}, "sizes must be a dict"),
        ({"sizes": {**SIZES, "batch": 6}, "split": {"dp": 4}}, "batch=6, length=4 .* must divide by dp=4"),
        ({"sizes": SIZES, "split": {"tpp": 2}}, "cannot have 'tpp' .did you mean 'tp'"),
        ({"sizes": SIZES, "split": {"tp": 2}, "nproc": 3}, "is 2, but a world of 3"),
        ({"sizes": SIZES, "hardware": "a100"}, "there is no hardware 'a100'"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        gs.estimate(Decoder(layers=1).inference(), **arguments)


def test_a_program_whose_sizes_do_not_divide_says_why():
    with pytest.raises(gs.GraphError, match="must divide by dp=4"):
        gs.estimate(gs.shard(Decoder(layers=1).inference(), dp=4), {**SIZES, "batch": 6})


def test_an_input_of_unknown_size_is_refused():
    b = gs.GraphBuilder()
    with pytest.raises(gs.GraphError, match=r"float32\[-1, 3\], so its size cannot be given"):
        gs.estimate(b.build_and_reset([b.create_input(0, name="x", shape=[-1, 3]) * 2]))
