"""`gs.fixed_point` on whole graphs: operators, reports, training, and the same bits on any number of ranks."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from op_cases import CASES
from support import DATA, WORLD, assert_same_bits, feed_of, graph_of, is_float, widened

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.builder import draft_of
from graphsdk.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# docs/fixed-point.md promises these, so they may not come to be refused.
CONVERTED = """
    Add Sub Mul Neg Abs Relu Maximum Minimum Sigmoid Tanh Rsqrt Log Softplus Mish Identity StopGradient ZerosLike Cast
    Equal NotEqual Less LessEqual Greater GreaterEqual Select SelectV2 MaskedFill Shape Fill BroadcastTo Reshape
    Squeeze Unsqueeze Transpose ConcatV2 Split SplitV Slice StridedSlice GatherV2 GatherElements ScatterElements
    Scatter UnsortedSegmentSum ReduceSum ReduceMean ReduceMax ReduceMin ArgMax ArgMaxV2 TopKV2 MatMul MatMulV2
    BatchMatMul BatchMatMulV2 MseLoss Floor Ceil FloorDiv FloorMod Mod Sign ClipByValue IsNan IsInf LeakyRelu
    ArgMin Sort NonZero GatherNd ScatterNdUpdate OneHot Tile Tril Triu MoeInitRouting
"""
REFUSED_SETTINGS = ("Resize linearly", "ScatterElements mul", "Log to a base")
REFUSED_GRADIENTS = ("Resize", "Log", "Softplus", "Mish")  # Those of Resize and Log divide by a float.


def assert_only_integers(graph):
    for node in graph.walk():
        has_floats = any(value.type.dtype.numpy.kind in "fV" for value in (*node.operands, *node.outputs))
        assert not has_floats or node.op.name in ("Data", "ToFixed", "FromFixed"), node


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_operator_follows_floats_or_is_refused_by_name(case):
    arrays = case.arrays(0, case.dtypes[0])
    graph, feeds = graph_of(case.function, arrays), feed_of(arrays)
    try:
        gs.fixed_point(graph)
    except gs.GraphError as error:
        assert re.match(rf"fixed_point: {graph.outputs[0].node.name} \(.*no fixed-point form", str(error))
        assert case.name in REFUSED_SETTINGS or graph.outputs[0].node.op.name not in CONVERTED.split()
        assert case.name != "Div by another dtype"
        return
    assert case.name not in REFUSED_SETTINGS
    expected = case.reference(*map(widened, arrays))
    shapes = [lambda i, a: a.shape, lambda i, a: None, lambda i, a: [f"n{size}" for size in a.shape]]
    for shape_of, engine in zip(shapes, ("onnxruntime", "torch", "torch"), strict=True):
        fixed = gs.load(gs.fixed_point(graph_of(case.function, arrays, shape_of), 20).save("g.pbtxt"))
        assert_only_integers(fixed)
        results = gs.simulate(fixed, feeds, engine=engine)[0]
        for got, want in zip(results, expected if isinstance(expected, tuple | list) else [expected], strict=True):
            assert got.shape == np.shape(want)
            np.testing.assert_allclose(got, want, atol=1e-4)
    if any(array.dtype.kind == "f" for array in arrays) and graph.outputs[0].type.dtype.numpy.kind == "f":

        def backward(*xs):
            y = y[0] if isinstance(y := case.function(*xs), tuple | list) else y
            return gs.grad(ops.Tanh(y * 0.1), list(filter(is_float, xs)))

        graph = graph_of(backward, arrays, lambda i, a: [-1] * a.ndim)
        if case.name in REFUSED_GRADIENTS:
            with pytest.raises(gs.GraphError, match="Div has no fixed-point form, except by whole numbers"):
                gs.fixed_point(graph)
            return
        for got, want in zip(
            gs.simulate(gs.fixed_point(graph, 20), feeds)[0], gs.simulate(graph, feeds)[0], strict=True
        ):
            np.testing.assert_allclose(got, want, atol=2e-3 if "half" in case.name else 2e-4)


def test_branches_and_integers_beside_floats():
    b = gs.GraphBuilder()
    squared = b.build_and_reset([(y := b.create_input(0)) * y * 0.5])
    negated = b.build_and_reset([-b.create_input(0)])
    x, n = b.create_input(0, name="x", shape=[]), b.create_input(1, name="n", data_type=DataType.DT_INT32, shape=[])
    graph = gs.fixed_point(b.build_and_reset([*ops.If(x - 3, [x], 1, squared, negated), x * n + (x > n), n * 1000]))
    assert_only_integers(graph)
    assert [list(map(float, gs.simulate(graph, {"x": x, "n": 2})[0])) for x in (1.5, 3)] == [
        [1.125, 3, 2000],
        [-3, 7, 2000],
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph: gs.fixed_point(graph, 23), "frac_bits must be even, from 2 to 30"),
        (lambda graph: gs.fixed_point(graph, 24.0), "frac_bits must be even"),
        (lambda graph: gs.fixed_point(graph, rounding="up"), "'stochastic' or 'nearest'"),
        (lambda graph: gs.fixed_point("graph"), "expected a Graph"),
        (
            lambda graph: gs.fixed_point(graph, 26),
            r"w \(.*\): it holds 100, and frac_bits=26 reaches 32; use frac_bits=24",
        ),
        (lambda graph: gs.fixed_point(gs.fixed_point(graph)), "in fixed point already"),
        (lambda graph: gs.simulate(gs.fixed_point(graph), {"x0": np.nan}), "x0/ToFixed.*fixed point has no NaN"),
        (lambda graph: gs.simulate(graph, {"x0": 1}, overflows=[]), "takes a graphsdk.OverflowReport"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        call(graph_of(lambda x: x + draft_of(x).variable(100.0, name="w"), [np.float32(0)]))


def overflowing():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[3])
    folded = b.create_const(20.0) * b.create_const(30.0)
    return b.build_and_reset([(x * 10).named("scaled"), folded.named("folded"), b.create_const(-1e3, name="big")])


def test_the_report_names_node_rank_line_count_magnitude_and_the_bits_that_fit(world):
    report, feeds = gs.OverflowReport(), [{"x": [1, 2, 3]}, {"x": [13, -100, 200]}]
    for _ in range(2):
        results = world(2).run(gs.fixed_point(overflowing()), feeds, overflows=report)
    assert results[1][0].tolist() == [(2**31 - 1) / 2**24 * sign for sign in (1, -1, 1)]
    found = {(o.node, o.rank): (o.count, round(o.magnitude), o.frac_bits) for o in report}
    assert found == {
        ("x/ToFixed_0", 1): (2, 200, 22),
        ("scaled", 1): (6, 1280, 20),
        **{(name, rank): (2, size, 20) for name, size in (("folded", 600), ("big", 1000)) for rank in range(2)},
    }
    line = overflowing().values_by_name["scaled"].node.source
    assert ["scaled", "1", "6", "1280", "20", str(line)] in [row.split(maxsplit=5) for row in str(report).splitlines()]
    gs.simulate(gs.fixed_point(overflowing(), 20), feeds, overflows=(clean := gs.OverflowReport()))
    assert (len(clean), str(clean)) == (0, "no overflow")


def test_with_no_report_an_overflow_warns_once(capsys):
    graph = gs.fixed_point(overflowing())
    with gs.Session() as session, warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            session.run(graph, {"x": [1, 2, 3]})
    assert [(w.category, w.filename, "folded" in str(w.message)) for w in caught] == [
        (gs.OverflowWarning, __file__, True)
    ]
    np.savez("in.npz", x=[1.0, 2, 3])
    with warnings.catch_warnings(action="default"):
        assert main(["run", str(graph.save("g.pbtxt")), "--nproc", "1", "--input", "in.npz", "--out", "out"]) == 0
    assert "frac_bits that fit" in capsys.readouterr().err


rng = np.random.default_rng(0)
SHAPES = {"table": (21, 8), "gain": (8,), "up": (8, 26), "down": (13, 8), "bias": (8,), "thin": (8, 2), "back": (2, 8)}
WEIGHTS = {name: np.float32(rng.standard_normal(shape) * 0.4) for name, shape in SHAPES.items()}
BATCHES = [{"tokens": rng.integers(21, size=(12, 3)), "target": rng.standard_normal((12, 3, 8))} for _ in range(5)]


def network(optimizer=None, name=str):
    """With an embedding, a norm, a fused projection, a bias, and a layer that has fewer columns than ranks."""
    b = gs.GraphBuilder("network")
    tokens = b.create_input(0, name="tokens", data_type=DataType.DT_INT64, shape=["batch", 3])
    w = {key: b.create_variable(array, name=name(key)) for key, array in WEIGHTS.items()}
    x = ops.GatherV2(w["table"], tokens, 0)
    x = x * ops.Rsqrt(ops.ReduceMean(x * x, [-1], keep_dims=True) + 0.01) * w["gain"]
    gate, value = ops.Split(-1, x @ w["up"], 2, num_split=2)
    y = (
        ops.BatchMatMulV2(ops.Sigmoid(gate) * ops.Tanh(value), w["down"], w["bias"])
        + ops.Relu(x @ w["thin"]) @ w["back"]
    )
    loss = ops.MseLoss(y, b.create_input(1, name="target", shape=["batch", 3, 8]))
    if optimizer:
        training.minimize(loss, optimizer, clip_value=0.5, name=name("optimizer"))
    return b.build_and_reset([loss, y])


def trained(runner, program, steps, name=str):
    last = [runner.run(program, BATCHES[step % 5]) for step in range(steps)][-1]
    variables = training.read_variables(runner, program)
    return [*(last[-1] if isinstance(runner, gs.Executor) else last), *(variables[name(key)] for key in WEIGHTS)]


@pytest.mark.parametrize(
    "optimizer", [training.SGD(0.1, momentum=0.5), training.Adam(0.01), training.AdamW(0.01, weight_decay=0.5)]
)
def test_training_follows_floats(optimizer):
    with gs.Session() as session:
        in_floats = trained(session, network(optimizer), 30)
        in_fixed = trained(session, gs.fixed_point(network(optimizer)), 30)
    assert in_floats[0] < 0.9 * gs.simulate(network(), BATCHES[4])[0][0]
    assert in_fixed[0] == pytest.approx(in_floats[0], rel=0.02)


@pytest.mark.parametrize("options", [{}, {"use_nesterov": True}, {"maximize": True}, {"maximize": False}])
def test_an_adam_step_is_that_of_floats(options):
    var, m, v, grad = rng.uniform([[-1], [-1], [0.1], [-1]], 1, (4, 50))

    def step(grad):
        state = [draft_of(grad).variable(x) for x in (var, m, v)]
        if "maximize" in options:
            return ops.ApplyAdamW(*state, 0.5, 0.9, 0.1, 0.3, 0.8, 0.99, 0.2, grad, **options)
        return ops.ApplyAdam(*state, 0.5, 0.9, 0.1, 0.8, 0.99, 0.2, grad, **options)

    graph = graph_of(step, [grad])
    np.testing.assert_allclose(*(gs.simulate(g, {"x0": grad}) for g in (gs.fixed_point(graph), graph)), atol=5e-7)


@pytest.fixture(scope="module")
def on_one_device():
    with gs.Session() as session:
        return trained(session, gs.fixed_point(network(training.AdamW(0.01))), 50)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(("transport", "how"), [("gloo", "by itself"), ("shm", "weights"), ("shm", "batch")])
@pytest.mark.slow
def test_the_same_bits_on_any_number_of_ranks(world, own_name, on_one_device, size, transport, how):
    hints = {
        "by itself": None,
        "batch": {"tokens": 0},
        "weights": {own_name("table"): 0, own_name("down"): 0, own_name("back"): 0},
    }[how]
    program = gs.shard(network(training.AdamW(0.01), own_name), size, hints=hints)
    inference, learning = map(gs.fixed_point, (gs.shard(network(None, own_name), hints=hints, like=program), program))
    assert gs.check(learning) == []
    assert size == 1 or {"WideMatMul", "HcomAllReduce"} <= {node.op.name for node in learning.graphs[0].nodes}
    for results in world(size, transport).run(inference, BATCHES[0]):
        assert_same_bits(results, gs.simulate(gs.fixed_point(network()), BATCHES[0])[0])
    assert_same_bits(trained(world(size, transport), learning, 50, own_name), on_one_device)


def random_sums(seed):
    """Products, sums, means and slices in any order, each step with a name for hints to take hold of."""
    rng, b = np.random.default_rng(seed), gs.GraphBuilder()

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def weight(*shape):
        return b.create_const(np.float32(rng.uniform(-0.5, 0.5, shape)))

    steps = [
        lambda x: x * pick(*values),
        lambda x: (x * weight(12)) ** 2,
        lambda x: ops.BatchMatMulV2(x, weight(12, 12), weight(12)),
        lambda x: ops.Transpose(x, [1, 0]),
        lambda x: ops.Tanh(x) + pick(ops.ReduceSum, ops.ReduceMean)(x, pick([0], [1], [0, 1]), keep_dims=True) * 0.1,
        lambda x: (
            sum(
                ops.ReduceSum(p, [1], keep_dims=True)
                for p in ops.Split(1, x @ weight(12, 8) * weight(8), 2, num_split=2)
            )
            * x
        ),
    ]
    values = [b.create_input(0, name="v0", shape=[12, 12])]
    for at in range(1, 6):
        values.append(pick(*steps)(values[-1]).named(f"v{at}"))
    graph = b.build_and_reset([values[-1], *gs.grad(ops.MseLoss(values[-1], values[0]), values[:1])])
    axes = pick({"a": 2}, {"a": 3}, {"a": 4}, {"a": 2, "b": 2})
    hints = {f"v{at}": {pick(*axes): pick(0, 1, "replicated")} for at in rng.choice(6, 3)}
    return graph, axes, hints, {"v0": rng.uniform(-1, 1, (12, 12))}


@pytest.mark.parametrize("first", range(0, 150, 30))
@pytest.mark.slow
def test_the_same_bits_whatever_the_hints(first):
    checked = 0
    for graph, mesh, hints, feeds in map(random_sums, range(first, first + 30)):
        try:
            program = gs.shard(graph, mesh=mesh, hints=hints)
        except gs.GraphError as error:
            assert "hint" in str(error)
            continue
        report, checked = gs.OverflowReport(), checked + 1
        for results in gs.simulate(gs.fixed_point(program), feeds, overflows=report):
            assert_same_bits(results, gs.simulate(gs.fixed_point(graph), feeds, overflows=report)[0])
    assert checked > 20


def test_a_saved_program_converts_and_a_converted_one_saves():
    program = gs.shard(network(), nproc=3, hints={"tokens": 0})
    converted = gs.fixed_point([gs.load(path) for path in program.save("floats")])
    paths = gs.Program(converted).save("fixed")
    onnx.checker.check_model(onnx.load(paths[0]))
    assert_same_bits(
        gs.simulate(list(map(gs.load, paths)), BATCHES[0])[2], gs.simulate(gs.fixed_point(network()), BATCHES[0])[0]
    )


def test_collectives_by_hand_with_gradients():
    def function(x, w):
        y = ops.HcomAllGather(ops.HcomReduceScatter(x * w, "sum", WORLD, 2), 2, WORLD)
        largest = ops.HcomAllReduce(ops.StopGradient(x), "max", WORLD)
        return [y, *gs.grad(ops.MseLoss(y * 0.5, largest), [x, w])]

    feeds = [feed_of(arrays) for arrays in rng.standard_normal((2, 2, 4, 3))]
    graph = graph_of(function, list(feeds[0].values()))
    np.testing.assert_allclose(gs.simulate(gs.fixed_point(graph), feeds), gs.simulate(graph, feeds), atol=1e-6)


def test_checkpoints_hold_fixed_values_exactly_and_pass_between_formats():
    graph = network(training.Adam(0.01))
    fixed = gs.fixed_point(graph)
    with gs.Session() as session:
        in_floats = trained(session, graph, 3)[2:]
        training.load_checkpoint(session, fixed, training.save_checkpoint(session, graph, "floats.safetensors"))
        assert (
            training.read_variables(session, fixed)["table"] == np.rint(widened(in_floats[0]) * 2**24) / 2**24
        ).all()
        training.save_checkpoint(session, fixed, "fixed.safetensors")
        unbroken = trained(session, fixed, 3)
    with gs.Session() as session:
        training.load_checkpoint(session, fixed, "fixed.safetensors")
        assert_same_bits(trained(session, fixed, 3), unbroken)


def test_a_released_graph_keeps_its_bits():
    with gs.Session() as session:
        graph = gs.load(DATA / "fixed_1" / "graph.pbtxt")
        outputs = [[x.tolist() for x in session.run(graph, {"x": [[0.5, -1.25]]})] for _ in range(2)]
    assert outputs == json.loads(Path(DATA / "fixed_1" / "expected.json").read_text())
