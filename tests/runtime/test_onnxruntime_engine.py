"""Which nodes the onnxruntime engine runs, and what it does when a rule or onnxruntime itself is at fault."""

import numpy as np
import pytest
from support import assert_close, compute, feed_of, graph_of
from sweep_cases import SWEPT
from tiny_models import generate_in, tiny_model

import graphsdk as gs
from graphsdk import ops
from graphsdk.errors import RuleError
from graphsdk.formats.onnx.emitter import Unsupported
from graphsdk.formats.onnx.rules.limits import is_beyond_rule
from graphsdk.ir import dtypes
from graphsdk.ops.attention import CachedAttention
from graphsdk.runtime.engines.lowering import Lowering
from graphsdk.runtime.engines.nodes import is_resolved
from graphsdk.runtime.engines.onnxruntime.rules import ENGINE_RULES

X = np.float32([[1, -2, 0.5]])


@pytest.fixture
def engine_of(monkeypatch):
    """The engine of each node in the plans that are made during the test."""
    engines = {}
    make_plan = Lowering.plan

    def record(*arguments, **keywords):
        plan = make_plan(*arguments, **keywords)
        engines.update({node: step.engine for step in plan.steps for node in step.nodes})
        return plan

    monkeypatch.setattr(Lowering, "plan", record)
    return engines


def engines_for(engine_of, is_wanted):
    return {engine for node, engine in engine_of.items() if is_wanted(node)}


@pytest.mark.parametrize("case", [case for case in SWEPT if np.float32 in case.dtypes], ids=lambda case: case.name)
def test_an_operator_with_a_rule_runs_on_onnxruntime_in_fp32(case, engine_of):
    arrays = case.arrays(0, np.float32)
    graph = graph_of(case.function, arrays)
    gs.simulate(graph, feed_of(arrays), engine="onnxruntime", disable_passes=["all"])
    for node, engine in engine_of.items():
        types = [*node.types, *(value.type for value in node.operands)]
        is_in_branch = any(outer.is_if for outer in graph.nodes) and not node.is_if
        depends_on_data = not is_resolved(node)
        has_empty_output = any(0 in (type.shape or ()) for type in node.types)
        has_only_integers = all(type.dtype in dtypes.SIGNED for type in types)
        needs_variable = bool(node.traits.updated_ports)  # The test of a decoder below gives it one.
        if node.op not in ENGINE_RULES or is_beyond_rule(node):
            assert engine == "torch", node
        elif not (is_in_branch or depends_on_data or has_empty_output or has_only_integers or needs_variable):
            assert engine == "onnxruntime", node


def test_the_products_and_the_attention_of_a_decoder_run_on_onnxruntime(engine_of, tmp_path_factory):
    folder = tiny_model("llama3", tmp_path_factory.getbasetemp())
    with gs.Session(engine="onnxruntime") as session:
        generate_in(session, folder, [[5, 6]], 2)
    assert engines_for(engine_of, lambda node: node.traits.transpose_flags) == {"onnxruntime"}
    assert engines_for(engine_of, lambda node: node.op is CachedAttention) == {"onnxruntime"}


@pytest.mark.parametrize(
    ("function", "x"),
    [
        pytest.param(ops.Erf, np.float64(X), id="onnxruntime has no kernel"),
        pytest.param(lambda x: x + x, np.uint64([3]), id="the rule refuses uint64"),
        pytest.param(lambda x: x / x, np.int32([3]), id="integers are excluded"),
        pytest.param(ops.Sin, np.float64(X), id="doubles are excluded"),
        pytest.param(ops.Exp, np.float32([]), id="empty"),
    ],
)
def test_what_is_left_to_torch(function, x, engine_of):
    np.testing.assert_array_equal(compute(function, x, engine="onnxruntime"), compute(function, x))
    assert set(engine_of.values()) == {"torch"}


def test_a_node_that_only_a_control_edge_keeps(engine_of):
    def function(x):
        with gs.control_dependency_scope([ops.Exp(x)]):
            return -x

    assert_close(compute(function, X, engine="onnxruntime")[0], -X)
    assert engines_for(engine_of, lambda node: node.op is ops.Neg) == {"onnxruntime"}


def failing_with(error):
    def rule(emitter, node):
        raise error

    return rule


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda emitter, node: emitter.op("Tangens", emitter.get(node.input("x"))), "Tangens"),
        (lambda emitter, node: emitter.op("Not", emitter.get(node.input("x"))), "Type Error"),
        (lambda emitter, node: emitter.op("Tanh", emitter.get(node.input("x")), axis=0), "attribute"),
        (lambda emitter, node: emitter.get(node.input("y")), "no port 'y'"),
        (failing_with(KeyError("gamma")), "KeyError: 'gamma'"),
        (failing_with(RuleError("the sizes differ")), "the sizes differ"),
    ],
)
def test_a_broken_rule_is_an_error_that_names_the_node(monkeypatch, rule, cause):
    monkeypatch.setitem(ENGINE_RULES, ops.Tanh, rule)
    with pytest.raises(gs.RunError, match=rf"(?s)Tanh_0 \(.*\.py:\d+\): .*{cause}.*use the engine 'torch'"):
        compute(ops.Tanh, X, engine="onnxruntime")


def test_a_rule_can_leave_a_node_to_torch(monkeypatch, engine_of):
    monkeypatch.setitem(ENGINE_RULES, ops.Tanh, failing_with(Unsupported("torch does it better")))
    assert_close(compute(lambda x: -ops.Tanh(x), X, engine="onnxruntime")[0], -np.tanh(X))
    assert {node.name: engine for node, engine in engine_of.items()} == {"Tanh_0": "torch", "Neg_0": "onnxruntime"}
