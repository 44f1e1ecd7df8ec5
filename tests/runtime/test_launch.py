"""Starting ranks, with the launcher and by hand."""

import ipaddress
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import DATA, GRAPHSDK, TABLE_2P, by_hand, finish, run, started, write_script, write_table

import graphsdk as gs

SUM = """
    for _ in range(2):  # A second session in the same processes must find its peers too.
        with gs.Session() as session:
            (total,) = session.run(all_reduce_graph(), {"x": float(sys.argv[1] if sys.argv[1:] else 1) * 10**RANK})
    print(session.rank, session.device_id, int(total))
"""


def lines(text):
    return sorted(text.splitlines())


def test_the_launcher_sets_each_ranks_variables_and_divides_the_cores():
    Path("random.py").write_text("raise SystemExit('the working folder is on the path')")
    Path("in").mkdir()
    script = write_script(
        """
        import json, torch
        names = ["RANK_ID", "DEVICE_ID", "RANK_SIZE", "RANK_TABLE_FILE"]
        print(json.dumps([*map(os.environ.get, names), sys.argv[1:], torch.get_num_threads(), np.random.rand()]))
        """,
        "in/script.py",
    )
    table, threads = write_table({"box": [6, 4]}), max(1, os.cpu_count() // 2)
    result = run(
        Path(sys.executable).with_name("graphsdk"),
        "launch",
        "--rank-table",
        "table.json",
        script,
        "--nproc",
        "a b",
        DEVICE_ID=9,
    )
    first, second = map(json.loads, lines(result.stdout))
    assert first[:5] == ["0", "6", "2", table, ["--nproc", "a b"]]
    assert second[:2] == ["1", "4"]
    assert 1 <= first[5] <= threads
    assert first[6] != second[6]


@pytest.mark.slow
def test_two_jobs_on_one_table_run_side_by_side():
    command = [*GRAPHSDK, "launch", "--rank-table", TABLE_2P, write_script(SUM)]
    with started(*command, 1) as first, started(*command, 2) as second:
        assert lines(finish(first).stdout) == ["0 0 11", "1 1 11"]
        assert lines(finish(second).stdout) == ["0 0 22", "1 1 22"]


@pytest.mark.parametrize(("early", "late"), [(0, 1), (1, 0)])
@pytest.mark.slow
def test_by_hand_in_either_order_and_after_a_crash(early, late):
    script = write_script("    import torch\n    print('starting', flush=True)" + SUM)
    table = write_table({"box": [6, 4]})
    for is_crashing in (True, False):
        with started(sys.executable, script, RANK_ID=early, RANK_TABLE_FILE=table) as first:
            first.stdout.readline()
            time.sleep(0.5)
            if not is_crashing:
                (second,) = by_hand(script, [late], "./table.json")
                assert second.stdout.splitlines()[-1] == ["0 6 11", "1 4 11"][late]
                assert finish(first).returncode == 0


@pytest.mark.slow
def test_a_whole_production_table_runs_on_loopback_with_local():
    command = [*GRAPHSDK, "launch", "--rank-table", DATA / "rank_tables" / "super-pod.json"]
    refused = run(*command, write_script(SUM))
    assert refused.returncode == 1
    assert "--local" in refused.stderr and "--server-id" in refused.stderr
    assert lines(run(*command, "--local", "script.py").stdout) == ["0 0 1111", "1 1 1111", "2 0 1111", "3 1 1111"]


def test_several_servers_are_never_dialled_on_a_guess(monkeypatch):
    table = write_table({"box_a": [0], "box_b": [0]})
    options = {"ge.exec.rankTableFile": table, "ge.exec.rankId": 1}
    for start in (lambda: gs.Executor(table), lambda: gs.Session(options)):
        with pytest.raises(gs.ConfigError, match="--local .* --server-id"):
            start()
    with pytest.raises(gs.ConfigError, match="no server 'box_c' .* it has box_a, box_b"):
        gs.Executor(table, server_id="box_c")
    monkeypatch.setenv("GRAPHSDK_SERVER_ID", "box_b")
    with pytest.raises(gs.ConfigError, match="Set MASTER_ADDR"):
        gs.Session(options)


@pytest.mark.skipif(not shutil.which("ss"), reason="needs ss, from iproute2")
def test_one_server_stays_on_loopback_whatever_its_table_says(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.9")
    with gs.Executor(DATA / "rank_tables" / "legacy-cloud.json") as executor:
        listing = subprocess.run(["ss", "-Htuanp"], capture_output=True, text=True, timeout=10).stdout.splitlines()
        own = [line.split() for line in listing if any(f"pid={pid}," in line for pid in executor.pids)]
    assert {ipaddress.ip_address(fields[4].rpartition(":")[0]) for fields in own} == {ipaddress.ip_address("127.0.0.1")}
    assert {fields[5].rpartition(":")[0] for fields in own if fields[1] == "ESTAB"} == {"127.0.0.1"}


@pytest.mark.slow
def test_without_fork_and_abstract_sockets_as_on_macos(tmp_path_factory):
    Path("sitecustomize.py").write_text(
        "import graphsdk.runtime.launch.supervisor as supervisor\n"
        "import graphsdk.runtime.transport.addresses as addresses\n"
        "supervisor._CAN_FORK_TORCH = addresses._HAS_ABSTRACT_SOCKETS = False\n"
    )
    folder = tmp_path_factory.mktemp("t")
    result = run(*GRAPHSDK, "launch", "--nproc", 3, write_script(SUM), PYTHONPATH=os.getcwd(), TMPDIR=folder)
    assert lines(result.stdout) == ["0 0 111", "1 1 111", "2 2 111"], result.stderr
    assert os.listdir(folder) == []


def test_a_rank_may_leave_while_its_last_send_is_still_being_read():
    script = write_script("""
        b = gs.GraphBuilder()
        graph = b.build_and_reset(ops.HcomBroadcast([b.create_input(0, name="x")], 1, 0, WORLD))
        for _ in range(5):
            with gs.Session() as session:
                (y,) = session.run(graph, {"x": np.full(5_000_000, RANK + 1.0)})
        (y,) = gs.Session().run(graph, {"x": y})
        print(y.min())
    """)
    assert [result.stdout for result in by_hand(script, range(2))] == ["1.0\n"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("transport", "engine"), [("gloo", "torch"), ("shm", "onnxruntime")])
@pytest.mark.slow
def test_ten_thousand_runs_grow_neither_memory_nor_descriptors(transport, engine):
    # The caller is a new process. pytest's own heap has gaps from earlier tests, which Linux may fill with huge pages.
    script = write_script("""
        from pathlib import Path

        def graph_with_a_weight_of_1_mb():
            b = gs.GraphBuilder()
            x = b.create_input(0, name="x", data_type=DataType.DT_DOUBLE, shape=["n"])
            return b.build_and_reset([ops.HcomAllReduce(x * ops.ReduceMax(x[0] * np.ones(1 << 17), 0), "sum", WORLD)])

        def usage_of(pid):
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir(f"/proc/{pid}/fd"))

        def usage_after(executor, count):
            for index in range(count):
                if index % 50 == 0:  # New graphs come and go too.
                    graph = graph_with_a_weight_of_1_mb()
                executor.run(graph, {"x": np.ones(1 + index % 5)})
            return np.array([usage_of(pid) for pid in (os.getpid(), *executor.pids)])

        with gs.Executor(nproc=2, transport=sys.argv[1], engine=sys.argv[2]) as executor:
            before = usage_after(executor, 1000)
            print((usage_after(executor, 10_000) - before).T.tolist())
    """)
    result = run(sys.executable, script, transport, engine)
    assert result.returncode == 0, result.stderr
    new_bytes, new_descriptors = json.loads(result.stdout)
    assert new_descriptors == [0, 0, 0]
    assert max(new_bytes) < 10 << 20


@pytest.mark.slow
def test_shared_memory_has_no_name_and_a_waiting_rank_sleeps():
    script = write_script("""
        with gs.Session() as session:
            graph = all_reduce_graph()
            kept = [session.run(graph, {"x": np.full(10**6, float(step))})[0] for step in range(8)]
            assert [array[-1] for array in kept] == list(range(0, 16, 2))
            assert "/memfd:graphsdk (deleted)" in open("/proc/self/maps").read()
            session.prepare(graph, {"x": 1.0})
            time.sleep(2 * RANK)
            start = time.process_time()
            session.run(graph, {"x": 1.0})
            print(time.process_time() - start < 0.5)
    """)
    assert [result.stdout for result in by_hand(script, range(2), TEST_TRANSPORT="shm")] == ["True\n"] * 2


@pytest.mark.slow
def test_too_little_shared_memory_and_mixed_transports_are_named():
    script = write_script("gs.Session()")
    result = run(
        "bash", "-c", 'ulimit -f 100; exec "$@"', "-", *GRAPHSDK, "launch", "--nproc", 2, script, TEST_TRANSPORT="shm"
    )
    assert result.returncode == 1 and "shared memory is too small: the ranks need 4.0 MiB" in result.stderr
    result = run(*GRAPHSDK, "launch", "--nproc", 2, write_script('gs.Session(transport=["shm", "gloo"][RANK])'))
    assert "rank 1 uses the transport 'gloo' and rank 0 'shm'" in result.stderr
