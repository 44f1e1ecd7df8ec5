"""Block formats in graphs, against numpy on what the gguf package dequantizes."""

import gguf
import numpy as np
import onnx
import pytest
from support import DATA, ENGINES, assert_close, assert_same_bits, in_stock_onnxruntime

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.cli import main

TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
each_type = pytest.mark.parametrize("kind", TYPES)
each_engine = pytest.mark.parametrize("engine", ENGINES)

rng = np.random.default_rng(0)
TABLE, UP, DOWN, BIAS = (
    rng.standard_normal(shape, np.float32) + 0.5 for shape in [(50, 64), (64, 160), (160, 64), 160]
)
TOKENS = {"tokens": np.array([[3, 49, 0], [7, 7, 1]])}


def rounded(array, kind):
    if kind == "f16":
        return array.astype(np.float16).astype(float)
    code = gguf.GGMLQuantizationType[kind.upper()]
    return gguf.dequantize(gguf.quantize(np.ascontiguousarray(array), code), code).astype(float)


def packed(b, array, kind, **options):
    return b.create_const(array, data_type=DataType[f"DT_{kind.upper()}"], **options)


def tied_mlp():
    b = gs.GraphBuilder("tied")
    tokens = b.create_input(0, name="tokens", data_type=DataType.DT_INT64, shape=["batch", 3])
    table, up, down = (b.create_const(w, name=name) for name, w in (("table", TABLE), ("up", UP), ("down", DOWN)))
    hidden = ops.Relu(ops.GatherV2(table, tokens, 0) @ up + BIAS)
    return b.build_and_reset([hidden @ down @ ops.Transpose(table, [1, 0])])


def assert_is_tied_mlp(got, kind, engine="torch"):
    """All engines but torch round the activations to int8, which costs about 0.5%."""
    table, up, down = rounded(TABLE, kind), rounded(UP.T, kind).T, rounded(DOWN.T, kind).T
    want = np.maximum(table[TOKENS["tokens"]] @ up + BIAS, 0) @ down @ table.T
    assert np.linalg.norm(got - want) / np.linalg.norm(want) < (1e-6 if engine == "torch" else 1e-2)


@pytest.mark.parametrize("kind", [*TYPES, "f16"])
@each_engine
@pytest.mark.parametrize("size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_quantized_graph_runs_whole_and_in_parts(world, kind, engine, size):
    program = gs.shard(gs.quantize(tied_mlp(), kind.upper()), nproc=size)
    for (got,) in world(size, engine=engine).run(program, TOKENS):
        assert_is_tied_mlp(got, kind, engine)
    if kind != "f16":
        widths = [graph.values_by_name["down"].type.shape[1] for graph in program.graphs]
        assert widths == {1: [160], 2: [96, 64], 3: [64, 64, 32]}[size]  # five blocks


@each_type
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_matmul_n_bits_holds_the_weights_exactly(kind, rows):
    """These activations survive their rounding to int8, so that what is left is the weights' error."""
    x = rng.integers(-127, 128, (rows, 64)).astype(np.float32)
    x[:, ::32] = 127
    b = gs.GraphBuilder()
    y = ops.MatMul(b.create_input(0, name="x", shape=["rows", 64]), packed(b, TABLE, kind), transpose_x2=True)
    graph, profile = b.build_and_reset([y + 1]), gs.Profile()
    (got,) = gs.simulate(graph, {"x": x}, engine="onnxruntime", profile=profile)[0]
    np.testing.assert_allclose(got, x @ rounded(TABLE, kind).T + 1, atol=0.02)  # One code off would be about 1.
    assert "and 1 more" in str(profile)  # one session, and no torch kernel


@each_type
@each_engine
def test_other_uses_of_a_packed_constant(kind, engine):
    b = gs.GraphBuilder()
    x, table = b.create_input(0, name="x", shape=[2, 50]), packed(b, TABLE, kind)
    half = ops.Cast(x, dst_type=DataType.DT_FLOAT16) @ table
    graph = b.build_and_reset([x @ table, half, ops.Cast(table, dst_type=DataType.DT_DOUBLE), *gs.grad(x @ table, [x])])
    feeds, table = {"x": np.float32(rng.integers(-3, 3, (2, 50)))}, rounded(TABLE, kind)
    expected = [feeds["x"] @ table] * 2 + [table, np.ones((2, 64)) @ table.T]
    for results in (gs.simulate(graph, feeds, engine=engine)[0], in_stock_onnxruntime(graph, feeds)):
        for got, want in zip(results, expected, strict=True):
            assert_close(got, want)


@each_type
def test_they_stay_packed_in_files_and_through_compilation(kind, monkeypatch, capsys):
    graph = gs.quantize(tied_mlp(), kind)
    onnx.checker.check_model(onnx.load(path := graph.save("g.pbtxt")))
    monkeypatch.setenv("DUMP_GE_GRAPH", "1")
    monkeypatch.setenv("DUMP_GRAPH_LEVEL", "3")
    assert_same_bits(gs.simulate(gs.load(path), TOKENS)[0], gs.simulate(graph, TOKENS)[0])
    for file in (path, *path.parent.glob("ge_onnx*")):
        matrices = [
            node.attrs["value"] for node in gs.load(file).nodes if node.op.name == "Const" and len(node.type.shape) == 2
        ]
        block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.upper()]][1]
        assert sum(weight.read().nbytes for weight in matrices) == (TABLE.size + 2 * UP.size) // 32 * block_bytes
    assert (main(["info", str(path)]), "format 2" in capsys.readouterr().out) == (0, True)


def test_a_file_of_format_2_still_opens_whole():
    assert_is_tied_mlp(gs.simulate(gs.load(DATA / "format_2" / "graph.pbtxt"), TOKENS)[0][0], "q5_1")


def test_large_weights_go_beside_the_file_and_each_rank_reads_its_part(world):
    b, weight = gs.GraphBuilder(), rng.standard_normal((64, 4096), np.float32)
    y = ops.MatMul(b.create_input(0, name="x", shape=[1, 4096]), packed(b, weight, "q8_0", name="w"), transpose_x2=True)
    program = gs.shard(gs.load(b.build_and_reset([y]).save("g.pbtxt")), nproc=3, hints={"w": 1})
    assert_close(world(3).run(program, {"x": np.ones((1, 4096))})[0][0], rounded(weight, "q8_0").sum(1)[None], 10)


@pytest.mark.parametrize("size", [2, 3])
def test_a_fused_projection_is_never_cut_through_a_block(size):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2, 64])
    first, second = ops.SplitV(x @ packed(b, UP, "q4_0"), [48, 112], 1, 2, num_split=2)
    graph, feeds = b.build_and_reset([first, second * 2]), {"x": TABLE[:2]}
    for got, want in zip(gs.simulate(gs.shard(graph, nproc=size), feeds)[1], gs.simulate(graph, feeds)[0], strict=True):
        assert_close(got, want)


def test_what_is_no_weight_or_does_not_fit_stays_as_it_is():
    b, inner = gs.GraphBuilder(), gs.GraphBuilder()
    branch = inner.build_and_reset([inner.create_input(0, shape=[64, 64]) @ UP])
    x, shared = b.create_input(0, shape=[64, 64]), b.create_const(UP[:, :64])
    outputs = [x[:, :50] @ TABLE, x @ shared + shared, UP.T @ x, *ops.If(1, [x], 1, branch, branch)]
    program = gs.quantize(gs.shard(b.build_and_reset(outputs), nproc=1), DataType.DT_Q4_0)
    assert [node.type.shape for node in program.graphs[0].walk() if node.type.dtype is DataType.DT_Q4_0] == [
        (160, 64)
    ] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: packed(b, TABLE, "q4_0", name="w") + 1, "it cannot read q4_0 there; Cast w to a float type first"),
        (lambda b: packed(b, TABLE, "q4_0") @ UP, "cannot read q4_0"),
        (lambda b: ops.GatherV2(packed(b, TABLE, "q4_0"), [0], 1), "only a matrix's rows"),
        (lambda b: b.build_and_reset([packed(b, TABLE, "q4_0")]), "an output cannot be q4_0"),
        (lambda b: packed(b, TABLE.T, "q8_0"), r"a multiple of 32; the shape is \[64, 50\]"),
        (lambda b: packed(b, TABLE * np.nan, "q8_0"), "it holds NaN"),
        (lambda b: packed(b, TABLE * 1e7, "q4_1"), "too large for q4_1"),
        (lambda b: b.create_input(0, data_type=DataType.DT_Q4_0), "for create_const only"),
        (lambda b: b.create_variable(TABLE, data_type=DataType.DT_Q4_0), "for create_const only"),
        (lambda b: ops.Cast(b.create_const(TABLE), dst_type=DataType.DT_Q4_0), "for create_const only"),
        (lambda b: gs.quantize(tied_mlp(), "q4_k"), "use one of q4_0, q4_1, q5_0, q5_1, q8_0, f16, f32"),
        (lambda b: gs.simulate(gs.quantize(tied_mlp(), "q4_0"), TOKENS, fetch=["up"]), "cannot fetch 'up'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        call(gs.GraphBuilder())
