"""Each layer's collectives and their bytes are those of the closed forms of Megatron-LM and ZeRO."""

import collections
import functools

import pytest
from scheme_models import BATCH, CHOICES, EXPERTS, INNER, LENGTH, VOCABULARY, WIDTH, Decoder

import graphsdk as gs

ACTIVATION = 4 * BATCH * LENGTH * WIDTH  # the bytes of the residual stream
VECTOR = 4 * WIDTH
MATRICES = 4 * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)  # of a dense layer
LAYER = MATRICES + 3 * VECTOR  # with its two norms and its bias
LAYER_WEIGHTS = 9


@functools.cache
def step(mlp, layers):
    return Decoder(mlp, layers, shape=(BATCH, LENGTH)).step()


def traffic(graph):
    """Return the number of each collective in each group, and the bytes of the whole tensors that they work on."""
    counts, sizes = collections.Counter(), collections.Counter()
    for node in graph.nodes:
        if node.traits.collective:
            key = node.op.name.removeprefix("Hcom"), node.attrs["group"]
            counts[key] += 1
            payloads = [node.inputs[0] if node.inputs else node.outputs[0], *node.outputs]
            sizes[key] += max((value.type.nbytes for value in payloads if value.type.is_static), default=0)
    return counts, sizes


def of_one_layer(mlp="dense", **keywords):
    """Return what a third layer adds to rank 0's traffic."""
    (counts, sizes), (more_counts, more_sizes) = (
        traffic(gs.shard(step(mlp, layers), **keywords).graphs[0]) for layers in (2, 3)
    )
    return {key: (count, more_sizes[key] - sizes[key]) for key, count in (more_counts - counts).items()}


@pytest.mark.parametrize("tp", [2, 4])
def test_tensor_parallelism_takes_two_all_reduces_each_way(tp):
    assert of_one_layer(tp=tp) == {("AllReduce", "tp"): (4, 4 * ACTIVATION)}


def test_nproc_shares_the_backward_all_reduce_of_q_k_and_v_too():
    assert of_one_layer(nproc=2) == {("AllReduce", "hccl_world_group"): (4, 4 * ACTIVATION)}


def test_sequence_parallelism_halves_each_all_reduce_into_two_collectives():
    assert of_one_layer(tp=2, sequence_parallel=True) == {
        ("AllGather", "tp"): (4, 4 * ACTIVATION),
        ("ReduceScatter", "tp"): (4, 4 * ACTIVATION),
        ("AllReduce", "tp"): (3, 3 * VECTOR),  # the gradients of the norms and the bias
    }


def test_full_recomputation_repeats_only_the_all_reduce_of_attention():
    assert of_one_layer(tp=2, recompute="full") == {("AllReduce", "tp"): (5, 5 * ACTIVATION)}


@pytest.mark.parametrize(
    ("zero", "microbatches", "times"),
    [
        (0, 1, {"AllReduce": 1}),
        (0, 2, {"AllReduce": 1}),
        (1, 1, {"ReduceScatter": 1, "AllGather": 1}),
        (1, 2, {"ReduceScatter": 1, "AllGather": 1}),
        (2, 1, {"ReduceScatter": 1, "AllGather": 1}),
        (2, 2, {"ReduceScatter": 2, "AllGather": 1}),
    ],
)
def test_data_parallelism_moves_each_weight_twice(zero, microbatches, times):
    want = {(kind, "dp"): (count * LAYER_WEIGHTS, count * LAYER) for kind, count in times.items()}
    assert of_one_layer(dp=2, zero=zero, microbatches=microbatches) == want


@pytest.mark.parametrize("microbatches", [1, 2])
def test_zero_3_moves_each_weight_three_times(microbatches):
    got = of_one_layer(dp=2, zero=3, microbatches=microbatches)
    assert got == {
        ("ReduceScatter", "dp"): (microbatches * LAYER_WEIGHTS, microbatches * LAYER),
        # The backward pass does not read the bias.
        ("AllGather", "dp"): (microbatches * (2 * LAYER_WEIGHTS - 1), microbatches * (2 * LAYER - VECTOR)),
    }


@pytest.mark.parametrize("mlp", ["sorted_mixture", "routed_mixture"])
def test_experts_take_two_all_to_alls_each_way_and_their_weights_stay(mlp):
    got = of_one_layer(mlp, ep=2)
    own_rows = CHOICES * ACTIVATION // 2
    assert got == {
        ("AllToAll", "ep"): (1, 8 * EXPERTS),
        ("AllToAllV", "ep"): (4, 2 * own_rows),  # What goes back has a size only in the run.
        ("AllReduce", "ep"): (7, 4 * (4 * WIDTH * WIDTH + WIDTH * EXPERTS) + 2 * VECTOR),
    }


def test_replicas_of_an_expert_sum_its_gradient():
    assert of_one_layer("sorted_mixture", ep=2, dp=2)["AllReduce", "dp"] == (3, 4 * 3 * WIDTH * INNER * EXPERTS // 2)


@pytest.mark.parametrize(
    ("keywords", "share"),
    [({}, 1), ({"chunks": 2}, 3), ({"tp": 2, "sequence_parallel": True}, 0.5), ({"dp": 2}, 0.5)],
)
def test_a_pipeline_sends_the_residual_stream_once_each_way(keywords, share):
    graph = Decoder(layers=4, shape=(BATCH, LENGTH), is_tied=False).step()
    _, sizes = traffic(gs.shard(graph, pp=2, microbatches=4, **keywords).graphs[0])
    assert sizes["Send", "pp"] == share * ACTIVATION
    assert sizes["Receive", "pp"] == share * ACTIVATION + 4  # with the loss
    assert sizes["AllReduce", "pp"] <= 8  # the sums of squares of the split gradients, and of the others


def test_the_gradient_of_a_tied_embedding_is_summed_once_between_its_two_stages():
    first, middle, last = gs.shard(step("dense", 3), pp=3, microbatches=4).graphs
    for graph in (first, last):
        assert traffic(graph)[1]["AllReduce", "pp_0_2"] == 4 * VOCABULARY * WIDTH
    assert ("AllReduce", "pp_0_2") not in traffic(middle)[0]


def variable_bytes(graph):
    return sum(node.type.nbytes for node in graph.nodes if node.is_variable)


@pytest.mark.parametrize(
    ("keywords", "share"),
    [
        ({"dp": 4}, 1),
        ({"dp": 4, "zero": 1}, (1 + 2 / 4) / 3),
        ({"dp": 4, "zero": 2}, (1 + 2 / 4) / 3),
        ({"dp": 4, "zero": 3}, 1 / 4),
        ({"tp": 2}, 1 / 2),
        ({"tp": 2, "dp": 2, "zero": 3}, 1 / 4),
        ({"pp": 2}, 1 / 2),
    ],
)
def test_a_rank_holds_the_share_of_the_state_that_is_promised(keywords, share):
    graph = Decoder(layers=2, shape=(BATCH, LENGTH), is_tied=False).step()
    for own in gs.shard(graph, **keywords).graphs:
        assert variable_bytes(own) == pytest.approx(share * variable_bytes(graph), rel=0.1)
