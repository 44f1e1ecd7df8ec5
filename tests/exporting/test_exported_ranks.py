"""Exports of several ranks, under real torchrun and gloo, where graphsdk cannot be imported."""

import contextlib
import json
import runpy
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from exported_models import TORCHRUN, export, run_script, run_together, torchrun, without_graphsdk
from namespaces import HOSTS, inside, sent_on
from scheme_models import Decoder, HalfDecoder, batch
from support import (
    FLOATS,
    GRAPHSDK,
    ROOT,
    SIGNED,
    UNSIGNED,
    WORLD,
    assert_close,
    by_hand,
    finish,
    graph_of,
    run,
    started,
    widened,
    write_table,
)
from tiny_models import downloaded, greedy, reference

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.runtime.simulation import Simulator

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_same_as_simulated(nproc, jobs, **options):
    """`jobs` holds, by name, some graphs, the feeds of each step, and perhaps a factor on the tolerance."""
    folders = {name: export(graphs, nproc=nproc, **options) for name, (graphs, *_) in jobs.items()}
    results = run_together(nproc, {folders[name]: steps for name, (_, steps, *_) in jobs.items()})
    for name, (graphs, steps, *scale) in jobs.items():
        simulator = Simulator(nproc)
        for step, (feeds, got) in enumerate(zip(steps, results[folders[name]], strict=True)):
            for rank, wanted in enumerate(simulator.run(graphs, feeds)):
                for index, (own, want) in enumerate(zip(got[rank], wanted, strict=True)):
                    print(f"{name}: step {step}, rank {rank}, output {index}")  # It shows where a failure is.
                    assert own.dtype == want.dtype
                    assert_close(own, widened(want), *scale)


def every_collective(rank):
    """Each collective in each dtype, on views, in groups whose ranks are not in ascending order."""
    b = gs.GraphBuilder()
    groups = {WORLD: [0, 1, 2], b.create_group("backwards", [2, 0, 1]): [2, 0, 1]}
    groups[b.create_group("apart", [[2, 0], [1]])] = [2, 0] if rank != 1 else [1]
    source = b.create_input(0, name="x", data_type=np.int8, shape=["n", 6])
    outputs = []
    for dtype in FLOATS + SIGNED + UNSIGNED:
        x = ops.Transpose(ops.Cast(source, dst_type=np.dtype(dtype)), [1, 0])[:, ::2]
        for group, members in groups.items():
            size, own = len(members), members.index(rank)
            if dtype not in UNSIGNED:
                for reduction in ("sum", "prod", "max", "min"):
                    outputs += [ops.HcomAllReduce(x, reduction, group), ops.HcomReduce(x, size - 1, reduction, group)]
                    outputs.append(ops.HcomReduceScatter(x, reduction, group, size))
                outputs += [ops.HcomAllReduce(x[0, 0], "sum", group), ops.HcomAllReduce(x[:0], "sum", group)]
            outputs += [
                ops.HcomAllGather(x, size, group),
                ops.HcomAllToAll(x, group),
                ops.HcomAllGather(x[:0], size, group),
            ]
            outputs += ops.HcomBroadcast([x, x[1, 1]], 2, size - 1, group)
            sent, received = [(own + peer) % 3 for peer in range(size)], [(peer + own) % 3 for peer in range(size)]
            outputs.append(ops.HcomAllToAllV(x, sent, [1] * size, received, [3 * peer for peer in range(size)], group))
        if rank == 2:
            for part in (x[:, :2], x[0, 0]):
                ops.HcomSend(part, "backwards", 7, 1)
        elif rank == 0:
            outputs += [ops.HcomReceive(b, "backwards", 7, 0, shape, np.dtype(dtype)) for shape in ([6, 2], [])]
    floats = ops.Cast(ops.Transpose(source, [1, 0]), dst_type=DataType.DT_FLOAT)
    outputs += [ops.HcomRankId(b, "backwards"), ops.HcomRankSize(b, "apart"), source]
    outputs += [ops.MatmulAllReduce(floats, floats, floats[:, 0], group=WORLD, is_trans_b=True)]
    outputs += [ops.MatmulReduceScatter(floats, floats, group="backwards", is_trans_b=True, rank_size=3)]
    outputs += ops.AllGatherMatmul(floats, floats, group="backwards", is_trans_b=True, rank_size=3)
    outputs += [ops.MatmulAllReduce(source, source, dequant_scale=np.float32([0.5]), group=WORLD, is_trans_b=True)]
    return b.build_and_reset(outputs)


def collective_in_a_branch():
    arrays = [np.ones(2, np.float32)]
    summed, kept = graph_of(lambda x: [ops.HcomAllReduce(x, "sum", WORLD)], arrays), graph_of(lambda x: [x], arrays)
    return graph_of(lambda x: ops.If(ops.HcomAllReduce(x[0], "max", WORLD) > 0, [x], 1, summed, kept), arrays)


@pytest.mark.filterwarnings("ignore::graphsdk.CheckWarning")
def test_every_collective():
    feeds = [{"x": np.random.default_rng(rank).integers(0, 4, (4, 6), np.int8)} for rank in range(3)]
    signed = [[{"x0": np.float32([sign * (rank + 1), rank])} for rank in range(3)] for sign in (1, -1)]
    jobs = {"all": (list(map(every_collective, range(3))), [feeds]), "If": (collective_in_a_branch(), signed)}
    extremes = graph_of(lambda x: [ops.HcomAllReduce(x, how, WORLD) for how in ("max", "min")], [np.ones(4)])
    jobs["NaN"] = (extremes, [[{"x0": np.where(np.arange(4) == rank, np.nan, rank)} for rank in range(3)]])
    assert_same_as_simulated(3, jobs)


@pytest.mark.slow
def test_every_scheme_trains_as_it_does_here():
    steps = [batch(step) for step in range(3)]
    schemes = [
        ("dense", {"tp": 2, "pp": 2, "microbatches": 4}),
        ("dense", {"tp": 2, "dp": 2, "zero": 1, "sequence_parallel": True, "recompute": "full"}),
        ("dense", {"dp": 4, "zero": 3}),
        ("sorted_mixture", {"ep": 2, "pp": 2, "microbatches": 2}),
        ("routed_mixture", {"ep": 2, "tp": 2}),
    ]
    jobs = {str(scheme): (gs.shard(Decoder(mlp, layers=4).step(), **scheme), steps, 20) for mlp, scheme in schemes}
    half = HalfDecoder(DataType.DT_BF16).step(master_weights=True)
    jobs["bf16"] = (gs.shard(half, tp=2, dp=2, zero=2), steps, 500)  # Its loss is fp32, but as inexact as bfloat16.
    assert_same_as_simulated(4, jobs)


class _Reached(Exception):
    pass


def first_run_of(sample, monkeypatch):
    """The graphs and the feeds that a sample, which is a file's name or a function, runs first."""

    class Recorder(contextlib.nullcontext):
        world_size = 2

        def __init__(self, *_, **__):
            super().__init__(self)

        def run(self, graphs, feeds, **_):
            raise _Reached(graphs, [feeds])

    with monkeypatch.context() as patch, pytest.raises(_Reached) as reached:
        patch.setattr(gs, "Executor", Recorder)
        patch.setattr(gs, "compare", lambda _, program, feeds: Recorder().run(program, feeds))
        sample() if callable(sample) else runpy.run_path(str(ROOT / "samples" / f"{sample}.py"), run_name="__main__")
    return reached.value.args


@pytest.mark.slow
def test_the_samples(monkeypatch):
    import fixed_gru
    import lora
    import nanogpt
    import tp_block

    jobs = {name: first_run_of(name, monkeypatch) for name in ("all_reduce", "moe", "pipeline", "shard_layer")}
    jobs["tp_block"] = (tp_block.build_graph(), [tp_block.make_feeds(2)], 1000)  # It gives fp16 results as fp32.
    graphs, steps = first_run_of(lambda: fixed_gru.train(2, gs.fixed_point), monkeypatch)
    jobs["fixed_gru"] = (graphs, steps * 2, 0)
    downloaded(lora.MODEL)
    graphs, steps = first_run_of(lambda: lora.fine_tune(np.arange(24).reshape(4, 6), 1), monkeypatch)
    jobs["lora"] = (graphs, steps * 2, 20)

    shape = nanogpt.Shape(vocabulary=16, context=8)
    weights, window = nanogpt.first_weights(shape), np.random.default_rng(0).integers(0, 16, (4, 9))
    step = nanogpt.split(nanogpt.training_graph(shape, weights, dropout=0.1), 2, "tp")
    jobs["nanogpt"] = (step, [{"window": window, "lr": 1e-3, "step": number} for number in range(3)], 20)
    tokens = [{"token": [[position]], "position": position} for position in range(12)]
    jobs["nanogpt decoding"] = (nanogpt.decoding_graph(shape, weights), tokens)
    assert_same_as_simulated(2, jobs)


@pytest.mark.slow
def test_run_py_on_a_mesh_writes_what_graphsdk_run_does(monkeypatch):
    graph, (feeds,) = first_run_of("tp_dp", monkeypatch)
    inputs = [f"in{rank}.npz" for rank in range(4)]
    for path, feed in zip(inputs, feeds, strict=True):
        np.savez(path, **feed)
    folder = gs.export_torch(graph, "out")
    finished = torchrun(4, folder / "run.py", "--verify", "--input", *inputs, "--out", "results")
    assert "verified: the results agree with graphsdk's, on 4 x cpu with gloo" in finished.stdout, finished.stderr
    for rank, wanted in enumerate(gs.simulate(graph, feeds)):
        got = np.load(f"results/rank{rank}.npz")
        for name, want in zip(graph.output_names, wanted, strict=True):
            assert_close(got[name], want)


@pytest.mark.slow
def test_checkpoints_go_both_ways_between_other_splits():
    graph = Decoder().step()
    with gs.Session() as session:
        session.run(graph, batch(0))
        training.save_checkpoint(session, graph, "first.safetensors")
        session.run(graph, batch(1))
        want = training.read_variables(session, graph)

    def by_hand_graph(rank):
        b = gs.GraphBuilder()
        return b.build_and_reset([b.create_variable(np.float32([[rank, 5]]), name="own") + 0])

    halves = list(map(by_hand_graph, range(4)))
    folders = [export(gs.shard(graph, tp=2, pp=2)), export(halves, split={"own": 0}), export(halves)]
    np.savez("in.npz", **batch(1))
    script = f"""
        step, declared, undeclared = map(ExportedRank, {list(map(str, folders))})
        step.load_checkpoint("first.safetensors")
        step.run(dict(np.load("in.npz")))
        step.save_checkpoint("second.safetensors")
        declared.save_checkpoint("own.safetensors")
        for rank, path in [(undeclared, "lost.safetensors"), (step, "in.npz/file")]:
            try:
                rank.save_checkpoint(path)
            except Exception as error:
                sys.stdout.write(f"{{error}}\\n")
    """
    printed = run_script(4, folders[0], script).stdout
    assert printed.count("'own' differs between ranks 0 and 1") == 4 and not Path("lost.safetensors").exists()
    assert (printed.count("cannot write in.npz/file"), printed.count("rank 0 could not write")) == (1, 3)
    assert safetensors.numpy.load_file("own.safetensors")["own"].tolist() == [[rank, 5] for rank in range(4)]
    with gs.Session() as session:
        training.load_checkpoint(session, graph, "second.safetensors")
        for name, got in training.read_variables(session, graph).items():
            assert_close(got, want[name], scale=20)


def summing_graph():
    b = gs.GraphBuilder()
    b.set_graph_output(ops.HcomAllReduce(b.create_input(0, name="x", shape=["n"]), "sum", WORLD), 0, name="total")
    return b.build_and_reset()


@pytest.mark.slow
def test_ranks_of_a_rank_table_meet_and_notice_shapes_that_differ():
    script = gs.export_torch(summing_graph(), "out") / "run.py"
    table = write_table({"server": [4, 5]})
    finished = by_hand(script, [1, 0], table, **without_graphsdk())
    assert "verified" in finished[1].stdout, finished[1].stderr

    for rank in range(2):
        np.savez(f"{rank}.npz", x=np.ones(rank + 2))
    command = [sys.executable, script, "--input", "0.npz", "1.npz", "--out", "results"]
    with started(*command, RANK_ID=0, RANK_TABLE_FILE=table) as first:
        results = [run(*command, RANK_ID=1, RANK_TABLE_FILE=table), finish(first)]
    for result in results:
        assert result.returncode == 1 and "Traceback" not in result.stderr
        assert "and another rank a different one" in result.stderr and "model.py:" in result.stderr
    assert not Path("results").exists()


@pytest.mark.slow
def test_a_script_may_end_right_after_a_collective():
    """gloo's thread frees the last tensors then, and aborted one such job in three."""
    b = gs.GraphBuilder()
    total = ops.HcomAllReduce(b.create_input(0, name="x", shape=[1]), "sum", WORLD)
    folder = export(b.build_and_reset([ops.HcomAllReduce(total, "max", b.create_group("pair", [[0, 1], [2]]))]))
    script = """
        import os, sys
        from export_runtime.rank import ExportedRank

        for job in range(10):
            children = []
            for rank in range(3):
                children.append(os.fork())
                if not children[-1]:
                    os.environ.update(RANK_ID=str(rank), GRAPHSDK_JOB_ID=str(job))
                    sys.setswitchinterval(1)  # The thread then waits for Python's lock until the very end.
                    rank = ExportedRank(sys.path[0], timeout=60)
                    rank.run({"x": [1]})
                    sys.exit()
            assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
    """
    (folder / "ends.py").write_text(textwrap.dedent(script))
    finished = run(sys.executable, folder / "ends.py", RANK_TABLE_FILE=write_table({"server": [0, 1, 2]}))
    assert finished.returncode == 0, finished.stderr


@pytest.mark.slow
def test_two_servers(spaces):
    script = gs.export_torch(gs.shard(Decoder().step(), 2), "out") / "run.py"
    launch = [*TORCHRUN, "--nnodes", 2, "--master-addr", HOSTS[0], "--master-port", 29500]
    variables = without_graphsdk() | {"GLOO_SOCKET_IFNAME": "fast0"}
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(started(*inside(space), *launch, "--node-rank", node, script, **variables))
            for node, space in enumerate(spaces)
        ]
        results = list(map(finish, servers))
    assert "verified: the results agree with graphsdk's, on 2 x cpu" in results[0].stdout, results[0].stderr
    assert results[1].returncode == 0 and sent_on(spaces[1], "fast0") > 10_000


@pytest.mark.slow
def test_a_sharded_smollm2_gives_the_greedy_tokens_of_transformers():
    folder = export(gs.shard(gs.models.build_graph(downloaded(SMOL), capacity=64, last_only=True), 2))
    prompt = [504, 3575, 282, 4649, 314]
    script = f"""
        rank = ExportedRank({str(folder)!r})
        tokens, position = {prompt}, 0
        for _ in range(32):
            logits = rank.run({{"tokens": [tokens[position:]], "position": position}})["logits"]
            position = len(tokens)
            tokens.append(int(logits[0, -1].argmax()))
        if rank.world.rank == 1:
            print(tokens)
    """
    assert json.loads(run_script(2, folder, script).stdout)[len(prompt) :] == greedy(reference(SMOL), prompt, 32)[0]


@pytest.mark.slow
def test_torch_compile_takes_a_whole_tensor_parallel_layer(monkeypatch):
    program, (feed,) = first_run_of("shard_layer", monkeypatch)
    folder = export(program)
    np.savez("in.npz", x=np.float32(feed["x"]), want=gs.simulate(program, feed)[0][0])
    script = f"""
        arrays = {{name: torch.from_numpy(array) for name, array in np.load("in.npz").items()}}
        compiled = torch.compile(ExportedRank({str(folder)!r}).model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(arrays["x"]), arrays["want"], atol=1e-4, rtol=1e-4)
    """
    assert run_script(2, folder, script).returncode == 0


@pytest.mark.slow
def test_graphsdk_check_finds_nothing_in_an_exported_script():
    folder = gs.export_torch(gs.shard(Decoder().step(), tp=2, pp=2, microbatches=2), "out")
    finished = run(*GRAPHSDK, "check", folder / "run.py", "--nproc", 4, "--strict")
    assert finished.stdout.endswith("4 ranks checked; errors: 0, warnings: 0\n"), finished.stdout + finished.stderr
    assert "verified" in finished.stderr
