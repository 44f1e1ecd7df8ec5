"""Pipelines and micro-batches: where the cuts fall, the order of the passes, and what is kept in between."""

import itertools

import numpy as np
import pytest
from scheme_models import BATCH, LENGTH, Decoder, assert_same_outputs, batch, collectives, peak_bytes, trained

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.transforms.shard.schemes.schedule import Link, Steps, Task, schedule


def layers_of(graph):
    names = (node.name.partition(".")[0] for node in graph.nodes if node.is_variable)
    return sorted({int(name) for name in names if name.isdigit()})


def chain(widths, shape=("batch",), middle=ops.Tanh):
    rng, b = np.random.default_rng(0), gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[*shape, widths[0]])
    weights = []
    for index, sizes in enumerate(itertools.pairwise(widths)):
        weights.append(b.create_variable(rng.standard_normal(sizes, np.float32) / sizes[0] ** 0.5, name=f"{index}.w"))
        x = middle(x @ weights[-1])
    return b, x, weights


def rows(*shape):
    return {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}


@pytest.mark.parametrize(
    ("keywords", "layers"),
    [
        ({"pp": 2}, [[0, 1], [2, 3]]),
        ({"pp": 4}, [[0], [1], [2], [3]]),
        ({"pp": 2, "chunks": 2, "microbatches": 2}, [[0, 2], [1, 3]]),
        ({"pp": 2, "cuts": ["layer0"]}, [[0], [1, 2, 3]]),
    ],
)
def test_each_stage_holds_its_layers(keywords, layers):
    graph = Decoder(layers=4).inference()
    program = gs.shard(graph, **keywords)
    assert list(map(layers_of, program.graphs)) == layers
    assert_same_outputs(program, graph, batch(0))


def test_a_cut_falls_where_little_crosses():
    b, y, _ = chain([8, 64, 8, 64, 8, 64, 8])
    program = gs.shard(b.build_and_reset([y]), pp=2)
    (send,) = [node for node in program.graphs[0].nodes if node.direction == "send"]
    assert send.inputs[0].type.shape == ("batch", 8)


@pytest.mark.parametrize(
    ("stages", "chunks", "microbatches"), [(2, 1, 8), (4, 1, 8), (4, 1, 3), (3, 1, 7), (4, 2, 8), (2, 3, 6)]
)
def test_the_schedule_idles_no_longer_than_one_forward_one_backward_must(stages, chunks, microbatches):
    steps = Steps(stages, stages * chunks)
    pairs = itertools.pairwise(range(steps.final))
    links = [Link(a, steps.stage_of(b), b) for a, b in pairs if steps.stage_of(a) != steps.stage_of(b)]
    clocks, in_flight, most_in_flight = [0] * stages, [0] * stages, [0] * stages
    for event in schedule(steps, links, microbatches, has_backward=True):
        if isinstance(event, Task):
            stage, is_backward = steps.stage_of(event.step), steps.is_backward(event.step)
            clocks[stage] += 2 if is_backward else 1
            in_flight[stage] += -1 if is_backward else 1
            most_in_flight[stage] = max(most_in_flight[stage], in_flight[stage])
        else:  # A transfer holds up both sides.
            sides = steps.stage_of(event.link.source_step), event.link.destination
            clocks[sides[0]] = clocks[sides[1]] = max(clocks[side] for side in sides)
    assert max(clocks) == 3 * (chunks * microbatches + stages - 1)
    if chunks == 1:
        assert most_in_flight == [min(stages - stage, microbatches) for stage in range(stages)]


def test_size_is_linear_and_activations_are_level_in_the_micro_batches():
    def stages(count):
        return gs.shard(Decoder(shape=(2 * count, LENGTH)).step(), pp=2, microbatches=count).graphs

    programs = [stages(count) for count in (3, 6, 12)]
    for few, some, many in zip(*programs, strict=True):
        assert len(many.nodes) - len(some.nodes) == 2 * (len(some.nodes) - len(few.nodes))
        assert peak_bytes(many) == pytest.approx(peak_bytes(few), rel=0.01)
    assert [collectives(program[0])["Send"] for program in programs] == [3, 6, 12]


def test_micro_batches_alone_accumulate_on_one_rank():
    graph = Decoder().step()
    program = gs.shard(graph, microbatches=4)
    assert len(program.graphs) == 1 and not collectives(program.graphs[0])
    np.testing.assert_allclose(trained(program, 2), trained(graph, 2), atol=1e-5)


def test_named_sizes_cross_the_stages_of_saved_graphs():
    graph = Decoder().inference()
    loaded = [gs.load(path) for path in gs.shard(graph, pp=2, microbatches=2).save("stages")]
    for sizes in ({"rows": 2, "length": 7}, {"rows": 6, "length": 1}):
        assert_same_outputs(loaded, graph, batch(0, **sizes))


@pytest.mark.parametrize("keywords", [{"pp": 2}, {"pp": 2, "microbatches": 2, "dp": 2}], ids=str)
def test_sizes_without_a_name_cross_too(keywords):
    b, y, _ = chain([4, 4, 4], shape=(-1, -1))
    graph = b.build_and_reset([y])
    assert_same_outputs(gs.shard(graph, **keywords), graph, rows(4, 3, 4))


def test_a_mask_skips_a_stage_and_an_early_value_is_an_output():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[4, 3])
    weights = np.random.default_rng(0).standard_normal((3, 3, 3), np.float32)
    first = x @ weights[0]
    is_positive = (first > 0).named("mask")
    second = ops.Tanh(first @ weights[1]).named("second")
    graph = b.build_and_reset([ops.SelectV2(is_positive, second @ weights[2], 0), first])
    program = gs.shard(graph, pp=3, microbatches=2, cuts=["mask", "second"])
    assert gs.check(program) == []
    assert_same_outputs(program, graph, rows(4, 3))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_penalty_on_all_weights_leaves_each_on_its_stage(microbatches):
    b, y, weights = chain([4, 4, 4])
    loss = ops.ReduceMean(y * y, [0, 1]) + 0.1 * sum(ops.ReduceSum(w * w, [0, 1]) for w in weights)
    step = training.minimize(loss, training.AdamW(0.1), clip_norm=0.1)
    graph = b.build_and_reset([loss, step.grad_norm, *step.gradients])
    program = gs.shard(graph, pp=2, microbatches=microbatches)
    assert list(map(layers_of, program.graphs)) == [[0], [1]]
    assert_same_outputs(program, graph, rows(4, 4))


def test_an_update_that_is_written_by_hand_is_split_too():
    b, y, weights = chain([4, 8, 4])
    loss = ops.ReduceMean(y * y, [0, 1])
    updated = [ops.Assign(w, w - 0.5 * dw) for w, dw in zip(weights, gs.grad(loss, weights), strict=True)]
    graph = b.build_and_reset([loss, *updated])
    program = gs.shard(graph, pp=2, dp=2, zero=3, microbatches=2)
    assert [node.type.shape for node in program.graphs[0].nodes if node.is_variable] == [(2, 8)]
    assert_same_outputs(program, graph, rows(8, 4))


@pytest.mark.parametrize("dtype", [gs.DataType.DT_BF16, gs.DataType.DT_FLOAT16])
def test_half_precision_gradients_are_accumulated_in_fp32(dtype):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", data_type=dtype, shape=[4096 + 64, 1])
    w = b.create_variable(np.ones((1, 1), np.float32), name="w")
    (gradient,) = gs.grad(x @ ops.Cast(w, dst_type=dtype), [w])
    feed = np.zeros((65, 64, 1))
    feed[0], feed[1:, 0] = 64, 1  # In 16 bits, 4096 + 1 is 4096.
    program = gs.shard(b.build_and_reset([gradient]), microbatches=65)
    assert gs.simulate(program, {"x": feed.reshape(-1, 1)})[0][0] == 4096 + 64


def test_the_plan_shows_each_stage_and_counts_the_repeats():
    lines = [
        " ".join(line.split())
        for line in str(gs.shard(Decoder(shape=(BATCH, LENGTH)).step(), pp=2, tp=2, microbatches=4)).splitlines()
    ]
    assert lines[0] == "dense on 4 ranks, with tp=2, pp=2, microbatches=4"
    second_stage = lines.index("weights of stage 1:")
    assert "0.q float32[16, 16] split on dimension 1 over tp: 0:8, 8:16" in lines[:second_stage]
    assert "1.q float32[16, 16] split on dimension 1 over tp: 0:8, 8:16" in lines[second_stage:]
    assert "HcomSend_0 float32[4, 4, 16] 1.0 KiB, 4 times passes layer0 from stage 0 to 1" in lines
    assert "collectives of stage 1, with what rank 2 brings:" in lines
    assert not any("later transform" in line for line in lines)


@pytest.mark.parametrize(
    "keywords", [{}, pytest.param({"dp": 2, "recompute": "full"}, marks=pytest.mark.slow)], ids=str
)
def test_tensor_parallel_ranks_each_send_a_slice_of_a_large_value(monkeypatch, keywords):
    graph = Decoder(shape=(BATCH, LENGTH), is_tied=False).step()

    def sharded():
        program = gs.shard(graph, tp=2, pp=2, microbatches=2, **keywords)
        return program, sum(node.inputs[0].type.nbytes for node in program.graphs[0].nodes if node.direction == "send")

    _, whole_bytes = sharded()
    monkeypatch.setattr("graphsdk.transforms.shard.schemes.transfers.MIN_SLICED_BYTES", 256)
    program, sliced_bytes = sharded()
    assert sliced_bytes == whole_bytes // 2 and "which came from the other stage in slices" in str(program)
    assert gs.check(program) == []
    assert np.abs(trained(program, steps=2) - trained(graph, steps=2)).max() < 1e-4
