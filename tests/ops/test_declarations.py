"""The mistakes that somebody who adds an operator can make: each is impossible, or an error as it is declared."""

import inspect
import pickle
import pydoc
import sys
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pytest
from support import ENGINES, compute, feed_of, graph_of, run

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.builder import node_of
from graphsdk.ir import OpTable, dtypes
from graphsdk.ir.rule import DeclarationError
from graphsdk.ir.traits import Collective, Role
from graphsdk.ops.define import Auxiliary, Operand, Static, emit, emit_all, operator
from graphsdk.ops.rules.checks import same_as_input
from graphsdk.ops.rules.labels import Label

pytestmark = pytest.mark.usefixtures("scratch_operators")
SAME = same_as_input(dtypes.NUMBERS)


def declare_running_total():
    @operator(SAME)
    def RunningTotal(x: Operand):
        return emit(RunningTotal, locals())

    @RunningTotal.decomposition
    def _(x):
        positions = ops.Range(0, ops.Shape(x)[0], 1)
        return ops.ReduceSum(ops.SelectV2(positions[:, None] >= positions, x, 0), [1])

    return RunningTotal


def declare_unary(**traits):
    @operator(SAME, **traits)
    def Unary(x: Operand):
        return emit(Unary, locals())

    return Unary


@pytest.mark.parametrize("engine", ENGINES)
def test_a_type_rule_does_not_hand_on_known_values(engine):
    b = gs.GraphBuilder()
    graph = b.build_and_reset([declare_running_total()(b.create_const([1, 2, 3]))])
    assert gs.simulate(graph, engine=engine)[0][0].tolist() == [1, 3, 6]


def test_an_operator_is_not_element_wise_unless_it_says_so():
    x = np.arange(6.0)
    program = gs.shard(graph_of(declare_running_total(), [x]), nproc=2, hints={"x0": 0})
    for (result,) in gs.simulate(program, feed_of([x])):
        assert result.tolist() == x.cumsum().tolist()


def test_the_names_of_attributes_mean_nothing():
    @operator(SAME, elementwise=True)
    def Scaled(x: Operand, *, group: int, num_heads: int, reduction: str, replicated: bool):
        return emit(Scaled, locals())

    Scaled.decomposition(lambda x, group, num_heads: x * group * num_heads)

    def function(x):
        y = Scaled(x, group=2, num_heads=3, reduction="sum", replicated=True)
        return [y, *gs.grad(y, [x]), *gs.grad(y * y, [y])]

    x = np.arange(4.0)
    graph = graph_of(function, [x])
    assert not graph.effect and gs.check(graph, nproc=2) == []
    assert 'class="forward collective"' not in graph.save("g.dot").read_text()
    for y, dx, dy in gs.simulate(gs.shard(graph, nproc=2, hints={"x0": 0}), feed_of([x])):
        assert (y.tolist(), dx.tolist(), dy.tolist()) == ((6 * x).tolist(), [6] * 4, (12 * x).tolist())


def test_only_if_can_have_a_subgraph():
    with pytest.raises(DeclarationError, match="While has a subgraph"):

        @operator(SAME)
        def While(x: Operand, body: gs.Graph): ...


def test_inputs_are_found_by_name_after_an_absent_one():
    @operator(SAME)
    def Shifted(x: Operand, bias: Auxiliary | None, by: Static, others: Sequence[Operand]):
        return emit(Shifted, locals())

    Shifted.decomposition(lambda x, by, others: x + by + others[1])
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[1], data_type=DataType.DT_INT64)
    y = Shifted(x, None, [5], [x, x * 100])
    node = node_of(y)
    assert (node.static_ints("by"), node.optional_input("bias"), len(node.input_list("others"))) == ((5,), None, 2)
    with pytest.raises(DeclarationError, match="the input bias .* is absent"):
        node.input("bias")
    with pytest.raises(DeclarationError, match=r"no port 'byy' \(did you mean 'by'\?\)"):
        node.static_ints("byy")
    graph = b.build_and_reset([y])
    for check_finite in (False, True):
        assert gs.simulate(graph, {"x": [2]}, check_finite=check_finite)[0][0].tolist() == [207]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"weights": [], "limit": 0.0, "axes": [], "mode": "a", "dtype": DataType.DT_FLOAT, "flags": []},
        {"weights": (0.1, 2), "limit": 1e-30, "axes": [1, -1], "mode": "b", "dtype": np.int8, "flags": [True, False]},
    ],
)
def test_attributes_can_be_lists_of_floats_and_optional(given):
    @operator(SAME)
    def Configured(
        x: Operand,
        *,
        weights: Sequence[float] = (1.5,),
        flags: Sequence[bool] = (),
        limit: float | None = None,
        axes: Sequence[int] | None = None,
        mode: Literal["a", "b"] | None = None,
        dtype: DataType | None = None,
    ):
        return emit(Configured, locals())

    graph = graph_of(lambda x: Configured(x, **given), [np.ones(1)])
    attrs = gs.load(graph.save("g.pbtxt")).nodes[-1].attrs
    assert attrs == graph.nodes[-1].attrs
    assert attrs["weights"] == tuple(given.get("weights", [1.5])) and attrs["limit"] == given.get("limit")
    with pytest.raises(gs.GraphError, match="weights must be a finite number"):
        graph_of(lambda x: Configured(x, weights=["1"]), [np.ones(1)])


def test_attributes_that_a_file_could_not_hold_are_refused():
    with pytest.raises(DeclarationError, match="an attribute cannot have the type"):

        @operator(SAME)
        def WithDict(x: Operand, *, table: dict): ...

    with pytest.raises(DeclarationError, match="limit of WithDefault must default to None"):

        @operator(SAME)
        def WithDefault(x: Operand, *, limit: float | None = 1.0): ...


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"packed_port": "x2"}, "need the port 'x2'"),
        ({"addends": {0: ("bias",)}}, "need the port 'bias'"),
        ({"collective": Collective()}, "need the attribute 'group'"),
        ({"random": True}, "need the attribute 'stream'"),
        ({"matmul": True}, "must name its transpose_flags"),
        ({"role": Role.CONSTANT}, "which another operator has"),
    ],
)
def test_traits_are_checked_against_the_signature(traits, message):
    with pytest.raises(DeclarationError, match=message):
        declare_unary(**traits)


def test_a_misspelt_trait_or_parameter_is_refused():
    with pytest.raises(TypeError, match="elementwize"):
        declare_unary(elementwize=True)
    with pytest.raises(DeclarationError, match=r"the gradient rule of Unary has the parameter 'dyy' \(did you mean"):
        declare_unary().gradient(lambda dyy: {})
    with pytest.raises(DeclarationError, match=r"the decomposition rule of Unary has the parameter '\*\*rest'"):
        gs.ir.REGISTRY["Unary"].decomposition(lambda x, **rest: x)


def test_nothing_can_be_declared_twice():
    unary = declare_unary()
    with pytest.raises(DeclarationError, match="already an operator named Unary"):
        declare_unary()
    unary.decomposition(lambda x: -x)
    with pytest.raises(DeclarationError, match="the decomposition rule of Unary is declared twice"):
        unary.decomposition(lambda x: x)
    with pytest.raises(DeclarationError, match="its traits say that it has no gradient"):
        ops.Round.gradient(lambda dy: {"x": dy})


def test_a_table_takes_only_operators_and_each_once():
    table = OpTable("kernel")
    table.register(ops.Add)(len)
    with pytest.raises(DeclarationError, match="Add already has a kernel"):
        table.register(ops.Sub, ops.Add)(len)
    for wrong in ("Mul", ops.Dropout):
        with pytest.raises(DeclarationError, match="a kernel belongs to an operator"):
            table.register(wrong)(len)


def test_a_misspelt_port_in_what_a_rule_returns_is_refused():
    unary = declare_unary()
    unary.gradient(lambda dy: {"X": dy})
    unary.sharding(lambda: [Label({"z": 0}, {0: 0}, 2)])
    with pytest.raises(DeclarationError, match="Unary has no port 'X'"):
        graph_of(lambda x: gs.grad(unary(x), [x]), [np.ones(2)])
    with pytest.raises(DeclarationError, match="Unary has no port 'z'"):
        gs.shard(graph_of(unary, [np.ones(2)]), nproc=2)


@pytest.mark.parametrize(
    ("decomposition", "message"),
    [
        (lambda op, x: [x], "gives 1 outputs, but the operator has 2"),
        (lambda op, x: [x, x[:1]], r"gives the shape \[1\]"),
        (lambda op, x: op(x), "uses Pair"),
        (lambda op, x: [x, ops.HcomAllReduce(x, "sum", "hccl_world_group")], "uses HcomAllReduce"),
    ],
)
def test_a_decomposition_must_fit_its_operator(decomposition, message):
    @operator(lambda x: [x, x])
    def Pair(x: Operand):
        return emit_all(Pair, locals())

    Pair.decomposition(lambda x: decomposition(Pair, x))
    with pytest.raises(DeclarationError, match=f"the decomposition of Pair {message}"):
        compute(Pair, np.ones(2))


@pytest.mark.slow
def test_an_operator_that_cannot_run_is_refused_when_the_kernels_are_imported():
    program = (
        "from graphsdk.ops.define import *\n"
        "@operator(lambda x: x)\n"
        "def Idle(x: Operand): ...\n"
        "import graphsdk.runtime.engines.kernels"
    )
    assert "DeclarationError: Idle cannot run" in run(sys.executable, "-c", program).stderr


def test_an_operator_behaves_as_a_function():
    assert list(inspect.signature(ops.Swish).parameters) == ["x", "scale"]
    assert ops.Swish.__name__ == "Swish" and pickle.loads(pickle.dumps(ops.Swish)) is ops.Swish
    help_text = pydoc.render_doc(ops.Swish, renderer=pydoc.plaintext)
    assert "Swish(x:" in help_text and "also known as SiLU" in help_text
