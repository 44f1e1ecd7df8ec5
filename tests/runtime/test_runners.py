"""Session, Executor and simulate take the same options, and give the same results, reports and errors."""

import functools
import json
import re
import warnings

import numpy as np
import pytest
from support import WORLD, by_hand, write_script

import graphsdk as gs
from graphsdk import ops

MARKUP = "<b>&amp;"


@pytest.fixture(params=["Session", "Executor", "simulate"])
def run_one(request, world):
    """A function that runs a graph on a world of one rank, and returns that rank's outputs."""
    if request.param == "Session":
        with gs.Session() as session:
            yield session.run
    else:
        run = gs.simulate if request.param == "simulate" else world(1).run
        yield lambda *arguments, **options: run(*arguments, **options)[0]


def squares(name="square"):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2])
    return b.build_and_reset([ops.Relu((x * x).named(name) - 2)])


def test_outputs_fetches_and_profiles(run_one):
    profile = gs.Profile()
    for _ in range(2):
        outputs = run_one(squares(), {"x": [1, 3]}, fetch="square", profile=profile, check_finite=True)
        assert [output.tolist() for output in outputs] == [[0, 7], [1, 9]]
    assert [span.op for span in profile._spans] == ["Mul", "Sub", "Relu"] * 2
    assert len(run_one(squares(), {"x": [1, 3]}, fetch=None)) == 1


def test_overflows_go_to_the_report_or_else_warn_at_the_callers_line(run_one, own_name):
    graph, report = gs.fixed_point(squares(own_name("square"))), gs.OverflowReport()
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            run_one(graph, {"x": [1, 100]}, overflows=report)
    assert [(entry.rank, entry.count, entry.magnitude) for entry in report] == [(0, 2, 10_000)]
    with pytest.warns(gs.OverflowWarning, match="square") as caught:
        run_one(graph, {"x": [1, 100]})
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"profile": True}, gs.ConfigError, "profile takes a graphsdk.Profile"),
        ({"overflows": []}, gs.ConfigError, "overflows takes a graphsdk.OverflowReport"),
        ({"fetch": [1]}, gs.GraphError, "fetch takes a list of names"),
        ({"fetch": ["squire"]}, gs.GraphError, "did you mean 'square'"),
        ({"feeds": {"y": 1}}, gs.FeedError, "there is no input 'y'"),
        ({"feeds": 5}, gs.FeedError, "feeds must be a dict"),
    ],
)
def test_bad_arguments_give_the_same_error_and_close_nothing(run_one, arguments, error, message):
    with pytest.raises(error, match=message):
        run_one(squares(), **{"feeds": {"x": [1, 3]}} | arguments)
    assert run_one(squares(), {"x": [1, 3]})[0].tolist() == [0, 7]


def test_prepare_loads_the_weights_and_changes_no_variable(world, tmp_path):
    def counter():
        b = gs.GraphBuilder()
        count = b.create_variable(np.zeros(100_000, np.float32))
        step = b.create_const(np.ones(100_000, np.float32)) * b.create_input(0, name="x", shape=[])
        return b.build_and_reset([ops.HcomAllReduce(ops.Assign(count, count + step)[0], "sum", WORLD)])

    with gs.Session() as session:
        for runner in (session, world(2)):
            folder = tmp_path / str(runner.world_size)
            folder.mkdir()
            graph = gs.load(counter().save(folder / "graph.pbtxt"))
            assert runner.prepare(graph, {"x": 5.0}) is None
            (weights,) = folder.glob("*.bin")
            weights.unlink()
            assert np.all(np.array(runner.run(graph, {"x": 1.0})) == runner.world_size)


def trained_with_unsummed_gradient(name, first_value):
    b = gs.GraphBuilder()
    loss = ops.HcomAllReduce(b.create_variable(first_value, name=name) * 2, "sum", WORLD)
    gs.training.minimize(loss, gs.training.SGD(0.1))
    return b.build_and_reset([loss])


def test_a_warning_that_the_launcher_and_the_ranks_all_find_comes_once(world, own_name):
    for run in (world(2).run, functools.partial(gs.simulate, nproc=2)):
        with pytest.warns(gs.CheckWarning, match="unsummed-gradient") as caught:
            run(trained_with_unsummed_gradient(own_name("w"), [1.0, 2.0]))
        assert [warning.filename for warning in caught] == [__file__]


def test_an_executor_warns_of_the_values_that_its_ranks_hold_as_a_session_does(world, own_name):
    """The first values differ, so only the ranks can see that the copies have been made equal since."""
    graphs = [trained_with_unsummed_gradient(own_name("w"), [1.0, 2.0 + rank]) for rank in range(2)]
    assert gs.check(graphs) == []
    b = gs.GraphBuilder()
    world(2).run(b.build_and_reset([ops.Assign(b.create_variable([0.0, 0.0], name=own_name("w")), [3.0, 4.0])]))
    with pytest.warns(gs.CheckWarning, match="unsummed-gradient") as caught:
        world(2).run(graphs)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.slow
def test_two_sessions_give_what_an_executor_and_simulate_give(world):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2])
    graph = b.build_and_reset([ops.HcomAllReduce((x * x).named("square"), "sum", WORLD)])
    graph.save("graph.pbtxt")
    script = write_script("""
        with gs.Session(timeout=30) as session:
            profile = gs.Profile()
            feeds = [{"x": [1, 2]}, {"x": [3, 4]}]
            outputs = session.run(gs.load("graph.pbtxt"), feeds, fetch=["square"], profile=profile)
            print([np.array(outputs).tolist(), profile.bytes_sent[RANK]])
    """)
    want = [[[[10, 20], [1, 4]], 8], [[[10, 20], [9, 16]], 8]]
    assert [json.loads(result.stdout) for result in by_hand(script, range(2))] == want
    for run in (world(2).run, gs.simulate):
        profile = gs.Profile()
        outputs = run(graph, [{"x": [1, 2]}, {"x": [3, 4]}], fetch=["square"], profile=profile)
        assert [[np.array(outputs[rank]).tolist(), profile.bytes_sent[rank]] for rank in range(2)] == want


def test_a_profile_says_which_engine_ran_each_step(world):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2, 2])
    graph, profile = b.build_and_reset([ops.ArgMaxV2((x @ x).named("product"), 0).named("best")]), gs.Profile()
    world(2, "shm", "onnxruntime").run(graph, {"x": np.eye(2)}, profile=profile)
    want = {"product": "onnxruntime", "best": "torch"}
    events = json.loads(profile.save("trace.json").read_text())["traceEvents"]
    assert {event["name"]: event["args"]["engine"] for event in events if event["ph"] == "X"} == want
    assert dict(re.findall(r"(\w+) \(test_runners.py:\d+\) on (\w+)", str(profile))) == want
    assert ">onnxruntime<" in profile._repr_html_()


def test_profiles_and_overflow_reports_show_as_html_with_names_escaped():
    profile, report = gs.Profile(), gs.OverflowReport()
    assert "empty" in profile._repr_html_() and "<table" not in report._repr_html_()
    gs.simulate(squares(MARKUP), {"x": [1, 100]}, profile=profile)
    gs.simulate(gs.fixed_point(squares(MARKUP)), {"x": [1, 100]}, overflows=report)
    for html in (profile._repr_html_(), report._repr_html_()):
        assert "<table" in html and "&lt;b&gt;&amp;amp;" in html and "<b>" not in html
    assert ">10000<" in report._repr_html_()
