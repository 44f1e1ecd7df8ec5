"""Whose an optimiser's state is, what it leaves alone, and that an interrupt never halves a step."""

import contextlib
import signal
import sys
import time

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_bits, graph_of

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.runtime.interrupts import DeferredSignals


def model(*names, optimizer=training.AdamW(0.1), **options):  # noqa: B008
    b = gs.GraphBuilder()
    weights = [b.create_variable(1.0, name=name) for name in names]
    loss = sum(w * w for w in weights)
    training.minimize(loss, optimizer, **options)
    return b.build_and_reset(weights)


def test_each_optimizer_has_its_own_state_as_in_torch():
    """Graphs 0 and 1 have one optimiser. The others train other variables, more of them, or under another name."""
    graphs = [model("a"), model("a"), model("b"), model("a", "c"), model("a", name="other")]
    a, b, c = (torch.ones((), requires_grad=True) for _ in range(3))
    first, *others = (torch.optim.AdamW(weights, 0.1) for weights in ([a], [b], [a, c], [a]))
    optimizers = [first, first, *others]
    with gs.Session() as session:
        for at in [0, 1, 0, 1, 0, 2, 3, 4, 0, 2, 3, 4]:
            session.run(graphs[at])
            optimizers[at].zero_grad()
            sum(w * w for w in optimizers[at].param_groups[0]["params"]).backward()
            optimizers[at].step()
        got = training.read_variables(session, graphs[2]) | training.read_variables(session, graphs[3])
    assert_close(np.array([got[name] for name in "abc"]), [w.item() for w in (a, b, c)])


@pytest.mark.parametrize("name", ["second", None])
@pytest.mark.parametrize("optimizer", [training.Adam(0.1), training.AdamW(0.1)], ids=["Adam", "AdamW"])
def test_a_model_trains_as_if_it_were_alone(optimizer, name):
    def steps(session, graph):
        return [session.run(graph)[0] for _ in range(3)]

    second = gs.load(model(name, optimizer=optimizer, loss_scale=training.LossScale(interval=2)).save("g.pbtxt"))
    with gs.Session() as alone, gs.Session() as shared:
        steps(shared, model(name and "first", loss_scale=training.LossScale(2.0**63)))
        assert_same_bits(steps(shared, second), steps(alone, second))


def test_the_checkpoint_of_a_second_model_has_its_own_step_count():
    first, second = model("a"), model("b")
    with gs.Session() as session, gs.Session() as resumed:
        for graph in [first] * 5 + [second] * 2:
            session.run(graph)
        assert_close(training.read_variables(session, second)["optimizer/beta1_power"], 0.9**2)
        training.save_checkpoint(session, second, "c.safetensors")
        resumed.run(first)
        training.load_checkpoint(resumed, second, "c.safetensors")
        assert_close(training.read_variables(resumed, first)["optimizer/beta1_power"], 0.9)
        for _ in range(2):
            assert_same_bits(resumed.run(second), session.run(second))


def test_a_graph_of_the_users_own_reaches_the_state_by_name():
    b = gs.GraphBuilder()
    with gs.Session() as session:
        session.run(model("a"))
        assert_close(session.run(b.build_and_reset([b.create_variable(0.0, name="optimizer/beta1_power")]))[0], 0.9)


def in_a_branch(function):
    branch = graph_of(function, [np.float32(1)])
    return lambda w: ops.If(True, [w], 1, branch, branch)[0]


@pytest.mark.parametrize("optimizer", [training.AdamW(0.1, weight_decay=0.5), training.SGD(0.1, weight_decay=0.5)])
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (ops.StopGradient, 1),
        (lambda w: ops.Select(w > 0, 1.0, 2.0), 1),
        (lambda w: ops.Cast(ops.Cast(w, dst_type=gs.DataType.DT_INT32), dst_type=gs.DataType.DT_FLOAT), 1),
        (in_a_branch(ops.StopGradient), 1),
        (ops.Round, 0.95),  # Here torch gives a gradient of zero, not None, and so decays the weight.
        (in_a_branch(lambda w: w * 0), 0.95),
    ],
)
def test_a_variable_that_no_gradient_reaches_does_not_decay(optimizer, use, expected):
    b = gs.GraphBuilder()
    loss = b.create_variable(1.0, name="w") * use(b.create_variable(1.0, name="frozen"))
    training.minimize(loss, optimizer)
    graph = b.build_and_reset([loss])
    with gs.Session() as session:
        session.run(graph)
        assert_close(training.read_variables(session, graph)["frozen"], expected)


@pytest.mark.parametrize("convert", [lambda graph: graph, gs.fixed_point], ids=["floats", "fixed point"])
@pytest.mark.parametrize(
    "optimizer", [training.AdamW(0.1), training.Adam(0.1), training.SGD(0.1, momentum=0.9, weight_decay=0.1)]
)
def test_a_variable_that_is_frozen_later_stops_with_its_momentum(optimizer, convert):
    def build(use):
        b = gs.GraphBuilder()
        loss = b.create_variable(1.0, name="w") * use(b.create_variable(1.0, name="frozen"))
        training.minimize(loss, optimizer)
        return convert(b.build_and_reset([loss]))

    free, frozen = build(ops.Identity), build(ops.StopGradient)
    with gs.Session() as session:
        session.run(free)
        before = training.read_variables(session, free)
        session.run(frozen)
        after = training.read_variables(session, frozen)
    assert before.keys() == after.keys() and before["frozen"] != 1
    for name, value in before.items():
        assert (after[name] == value) == name.startswith("frozen"), name


def run_with_a_signal(session, graph, number, at_call):
    """Raise the signal at the start of one Python call of the run. Says whether the run had that many."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1
        if calls == at_call:
            signal.raise_signal(number)

    sys.settrace(count)
    try:
        session.run(graph)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert calls < at_call, "the signal was swallowed"
    return False


def with_a_cache():
    b = gs.GraphBuilder()
    cache, length = b.create_variable(np.zeros((1, 999), np.float32), name="cache"), b.create_variable(0, name="length")
    ops.Assign(cache, ops.Scatter(cache, length, np.ones((1, 1), np.float32), axis=1))
    return b.build_and_reset([ops.Assign(length, length + 1)])


@pytest.mark.parametrize(
    ("build", "number"),
    [
        (lambda: model("a", "b"), signal.SIGINT),
        (lambda: model("a", "b", optimizer=training.SGD(0.1, momentum=0.9)), signal.SIGTERM),
        (with_a_cache, signal.SIGINT),
    ],
    ids=["AdamW", "SGD", "cache"],
)
def test_an_interrupt_at_any_point_leaves_a_whole_number_of_steps(build, number):
    graph = build()

    def state(session):
        return [array.tobytes() for array in training.read_variables(session, graph).values()]

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        interrupted, steady = stack.enter_context(gs.Session()), stack.enter_context(gs.Session())
        interrupted.run(graph)
        steady.run(graph)
        at_call = 1
        while run_with_a_signal(interrupted, graph, number, at_call):
            if state(interrupted) != state(steady):
                steady.run(graph)
                assert state(interrupted) == state(steady)
            at_call += 1
        assert at_call > 20 and signal.getsignal(number) is signal.default_int_handler


def test_an_executor_finishes_the_step_that_ctrl_c_arrives_in(world, own_name):
    executor, name = world(2), own_name("w")
    graph = model(name, optimizer=training.SGD(0.25))

    def interrupt_the_wait(frame, event, argument):
        if frame.f_code.co_name == "collect":
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(interrupt_the_wait)
    try:
        with pytest.raises(KeyboardInterrupt):
            executor.run(graph)
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, previous)
    assert training.read_variables(executor, graph)[name] == 0.5


@pytest.mark.parametrize(("grace_seconds", "signals"), [(0.05, 1), (100, 2)])
def test_a_stalled_run_can_still_be_interrupted(grace_seconds, signals):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    steps = []
    try:
        with pytest.raises(KeyboardInterrupt), DeferredSignals(grace_seconds):
            for _ in range(signals):
                signal.raise_signal(signal.SIGINT)
                steps.append("deferred")
            time.sleep(60)
            steps.append("stalled")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert steps == ["deferred"]
