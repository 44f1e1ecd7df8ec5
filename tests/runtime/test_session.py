import json
import logging
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TABLE_2P, WORLD, bfloat16, compute, graph_of, run, write_script, write_table

import graphsdk as gs
from graphsdk import DataType, ops


@pytest.fixture(params=["torch", "native"])
def session(request):
    with gs.Session(engine=request.param) as session:
        yield session


@pytest.fixture
def add():
    b = gs.GraphBuilder("add")
    return b.build_and_reset(
        [b.create_input(0, name="left", shape=["n", 2]) + b.create_input(1, name="right", shape=["n", 1])]
    )


@pytest.mark.parametrize(
    ("left", "message"),
    [
        ({"lef": np.ones((3, 2))}, r"no input 'lef' \(did you mean 'left'\?\); the input 'left' is not fed"),
        ({"left": np.ones((3, 3))}, r"'left' .* is float32\[n, 2\], but its feed has the shape \[3, 3\]"),
        ({"left": np.ones(2)}, "'left' .* shape"),
        ({"left": np.ones((4, 2))}, "'right' .* makes n 3, and that of 'left' makes it 4"),
        ({"left": np.ones((3, 2), int)}, "'left' .* int64, another kind"),
        ({"left": np.full((3, 2), 1e300)}, "'left' .* does not fit float32"),
        ({"left": "text"}, "'left' .* expected an array"),
    ],
)
def test_bad_feeds_name_the_input_and_close_nothing(session, world, add, left, message):
    for runner in (session, world(2)):
        with pytest.raises(gs.FeedError, match=message):
            runner.run(add, left | {"right": np.ones((3, 1))})
        assert np.all(np.array(runner.run(add, {"left": [[1, 2]], "right": [[1]]})) == [2, 3])


def test_a_rule_that_only_the_feeds_break_points_at_the_node(session):
    graph = graph_of(ops.MatMul, [np.ones(1), np.ones(1)], lambda *_: None)
    with pytest.raises(gs.FeedError, match=r"(?s)MatMul_0 \(.*support.py:\d+\).* 3 and 2.*x0: float64\[2, 3\]"):
        session.run(graph, {"x0": np.ones((2, 3)), "x1": np.ones((2, 3))})


def test_wrong_numbers_of_graphs_and_feeds(world, add):
    with pytest.raises(gs.GraphError, match="3 graphs for 2 ranks"):
        world(2).run([add] * 3)
    with pytest.raises(gs.FeedError, match="1 feed dicts for 2 ranks"):
        world(2).run(add, [{}])
    with pytest.raises(gs.GraphError, match="build_and_reset"):
        world(2).run(gs.GraphBuilder())


def test_awkward_arrays_work_and_stay_as_they_were(session, world):
    base = np.arange(12, dtype=np.float32).reshape(3, 4)
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.float32, offset=1).reshape(3, 4)
    feeds = [base.T, base[::-1, ::2], base[:1][::-1], np.broadcast_to(base[0], (2, 4)), base.astype(">f4"), unaligned]
    graph = graph_of(lambda x: ops.HcomAllReduce(x, "max", WORLD) + 1, [base], lambda *_: None)
    tensors = [torch.arange(6.0, requires_grad=True).view(2, 3).T, torch.ones(2, dtype=torch.bfloat16)]
    for feed in [*feeds, *tensors, base.astype(bfloat16)]:
        before = feed.tolist()
        for result in (session.run(graph, {"x0": feed})[0], world(2).run(graph, {"x0": feed})[1][0]):
            assert (result - 1).tolist() == before == feed.tolist()


def test_results_share_memory_with_nothing(session):
    b = gs.GraphBuilder()
    x, state, const = b.create_input(0, name="x"), b.create_variable([1.0], name="state"), b.create_const([7.0])
    doubled = x * 2
    graph = b.build_and_reset([x, x[:1], const, const + 1, state, ops.Assign(state, x), doubled, doubled])
    feed = np.float32([3])
    first = session.run(graph, {"x": feed})
    feed[:] = 4
    assert np.ravel(first).tolist() == [3, 3, 7, 8, 1, 3, 6, 6]
    for result in first:
        result += 100
    assert np.ravel(session.run(graph, {"x": feed})).tolist() == [4, 4, 7, 8, 3, 4, 8, 8]
    assert np.ravel(first).tolist() == [103, 103, 107, 108, 101, 103, 106, 106]


def counter(name, step=1.0):
    b = gs.GraphBuilder()
    count = b.create_variable(np.zeros_like(step), name=name)
    ops.Assign(count, count + step)
    return b.build_and_reset([count])


def test_variables_last_and_are_shared_by_name(session):
    ones, tens, own, other = counter("shared"), counter("shared", 10.0), counter(None), counter(None)
    assert [session.run(g)[0] for g in (ones, tens, ones, own, own, other)] == [0, 1, 11, 0, 1, 0]
    assert gs.simulate(ones)[0] == [0]
    with pytest.raises(gs.GraphError, match="another graph made 'shared'"):
        session.run(counter("shared", [1.0, 2.0]))


def test_each_rank_keeps_its_own_variables(world):
    graphs = [counter(None, step) for step in (1.0, 5.0)]
    assert [np.ravel(world(2).run(graphs)).tolist() for _ in range(3)] == [[0, 0], [1, 5], [2, 10]]


def test_a_failed_run_changes_no_variable(session):
    b = gs.GraphBuilder()
    count, index = b.create_variable([0.0]), b.create_input(0, name="i", data_type=DataType.DT_INT64)
    graph = b.build_and_reset([ops.GatherV2(ops.Assign(count, count + 1), index, 0)])
    with pytest.raises(gs.RunError):
        session.run(graph, {"i": 5})
    assert session.run(graph, {"i": 0}) == [1]


@pytest.mark.parametrize("is_read_elsewhere", [False, True])
def test_a_cache_is_updated_in_place_only_where_nobody_can_tell(session, is_read_elsewhere):
    b = gs.GraphBuilder()
    cache, at = (
        b.create_variable(np.zeros((1, 3), np.float32)),
        b.create_input(0, name="at", data_type=DataType.DT_INT64),
    )
    updated = ops.Assign(cache, ops.Scatter(cache, at, [[1.0]], axis=1))
    graph = b.build_and_reset([updated, cache + 0] if is_read_elsewhere else [updated])
    first, second = session.run(graph, {"at": 0}), session.run(graph, {"at": 2})
    assert (first[0].tolist(), second[0].tolist()) == ([[1, 0, 0]], [[1, 0, 1]])
    assert gs.simulate(graph, {"at": 1})[0][0].tolist() == [[0, 1, 0]]
    with pytest.raises(gs.RunError, match="do not fit the capacity of 3"):
        session.run(graph, {"at": 3})
    if is_read_elsewhere:
        assert second[1].tolist() == [[1, 0, 0]]
        assert session.run(graph, {"at": 1})[0].tolist() == [[1, 1, 1]]
    else:
        with pytest.raises(gs.RunError, match="so it is lost"):
            session.run(graph, {"at": 1})


def test_a_control_edge_orders_a_read_after_an_assign(session):
    b = gs.GraphBuilder()
    state = b.create_variable(1.0)
    with gs.control_dependency_scope([ops.Assign(state, 5.0)]):
        after = state * 2
    assert session.run(b.build_and_reset([after, state * 2])) == [10, 2]


@pytest.mark.slow
def test_a_hundred_thousand_nodes_need_no_recursion(session):
    b = gs.GraphBuilder()
    x, one = b.create_input(0, name="x", shape=["n"]), b.create_const(1.0)
    for _ in range(100_000):
        x = x + one
    assert session.run(gs.load(b.build_and_reset([x]).save("g.pbtxt")), {"x": [0.0]})[0].tolist() == [100_000]


def test_fetch_returns_named_values_even_dead_and_folded_ones(world):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x")
    (x * 10).named("dead")
    folded = b.create_const(2.0) + 1
    graph = b.build_and_reset([ops.HcomAllReduce(x * folded, "sum", WORLD)])
    assert world(2).run(graph, [{"x": 1.0}, {"x": 2.0}], fetch=["dead", folded.name]) == [[9, 10, 3], [9, 20, 3]]
    with pytest.raises(gs.GraphError, match="did you mean 'dead'"):
        world(2).run(graph, {"x": 1.0}, fetch=["deed"])


def test_check_finite_names_the_first_node_and_rank(world):
    graph = graph_of(lambda x: ops.HcomAllReduce(ops.Log(x) * 9000, "sum", WORLD) * 0, [np.float16([1, 1])])
    with pytest.raises(
        gs.RunError, match=r"rank 1: Log_0 \(.*test_session.py:\d+\): .* NaN: 1 of 2 elements, from \[1\]"
    ):
        world(2).run(graph, [{"x0": [1, 1]}, {"x0": [1, -1]}], check_finite=True)
    with pytest.raises(gs.RunError, match=r"HcomAllReduce_0 .* inf.*float16 ends at 65504"):
        gs.simulate(graph, {"x0": [1, 100]}, nproc=2, check_finite=True)
    with pytest.raises(gs.RunError, match=r"rank 0: Data x0 .* NaN"):
        gs.simulate(graph, {"x0": [1, np.nan]}, check_finite=True)


def test_check_finite_lets_a_mask_of_minus_infinity_pass():
    masked = lambda x: ops.SoftmaxV2(ops.MaskedFill(x, [False, True], -np.inf))  # noqa: E731
    assert compute(masked, np.float32([1, 2]), check_finite=True)[0].tolist() == [1, 0]


def test_a_profile_has_a_lane_for_each_rank_with_waiting_apart(world):
    graph, profile = graph_of(lambda x: ops.HcomAllReduce(x @ x, "sum", WORLD), [np.ones((8, 8), "f4")]), gs.Profile()
    world(2).run(graph, {"x0": np.ones((8, 8))}, profile=profile)
    events = json.loads(profile.save("trace.json").read_text())["traceEvents"]
    for rank in range(2):
        lane = {e["cat"]: e for e in events if e["pid"] == rank and e["ph"] == "X"}
        assert (lane["compute"]["name"], lane["communication"]["name"]) == ("MatMul_0", "HcomAllReduce_0")
        assert (
            0 <= lane["wait"]["ts"] - lane["communication"]["ts"] <= lane["communication"]["dur"] - lane["wait"]["dur"]
        )
    assert profile.bytes_sent == {0: 256, 1: 256}
    assert "MatMul_0 (test_session.py:" in str(profile)


def test_simulate_runs_a_table_of_64_ranks():
    table = write_table({f"server_{index}": range(8) for index in range(8)})
    graph = graph_of(lambda x: [ops.HcomAllReduce(x, "sum", WORLD), ops.HcomAllToAll(x, WORLD)], [np.ones(64 * 50)])
    results = gs.simulate(graph, [{"x0": np.full(64 * 50, float(rank))} for rank in range(64)], rank_table=table)
    assert all((total == 2016).all() and (blocks == np.arange(64).repeat(50)).all() for total, blocks in results)


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({}, {"RANK_TABLE_FILE": TABLE_2P}, "RANK_ID is not set"),
        ({}, {"RANK_TABLE_FILE": TABLE_2P, "RANK_ID": "2"}, "RANK_ID is 2, but .* ranks 0 to 1"),
        ({}, {"RANK_TABLE_FILE": TABLE_2P, "RANK_ID": "one"}, "RANK_ID is 'one'"),
        ({}, {"RANK_TABLE_FILE": TABLE_2P, "RANK_ID": "1", "DEVICE_ID": "5"}, "DEVICE_ID is 5, .* rank 1 device 1"),
        ({}, {"RANK_TABLE_FILE": "absent.json"}, "absent.json: No such file"),
        ({}, {"RANK_ID": "1"}, "no rank table"),
        ({}, {"HCCL_EXEC_TIMEOUT": "soon"}, "HCCL_EXEC_TIMEOUT is 'soon'"),
        ({}, {"ASCEND_GLOBAL_LOG_LEVEL": "9"}, "ASCEND_GLOBAL_LOG_LEVEL is '9'"),
        ({"ge.exec.rankID": "0"}, {}, "did you mean 'ge.exec.rankId'"),
        ({"ge.graphRunMode": "7"}, {}, "ge.graphRunMode"),
    ],
)
def test_bad_settings(monkeypatch, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(gs.ConfigError, match=message):
        gs.Session(options)


def test_options_beat_the_environment(monkeypatch):
    for name in ("RANK_TABLE_FILE", "RANK_ID", "DEVICE_ID"):
        monkeypatch.setenv(name, "3")
    options = {"ge.exec.rankTableFile": write_table({"box": [6]}), "ge.exec.rankId": "0", "ge.exec.deviceId": 6}
    with gs.Session(options | {"ge.graphRunMode": "0"}) as session:
        assert (session.rank, session.world_size, session.device_id) == (0, 1, 6)
    with pytest.raises(gs.RunError, match="closed"):
        session.run(counter(None))


def test_log_lines_carry_their_rank(monkeypatch, capsys):
    monkeypatch.setenv("ASCEND_GLOBAL_LOG_LEVEL", "1")
    monkeypatch.setenv("RANK_ID", "3")
    counter(None)
    monkeypatch.setenv("ASCEND_SLOG_PRINT_TO_STDOUT", "1")
    counter(None)
    monkeypatch.setenv("ASCEND_GLOBAL_LOG_LEVEL", "2")
    counter(None)
    assert tuple(capsys.readouterr()) == ("[INFO] [rank 3] built graph graph: 4 nodes\n",) * 2
    assert logging.getLogger("graphsdk").level == logging.WARNING


@pytest.mark.parametrize(
    ("level", "stages"),
    [
        ("", ["PreRunBegin", "Build"]),
        ("3", ["Build"]),
        ("4", ["PreRunBegin"]),
        ("Constants|Dead", ["AfterRemoveDeadNodes", "AfterFoldConstants"]),
    ],
)
def test_stages_of_compilation_are_dumped(monkeypatch, level, stages):
    for name, value in {"DUMP_GE_GRAPH": "1", "DUMP_GRAPH_LEVEL": level, "DUMP_GRAPH_PATH": "dumps"}.items():
        monkeypatch.setenv(name, value)
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["n"])
    ops.Exp(x)
    gs.simulate(b.build_and_reset([x + ops.Sqrt(b.create_const(4.0))]), {"x": [1.0]})
    paths = sorted(Path("dumps").glob("pid_*_deviceid_0/ge_onnx_*.pbtxt"))
    assert [path.stem.rpartition("_")[2] for path in paths] == stages
    for path in paths:
        graph = gs.load(path)
        if path.stem.endswith(("PreRunBegin", "Build")):
            left = ["Data", "Const", "Add"] if path.stem.endswith("Build") else ["Data", "Exp", "Const", "Sqrt", "Add"]
            assert [node.op.name for node in graph.nodes] == left


@pytest.mark.parametrize("detail", ["2", "3"])
def test_lesser_dumps_leave_weights_out_and_say_so(monkeypatch, detail):
    monkeypatch.setenv("DUMP_GE_GRAPH", detail)
    compute(lambda x: x + np.ones(10**5), np.ones(1))
    path, _ = sorted(Path().iterdir())
    assert "raw_data" not in path.read_text()
    assert ("attribute" in path.read_text()) == (detail == "2")
    with pytest.raises(gs.FileError, match=f"DUMP_GE_GRAPH={detail}"):
        gs.load(path)


def test_only_running_imports_torch():
    script = write_script("""
        from graphsdk.cli import main
        path = str(all_reduce_graph().dump_to_file())
        assert gs.check(gs.load(path), nproc=2) == []
        b = gs.GraphBuilder()
        gs.shard(b.build_and_reset([b.create_input(0, shape=[4, 8]) @ np.ones((8, 8))]), nproc=2).save("sharded")
        x = b.create_input(0, shape=[4])
        b.build_and_reset(gs.grad(ops.ReduceSum(ops.Mish(x), [0]), [x]))
        for command in (["info", path], ["check", path, "--nproc", "2"], ["--help"]):
            try:
                assert main(command) == 0
            except SystemExit as exit:
                assert exit.code == 0
        with gs.Executor(nproc=1) as executor:
            executor.run(gs.load(path), {"x": 1.0})
        assert "torch" not in sys.modules
    """)
    result = run(sys.executable, script)
    assert result.returncode == 0, result.stderr
