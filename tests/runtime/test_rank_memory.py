"""What a rank keeps, frees and overwrites while it trains."""

import sys
import weakref

import nanogpt
import numpy as np
import pytest
from common import megabytes
from support import ENGINES, assert_close, assert_same_bits, eventually

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.engines.compiler import Compiler
from graphsdk.runtime.engines.rank import Rank
from graphsdk.runtime.feeds import bind
from graphsdk.runtime.request import RunOptions, RunRequest
from graphsdk.runtime.transport.local import LocalWorld
from graphsdk.transforms.optimize.buffers import steps_that_own_their_moments

SHAPE = nanogpt.Shape(32, 8, 32, 2, 2)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def gpt():
    return nanogpt.training_graph(SHAPE, nanogpt.first_weights(SHAPE))


def feeds_of(batch):
    window = np.random.default_rng(batch).integers(SHAPE.vocabulary, size=(batch, SHAPE.context + 1))
    return {"window": window, "lr": 1e-3, "step": 0}


class TwoRanks:
    """Ranks in threads, whose variables and tensors a test can look at."""

    def __init__(self, graphs):
        self.graphs = graphs
        self.world = LocalWorld(2)
        backend = Backend.choose("gloo", "torch", None)
        self.ranks = [Rank(transport, Compiler(backend)) for transport in self.world.transports]

    def run(self, feeds, fetch=()):
        def task(rank, graph):
            return lambda: rank.run(RunRequest(graph, bind(graph, feeds), RunOptions(fetch=fetch))).outputs

        return self.world.run(list(map(task, self.ranks, self.graphs)))[0]

    def variable(self, name):
        graph = self.graphs[0]
        (node,) = (node for node in graph.nodes if node.name == name)
        return self.ranks[0]._variables._slots_of(graph)[node.name].value


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("zero", [1, 3])
def test_zero_trains_as_one_device_does_when_the_feeds_change_shape(zero, engine):
    graph = gpt()
    program = gs.shard(graph, dp=2, zero=zero)
    with gs.Session() as session, gs.Executor(nproc=2, engine=engine) as executor:
        for batch in (2, 2, 4, 2):
            assert_close(executor.run(program, feeds_of(batch))[0][0], session.run(graph, feeds_of(batch))[0])
        got, want = training.read_variables(executor, program), training.read_variables(session, graph)
    for name in ("0.up", "0.up/m", "0.up/v"):
        np.testing.assert_allclose(got[name], want[name], atol=np.abs(want[name]).max() * 1e-3)


def test_zero_overwrites_its_moments_unless_the_run_reads_the_old_ones():
    ranks = TwoRanks(gs.shard(gpt(), dp=2, zero=1).graphs)
    ranks.run(feeds_of(2))
    moment = ranks.variable("0.up/m")
    ranks.run(feeds_of(2))
    assert ranks.variable("0.up/m") is moment

    before = moment.numpy().copy()
    _, fetched = ranks.run(feeds_of(2), fetch=("0.up/m",))
    assert_same_bits(fetched, before)
    assert not np.array_equal(ranks.variable("0.up/m"), before)


def test_a_step_does_not_own_a_moment_that_another_node_reads():
    def step_count(outputs_of):
        b = gs.GraphBuilder()
        var, m, v = (b.create_variable(np.ones(4, np.float32), name=name) for name in ("var", "m", "v"))
        outputs = outputs_of(m)
        new_var = ops.ApplyAdam(var, m, v, 0.9, 0.99, 0.1, 0.9, 0.99, 1e-8, var * 2)
        return len(steps_that_own_their_moments(b.build_and_reset([new_var, *outputs])))

    assert step_count(lambda m: []) == 1
    assert step_count(lambda m: [m]) == 0
    assert step_count(lambda m: [ops.Reshape(m, [2, 2])]) == 0


def test_a_replaced_weight_is_freed_before_the_run_ends(monkeypatch):
    ranks = TwoRanks(gs.shard(gpt(), dp=2, zero=1).graphs)
    ranks.run(feeds_of(2))
    old_weight = weakref.ref(ranks.variable("0.up"))
    transport = ranks.world.transports[0]
    exchange, was_alive = transport.exchange, []

    def watched_exchange(*arguments):
        was_alive.append(old_weight() is not None)
        exchange(*arguments)

    monkeypatch.setattr(transport, "exchange", watched_exchange)
    ranks.run(feeds_of(2))
    assert was_alive[0] and not was_alive[-1]


def test_old_values_that_a_run_returns_or_swaps_stay_apart_from_the_variables():
    b = gs.GraphBuilder()
    first = b.create_variable(np.zeros(4, np.float32), name="first")
    second = b.create_variable(np.ones(4, np.float32), name="second")
    ops.Assign(first, second)
    ops.Assign(second, first)
    total = ops.HcomAllReduce(b.create_const(np.ones(1, np.float32)), "sum", "hccl_world_group")
    graph = b.build_and_reset([first, total])
    ranks = TwoRanks([graph, graph])
    for expected in (0, 1, 0, 1):
        old_value, _ = ranks.run({})
        assert (old_value == expected).all()
        old_value[:] = 7


@pytest.mark.slow
def test_no_variable_can_be_read_after_a_step_with_peers_has_failed():
    program = gs.shard(gpt(), dp=2, zero=1)
    with gs.Executor(nproc=2) as executor:
        executor.run(program, feeds_of(2))
        with pytest.raises(gs.RunError):
            executor.run(program, feeds_of(2) | {"window": np.full((2, SHAPE.context + 1), SHAPE.vocabulary)})
        with pytest.raises(gs.GraphSDKError, match="a run failed"):
            training.read_variables(executor, program)


def counter(size):
    b = gs.GraphBuilder()
    count = b.create_variable(np.ones(size, np.float32), name="count")
    return b.build_and_reset([ops.Assign(count, count + 1)[0]])


@on_linux
@pytest.mark.slow
def test_a_rank_keeps_no_first_values():
    size_in_megabytes = 100
    graphs = [counter(size_in_megabytes * 250_000) for _ in range(2)]
    with gs.Executor(nproc=1) as executor:
        (pid,) = executor.pids
        idle = megabytes("RssAnon", pid)
        assert [executor.run(graph)[0][0] for graph in graphs * 2] == [2, 3, 4, 5]
        assert megabytes("RssAnon", pid) - idle < 1.5 * size_in_megabytes


@on_linux
@pytest.mark.slow
def test_an_idle_rank_gives_back_the_buffers_of_its_collectives():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[25_000_000])
    graph = b.build_and_reset([ops.HcomAllReduce(x, "sum", "hccl_world_group")[0]])
    feeds = {"x": np.ones(25_000_000, np.float32)}
    with gs.Executor(nproc=2) as executor:
        pid = executor.pids[0]
        idle = megabytes("RssAnon", pid)
        for _ in range(2):
            assert executor.run(graph, feeds)[0][0] == 2
            assert eventually(lambda: megabytes("RssAnon", pid) - idle < feeds["x"].nbytes / 2e6, seconds=20)
