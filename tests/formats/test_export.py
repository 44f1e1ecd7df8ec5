import os

import numpy as np
import onnx
import pytest
from op_case import NO_EXPORT_IN_DOUBLE
from op_cases import CASES
from random_graphs import RandomGraph
from support import WORLD, assert_close, bfloat16, feed_of, graph_of, in_stock_onnxruntime, through_fp32, widened

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.cli import main
from graphsdk.transforms.precision import in_float64


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_operator_in_stock_onnxruntime(case):
    for dtype in case.dtypes:
        if dtype is np.uint64 or (dtype is np.float64 and case.name in NO_EXPORT_IN_DOUBLE):
            continue  # The docs list these limits.
        arrays = case.arrays(0, dtype)
        expected = case.reference(*map(widened, arrays))
        function, fed = through_fp32(case.function, arrays)
        is_named = dtype is np.float16 and case.name != "Squeeze"
        shape_of = lambda i, a, is_named=is_named: [f"n{n}" if is_named and a.dtype.kind == "f" else n for n in a.shape]  # noqa: E731
        results = in_stock_onnxruntime(graph_of(function, fed, shape_of), feed_of(map(np.asarray, fed)))
        for got, want in zip(results, expected if isinstance(expected, tuple | list) else [expected], strict=True):
            assert_close(got, want, scale=800 if dtype is bfloat16 and got.dtype == np.float32 else 1)


NEED_OPSET_18 = {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "ScatterElements max", "ScatterElements min"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_operator_in_opset_17(case):
    for dtype in {case.dtypes[0], *({np.int32} & set(case.dtypes))}:
        arrays = case.arrays(0, dtype)
        expected = case.reference(*map(widened, arrays))
        function, arrays = through_fp32(case.function, arrays)
        graph = graph_of(function, arrays)
        if case.name in NEED_OPSET_18:
            with pytest.raises(gs.GraphError, match=f"cannot export {case.name.split()[0]}_0.*only from opset 18"):
                gs.export_onnx(graph, "model.onnx", opset=17)
        results = in_stock_onnxruntime(graph, feed_of(arrays), 18 if case.name in NEED_OPSET_18 else 17)
        for got, want in zip(results, expected if isinstance(expected, tuple | list) else [expected], strict=True):
            assert_close(got, want)


@pytest.mark.parametrize(("opset", "ir_version"), [(17, 8), (18, 8), (19, 9), (20, 9), (21, 10)])
def test_each_opset_has_the_file_version_of_its_time(opset, ir_version):
    def function(x):
        return [ops.ReduceMax(ops.GeluV2(ops.PadV3(x, [0, 0, 1, 2], mode="circular")), [0])]

    arrays = [np.float32([[1, -2, 3], [0, 1, -1]])]
    graph = graph_of(function, arrays)
    assert_close(in_stock_onnxruntime(graph, feed_of(arrays), opset)[0], gs.simulate(graph, feed_of(arrays))[0][0])
    assert main(["export", str(graph.save("g.pbtxt")), "m.onnx", "--opset", str(opset)]) == 0
    assert onnx.load("m.onnx").ir_version == ir_version
    assert_close(gs.simulate(gs.load("m.onnx"), feed_of(arrays))[0][0], gs.simulate(graph, feed_of(arrays))[0][0])


def test_random_graphs():
    for seed in range(60):
        made = RandomGraph(seed, np.float32)
        for got, want in zip(
            in_stock_onnxruntime(made.graph, made.feeds), gs.simulate(made.graph, made.feeds)[0], strict=True
        ):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, err_msg=str(seed))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_backward_graphs_in_an_export_and_on_the_engine(dtype):
    """They use many values twice, and give onnxruntime's optimiser products and transposes to fuse."""
    tolerance = 1e-4 if dtype is np.float32 else 1e-9
    for seed in range(80):
        made = RandomGraph(seed, dtype, with_gradients=True)
        results = gs.simulate(made.graph, made.feeds, engine="onnxruntime")
        needs_erf = any(node.op.name == "GeluV2" for node in made.graph.nodes)
        if dtype is np.float32 or not needs_erf:
            results.append(in_stock_onnxruntime(made.graph, made.feeds))
        (expected,) = gs.simulate(made.graph, made.feeds, disable_passes=["all"])
        (exact,) = gs.simulate(in_float64(made.graph), made.feeds)
        for outputs in results:
            for got, on_torch, want in zip(outputs, expected, exact, strict=True):
                # Some graphs take the sine of a large number, and so magnify any rounding.
                atol = tolerance * max(1, abs(want).max()) + 10 * abs(on_torch - want).max()
                np.testing.assert_allclose(got, want, rtol=0, atol=atol, err_msg=str(seed))


@pytest.mark.parametrize(
    ("cond", "expected"), [(np.array(2), 7), (np.array(0), -3), (np.zeros(1), 7), (np.zeros(0), -3)]
)
def test_if(cond, expected):
    b = gs.GraphBuilder()
    branches = [b.build_and_reset([function(b.create_input(0))]) for function in (lambda x: x * 2 + 1, ops.Neg)]
    arrays = [cond, np.float32([3])]
    assert in_stock_onnxruntime(graph_of(lambda c, x: ops.If(c, [x], 1, *branches), arrays), feed_of(arrays))[0] == [
        expected
    ]


@pytest.mark.slow
def test_weights_over_2_gb(tmp_path):
    b = gs.GraphBuilder()
    table = np.zeros((2300, 1 << 18), np.float32)
    table[-1, -1] = 7
    rows = b.create_input(0, name="rows", data_type=DataType.DT_INT64, shape=["n"])
    graph = b.build_and_reset([ops.GatherV2(b.create_const(table), rows, 0)[:, -1]])
    del table
    try:
        assert in_stock_onnxruntime(graph, {"rows": np.array([0, 2299])})[0].tolist() == [0, 7]
        assert os.path.getsize("model.onnx") < 10_000
    finally:
        for path in tmp_path.glob("weights_*.bin"):
            path.unlink()


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "message"),
    [
        (
            lambda x: ops.HcomAllReduce(x, "sum", WORLD),
            [1],
            np.float32,
            r"HcomAllReduce_0 \(test_export.py:\d+\): .* no collectives",
        ),
        (ops.Neg, None, np.float32, "x0 .* needs its rank"),
        (lambda x: x + x, [1], np.uint64, "Add_0 .* uint64"),
    ],
)
def test_refusals_name_the_node_and_write_nothing(capsys, function, shape, dtype, message):
    path = graph_of(function, [np.ones(1, dtype)], lambda *_: shape).save("g.pbtxt")
    with pytest.raises(gs.GraphError, match=message):
        gs.export_onnx(gs.load(path), "g.onnx")
    assert main(["export", "g.pbtxt", "g.onnx"]) == main(["export", "g.pbtxt", "g.pbtxt"]) == 1
    assert os.listdir() == ["g.pbtxt"]


def test_the_command():
    assert main(["export", str(graph_of(ops.Neg, [np.ones(1)]).save("g.pbtxt")), "g.onnx"]) == 0
    assert os.path.getsize("g.onnx")
