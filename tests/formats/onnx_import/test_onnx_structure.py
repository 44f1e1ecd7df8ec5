"""Subgraphs, functions, weights and opsets, and graphsdk's own exports."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_matches_onnxruntime, floats, model_from

import graphsdk as gs
from graphsdk import ops


def test_branches_read_values_weights_and_sizes_from_around_them():
    text = """g (bool[1] first, bool second, float[n, 3] x, float[m] other) => (float[] y) {
        doubled = Add(x, x)  m = Size(other)
        y = If(first) <
            then_branch = a () => (float[] product) { product = MatMul(doubled, w) },
            else_branch = b () => (float[] inner) {
                inner = If(second) <
                    then_branch = c () => (float[] scaled) { f = Cast<to = 1>(m)  scaled = Mul(x, f) },
                    else_branch = d () => (float[] same) { same = Identity(doubled) }
                >
            }
        >
    }"""
    data = {"x": floats(2, 3), "other": floats(5)}
    feeds = [{"first": [first], "second": second} | data for first in (True, False) for second in (True, False)]
    graph = assert_matches_onnxruntime(model_from(text, w=floats(3, 3)), *feeds)
    (result,) = gs.simulate(gs.load(graph.save("if.pbtxt")), feeds[2])[0]
    np.testing.assert_allclose(result, data["x"] * 5)


@pytest.mark.parametrize("other", ["Concat<axis = 0>(x, x)", "ReduceSum<keepdims = 0>(x)"])
def test_the_branches_may_give_different_shapes(other):
    text = f"""g (bool c, float[2, 3] x) => (float[] z) {{
        y = If(c) <
            then_branch = a () => (float[] p) {{ p = Neg(x) }}, else_branch = b () => (float[] q) {{ q = {other} }}
        >
        z = Abs(y)
    }}"""
    model = model_from(text)
    for info in [model.graph.output[0], *(attribute.g.output[0] for attribute in model.graph.node[0].attribute)]:
        info.type.tensor_type.ClearField("shape")
    assert_matches_onnxruntime(model, {"c": True, "x": floats(2, 3)}, {"c": False, "x": floats(2, 3)})


def test_an_if_on_a_known_size_leaves_only_its_branch():
    text = """g (float[n, 1] x) => (float[] y) {
        last = Shape<start = 1>(x)  is_one = Equal(last, one)
        y = If(is_one) <
            then_branch = a () => (float[] p) { p = Squeeze(x, one) }, else_branch = b () => (float[] q) { q = Det(x) }
        >
    }"""
    graph = gs.import_onnx(model_from(text, one=[1]))
    assert [node.op.name for node in graph.nodes] == ["Data", "Squeeze"] and graph.outputs[0].type.shape == ("n",)


def test_loops_of_a_constant_length_are_written_out():
    text = """g (float[3, 2] x) => (float[] total, float[] sums, float[] power, float[] powers) {
        total, sums = Scan(zeros, x) <
            num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = a (float[2] sum, float[2] row) => (float[2] next, float[2] out) {
                next = Add(sum, row)  out = Neg(next)
            }
        >
        power, powers = Loop(three, yes, x) <
            body = b (int64 i, bool on, float[3, 2] p) => (bool go, float[3, 2] q, float f) {
                go = Identity(on)  q = Mul(p, x)  f = Cast<to = 1>(i)
            }
        >
    }"""
    assert_matches_onnxruntime(model_from(text, zeros=np.zeros(2, "f"), three=3, yes=True), {"x": floats(3, 2)})


FUNCTIONS = """
<domain: "own", opset_import: ["" : 18, "own" : 1]>
Outer <slope> (a, limit) => (b) { t = own.Inner<alpha: float = @slope>(a)  b = Clip(t, limit) }
<domain: "own", opset_import: ["" : 18]>
Inner <alpha: float = 0.5> (a) => (t) { t = LeakyRelu<alpha: float = @alpha>(a) }
"""


def test_functions_pass_on_attributes_defaults_and_absent_inputs():
    text = "g (float[n] x) => (float[n] y, float[n] z) { y = own.Outer<slope = 0.25>(x, low)  z = own.Outer(x) }"
    x = np.array([-8, -1, 2], np.float32)
    y, z = gs.simulate(gs.import_onnx(model_from(text + FUNCTIONS, low=np.float32(-1))), {"x": x})[0]
    assert y.tolist() == [-1, -0.25, 2] and z.tolist() == [-4, -0.5, 2]


def test_an_operator_without_a_rule_follows_onnxs_function():
    model = model_from("g (float[n] x) => (float[n] y) { h = HardSigmoid<alpha = 0.4>(x)  y = Softsign(h) }")
    assert_matches_onnxruntime(model, {"x": 4 * floats(9)})


@pytest.mark.parametrize("opset", [11, 12, 13, 18])
def test_an_operator_has_the_meaning_of_the_models_opset(opset):
    axes = "<axes = [1]>(s)" if opset < 13 else "(s, axes)"
    text = f"g (float[2, 3, 4] x) => (float[] y, float[] z) {{ s = Softmax(x)  y = ReduceSum{axes}  z = Hardmax(x) }}"
    assert_matches_onnxruntime(model_from(text, opset, axes=[1]), {"x": floats(2, 3, 4)})


def test_initializers_are_weights_under_their_own_names_even_if_they_are_inputs():
    text = """g (float[n, 30] x, float[30, 30] w, float[30] bias) => (float[] y) {
        copy = Identity(bias)  tied = Identity(w)  h = Gemm(x, w, bias)  y = Gemm<transB = 1>(h, tied, copy)
    }"""
    graph = assert_matches_onnxruntime(model_from(text, w=floats(30, 30), bias=floats(30)), {"x": floats(2, 30)})
    assert graph.input_names == ("x",)
    b = gs.GraphBuilder()
    b.inline(graph, [floats(2, 30)], trainable=True)
    assert sorted(b.variables) == ["bias", "copy", "w"]


def test_an_output_can_be_an_input_a_weight_or_another_output():
    text = "g (float[2] x) => (float[2] x, float[2] w, float[2] y, float[2] z) { y = Neg(x)  z = Identity(y) }"
    graph = assert_matches_onnxruntime(model_from(text, w=floats(2, seed=1)), {"x": floats(2)})
    assert graph.output_names == ("x", "w", "y", "z")


def test_nodes_keep_their_names_and_the_model_is_left_as_it_was():
    model = model_from("g (float[2] x) => (float[2] y) { h = Neg(x)  y = Relu(h) }")
    model.graph.node[1].name = "x"
    before = model.SerializeToString()
    with gs.attr_scope({"ignored": 1}):
        graph = gs.import_onnx(model)
    assert [(node.name, dict(node.annotations)) for node in graph.nodes] == [("x", {}), ("h", {}), ("x_0", {})]
    assert model.SerializeToString() == before


@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_with_a_cache_is_one_node_that_splits_by_heads(is_causal):
    text = f"""g (float[b, n, 32] x, float[b, 2, past, 8] keys, float[b, 2, past, 8] values)
                 => (float[] y, float[] new_keys, float[] new_values) {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        a, new_keys, new_values = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = {is_causal}>(
            q, k, v, "", keys, values
        )
        y = MatMul(a, wo)
    }}"""
    shapes = {"wq": (32, 32), "wk": (32, 16), "wv": (32, 16), "wo": (32, 32)}
    weights = {name: floats(*shape, seed=seed) / 6 for seed, (name, shape) in enumerate(shapes.items())}
    feeds = {"x": floats(2, 3, 32), "keys": floats(2, 2, 5, 8), "values": floats(2, 2, 5, 8, seed=1)}
    graph = assert_matches_onnxruntime(model_from(text, 23, **weights), feeds)
    nodes = gs.shard(graph, nproc=2, hints={"wq": 1}).graphs[0].nodes
    assert [node.attrs["num_heads"] for node in nodes if node.op is ops.PromptFlashAttention] == [2]


def test_an_export_comes_back_with_its_variables():
    b = gs.GraphBuilder("counter")
    x = b.create_input(0, name="x", shape=["batch", 2])
    total = b.create_variable(np.ones(2, np.float32), name="total")
    b.set_graph_output(ops.Assign(total, total + ops.ReduceSum(x * 0.5, [0])), 0, name="sum")
    graph = gs.load(gs.export_onnx(b.build_and_reset(), "counter.onnx"))
    assert (graph.name, graph.input_names, graph.output_names) == ("counter", ("x",), ("sum",))
    with gs.Session() as session:
        assert [session.run(graph, {"x": [[2.0, 4.0]]})[0].tolist() for _ in range(2)] == [[2, 3], [3, 5]]


def test_an_export_comes_back_and_splits_as_before():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["batch", "seq", 32])
    q, k, v = (x @ (floats(32, 32, seed=seed) / 6) for seed in range(3))
    h = x + ops.PromptFlashAttention(q, k, v, num_heads=4, scale_value=0.3) @ (floats(32, 32, seed=3) / 6)
    graph = b.build_and_reset([ops.Gelu(ops.RmsNorm(h, floats(32)).y @ floats(32, 64)) @ (floats(64, 32) / 8)])
    program = gs.shard(gs.import_onnx(onnx.load(gs.export_onnx(graph, "block.onnx"))), nproc=2)
    assert [node.op.name for node in program.graphs[0].nodes if node.traits.collective] == ["HcomAllReduce"] * 2
    feeds = {"x": floats(2, 5, 32)}
    np.testing.assert_allclose(gs.simulate(program, feeds)[1][0], gs.simulate(graph, feeds)[0][0], atol=1e-4)
