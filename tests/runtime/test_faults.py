"""Whatever goes wrong ends in one error that names the rank, and leaves nothing behind."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import (
    BACKENDS_BY_NAME,
    GRAPHSDK,
    TABLE_2P,
    WORLD,
    by_hand,
    eventually,
    finish,
    graph_of,
    is_alive,
    run,
    started,
    write_script,
    write_table,
)

import graphsdk as gs
from graphsdk import ops

ALL_REDUCE = graph_of(lambda x: ops.HcomAllReduce(x, "sum", WORLD), [np.ones(1, "f")], lambda *_: None)
# Each rank prints its process id and that of a child, then all-reduces for ever, unless FAULT ends that.
LOOP = """
    import subprocess
    child = subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with gs.Session() as session:
        print(os.getpid(), child.pid, flush=True)
        graph = all_reduce_graph()
        for step in range(10**6):
            if step == 20 and RANK == 1:
                FAULT
            session.run(graph, {"x": np.ones(1000)})
"""


def shared_memory_files():
    """The files in /dev/shm, which all processes of the machine share.

    LLVM's OpenMP keeps one there for each process that loads it. The ranks do not, but llama.cpp does, and its tests
    can run at the same time as these.
    """
    return {path for path in Path("/dev/shm").glob("*") if not path.name.startswith("__KMP_REGISTERED_LIB_")}


@pytest.fixture(params=BACKENDS_BY_NAME, autouse=True)
def backend(request, monkeypatch):
    """Every test here runs on each. Scripts read the variables."""
    chosen = BACKENDS_BY_NAME[request.param]
    monkeypatch.setenv("TEST_TRANSPORT", chosen["transport"])
    monkeypatch.setenv("TEST_ENGINE", chosen["engine"])
    before = shared_memory_files()
    yield chosen
    assert shared_memory_files() <= before


@pytest.fixture
def temporary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tmp")
    yield folder
    assert eventually(lambda: not os.listdir(folder))


def pids_of(launcher, ranks):
    return [int(pid) for _ in range(ranks) for pid in launcher.stdout.readline().split()]


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by SIGKILL"),
        ("1 / 0", r'rank 1 failed: ZeroDivisionError.*\n.*\n  File "script.py", line \d+'),
        ("sys.exit(3)", "rank 1 exited with status 3"),
        (
            "break",
            r"rank 1 ended or closed its session while rank \d waited for it at HcomAllReduce_0 \(script.py:\d+\)",
        ),
        ("session.run(graph, {})", "rank 1: the input 'x' is not fed"),
    ],
    ids=["killed", "raises", "exits", "leaves early", "bad feed"],
)
@pytest.mark.slow
def test_the_first_failure_is_shown_first_and_stops_every_rank(temporary, fault, report):
    with started(
        *GRAPHSDK, "launch", "--nproc", 3, write_script(LOOP.replace("FAULT", fault)), TMPDIR=temporary
    ) as job:
        pids = pids_of(job, 3)
        result = finish(job, seconds=5)
    assert result.returncode == 1
    assert re.match(f"graphsdk: error: {report}", result.stderr), result.stderr
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(
    ("fault", "state"), [("os.kill(os.getpid(), signal.SIGSTOP)", "no answer"), ("time.sleep(100)", "alive, but not")]
)
@pytest.mark.slow
def test_a_stall_says_who_is_missing_and_where_the_others_wait(temporary, fault, state):
    script = write_script(LOOP.replace("FAULT", fault))
    with started(*GRAPHSDK, "launch", "--nproc", 3, script, TMPDIR=temporary, HCCL_EXEC_TIMEOUT=1.5) as job:
        pids = pids_of(job, 3)
        result = finish(job, seconds=15)
    assert result.returncode == 1
    assert "timed out after 1.5 s: rank 1 is missing" in result.stderr
    assert f"rank 1: {state}" in result.stderr
    assert re.search(r"ranks 0, 2: waiting at HcomAllReduce_0 \(script.py:\d+\) for rank 1", result.stderr)
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_nothing_outlives_the_launcher(temporary, number, status):
    stubborn = "signal.signal(signal.SIGTERM, signal.SIG_IGN); os.kill(os.getpid(), signal.SIGSTOP)"
    with started(
        *GRAPHSDK, "launch", "--nproc", 2, write_script(LOOP.replace("FAULT", stubborn)), TMPDIR=temporary
    ) as job:
        pids = pids_of(job, 2)
        time.sleep(0.3)
        job.send_signal(number)
        result = finish(job, seconds=10)
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    assert eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.slow
def test_an_executors_ranks_end_with_its_process_even_if_that_has_forked(temporary):
    script = write_script("""
        executor = gs.Executor(nproc=2, **BACKEND)
        if not (child := os.fork()):
            time.sleep(10)
            os._exit(0)
        print(child, *executor.pids, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    with started(sys.executable, script, TMPDIR=temporary) as process:
        child, *pids = pids_of(process, 1)
        assert eventually(lambda: not any(map(is_alive, pids)))
        os.kill(child, signal.SIGKILL)


@pytest.mark.slow
def test_a_rank_that_never_starts_is_named_by_all_who_wait():
    results = by_hand(write_script("gs.Session()"), [0, 1], write_table({"box": range(3)}), HCCL_CONNECT_TIMEOUT=3)
    assert all(result.returncode == 1 and "rank 2 did not join" in result.stderr for result in results)
    with pytest.raises(gs.RunError, match="rank 0 did not join .* within 0.2 s"):
        gs.Session({"ge.exec.rankTableFile": TABLE_2P, "ge.exec.rankId": 1}, timeout=0.2)


@pytest.mark.slow
def test_by_hand_a_death_reaches_the_others_and_ctrl_c_ends_a_wait():
    script = write_script("""
        with gs.Session() as session:
            print(flush=True)
            time.sleep(100) if RANK else session.run(all_reduce_graph(), {"x": 1.0})
    """)
    for number, target, words in [(signal.SIGKILL, 1, "rank 1 ended"), (signal.SIGINT, 0, "KeyboardInterrupt")]:
        with (
            started(sys.executable, script, RANK_ID=0, RANK_TABLE_FILE=TABLE_2P) as waiting,
            started(sys.executable, script, RANK_ID=1, RANK_TABLE_FILE=TABLE_2P) as sleeping,
        ):
            waiting.stdout.readline()
            time.sleep(0.3)
            (waiting, sleeping)[target].send_signal(number)
            assert words in finish(waiting, seconds=5).stderr.splitlines()[-1]


@pytest.mark.slow
def test_ranks_started_apart_find_every_mismatch_before_a_payload_moves():
    script = write_script("""
        cases = {
            "shape-mismatch": lambda b, x: ops.HcomAllReduce(x, "sum", WORLD),
            "dtype-mismatch": lambda b, x: ops.HcomAllReduce(ops.Cast(x[:1], dst_type=[1, 27][RANK]), "sum", WORLD),
            "reduction-mismatch": lambda b, x: ops.HcomAllReduce(x[:1], ["sum", "max"][RANK], WORLD),
            "operator-mismatch": lambda b, x: (
                ops.HcomAllGather(x, 2, WORLD) if RANK else ops.HcomAllReduce(x, "sum", WORLD)
            ),
            "uneven gather": lambda b, x: ops.HcomAllGather(x, 2, WORLD),
            "short send": lambda b, x: (
                ops.HcomReceive(b, WORLD, 0, 0, [9], 0) if RANK else (ops.HcomSend(x, WORLD, 0, 1), x)[1]
            ),
            "missing-collective": lambda b, x: [ops.HcomAllReduce(x[:1], "max", WORLD) for _ in range(1 + RANK)],
        }
        for name, function in cases.items():
            b = gs.GraphBuilder()
            graph = b.build_and_reset(function(b, b.create_input(0, name="x", shape=["n"])))
            with gs.Session(timeout=20) as session:
                if name == "shape-mismatch":  # Having fitted once must not excuse a later run.
                    session.run(graph, {"x": np.ones(2)})
                try:
                    session.run(graph, {"x": np.ones(2 + RANK)})
                except gs.GraphSDKError as error:
                    code = name if "-" in name else "shape-mismatch"
                    print(all(words in str(error) for words in (code, "rank 0", "rank 1", "script.py:")) or error)
    """)
    assert [result.stdout for result in by_hand(script, range(2))] == ["True\n" * 7] * 2


@pytest.mark.slow
def test_a_cycle_that_no_rank_can_see_whole_is_found_long_before_the_time_out():
    script = write_script("""
        b = gs.GraphBuilder()
        ops.HcomSend(b.create_const(1.0), WORLD, 0, (RANK + 1) % 4)
        gs.Session(timeout=100).run(b.build_and_reset([ops.HcomReceive(b, WORLD, 0, (RANK - 1) % 4, [], 0)]))
    """)
    with started(*GRAPHSDK, "launch", "--nproc", 4, script) as job:
        assert re.search(r"wait for each other: (rank \d -> ){4}rank \d", finish(job, seconds=30).stderr)


def test_a_rank_that_raises_closes_the_executor_with_its_node_and_line(backend):
    graph = graph_of(
        lambda x, i: ops.HcomAllReduce(ops.GatherV2(x, i, 0), "sum", WORLD), [np.ones(2, "f"), np.array(0)]
    )
    with gs.Executor(nproc=3, **backend) as executor:
        with pytest.raises(gs.RunError, match=r"^rank 2: GatherV2_0 \(.*test_faults.py:\d+\): indices holds 2"):
            executor.run(graph, [{"x0": np.ones(2), "x1": rank} for rank in range(3)])
        assert not any(map(is_alive, executor.pids))
        with pytest.raises(gs.RunError, match="closed, because a run failed"):
            executor.run(graph)


@pytest.mark.parametrize(
    ("number", "graph", "size", "message"),
    [
        (signal.SIGKILL, ALL_REDUCE, 1, "rank 1 was killed by SIGKILL"),
        (signal.SIGSTOP, ALL_REDUCE, 1, "(?s)rank 1 is missing.*rank 0: waiting at HcomAllReduce_0"),
        (signal.SIGSTOP, ALL_REDUCE, 10**6, "(?s)rank 1 is missing.*rank 0: waiting at HcomAllReduce_0"),
        (signal.SIGSTOP, graph_of(ops.Neg, [np.ones(1)]), 1, "rank 1 is missing"),
    ],
    ids=["killed", "stopped", "stopped with a large feed", "stopped with no collective"],
)
@pytest.mark.slow
def test_an_executor_notices_a_dead_or_stopped_rank(number, graph, size, message, backend):
    with gs.Executor(nproc=2, timeout=1, **backend) as executor:
        os.kill(executor.pids[1], number)
        with pytest.raises(gs.RunError, match=message):
            executor.run(graph, {"x0": np.ones(size)})
        assert executor.closed
        assert not any(map(is_alive, executor.pids))


@pytest.mark.slow
def test_a_full_disk_leaves_no_result_at_all(backend):
    """A limit on file size fails a write as a full disk does, and needs no root. Only rank 1's result is too big."""
    np.savez("small.npz", x0=np.ones(1))
    np.savez("large.npz", x0=np.ones(10**6))
    graph = graph_of(ops.Neg, [np.ones(1)], lambda *_: None).save("g.pbtxt")
    command = [*GRAPHSDK, "run", graph, "--rank-table", TABLE_2P, "--input", "small.npz", "large.npz", "--out", "out"]
    result = run(
        "bash",
        "-c",
        'ulimit -f 6000; exec "$@"',
        "-",
        *command,
        *(f"--{flag}={name}" for flag, name in backend.items()),
    )
    assert (result.returncode, result.stderr) == (
        1,
        "graphsdk: error: cannot write the results into out: File too large\n",
    )
    assert os.listdir("out") == []


FORKING = """
    def in_a_child(runner):
        if not (child := os.fork()):
            try:
                runner.run(all_reduce_graph(), {"x": 100.0})
            except gs.RunError as error:
                print(error, flush=True)
            runner.close()
            os._exit(0)
        os.waitpid(child, 0)

    with %s as runner:
        in_a_child(runner)
        print("sum", np.ravel(runner.run(all_reduce_graph(), {"x": 1.0}))[0])
"""


def test_a_forked_child_can_neither_use_nor_close_its_parents_executor():
    result = run(sys.executable, write_script(FORKING % "gs.Executor(nproc=2, **BACKEND)"))
    assert "forked from that; make a new Executor here\nsum 2.0" in result.stdout, result.stderr


@pytest.mark.slow
def test_a_forked_child_can_neither_use_nor_close_its_parents_session():
    for result in by_hand(write_script(FORKING % "gs.Session(timeout=30)"), range(2)):
        assert "forked from that; run graphs only there\nsum 2.0" in result.stdout, result.stderr
