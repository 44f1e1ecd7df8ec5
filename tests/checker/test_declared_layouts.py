"""What users tell the checker: `layout=` on inputs, weights and outputs, and the warnings that they silence."""

import json

import numpy as np
import pytest
from checker.test_layouts import DOWN, GAMMA, UP, X, codes, hidden, partial, per_rank, total
from support import GRAPHSDK, WORLD, run

import graphsdk as gs
from graphsdk import ops, training


def fed_mlp(finish=total, x="replicated", up=1, down=0, y=None):
    """One graph for all ranks. Its weights are fed, so without declarations nothing shows how they differ."""
    b = gs.GraphBuilder()
    own_x = b.create_input(0, name="x", shape=["batch", 8], layout=x)
    own_up, own_down = (
        b.create_input(i, name=name, shape=[8, 8], layout=layout)
        for i, name, layout in [(1, "up", up), (2, "down", down)]
    )
    b.set_graph_output(finish(ops.Relu(own_x @ own_up) @ own_down), 0, name="y", layout=y)
    return b.build_and_reset()


def test_declarations_give_the_evidence_that_is_lacking():
    assert codes(fed_mlp(ops.Tanh, x=None, up=None, down=None), 2) == []
    assert codes(fed_mlp(ops.Tanh), 2) == ["partial-nonlinear"]
    assert codes(fed_mlp(ops.Tanh, x=None, up=-1, down=None), 2) == ["partial-nonlinear"]
    assert codes(fed_mlp(ops.Identity, y="partial"), 2) == []
    assert codes(fed_mlp(y="replicated"), 2) == []
    assert codes(fed_mlp(ops.Tanh, y=0), 1) == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"finish": ops.Identity, "y": "replicated"},
            "the output 'y' is declared to be replicated .* is a partial sum",
        ),
        ({"y": 1}, "the output 'y' is declared to be split along dimension 1 .* but it is replicated"),
        ({"y": "partial"}, "declared to be a partial sum .* but it is replicated"),
        (
            {"up": 0},
            "'up' is declared to be split along dimension 0 .* but MatMul_0 needs it to be split along dimension 1",
        ),
        ({"down": 1}, "'down' is declared to be split along dimension 1 .* needs it to be split along dimension 0"),
        ({"down": "replicated"}, "'down' is declared to be replicated .* needs it to be split along dimension 0"),
    ],
)
def test_a_contradicted_declaration_is_an_error_that_stops_a_run(settings, words):
    graph = fed_mlp(**settings)
    assert [(own.severity, own.code) for own in gs.check(graph, 2)] == [("error", "layout-contradicted")]
    with pytest.raises(gs.CheckError, match=words):
        gs.simulate(graph, {"x": X[0], "up": UP[:, :8], "down": DOWN[:8]}, nproc=2)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda b, x, r: x * b.create_const(GAMMA + r, name="w", layout="replicated"), "but the ranks' values differ"),
        (lambda b, x, r: b.create_variable(UP[: 3 + r], name="w", layout=1), "but the ranks' shapes differ"),
        (lambda b, x, r: x @ b.create_const(np.split(UP, 2, 1)[r], name="w", layout=0), "needs it to be split along"),
    ],
)
def test_a_weight_can_contradict_its_declaration(function, words):
    (finding,) = gs.check(per_rank(function, replicated=True))
    assert finding.code == "layout-contradicted" and finding.message.startswith("'w' is") and words in finding.message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"layout": 2}, "layout names dimension 2, but the value has only 2"),
        ({"layout": 0, "shape": None}, "so the value needs a shape"),
        ({"layout": "split"}, "layout must be a dimension, 'replicated' or 'partial'; got 'split'"),
        ({"layout": True}, "layout must be a dimension"),
        ({"layout": {"tp": None}}, "layout must be a dimension"),
        ({"layout": {"pt": 0}}, "there is no group 'pt'"),
        ({"layout": {0: 0}}, "must be"),
        ({"layout": {"tp": 0, WORLD: 1}}, "holds for every group"),
        ({"layout": 0, "replicated": True}, "also said to be replicated"),
        ({"layout": {"tp": "partial"}, "replicated": "tp"}, "also said to be replicated"),
    ],
)
def test_a_bad_layout_is_refused_and_adds_no_node(settings, words):
    b = gs.GraphBuilder()
    b.create_group("tp", [0, 1])
    with pytest.raises(gs.GraphError, match=rf"create_input \(.*\): .*{words}"):
        b.create_input(0, **{"name": "x", "shape": [2, 2], **settings})
    assert len(b.build_and_reset([b.create_input(0, name="x")]).nodes) == 1


def test_a_table_that_repeats_for_each_part_contradicts_only_its_own_declaration():
    def scaled(layout):
        return per_rank(lambda b, x, r: x * b.create_const(GAMMA, layout=layout), layout=2)

    assert codes(scaled(None)) == []
    assert codes(scaled("replicated")) == ["layout-contradicted"]


def test_shard_refuses_a_declared_layout():
    with pytest.raises(gs.GraphError, match="has a layout=.*hints="):
        gs.shard(fed_mlp(ops.Tanh), nproc=2)


def reloaded(graph):
    return gs.load(graph.save("graph.pbtxt"))


def inlined(graph):
    b = gs.GraphBuilder()
    return b.build_and_reset(b.inline(graph, [b.create_input(0, name="x", shape=graph.inputs[0].type.shape)]))


@pytest.mark.parametrize("transform", [reloaded, inlined, lambda graph: gs.quantize(graph, "q8_0")])
@pytest.mark.parametrize(("layout", "expected"), [(1, ["split-dimension"]), (0, ["layout-contradicted"])])
def test_a_declaration_survives(transform, layout, expected):
    b = gs.GraphBuilder()
    weight = b.create_const(np.ones((32, 32), np.float32), layout=layout)
    graph = b.build_and_reset([ops.SoftmaxV2(total(b.create_input(0, name="x", shape=[2, 32])) @ weight)])
    assert codes(transform(graph), 2) == expected


def test_a_damaged_declaration_in_a_file_is_refused():
    path = fed_mlp().save("graph.pbtxt")
    text = path.read_text()
    for damaged in (f'[[\\"{WORLD}\\", 7]]', f'[[\\"{WORLD}\\", 1.5]]', "[1]"):
        path.write_text(text.replace(f'[[\\"{WORLD}\\", 1]]', damaged))
        with pytest.raises(gs.FileError, match="declared_layouts"):
            gs.load(path)


def local_norm(b, x, r, ignored="split-dimension", finish=total):
    y = hidden(x, r)
    with gs.ignore_findings(ignored):
        y = ops.RmsNorm(y, b.create_variable(GAMMA + r, name="gamma")).y
    return finish(y @ np.split(DOWN, 2)[r])


def local_norm_by_hand(b, x, r):
    y = hidden(x, r)
    with gs.ignore_findings("split-dimension"):
        mean = ops.ReduceMean(y * y, [-1], keep_dims=True)
    return total(y * ops.Rsqrt(mean + 1e-6) @ np.split(DOWN, 2)[r])


@pytest.mark.parametrize("function", [local_norm, local_norm_by_hand])
@pytest.mark.parametrize("transform", [lambda graph: graph, reloaded, inlined])
def test_a_norm_that_is_meant_to_be_local_is_clean(function, transform):
    assert codes([transform(graph) for graph in per_rank(function)]) == []


def test_and_so_is_training_it():
    def function(b, x, r):
        return training.minimize(ops.ReduceSum(local_norm(b, x, r), [0, 1, 2]), training.Adam(0.1)).gradients[0]

    assert codes(per_rank(function, replicated=True)) == []


def test_silence_covers_only_its_code_and_its_nodes():
    assert codes(per_rank(lambda b, x, r: local_norm(b, x, r, ignored="wrong-group"))) == ["split-dimension"]
    assert codes(per_rank(lambda b, x, r: local_norm(b, x, r, finish=ops.Tanh))) == ["partial-nonlinear"]


@pytest.mark.parametrize(
    ("function", "code"),
    [
        (lambda b, x, r: total(total(x)), "already-reduced"),
        (lambda b, x, r: total(x + GAMMA), "counted-n-times"),
        (lambda b, x, r: total(partial(x, r) + GAMMA), "counted-n-times"),
        (lambda b, x, r: partial(x, r), "partial-output"),
        (
            lambda b, x, r: training.minimize(total(x * b.create_variable(GAMMA, name="w")), training.SGD(1)) and x,
            "unsummed-gradient",
        ),
    ],
)
def test_any_warning_can_be_silenced_in_checks_and_in_runs(function, code, recwarn):
    assert codes(per_rank(function)) == [code]
    with gs.ignore_findings("split-summed"), gs.ignore_findings(code):
        graphs = per_rank(function)
    assert codes(graphs) == []
    gs.simulate(graphs, {"x": X})
    assert not recwarn.list


def test_a_whole_graph_is_silenced_by_inlining_it():
    graphs = per_rank(lambda b, x, r: ops.SoftmaxV2(hidden(x, r)))
    with gs.ignore_findings("split-dimension"):
        assert codes(list(map(inlined, graphs))) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "needs the code of a warning"),
        (["wait-cycle"], "is an error, which cannot be silenced"),
        (["split-dimensions"], "did you mean 'split-dimension'"),
        ([["split-dimension"]], "as an argument of its own"),
    ],
)
def test_what_cannot_be_silenced_is_refused(arguments, words):
    with pytest.raises(gs.GraphError, match=words):
        gs.ignore_findings(*arguments)


def test_strict_makes_the_command_fail_on_warnings():
    command = [*GRAPHSDK, "check", fed_mlp(ops.Tanh).save("faulty.pbtxt"), "--nproc", "2"]
    lenient, strict = run(*command), run(*command, "--strict", "--json")
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert "why: Data up" in lenient.stdout or "why: Data down" in lenient.stdout
    (finding,) = json.loads(strict.stdout)
    assert (finding["code"], len(finding["evidence"])) == ("partial-nonlinear", 2)
    assert run(*GRAPHSDK, "check", fed_mlp().save("right.pbtxt"), "--nproc", "2", "--strict").returncode == 0
