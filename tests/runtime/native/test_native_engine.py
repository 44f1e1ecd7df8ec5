"""What runs natively, and the runtime's promises while it does."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from support import (
    GRAPHSDK,
    TABLE_2P,
    WORLD,
    assert_close,
    assert_same_bits,
    by_hand,
    feed_of,
    finish,
    graph_of,
    run,
    started,
    write_script,
)
from tiny_models import model_for_gguf, tiny_model

import graphsdk as gs
from graphsdk import ops
from graphsdk.builder import draft_of
from graphsdk.runtime.engines.native import library
from graphsdk.topology.place import core_count

X = np.float32([[1, -2, 3], [0.5, 4, -1]])


def engines_in(profile):
    return {span.node: span.engine for span in profile._spans if span.op}


def test_what_the_core_lacks_runs_on_torch_between_stretches_and_the_profile_says_so():
    graph = graph_of(lambda x: ops.SoftmaxV2(ops.Cumsum(ops.Exp(x), 1) @ np.eye(3, dtype="f")), [X])
    profile = gs.Profile()
    ((got,),) = gs.simulate(graph, feed_of([X]), engine="native", profile=profile)
    assert_close(got, torch.from_numpy(X).double().exp().cumsum(1).softmax(1).numpy())
    assert list(engines_in(profile).values()) == ["native", "torch", "native", "native"]
    assert "Exp_0 (test_native_engine.py" in str(profile) and " on native" in str(profile)


def test_large_work_that_torch_does_faster_is_left_to_it():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 600, 600), np.float32)

    def function(x, fed):
        return [x[:2] @ fed, ops.MatMul(x, weight, transpose_x1=True), ops.SoftmaxV2(ops.Reshape(x, [-1, 4]))]

    profile = gs.Profile()
    (got,) = gs.simulate(graph_of(function, [x, weight]), feed_of([x, weight]), engine="native", profile=profile)
    engines = engines_in(profile)
    assert [engines[name] for name in ("MatMul_0", "MatMul_1", "SoftmaxV2_0")] == ["torch", "native", "torch"]
    assert_close(got[1], np.float64(x).T @ weight, scale=10)


@pytest.mark.parametrize(("transport", "engine"), [("shm", "native"), ("gloo", "torch")])
def test_a_collective_is_native_only_on_shared_memory(world, transport, engine):
    graph, profile = graph_of(lambda x: ops.HcomAllReduce(x * 2, "sum", WORLD) + 1, [X]), gs.Profile()
    results = world(2, transport, "native").run(graph, [{"x0": X}, {"x0": -3 * X}], profile=profile)
    assert_same_bits([got for (got,) in results], [1 - 4 * X] * 2)
    assert engines_in(profile) == {"Mul_0": "native", "HcomAllReduce_0": engine, "Add_0": "native"}
    assert profile.bytes_sent == {0: X.nbytes, 1: X.nbytes}


def test_a_cache_is_updated_in_place_by_a_stretch_too():
    b = gs.GraphBuilder()
    at, cache = b.create_input(0, name="at", data_type=np.int64, shape=[]), b.create_variable(np.zeros((1, 4), "f"))
    written = ops.Assign(cache, ops.Scatter(cache, at, ops.Reshape(ops.Cast(at + 1, dst_type=0), [1, 1]), axis=1))
    graph = b.build_and_reset([ops.Cumsum(written, 1), written])
    with gs.Session(engine="native") as session:
        results = [session.run(graph, {"at": at}) for at in (0, 2)]
        assert np.array(results).tolist() == [[[[1, 1, 1, 1]], [[1, 0, 0, 0]]], [[[1, 1, 4, 4]], [[1, 0, 3, 0]]]]
        with pytest.raises(gs.RunError, match=r"Scatter_0 \(.*test_native_engine.py:\d+\): 1 positions from 4 on"):
            session.run(graph, {"at": 4})


def test_graphs_on_either_engine_see_each_others_variables():
    def step(function):
        b = gs.GraphBuilder()
        total = b.create_variable(X, name="total")
        return b.build_and_reset([ops.Assign(total, function(total))])

    native, on_torch = step(lambda x: x * 2), step(lambda x: ops.Cumsum(x, 0))
    with gs.Session(engine="native") as session:
        results = [session.run(graph)[0] for graph in (native, on_torch, native, native)]
    assert_same_bits(results, [2 * X, 2 * X.cumsum(0), 4 * X.cumsum(0), 8 * X.cumsum(0)])


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, i: ops.GatherV2(x, i, 1), 3, "indices holds 3, outside the range 0 to 2"),
        (lambda x, i: ops.GatherV2(x, i, 1), -1, "indices holds -1, .*; pass negative_index_support=True"),
        (lambda x, i: ops.GatherV2(x, i, 1), -(2**63), f"indices holds {-(2**63)}"),
        (lambda x, i: ops.GatherElements(x, i[None], dim=1), -4, "index holds -4, outside the range -3 to 2"),
        (lambda x, i: ops.Scatter(x, i, x[:, :2], axis=1), 2**63 - 1, "2 positions from 92.* capacity of 3"),
        (
            lambda x, i: ops.PromptFlashAttention(*[x[:, :, None]] * 3, actual_seq_lengths_kv=i, num_heads=1),
            4,
            "actual_seq_lengths_kv holds 4; lengths run from 0 to 3",
        ),
    ],
)
def test_a_bad_index_is_torchs_error_and_the_session_goes_on(function, bad, message):
    good = [X, np.array([1, 0])]
    graph, errors = graph_of(function, good), []
    for engine in ("native", "torch"):
        with gs.Session(engine=engine) as session:
            before = session.run(graph, feed_of(good))
            with pytest.raises(gs.RunError, match=rf"test_native_engine.py:\d+\): {message}") as caught:
                session.run(graph, feed_of([X, np.array([0, bad])]))
            errors.append(str(caught.value))
            assert_same_bits(session.run(graph, feed_of(good)), before)
    assert errors[0] == errors[1]


def test_a_result_that_is_too_large_is_an_error_at_its_node():
    graph = graph_of(lambda x: ops.Exp(ops.BroadcastTo(x[0, 0], [1 << 28, 1 << 28])), [X])
    with pytest.raises(gs.RunError, match=r"Exp_0 .*not enough memory"):
        gs.simulate(graph, feed_of([X]), engine="native")


def test_giving_memory_back_keeps_the_weights_and_leaves_room_for_more():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 500), np.float32)
    # These end at odd places in small and in huge pages, and some share a page with the one before.
    weights = [rng.standard_normal((500, columns), np.float32) for columns in (3, 100, 1100, 17, 2500, 9000, 33)]
    graphs = [graph_of(lambda x, weight=weight: x @ weight, [x]) for weight in weights]

    with gs.Session(engine="native") as session:
        for count in range(1, len(graphs) + 1):
            for graph, weight in zip(graphs[:count], weights, strict=False):
                np.testing.assert_allclose(session.run(graph, feed_of([x]))[0], x.astype(float) @ weight, atol=1e-3)
            session._return_free_memory()


def test_an_instruction_set_that_is_absent_is_refused_with_those_that_are_there(monkeypatch):
    monkeypatch.setenv(library.INSTRUCTION_SET_VARIABLE, "sve")
    with pytest.raises(gs.ConfigError, match="GRAPHSDK_INSTRUCTION_SET is 'sve', but .* has only .*portable"):
        gs.Session(engine="native")


def long_graph(count):
    weight = np.eye(512, dtype="f")

    def function(x):
        matrix = draft_of(x).constant(weight)
        for _ in range(count):
            x = x @ matrix
        return x

    return graph_of(function, [weight]), {"x0": weight}


def test_other_threads_run_meanwhile_and_a_signal_ends_a_long_run():
    graph, feeds = long_graph(5000)  # It takes 6 s at the peak speed of an AVX-512 core.
    with gs.Session(engine="native") as session:
        session.prepare(graph, feeds)
        timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1])
        previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        start = time.thread_time()
        try:
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                session.run(graph, feeds)
        finally:
            signal.signal(signal.SIGUSR1, previous)
        assert time.thread_time() - start < 2
        short, _ = long_graph(2)
        assert_same_bits(session.run(short, feeds), [feeds["x0"]])


def test_helper_threads_end_with_their_session_and_a_forked_child_starts_its_own():
    script = write_script("""
        import gc
        b = gs.GraphBuilder()
        graph = b.build_and_reset([b.create_input(0, name="x", shape=[256, 256]) @ np.ones((256, 256), "f")])
        threads = lambda: len(os.listdir("/proc/self/task"))
        before = threads()
        with gs.Session(engine="native") as session:
            total = lambda: session.run(graph, {"x": np.ones((256, 256))})[0].sum()
            print(total(), threads() - before, flush=True)
            if not (child := os.fork()):
                print(total(), threads(), flush=True)
                session.close()
                gc.collect()
                os._exit(0)
            os.waitpid(child, 0)
        gc.collect()
        print(threads() - before, "torch" in sys.modules)
    """)
    threads = min(2, core_count())
    result = run(sys.executable, script, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1)
    assert result.stdout == f"1.6777216e+07 {threads - 1}\n1.6777216e+07 {threads}\n0 False\n", result.stderr


@pytest.mark.slow
def test_ranks_on_different_engines_speak_the_same_protocol(tmp_path):
    script = write_script("""
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", shape=["n"])
        half = ops.Cast(x, dst_type=DataType.DT_FLOAT16)
        results = [ops.HcomAllReduce(x, "sum", WORLD), ops.HcomAllReduce(x[1:], "sum", WORLD)]
        results += [ops.HcomAllReduce(half, "max", WORLD), ops.HcomReduceScatter(half, "sum", WORLD, 3)]
        results += [ops.HcomAllGather(x, 3, WORLD), ops.HcomAllToAll(x, WORLD), ops.HcomReduce(x, 1, "min", WORLD)]
        graph = b.build_and_reset(results)
        with gs.Session(transport="shm", engine="native" if RANK == 1 else "torch") as session:
            for size in (3, 900_003):
                feeds = [{"x": np.random.default_rng(rank).standard_normal(size, "f")} for rank in range(3)]
                pairs = zip(session.run(graph, feeds), gs.simulate(graph, feeds)[RANK], strict=True)
                assert all(got.tobytes() == want.tobytes() for got, want in pairs)
    """)
    result = run(*GRAPHSDK, "launch", "--nproc", 3, script)
    assert result.returncode == 0, result.stderr


# The plans agree at once, and then rank 1 is late inside the program, where only the core waits for it.
LATE_INSIDE = """
    from graphsdk.runtime.engines.native.execution import NativeExecution
    compute = NativeExecution._compute
    def late(*arguments):
        print(flush=True)
        time.sleep(float(os.environ["DELAY"]) * RANK)
        return compute(*arguments)
    NativeExecution._compute = late
    with gs.Session(transport="shm", engine="native", timeout=float(os.environ.get("TIMEOUT", 60))) as session:
        graph = all_reduce_graph()
        session.prepare(graph, {"x": np.ones(10**6)})
        start = time.process_time()
        for _ in range(int(os.environ.get("RUNS", 1))):
            assert (session.run(graph, {"x": np.full(10**6, RANK + 1.0, "f")})[0] == 3).all()
        print(time.process_time() - start)
"""


def test_a_wait_that_outlasts_the_core_goes_on_where_it_stopped():
    for result in by_hand(write_script(LATE_INSIDE), range(2), DELAY=0.3, RUNS=2):
        assert result.returncode == 0, result.stderr
        assert float(result.stdout) < 0.3  # It slept.


@pytest.mark.parametrize(
    ("target", "number", "words"),
    [
        (1, signal.SIGKILL, "rank 1 ended or closed its session while rank 0 waited for it at HcomAllReduce_0"),
        (0, signal.SIGINT, "KeyboardInterrupt"),
        (1, signal.SIGCONT, "timed out after 2 s: rank 1 is missing\n  rank 0: waiting at HcomAllReduce_0"),
    ],
    ids=["dead peer", "Ctrl-C", "deadline"],
)
def test_what_ends_a_wait_inside_the_core(target, number, words):
    command = [sys.executable, write_script(LATE_INSIDE)]
    variables = {"RANK_TABLE_FILE": TABLE_2P, "DELAY": 100, "TIMEOUT": 2 if number == signal.SIGCONT else 60}
    with started(*command, RANK_ID=0, **variables) as waiting, started(*command, RANK_ID=1, **variables) as late:
        waiting.stdout.readline()
        late.stdout.readline()
        (waiting, late)[target].send_signal(number)
        assert words in finish(waiting, seconds=20).stderr


@pytest.mark.parametrize("cores", [1, 2])
def test_ranks_spin_only_if_each_has_a_core(cores):
    script = write_script(f"""
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
        with gs.Session(transport="shm", engine="native") as session:
            graph = all_reduce_graph()
            session.run(graph, {{"x": 1.0}})
            _, version = session._rank._versions[graph]._latest
            print(version.execution._call.program._run.progress.may_spin)
    """)
    want = int(min(cores, core_count()) == 2)
    assert [result.stdout for result in by_hand(script, range(2))] == [f"{want}\n"] * 2


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_a_decoder_runs_natively_from_end_to_end(world, tmp_path_factory, name):
    program = gs.shard(gs.models.build_graph(tiny_model(name, tmp_path_factory.getbasetemp())), nproc=2)
    profile = gs.Profile()
    world(2, "shm", "native").run(program, {"tokens": [[1, 2, 3]], "position": 0}, profile=profile)
    assert set(engines_in(profile).values()) == {"native"}


@pytest.mark.parametrize("nproc", [1, 2])
def test_generate_needs_no_torch_and_a_quantized_batch_gives_each_prompts_own_tokens(tmp_path_factory, tmp_path, nproc):
    folder = model_for_gguf("llama", tmp_path_factory.getbasetemp())
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "torch.py").write_text("raise ImportError('torch was imported')")
    script = write_script(f"""
        prompts = ["a", "hello there", "abc"]
        options = {{"nproc": {nproc}, "quantize": "q4_0", "max_new_tokens": 12}}
        batch = gs.models.generate({str(folder)!r}, prompts, **options)
        alone = [gs.models.generate({str(folder)!r}, prompt, **options) for prompt in prompts]
        print([one.token_ids for one in batch] == [one.token_ids for one in alone])
    """)
    path = os.pathsep.join(filter(None, [str(tmp_path / "hidden"), os.environ.get("PYTHONPATH")]))
    result = run(sys.executable, script, PYTHONPATH=path)
    assert result.stdout == "True\n", result.stderr
