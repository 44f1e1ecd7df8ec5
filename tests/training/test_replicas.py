"""Variables that several ranks hold: tied across pipeline stages, declared replicated, or forgotten."""

import warnings

import numpy as np
import pytest
import torch
from support import WORLD, assert_close, by_hand, write_script

import graphsdk as gs
from graphsdk import DataType, ops, training

rng = np.random.default_rng(0)
TABLE, MIDDLE = rng.standard_normal((7, 4)), rng.standard_normal((4, 4))
TOKENS, LABELS = np.array([[0, 3, 6], [2, 2, 5]]), np.array([[3, 6, 1], [4, 0, 0]])  # a row for each replica


def in_torch(replicas=1):
    """The gradients of the table and the middle weight, and their joint norm."""
    table, middle = (torch.tensor(array, requires_grad=True) for array in (TABLE, MIDDLE))
    logits = torch.tanh(table[TOKENS[:replicas].ravel()] @ middle) @ table.T
    torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS[:replicas].ravel()), reduction="sum").backward()
    return table.grad.numpy(), middle.grad.numpy(), float(torch.cat([table.grad, middle.grad]).norm())


def stage(rank, stages, replicas=1, tied="ends", name="table", **options):
    """The first stage embeds, the one before the last has the middle weight, and the last has the loss."""
    b, (replica, place) = gs.GraphBuilder(), divmod(rank, stages)
    b.create_group("ends", [[stages * at, stages * at + stages - 1] for at in range(replicas)])
    b.create_group("dp", [list(range(at, stages * replicas, stages)) for at in range(stages)])
    weights = [b.create_variable(TABLE, name=name, replicated=tied)] if place in (0, stages - 1) else []
    if place == 0:
        h = ops.GatherV2(weights[0], TOKENS[replica], 0)
    else:
        h = ops.HcomReceive(b, WORLD, 0, rank - 1, [3, 4], DataType.DT_DOUBLE)
    if place == stages - 2:
        weights.append(b.create_variable(MIDDLE, name=f"{name} middle", replicated="dp" if replicas > 1 else False))
        h = ops.Tanh(h @ weights[-1])
    if place < stages - 1:
        end = ops.HcomSend(h, WORLD, 0, rank + 1)
    else:
        logits = h @ ops.Transpose(weights[0], [1, 0])
        end = ops.ReduceSum(ops.SparseSoftmaxCrossEntropyWithLogits(logits, LABELS[replica]).loss, [0])
        end = ops.HcomAllReduce(end, "sum", "dp") if replicas > 1 and not options else end
    step = training.minimize(end, training.SGD(0.5), weights, clip_norm=1e9, name=name, **options)
    return b.build_and_reset([step.gradients[0], step.grad_norm])


@pytest.mark.parametrize(
    ("stages", "replicas", "tied", "options"),
    [
        (2, 1, True, {}),
        (2, 1, "ends", {}),
        (3, 1, "ends", {}),
        (2, 2, ["dp", "ends"], {}),
        (2, 2, ["dp", "ends"], {"sum_over": "dp"}),
    ],
)
def test_a_tied_weight_gets_the_sum_of_the_stages_gradients(world, own_name, stages, replicas, tied, options):
    name, size = own_name("table"), stages * replicas
    graphs = [stage(rank, stages, replicas, tied, name, **options) for rank in range(size)]
    graphs = [gs.load(graph.save(f"{rank}.pbtxt")) for rank, graph in enumerate(graphs)]
    assert gs.check(graphs) == []
    d_table, d_middle, norm = in_torch(replicas)
    for rank, (gradient, own_norm) in enumerate(world(size).run(graphs)):
        assert_close(gradient, d_table if rank % stages in (0, stages - 1) else d_middle, 100)
        assert_close(own_norm, norm, 100)
    weights = training.read_variables(world(size), graphs)
    assert_close(weights[name], TABLE - 0.5 * d_table, 100)
    assert_close(weights[f"{name} middle"], MIDDLE - 0.5 * d_middle, 100)


def test_a_tie_that_the_declarations_do_not_reach_is_refused():
    (finding,) = gs.check([stage(rank, 3, tied=True) for rank in range(3)])
    assert finding.code == "tied-mismatch" and "rank 1: has none" in str(finding)
    (finding,) = gs.check([stage(rank, 2, replicas=2, tied=True) for rank in range(4)])
    assert finding.code == "tied-mismatch" and "replicated=['dp', 'ends']" in finding.remedy


def test_a_tie_that_is_not_declared_is_warned_of_and_compare_names_the_remedy():
    graphs = [stage(rank, 2, tied=False) for rank in range(2)]
    assert [(finding.code, finding.ranks) for finding in gs.check(graphs)] == [("unsummed-gradient", [0, 1])]
    b = gs.GraphBuilder()
    report = gs.compare(b.build_and_reset([b.create_const(in_torch()[0]), b.create_const(0.0)]), graphs, {})
    assert "only a partial sum" in str(report) and "replicated=True" in str(report)


def copies_of_the_last_stage(rank):
    b = gs.GraphBuilder()
    tp = b.create_group("tp", [[0, 1], [2, 3]])
    shared, own = b.create_variable(2.0, name=f"shared {rank // 2}", replicated=tp), b.create_const(3.0)
    x = b.create_input(0, name="x", shape=[])
    if rank < 2:
        end = ops.HcomSend(ops.HcomAllReduce(x * shared * own, "sum", tp), WORLD, 0, rank + 2)
    else:
        end = ops.HcomReceive(b, WORLD, 0, rank - 2, [], DataType.DT_FLOAT) * shared * own * x
    return b.build_and_reset(gs.grad(end, [shared, own]))


def test_copies_of_the_last_stage_count_their_loss_once_and_must_agree_on_it():
    graphs = list(map(copies_of_the_last_stage, range(4)))
    # The loss is (1 + 4) * 2 * 3 in the first stage, times 2 * 3 in the second.
    assert gs.simulate(graphs, [{"x": x} for x in (1, 4, 1, 1)]) == [[90, 12], [90, 48], [90, 60], [90, 60]]
    in_integers = gs.simulate(gs.fixed_point(graphs, 16), [{"x": x} for x in (1, 4, 1, 1)])
    assert in_integers == [[90, 12], [90, 48], [90, 60], [90, 60]]
    with pytest.raises(gs.RunError, match="theirs differ: 180, 360"):
        gs.simulate(graphs, [{"x": x} for x in (1, 4, 1, 2)])


def trained(first, use=lambda x, w: x * w, name="w", **options):
    b = gs.GraphBuilder()
    x, w = b.create_input(0, name="x", shape=[2]), b.create_variable(first, name=name, **options)
    loss = ops.HcomAllReduce(use(x, w), "sum", WORLD)
    training.minimize(loss, training.SGD(0.1))
    return b.build_and_reset([loss])


FEEDS = [{"x": [1, 2]}, {"x": [3, 5]}]


@pytest.mark.parametrize(
    ("graphs", "is_warned"),
    [
        (lambda: [trained([1.0, 2.0])] * 2, True),
        (lambda: [trained(1.0)] * 2, True),
        (lambda: [trained([1.0, 1.0], lambda x, w: ops.RmsNorm(x, w).y)] * 2, True),
        (lambda: [trained([0.0, 0.0], lambda x, w: x + w)] * 2, False),
        (lambda: [trained([1.0, 2.0]), trained([3.0, 4.0])], False),
        (lambda: [trained([1.0, 2.0]), trained([1.0, 2.0], name="v")], False),
        (lambda: [trained([1.0, 2.0], replicated=True)] * 2, False),
    ],
    ids=["equal", "scalar", "norm", "parts of a bias", "parts", "other names", "declared"],
)
def test_a_trained_variable_that_looks_replicated_is_warned_of(graphs, is_warned):
    assert [finding.code for finding in gs.check(graphs())] == ["unsummed-gradient"] * is_warned


def test_a_variable_that_grad_knows_to_be_replicated_raises_no_alarm():
    b = gs.GraphBuilder()
    y = ops.HcomAllReduce(b.create_input(0, name="x", shape=[2]), "sum", WORLD)
    training.minimize(y * b.create_variable([1.0, 2.0], name="w"), training.SGD(0.1))
    assert gs.check(b.build_and_reset([y]), nproc=2) == []


def test_replicas_that_differ_fail_their_first_use():
    graphs = [trained([1.0, 2.0 + rank], replicated=True) for rank in range(2)]
    with pytest.raises(gs.CheckError, match=r"replicas-differ.*'w' is declared replicated"):
        gs.simulate(graphs, FEEDS)


def test_replicas_may_be_made_equal_first_and_are_compared_at_a_save(world, own_name):
    name = own_name("w")
    graphs = [trained([1.0, 2.0 + rank], name=name, replicated=True) for rank in range(2)]

    def assigning(function):
        b = gs.GraphBuilder()
        w = b.create_variable([0.0, 0.0], name=name, replicated=True)
        return b.build_and_reset([ops.Assign(w, function(b, w))])

    with pytest.raises(gs.ConfigError, match="different values of .* declared replicated.*check_replicas=False"):
        training.save_checkpoint(world(2), graphs, "c.safetensors")
    assert training.read_variables(world(2), graphs, check_replicas=False)[name].tolist() == [1, 2]
    world(2).run(assigning(lambda b, w: ops.HcomBroadcast([w], 1, 1, WORLD)[0]))
    assert world(2).run(graphs, FEEDS)[0][0].tolist() == [4, 21]
    assert_close(training.read_variables(world(2), graphs)[name], [0.6, 2.3])


def test_feeds_that_break_the_promise_are_warned_of():
    b = gs.GraphBuilder()
    graph = b.build_and_reset([b.create_input(0, name="x", shape=[2], replicated=True) * 2])
    with pytest.warns(gs.CheckWarning, match="feeds-differ.*'x'"):
        gs.simulate(graph, FEEDS)
    with warnings.catch_warnings(action="error"):
        gs.simulate(graph, [{"x": [1, 2]}, {"x": [1, 2]}])


@pytest.mark.slow
def test_sessions_that_know_only_their_own_graph_warn_and_refuse():
    script = write_script("""
        def graph(name, first, **options):
            b = gs.GraphBuilder()
            loss = ops.HcomAllReduce(b.create_variable(first, name=name, **options) * (RANK + 1), "sum", WORLD)
            gs.training.minimize(loss, gs.training.SGD(0.1))
            return b.build_and_reset([loss])

        with gs.Session(timeout=30) as session:
            session.run(graph("forgotten", [1.0, 2.0]))
            session.run(graph("equal", 1.0, replicated=True))
            session.run(graph("unequal", float(RANK), replicated=True))
    """)
    for result in by_hand(script, range(2)):
        assert "CheckWarning: warning [unsummed-gradient]: 'forgotten'" in result.stderr
        assert "error [replicas-differ]: 'unequal'" in result.stderr and "'equal'" not in result.stderr
