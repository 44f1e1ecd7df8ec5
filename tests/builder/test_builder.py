import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import WORLD, compute

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.ir import dims


@pytest.fixture
def b():
    return gs.GraphBuilder("g")


@pytest.fixture
def x(b):
    return b.create_input(0, name="x", shape=["batch", 6])


def test_a_mistake_names_the_line_the_operator_the_types_and_the_rule(b, x):
    with pytest.raises(gs.GraphError) as caught:
        ops.MatMul(x, b.create_const(np.ones((5, 2), np.float16)))
    line = inspect.currentframe().f_lineno - 1
    assert str(caught.value) == (
        f"MatMul_0 ({__file__}:{line}): the contracted dimensions must be equal, but they are 6 and 5\n"
        "  in MatMul(x1: float32[batch, 6], x2: float16[5, 2])"
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: x + np.ones(5), "do not broadcast"),
        (lambda b, x: ops.Reshape(np.ones(6) + x[0], [4, -1]), "must divide by 4"),
        (lambda b, x: ops.Reshape(x, ["seq", -1]), "no input has a dimension named 'seq'"),
        (lambda b, x: ops.Transpose(x, [0, 0]), "twice"),
        (lambda b, x: ops.ReduceSum(x, [2]), "axis 2 is out of range"),
        (lambda b, x: ops.ReduceSum(x, [0.5]), "axes must be int32 or int64"),
        (lambda b, x: ops.Split(1, x, 4, num_split=4), "must divide by 4"),
        (lambda b, x: ops.Split(1, x, 2, num_split=3), "must equal num_split"),
        (lambda b, x: ops.SplitV(x, [2, 2], 1, 2, num_split=2), "they are 4 and 6"),
        (lambda b, x: ops.ConcatV2([x, x], 0, N=3), "N must be the number"),
        (lambda b, x: ops.ConcatV2(x, 0), "must be a list"),
        (lambda b, x: ops.Slice(x, [0, 4], [-1, 3]), "reach outside"),
        (lambda b, x: ops.TopKV2(x, 7), "only 6 elements"),
        (lambda b, x: ops.Exp(ops.Shape(x)), "must be a float type, not int32"),
        (lambda b, x: ops.Cast(x, dst_type="half"), "dst_type must be a DataType"),
        (lambda b, x: ops.Cast(x), r"the call is Cast\(x, \*, dst_type\)"),
        (lambda b, x: ops.GeluV2(x, approximate="fast"), "approximate = 'fast' is not implemented"),
        (lambda b, x: ops.MatMulV2(x, x, transpose_x2=True, offset_x=1), "offset_x = 1 is not implemented"),
        (lambda b, x: ops.GatherV2(x, [0], 0, is_preprocessed=True), "is_preprocessed"),
        (lambda b, x: ops.LayerNorm(x[:2][0] + np.ones((2, 6)), [1.0] * 6, [0.0] * 6), "begin_params_axis=0"),
        (lambda b, x: ops.Relu(ops.RmsNorm(x, [1.0] * 6)), r"pick one, such as \.y"),
        (lambda b, x: ops.HcomAllReduce(x, "mean", WORLD), "reduction = 'mean' is not implemented"),
        (lambda b, x: ops.HcomAllReduce(ops.Less(x, 0), "sum", WORLD), "not bool"),
        (lambda b, x: ops.HcomAllGather(x[0, 0], 2, WORLD), "scalar"),
        (lambda b, x: ops.HcomReduceScatter(x[0], "sum", WORLD, 4), "must divide by 4"),
        (lambda b, x: ops.HcomSend(x, WORLD, 0, 1) + 1, "has no output"),
        (lambda b, x: ops.HcomReceive(x, WORLD, 0, 1, [2], DataType.DT_FLOAT), "must be a GraphBuilder"),
        (lambda b, x: ops.Assign(x, x), "create_variable"),
        (lambda b, x: ops.Assign(b.create_variable([1.0]), [1.0, 2.0]), r"shape \[1\]"),
        (lambda b, x: ops.Add(1, 2), "no operand is a tensor"),
        (lambda b, x: ops.Add(x, None), "expected an array"),
        (lambda b, x: x + gs.GraphBuilder("other").create_const(1.0), "another builder"),
        (lambda b, x: ops.Cast(x, dst_type=DataType.DT_FLOAT16) * 1e6, "does not fit float16"),
        (lambda b, x: ops.Cast(x, dst_type=DataType.DT_INT8) + 300, "does not fit int8"),
        (lambda b, x: x[0, 6], "index 6 is out of range"),
        (lambda b, x: x[0, 0, 0], "3 indices for 2 dimensions"),
        (lambda b, x: x[[0, 1]], "GatherV2"),
        (lambda b, x: bool(x), "no value until"),
        (lambda b, x: list(x), "cannot be unpacked"),
        (lambda b, x: b.create_input(0), "input 0 is already"),
        (lambda b, x: b.create_input(1, name="x"), "'x' is taken"),
        (lambda b, x: b.create_input(1, shape=[-2]), "shape must be a list of sizes"),
        (lambda b, x: b.create_input(1, shape=[1] * 17), "at most 16 dimensions"),
        (lambda b, x: b.create_const([[1], [1, 2]]), "cannot make an array"),
        (lambda b, x: b.create_const(1j), "complex128 is not supported"),
        (lambda b, x: b.create_group("g", [0, 0]), "none twice"),
        (lambda b, x: b.create_group(WORLD, [0]), "is not hccl_world_group"),
        (lambda b, x: b.build_and_reset([x, b.create_input(2)]), "input 1 is missing"),
        (lambda b, x: (b.set_graph_output(x, 1), b.build_and_reset()), "output 0 is missing"),
        (lambda b, x: b.build_and_reset(), "no output"),
        (lambda b, x: (b.build_and_reset([x]), x + 1), "already built"),
        (lambda b, x: gs.attr_scope({"a": object()}), "must be a string, a number"),
    ],
)
def test_mistakes(b, x, mistake, message):
    with pytest.raises(gs.GraphError, match=message):
        mistake(b, x)


def test_a_refused_call_leaves_no_node(b, x):
    with pytest.raises(gs.GraphError):
        x + np.ones(5)
    assert [node.name for node in b.build_and_reset([-x]).nodes] == ["x", "Neg_0"]


def test_named_dimensions_are_followed_through_arithmetic(b, x):
    assert ops.ConcatV2([x, x, np.ones((1, 6), np.float32)], 0).shape == ("2*batch+1", 6)
    assert ops.HcomAllGather(ops.HcomReduceScatter(x, "sum", WORLD, 4), 4, WORLD).shape == ("batch", 6)
    assert ops.Fill(ops.Shape(x)[::-1] * 2, 0).shape == (12, "2*batch")
    assert (x + b.create_input(1, name="y", shape=["other", 1])).shape == (-1, 6)


def test_names_and_shapes_can_be_used_as_sizes(b, x):
    flat = ops.Reshape(x, [-1])
    thirds = ops.Reshape(flat, [ops.Shape(x)[1] / 2, "2 * batch"])
    assert (flat.shape, thirds.shape) == (("6*batch",), (3, "2*batch"))
    graph = b.build_and_reset([thirds])
    with gs.Session() as session:
        for rows in (1, 4, 0):
            assert session.run(graph, {"x": np.ones((rows, 6))})[0].shape == (3, 2 * rows)


expressions = st.recursive(
    st.sampled_from(["a", "b", "2", "3"]),
    lambda inner: st.tuples(st.sampled_from("+*-"), inner, inner),
    max_leaves=6,
)


@given(expressions)
def test_dimension_arithmetic_agrees_with_numbers(expression):
    def both(tree):
        if isinstance(tree, str):
            return dims.parse(tree), {"a": 5, "b": 11}.get(tree) or int(tree)
        (left, x), (right, y) = both(tree[1]), both(tree[2])
        if tree[0] == "*":
            return dims.times(left, right), x * y
        sign = 1 if tree[0] == "+" else -1
        return dims.plus(left, dims.times(right, sign)), x + sign * y

    dim, number = both(expression)
    assert eval(str(dim), {"a": 5, "b": 11}) == number
    assert dims.parse(str(dim)) == dim


def test_python_numbers_take_the_dtype_of_the_tensor_beside_them(b, x):
    half, whole = ops.Cast(x, dst_type=DataType.DT_FLOAT16), ops.Shape(x)
    results = [half * 2, 1 / half, half * np.sqrt(2), whole + 1, whole * 0.5, np.ones(6, np.float32) - half]
    assert [str(r.data_type) for r in results] == ["float16"] * 3 + ["int32", "float32", "float32"]
    constants = [b.create_const(value) for value in (1, 1.0, True, np.ones(1), torch.ones(1, dtype=torch.bfloat16))]
    assert [str(c.data_type) for c in constants] == ["int64", "float32", "bool", "float64", "bfloat16"]


def test_a_constant_is_a_copy(b):
    array = np.ones(2, np.float32)
    graph = b.build_and_reset([b.create_const(array)])
    array[:] = 5
    assert gs.simulate(graph)[0][0].tolist() == [1, 1]


def test_scopes_nest_and_end(b, x):
    first = ops.Relu(x)
    with gs.attr_scope({"_stream": "a", "level": 1}), gs.control_dependency_scope([first]):
        with gs.attr_scope({"level": 2}):
            inner = ops.Exp(x)
        outer = ops.Neg(x)
    nodes = b.build_and_reset([inner, outer, ops.Abs(x)]).nodes[2:]
    assert [dict(n.annotations) for n in nodes] == [{"_stream": "a", "level": 2}, {"_stream": "a", "level": 1}, {}]
    assert [[control.name for control in node.controls] for node in nodes] == [["Relu_0"], ["Relu_0"], []]


def test_branches_must_match_and_cannot_nest_without_end(b, x):
    def branch(function):
        inner = gs.GraphBuilder()
        return inner.build_and_reset(function(inner.create_input(0)))

    same = branch(ops.Identity)
    with pytest.raises(gs.GraphError, match="in one branch and"):
        ops.If(True, [x], 1, same, branch(ops.Shape))
    with pytest.raises(gs.GraphError, match="nest at most 8"):
        for _ in range(9):
            same = branch(lambda y, same=same: ops.If(True, [y], 1, same, branch(ops.Identity)))
    assert gs.simulate(gs.load(same.save("g.pbtxt")), {"input_0": [2.0]})[0][0].tolist() == [2]


def test_equality_compares_elements():
    def build(x, y):
        return [ops.Select(x == 0, 9.0, x), x != x, x == y, np.float32([0, 1, 5]) == x, 1 != x]  # noqa: SIM300

    results = compute(build, np.float32([0, 1, np.nan]), np.float32([0, 2, np.nan]))
    np.testing.assert_array_equal(results, [[9, 1, np.nan], [0, 0, 1], [1, 0, 0], [1, 1, 0], [1, 0, 1]])


def test_tensors_are_keys_and_members_by_identity_and_searching_adds_no_node(b, x):
    other_shape, other_builder = b.create_const(np.ones(5)), gs.GraphBuilder().create_input(0)
    others = [other_shape, other_builder, None, "x", 0, np.ones(7), (x, x)]
    assert x not in others and x in [*others, x] and [*others, x].index(x) == len(others)
    assert {x: 1, other_shape: 2}[x] == 1 and len({x, x, other_shape}) == 2
    assert x == x and x != other_shape and [x, other_shape] == [x, other_shape]
    assert [node.name for node in b.build_and_reset([x]).nodes] == ["x", "Const_0"]
    assert x not in others  # also after the graph is built


def test_an_equality_has_the_line_and_the_scope_of_its_comparison_and_survives_a_refused_call(b, x):
    with gs.attr_scope({"level": 1}):
        is_zero, line = x == 0, inspect.currentframe().f_lineno
    with pytest.raises(gs.GraphError):
        ops.Select(is_zero, np.ones(5), x)
    graph = b.build_and_reset([is_zero, is_zero])
    (node,) = [node for node in graph.nodes if node.op.name == "Equal"]
    assert (node.source.line, dict(node.annotations)) == (line, {"level": 1})
    assert gs.simulate(graph, {"x": np.eye(6)}, fetch=[is_zero.name])[0][2].sum() == 30


@pytest.mark.parametrize("key", ["_update", "_gradient_of", "_split", "_moves", "_share", "_chosen_stream"])
def test_attr_scope_cannot_pass_for_a_mark_of_a_transform(b, key):
    with gs.attr_scope({key: "dimension 0, 0:1 of 2"}):
        w = b.create_variable([1.0, 2.0], name="w")
        twice = ops.HcomAllReduce(ops.HcomAllReduce(w * w, "sum", WORLD), "sum", WORLD)
    graph = gs.load(b.build_and_reset([twice]).save("g.pbtxt"))
    assert dict(graph.nodes[0].annotations) == {key: "dimension 0, 0:1 of 2"} and graph.nodes[0].placement is None
    assert [finding.code for finding in gs.check(graph, 2)] == ["already-reduced"]
    with gs.Session() as session:
        assert gs.training.read_variables(session, graph)["w"].tolist() == [1, 2]
        assert session.run(gs.fixed_point(graph))[0].tolist() == [1, 4]


def test_attr_scope_may_name_an_attribute_of_an_operator_that_only_a_transform_adds(b):
    x = b.create_input(0, name="x", shape=[2, 4], data_type=DataType.DT_FLOAT16)
    w = b.create_const(np.ones((4, 4), np.float16))
    with gs.attr_scope({"value": "mine", "dst_type": "mine", "group": "mine", "keep_dims": "mine"}):
        y = x @ (w + w)
        outputs = [y, *gs.grad(y, [x])]
    program = gs.shard(b.build_and_reset(outputs), nproc=2, hints={"x": 1})
    loaded = [gs.load(path) for path in program.save("ranks")]
    assert [result.tolist() for result in gs.simulate(loaded, {"x": np.ones((2, 4))})[0]] == [[[8] * 4] * 2] * 2
