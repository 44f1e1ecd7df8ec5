"""Training variables in half precision, through fp32 master weights."""

import collections
import math

import numpy as np
import pytest
import safetensors.numpy
import torch
from scheme_models import BATCH, LENGTH, HalfDecoder, assert_same_outputs, peak_bytes, trained
from support import assert_same_bits

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.analysis.optimizers import state_owners
from graphsdk.ir import ArrayWeight, MissingWeight
from graphsdk.transforms.optimize.buffers import deferrable_optimizer_steps

BF16, FP16, FP32 = DataType.DT_BF16, DataType.DT_FLOAT16, DataType.DT_FLOAT
rng = np.random.default_rng(0)
WEIGHTS = {"up": rng.standard_normal((8, 12)) / 3, "down": rng.standard_normal((12, 8)) / 3}
BATCHES = rng.standard_normal((5, 6, 8)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("error::graphsdk.CheckWarning")


def mlp(optimizer, dtype=BF16, weights=None, master_weights=True, **options):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["batch", 8])
    weights = weights or {name: array.astype(dtype.numpy) for name, array in WEIGHTS.items()}
    up, down = (b.create_variable(value, name=name) for name, value in weights.items())
    y = ops.Tanh(ops.Cast(x, dst_type=dtype) @ up) @ down
    loss = ops.MseLoss(ops.Cast(y, dst_type=FP32), x)
    step = training.minimize(loss, optimizer, master_weights=master_weights, **options)
    return b.build_and_reset([loss, *([] if step.skipped is None else [step.skipped])])


def masters_by_torch(make_optimizer, dtype, clip_norm):
    masters = [torch.tensor(array.astype(dtype.numpy).astype(np.float32)) for array in WEIGHTS.values()]
    optimizer, half = make_optimizer(masters), {BF16: torch.bfloat16, FP16: torch.float16}[dtype]
    for x in torch.tensor(BATCHES):
        up, down = halves = [master.to(half).requires_grad_() for master in masters]
        ((torch.tanh(x.to(half) @ up) @ down).float() - x).square().mean().backward()
        for master, weight in zip(masters, halves, strict=True):
            master.grad = weight.grad.float()
        torch.nn.utils.clip_grad_norm_(masters, clip_norm)
        optimizer.step()
    return [master.numpy() for master in masters]


OPTIMIZERS = {
    "SGD": (
        training.SGD(1e-3, momentum=0.9, weight_decay=0.1),
        lambda masters: torch.optim.SGD(masters, 1e-3, momentum=0.9, weight_decay=0.1),
    ),
    "Adam": (training.Adam(1e-4, epsilon=1e-30), lambda masters: torch.optim.Adam(masters, 1e-4, eps=1e-30)),
    "AdamW": (training.AdamW(1e-4, weight_decay=1), lambda masters: torch.optim.AdamW(masters, 1e-4, weight_decay=1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype, loss_scale", [(BF16, None), (FP16, training.LossScale(1024))])
def test_follows_torch_with_updates_that_half_precision_would_lose(name, dtype, loss_scale):
    ours, theirs = OPTIMIZERS[name]
    graph = mlp(ours, dtype, clip_norm=0.5, loss_scale=loss_scale)
    with gs.Session() as session:
        for x in BATCHES:
            session.run(graph, {"x": x})
        state = training.read_variables(session, graph)
    for (key, first), wanted in zip(WEIGHTS.items(), masters_by_torch(theirs, dtype, 0.5), strict=True):
        moved = np.linalg.norm(wanted - first.astype(dtype.numpy).astype(np.float32))
        assert np.linalg.norm(state[f"{key}/master"] - wanted) < 0.03 * moved
        assert_same_bits(state[key], state[f"{key}/master"].astype(dtype.numpy))
    assert {array.dtype for key, array in state.items() if key.startswith("up/")} == {np.dtype(np.float32)}


def test_half_variables_are_refused_without_the_keyword():
    with pytest.raises(gs.GraphError, match="would vanish in .*up.*master_weights=True"):
        mlp(training.SGD(0.1), master_weights=False)
    with pytest.raises(gs.GraphError, match="master_weights must be True or False"):
        mlp(training.SGD(0.1), master_weights="no")


def test_a_variable_in_fp32_gets_no_master():
    assert [node.name for node in mlp(training.SGD(0.1), FP32).nodes if node.is_variable] == ["up", "down"]


def test_a_skipped_step_changes_no_weight():
    graph = mlp(training.AdamW(0.1), FP16, loss_scale=training.LossScale(2.0**40))
    with gs.Session() as session:
        assert session.run(graph, {"x": BATCHES[0]})[1]
        state = training.read_variables(session, graph)
    assert_same_bits(state["up"], WEIGHTS["up"].astype(np.float16))
    assert_same_bits(state["up/master"], state["up"].astype(np.float32))


@pytest.mark.parametrize("scheme", [{}, {"dp": 2, "zero": 1}])
def test_adam_and_adamw_of_one_name_have_their_own_state(scheme):
    def owners(optimizer):
        graph = mlp(optimizer)
        return set(state_owners(gs.shard(graph, **scheme).graphs[0] if scheme else graph).values())

    assert owners(training.Adam(0.1)) == owners(training.Adam(0.2)) != owners(training.AdamW(0.1))


def test_a_step_is_taken_in_place_and_a_failed_run_changes_nothing():
    b = gs.GraphBuilder()
    table = b.create_variable(np.ones(4, BF16.numpy), name="table")
    index = b.create_input(0, name="index", data_type=DataType.DT_INT64, shape=[1])
    training.minimize(table * table, training.AdamW(0.25, weight_decay=0), master_weights=True)
    graph = b.build_and_reset([table, ops.GatherV2(table, index, 0)])
    (results,) = deferrable_optimizer_steps(graph).values()
    assert results.rounded_assign.input("ref").node.name == "table"
    with gs.Session() as session:
        before = training.read_variables(session, graph)
        with pytest.raises(gs.RunError, match="outside the range"):
            session.run(graph, {"index": [99]})
        assert_same_bits(list(training.read_variables(session, graph).values()), list(before.values()))
        old_tables = [session.run(graph, {"index": [0]})[0] for _ in range(2)]
    assert [table.tolist() for table in old_tables] == [[1] * 4, [0.75] * 4]


def test_a_step_whose_rounded_weight_is_read_is_not_deferred():
    b = gs.GraphBuilder()
    master, m, v = (b.create_variable([value]) for value in (1.0, 0.0, 0.0))
    half = b.create_variable(np.ones(1, BF16.numpy), name="half")
    new_master = ops.ApplyAdam(master, m, v, 0.9, 0.999, 0.25, 0.9, 0.999, 1e-8, master * 2)
    graph = b.build_and_reset([ops.Assign(half, ops.Cast(new_master, dst_type=BF16))])
    assert gs.simulate(graph)[0][0].tolist() == [0.75]


def test_building_and_sharding_read_no_weight(monkeypatch):
    weights = {name: ArrayWeight(array.astype(BF16.numpy)) for name, array in WEIGHTS.items()}
    for weight in weights.values():
        monkeypatch.setattr(weight, "read", pytest.fail)
    gs.shard(mlp(training.AdamW(0.1), weights=weights), dp=2, zero=1)


def test_the_master_of_a_missing_weight_is_missing():
    graph = mlp(training.AdamW(0.1), weights={key: MissingWeight(BF16, own.shape) for key, own in WEIGHTS.items()})
    assert {"up", "up/master", "up/m", "up/v"} <= {node.name for node in graph.missing_weights}
    assert gs.check(gs.shard(graph, tp=2, dp=2, zero=1)) == []


def test_a_resumed_run_repeats_the_uninterrupted_one():
    graph = mlp(training.AdamW(1e-3))
    with gs.Session() as session:
        session.run(graph, {"x": BATCHES[0]})
        training.save_checkpoint(session, graph, "step.safetensors")
        session.run(graph, {"x": BATCHES[1]})
        wanted = training.read_variables(session, graph)
    with gs.Session() as session:
        training.load_checkpoint(session, graph, "step.safetensors")
        session.run(graph, {"x": BATCHES[1]})
        for name, array in training.read_variables(session, graph).items():
            assert_same_bits([array], [wanted[name]])


def test_masters_follow_plain_weights_that_are_loaded():
    graph = mlp(training.SGD(0.0))
    plain = {name: (-array).astype(BF16.numpy) for name, array in WEIGHTS.items()}
    safetensors.numpy.save_file(plain, "plain.safetensors")
    safetensors.numpy.save_file({"up/master": WEIGHTS["up"].astype(np.float32)}, "master.safetensors")
    with gs.Session() as session:
        training.load_checkpoint(session, graph, "plain.safetensors")
        session.run(graph, {"x": BATCHES[0]})
        assert_same_bits(training.read_variables(session, graph)["up"], plain["up"])
        with pytest.raises(gs.FileError, match="'up/master' but not its variable 'up'"):
            training.load_checkpoint(session, graph, "master.safetensors", missing_ok=True)


def half_step(mlp="dense", dtype=BF16, loss_scale=None, **settings):
    model = HalfDecoder(dtype, mlp, **{"shape": (BATCH, LENGTH), **settings})
    return model.step(master_weights=True, loss_scale=loss_scale)


def bytes_by_slot(graph):
    found = collections.Counter()
    for node in graph.nodes:
        if node.is_variable and node.type.shape:
            found[node.name.partition("/")[2]] += node.type.nbytes
    return found


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("zero, weight, state", [slow(0, 2, 4), (1, 2, 1), slow(2, 2, 1), (3, 0.5, 1)])
@pytest.mark.parametrize("others", [{}, slow({"tp": 2, "pp": 2, "microbatches": 2})])
def test_bytes_for_each_weight(zero, weight, state, others):
    graph = half_step(layers=2 if others else 1)
    count = bytes_by_slot(gs.shard(graph, dp=4, **others).graphs[0])[""] // 2
    own = gs.shard(graph, dp=4, zero=zero, **others).graphs[0]
    assert bytes_by_slot(own) == {"": weight * count, **dict.fromkeys(["master", "m", "v"], state * count)}
    assert all(node.type.dtype is BF16 for node in own.nodes if node.op is ops.HcomAllGather and node.type.shape)


@pytest.mark.parametrize("scheme", [{"zero": 0}, slow({"zero": 1}), slow({"zero": 1, "microbatches": 4})])
def test_each_gradient_is_reduced_once(scheme):
    graph = half_step(layers=1, is_tied=False)
    nodes = gs.shard(graph, dp=2, **scheme).graphs[0].nodes
    reduced = [node.input("x").type.sizes for node in nodes if node.op in (ops.HcomAllReduce, ops.HcomReduceScatter)]
    assert sum(math.prod(sizes) for sizes in reduced if sizes) == bytes_by_slot(graph)[""] // 2


@pytest.mark.parametrize("dtype, fp16_sums", [(BF16, False), (FP16, False), (FP16, True)])
@pytest.mark.parametrize("is_reshaped", [False, True])
def test_the_gradient_of_a_tied_weight_is_reduced_once_after_microbatches(dtype, fp16_sums, is_reshaped):
    b = gs.GraphBuilder()
    tokens = b.create_input(0, name="tokens", data_type=DataType.DT_INT64, shape=[8])
    table = b.create_variable(WEIGHTS["down"].astype(dtype.numpy), name="table")
    x = ops.GatherV2(table, tokens, 0)
    logits = x @ ops.Reshape(table, [8, 12]) if is_reshaped else ops.MatMul(x, table, transpose_x2=True)
    step = training.minimize(ops.CrossEntropyLoss(logits, tokens), training.SGD(0.1), master_weights=True)
    graph = b.build_and_reset(step.gradients)
    program = gs.shard(graph, dp=2, microbatches=2, fp16_sums=fp16_sums)
    reduced = [node.type.shape for node in program.graphs[0].nodes if node.op is ops.HcomAllReduce]
    assert [shape for shape in reduced if shape] == [(12, 8)]
    assert_same_outputs(program, graph, {"tokens": np.arange(8)}, tolerance=0.01)


def test_each_stage_updates_its_own_tied_weight_under_a_loss_scale():
    graph = half_step(dtype=FP16, loss_scale=training.LossScale(256))
    program = gs.shard(graph, pp=2, microbatches=2)
    table_shape = graph.values_by_name["table"].type.shape
    for stage in program.graphs:
        assert {"table/master", "table/m", "table/v"} <= {node.name for node in stage.nodes if node.is_variable}
        senders = [node for node in stage.nodes if node.op in (ops.HcomSend, ops.HcomAllReduce)]
        assert [node.op for node in senders if node.input("x").type.shape == table_shape] == [ops.HcomAllReduce]
    got, wanted = (trained(own, steps=2).astype(np.float32) for own in (program, graph))
    np.testing.assert_allclose(got, np.broadcast_to(wanted, got.shape), rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, 2])
def test_gradients_take_four_bytes_for_each_weight(microbatches):
    graph = half_step(layers=12, shape=(4, 1))
    count = bytes_by_slot(graph)[""] // 2
    assert peak_bytes(gs.shard(graph, dp=2, microbatches=microbatches).graphs[0]) < 4.6 * count


@pytest.mark.parametrize(
    "mlp, scheme",
    [
        ("dense", {"dp": 2, "zero": 1}),
        slow("dense", {"tp": 2, "sequence_parallel": True}),
        slow("dense", {"dp": 2, "zero": 2, "microbatches": 2}),
        slow("dense", {"dp": 2, "zero": 3, "recompute": "full"}),
        slow("dense", {"pp": 2, "microbatches": 4}),
        slow("dense", {"tp": 2, "pp": 2, "dp": 2, "zero": 1, "microbatches": 2}),
        slow("dense", {"tp": 2, "pp": 2, "dp": 2, "zero": 3}),
        slow("sorted_mixture", {"ep": 2, "dp": 2, "zero": 1}),
    ],
)
def test_schemes_train_as_one_device_does(mlp, scheme):
    graph = half_step(mlp)
    program = gs.shard(graph, **scheme)
    assert gs.check(program) == []
    got, wanted = (trained(own, steps=3).astype(np.float32) for own in (program, graph))
    np.testing.assert_allclose(got, np.broadcast_to(wanted, got.shape), rtol=0.03)


@pytest.mark.slow
def test_a_checkpoint_of_split_masters_loads_on_one_device():
    graph = mlp(training.AdamW(1e-3))
    program = gs.shard(graph, dp=2, zero=1)
    with gs.Executor(nproc=2) as executor:
        executor.run(program, {"x": BATCHES[0]})
        training.save_checkpoint(executor, program, "step.safetensors")
    with gs.Session() as session:
        training.load_checkpoint(session, graph, "step.safetensors")
        state = training.read_variables(session, graph)
    np.testing.assert_allclose(abs(state["up/master"] - WEIGHTS["up"].astype(BF16.numpy)), 1e-3, rtol=0.05)
    assert_same_bits(state["up"], state["up/master"].astype(BF16.numpy))
