"""`gs.grad` as users meet it: known values, errors, and the picture."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import WORLD, compute, feed_of, graph_of, run, write_script

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.builder import draft_of


def total(x):
    return ops.ReduceSum(x, [], noop_with_empty_axes=False)


THREES, FIVES = [3] * 3, [5] * 3


@pytest.mark.parametrize("is_ranked", [True, False])
@pytest.mark.parametrize(
    ("function", "at", "value", "gradient", "second"),
    [
        (lambda x: 3 * x**2, [2], 12, [12], [6]),
        (lambda a, b: a**2 + a * b, [3, 1], 12, [7, 3], [3, 1]),
        (lambda a, b: (a**2 + a * b) * a, [3, 4], 63, [51, 9], [32, 6]),
        (lambda a, b, c: a**2 * b**2 * c, [1, 2, 3], 12, [24, 12, 4], [56, 34, 12]),
        (lambda a, b: total(a * b), [THREES, FIVES], 45, [FIVES, THREES], [[1] * 3] * 2),
        (lambda a, b: total(a * b - 2 * a**2), [THREES, FIVES], -9, [[-7] * 3, THREES], [[-3] * 3, [1] * 3]),
        (lambda a, b: total(a * b + 2 * a**2), [THREES, FIVES], 99, [[17] * 3, THREES], [FIVES, [1] * 3]),
        (lambda a, b: ops.Abs(a - b), [THREES, FIVES], [2] * 3, [[-1] * 3, [1] * 3], [[0] * 3] * 2),
        (lambda a, b: ops.Abs(a - b), [[7] * 3, FIVES], [2] * 3, [[1] * 3, [-1] * 3], [[0] * 3] * 2),
    ],
)
def test_exact_values(function, at, value, gradient, second, is_ranked):
    def build(*xs):
        first = gs.grad(y := function(*xs), xs)
        return [y, *first, *gs.grad(sum(first), xs)]

    arrays = [np.array(x, np.float32) for x in at]
    graph = graph_of(build, arrays, lambda _, array: array.shape if is_ranked else None)
    assert [array.tolist() for array in gs.simulate(graph, feed_of(arrays))[0]] == [value, *gradient, *second]


def test_one_graph_serves_every_point():
    graph = graph_of(lambda x: [y := 3 * x**2, *gs.grad(y, [x])], [np.float32(0)])
    with gs.Session() as session:
        assert [list(map(float, session.run(graph, {"x0": x}))) for x in (2, 3)] == [[12, 12], [27, 18]]


def test_what_y_does_not_depend_on_gets_zeros():
    def build(x, unused):
        later = x + 1
        return gs.grad(
            x * ops.StopGradient(x) + ops.Round(x) + ops.Cast(x > 0, dst_type=x.data_type), [x, unused, later]
        )

    assert [dx.tolist() for dx in compute(build, [2.0, 3], np.ones((1, 2)))] == [[2, 3], [[0, 0]], [0, 0]]


def test_gradients_of_inner_values_constants_and_assigned_variables():
    b = gs.GraphBuilder()
    constant, variable = b.create_const(2.0), b.create_variable(3.0, name="v")
    inner = ops.Assign(variable, variable * constant)
    with gs.control_dependency_scope([inner]):  # The backward pass must read what the forward pass read.
        graph = b.build_and_reset(gs.grad(inner * inner, [inner, constant, variable, inner]))
    assert list(map(float, gs.simulate(graph)[0])) == [12, 36, 24, 12]


def test_only_nodes_that_are_needed_are_added_and_they_point_to_the_forward_line():
    b = gs.GraphBuilder()
    x, w = b.create_input(0, shape=[2, 2]), b.create_input(1, shape=[2, 2])
    y = x @ w
    graph = b.build_and_reset(gs.grad(y, [w]))
    forward, backward = (node for node in graph.nodes if node.op.name == "MatMul")
    assert backward.source == forward.source


def quantized_attention(x):
    out = ops.PromptFlashAttention(x, x, x, quant_scale2=np.float32([9]), num_heads=1)
    return ops.Cast(out, dst_type=DataType.DT_FLOAT)


def communicating_branch(x):
    b = gs.GraphBuilder()
    branch = b.build_and_reset([ops.HcomAllReduce(b.create_input(0), "sum", WORLD)])
    return ops.If(1, [x], 1, branch, branch)[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.DynamicQuant(x).scale, r"DynamicQuant_0 \(.*test_grad.py:\d+\): DynamicQuant has no gradient"),
        (lambda x: ops.DynamicQuant(x).y @ np.ones((2, 2), np.float32), "DynamicQuant has no gradient.*StopGradient"),
        (quantized_attention, "PromptFlashAttention has no gradient here: it works in int8"),
        (lambda x: ops.HcomAllReduce(x, "max", WORLD), "HcomAllReduce has no gradient here: its reduction is 'max'"),
        (lambda x: ops.ArgMax(x, 0), "ArgMax_0.* gives int64, which has no gradient"),
        (communicating_branch, "If has no gradient here: its branches communicate"),
        (lambda x: 3.0, "y must be a tensor"),
        (lambda x: gs.GraphBuilder("other").create_const(1.0), "belongs to another builder"),
    ],
)
def test_refusals_name_the_operator_and_leave_the_builder_as_it_was(function, message):
    b = gs.GraphBuilder()
    y = function(x := b.create_input(0, shape=[1, 2, 2]))
    before = list(draft_of(b).nodes)
    with pytest.raises(gs.GraphError, match=message):
        gs.grad(y, [x])
    assert draft_of(b).nodes == before


def test_a_quantized_value_that_is_stopped_or_beside_the_way_is_no_obstacle():
    def build(x, w):
        return gs.grad(ops.StopGradient(ops.DynamicQuant(w).scale) * w + ops.DynamicQuant(x).scale, [w])

    assert compute(build, [[1.0]], [[254.0]])[0].tolist() == [[2]]


def test_xs_is_a_list():
    x = gs.GraphBuilder().create_input(0)
    with pytest.raises(gs.GraphError, match=r"such as \[x\]"):
        gs.grad(x, x)


def test_differentiating_needs_no_torch():
    script = """
        b = gs.GraphBuilder()
        w = b.create_variable(np.ones((4, 4), np.float32), name="w")
        loss = ops.MseLoss(b.create_input(0, shape=[4, 4]) @ w, np.zeros((4, 4)))
        gs.training.minimize(loss, gs.training.AdamW(0.1))
        print(gs.check(gs.shard(b.build_and_reset([loss]), nproc=2)), "torch" in sys.modules)
    """
    assert run(sys.executable, write_script(script)).stdout == "[] False\n"


def drawn(graph):
    """What Graphviz makes of each node: its class, and the lines of text that it draws."""
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    result = subprocess.run(["dot", "-Tjson", graph.save("g.dot")], capture_output=True, timeout=60, check=True)
    assert not result.stderr
    objects = json.loads(result.stdout)["objects"]
    return [(item.get("class"), [op["text"] for op in item["_ldraw_"] if "text" in op]) for item in objects]


def test_the_picture_tells_forward_backward_update_and_collectives_apart():
    b = gs.GraphBuilder()
    w = b.create_variable([1.0], name="w", replicated=True)
    branch = graph_of(ops.Exp, [np.float32([1])])
    loss = ops.HcomAllReduce(ops.If(1, [b.create_input(0, shape=[1]) * w], 1, branch, branch)[0], "sum", WORLD)
    gs.training.minimize(loss, gs.training.SGD(0.1))
    classes = {lines[0]: kind for kind, lines in drawn(b.build_and_reset([loss]))}
    assert [classes[name] for name in ("w", "If_1", "Assign_0")] == ["forward", "backward", "update"]
    assert [classes[f"HcomAllReduce_{at}"] for at in (0, 1)] == ["forward collective", "backward collective"]


NASTY = ['"', "\\", "\\N", "a\\", '"]; x -> y; z [label="', "<b>x</b>", "&lt;", "{a|b}", "é排", "\\l", "x" * 20000]


@settings(max_examples=30)
@given(st.sampled_from(NASTY) | st.text('\\"&<>{}|;[]lnN#', min_size=1))
def test_names_stay_text_in_the_picture(name):
    b = gs.GraphBuilder(name)
    b.set_graph_output(ops.HcomAllReduce(b.create_input(0, name=name), "sum", name[:99]), 0, name=name)
    texts = [lines for _, lines in drawn(b.build_and_reset())]
    shown = name if len(name) <= 200 else f"{name[:200]}..."
    assert texts[1:4] == [[shown, "Data"], ["HcomAllReduce_0", name[:99]], [shown]]


def test_a_line_break_in_a_name_is_shown_and_a_picture_is_not_loaded():
    b = gs.GraphBuilder()
    assert drawn(b.build_and_reset([b.create_input(0, name="a\nb\x1b")]))[1][1] == ["a\\nb\\x1b", "Data"]
    with pytest.raises(gs.FileError, match="picture"):
        gs.load(Path("g.dot"))
