"""A decomposition means what its operator does, and with nothing else it carries the operator through every stage."""

import collections

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    ENGINES,
    WORLD,
    assert_close,
    compute,
    feed_of,
    graph_of,
    in_stock_onnxruntime,
    random_array,
    widened,
)
from sweep_cases import SWEPT

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.builder import draft_of
from graphsdk.ir import REGISTRY
from graphsdk.ops.define import Operand, emit, emit_all, operator
from graphsdk.ops.rules.tensors import known_shape
from graphsdk.runtime.engines.kernels import KERNELS
from graphsdk.transforms.decompose import decompose

each_engine = pytest.mark.parametrize("engine", ENGINES)


def decomposable(case):
    graph = graph_of(case.function, case.arrays(0, case.dtypes[0]))
    return {node.op.name for node in graph.nodes if node.op.rules.decomposition}


def kinds(graph):
    return collections.Counter(node.op.name for node in graph.nodes)


CASES = [case for case in SWEPT if decomposable(case)]


def test_every_decomposition_has_a_case():
    assert set().union(*map(decomposable, CASES)) == {name for name, op in REGISTRY.items() if op.rules.decomposition}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_decomposition_gives_every_output_of_its_operator(case):
    for dtype in case.dtypes:
        arrays = case.arrays(1, dtype)
        graph = decompose(graph_of(case.function, arrays), lambda node: True)
        assert not any(node.op.rules.decomposition for node in graph.nodes)
        expected = case.reference(*map(widened, arrays))
        results = gs.simulate(graph, feed_of(arrays))[0]
        kernels = compute(case.function, *arrays)
        assert [result.dtype for result in results] == [result.dtype for result in kernels]
        for got, want in zip(results, expected if isinstance(expected, tuple | list) else [expected], strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "incremental"])
@pytest.mark.parametrize("scale_shape", [(), (1,), (32,), (4, 1, 8)])
@pytest.mark.parametrize("has_offset", [False, True])
def test_the_decomposition_of_attention_quantizes_its_output(layout, scale_shape, has_offset):
    rng = np.random.default_rng(0)
    queries = 1 if layout == "incremental" else 5
    q, k, v = (rng.standard_normal(shape) for shape in [(2, 4, queries, 8), (2, 2, 6, 8), (2, 2, 6, 8)])
    scale, offset = rng.uniform(50, 300, scale_shape), rng.uniform(-9, 9, scale_shape) * has_offset
    exact = F.scaled_dot_product_attention(*map(torch.tensor, (q, k, v)), scale=0.5, enable_gqa=True).numpy()
    per_channel = (4, 1, 8) if scale.size > 1 else ()
    want = np.clip(np.rint(exact * scale.reshape(per_channel) + offset.reshape(per_channel)), -128, 127)
    assert want.min() == -128 or want.max() == 127

    def in_layout(x, layout):
        x = x if layout == "BNSD" else x.swapaxes(1, 2)
        return x.reshape(*x.shape[:2], -1) if layout == "BSH" else x

    settings = {"num_heads": 4, "num_key_value_heads": 2, "scale_value": 0.5, "quant_scale2": scale}
    settings["quant_offset2"] = np.asarray(offset) if has_offset else None

    def function(q, k, v):
        if layout == "incremental":
            return ops.IncreFlashAttention(q, [k[:1], k[1:]], [v[:1], v[1:]], input_layout="BNSD", **settings)
        return ops.PromptFlashAttention(q, k, v, input_layout=layout, **settings)

    layouts = "BNSD" if layout == "incremental" else layout
    arrays = [in_layout(x, layouts[:4]) for x in (q, k, v)]
    graph = graph_of(function, arrays)
    for form in (graph, decompose(graph, lambda node: True)):
        (got,) = gs.simulate(form, feed_of(arrays))[0]
        assert got.dtype == np.int8 and got.tolist() == in_layout(want, layouts[-4:]).tolist()


def test_the_decomposition_of_attention_ignores_what_lies_past_the_lengths():
    q, k, v = (random_array(np.random.default_rng(seed), (2, 1, 4, 8)) for seed in range(3))
    k[0, :, 2:] = v[0, :, 2:] = np.nan

    def function(q, k, v):
        y = ops.PromptFlashAttention(q, k, v, actual_seq_lengths_kv=[2, 4], num_heads=1, input_layout="BNSD")
        return [y, *gs.grad(y, [q, k, v])]

    graph = graph_of(function, [q, k, v])
    by_kernel, *gradients = gs.simulate(graph, feed_of([q, k, v]))[0]
    assert np.isfinite([by_kernel, *gradients]).all()
    assert_close(gs.simulate(decompose(graph, lambda node: True), feed_of([q, k, v]))[0][0], by_kernel)


@pytest.mark.parametrize(("op", "reference"), [(ops.Softplus, F.softplus), (ops.Mish, F.mish)])
class TestOperatorsThatHaveOnlyADecomposition:
    X = np.array([-30, -9, -1, -1e-9, 0, 0.3, 2, 19.0])

    def test_they_have_no_other_rule(self, op, reference):
        assert op not in KERNELS and not op.rules.gradient and not op.rules.sharding

    @each_engine
    def test_two_derivatives_match_torch_to_their_last_digits(self, op, reference, engine):
        def function(x):
            (slope,) = gs.grad(op(x), [x])
            return [op(x), slope, *gs.grad(slope, [x])]

        x = torch.tensor(self.X, requires_grad=True)
        (slope,) = torch.autograd.grad(reference(x).sum(), x, create_graph=True)
        expected = [reference(x), slope, *torch.autograd.grad(slope.sum(), x)]
        for got, want in zip(compute(function, self.X, engine=engine), expected, strict=True):
            np.testing.assert_allclose(got[:-1], want.detach()[:-1], rtol=1e-9)
            np.testing.assert_allclose(got[-1], want.detach()[-1], atol=1e-12)

    def test_they_stay_one_node_in_a_split_mlp(self, op, reference):
        rng = np.random.default_rng(0)
        x, up, down = (random_array(rng, shape) for shape in [(3, 16), (16, 64), (64, 16)])
        program = gs.shard(graph_of(lambda x: op(x @ up) @ down, [x]), nproc=2)
        (node,) = (node for node in program.graphs[0].nodes if node.op is op)
        assert node.type.shape == (3, 32) and kinds(program.graphs[0])["HcomAllReduce"] == 1
        assert gs.check(program) == []
        for (got,) in gs.simulate(program, feed_of([x])):
            assert_close(got, reference(torch.tensor(x @ up)).numpy() @ down, 10)

    def test_they_convert_to_fixed_point(self, op, reference):
        x = np.linspace(-100, 100, 4001)
        (got,) = gs.simulate(gs.fixed_point(graph_of(op, [x])), feed_of([x]))[0]
        exact = reference(torch.tensor(x)).numpy()
        assert (abs(got - exact) < 1e-4 * np.maximum(1, abs(x))).all()

    @each_engine
    def test_a_run_reports_them_under_their_own_name(self, op, reference, engine):
        graph = graph_of(lambda x: op(ops.Log(x)).named("own") + 1, [self.X])
        y, fetched = gs.simulate(graph, feed_of([abs(self.X) + 1]), fetch=["own"], engine=engine)[0]
        assert_close(fetched, y - 1)


@pytest.fixture
def affine(scratch_operators):
    """An operator that is not element-wise, has two outputs, and needs to know a rank."""

    @operator(lambda x, w: [x.with_shape(x.shape and (*x.shape[:-1], w.shape[1])), x.with_shape(())])
    def Affine(x: Operand, w: Operand, bias: Operand):
        return emit_all(Affine, locals())

    @Affine.decomposition
    def _(x, w, bias):
        return [x @ w + bias, ops.ReduceSum(x, list(range(len(known_shape(x)))))]

    return Affine


RNG = np.random.default_rng(0)
X, W, BIAS = (random_array(RNG, shape) for shape in [(3, 32), (32, 64), (64,)])


def assert_is_affine(results, scale=10):
    for got, want in zip(results, (widened(X) @ W + BIAS, widened(X).sum()), strict=True):
        assert_close(got, want, scale)


@each_engine
@pytest.mark.parametrize("shape", [(3, 32), ("n", -1), None])
@pytest.mark.parametrize("check_finite", [False, True])
def test_a_composite_runs_whatever_is_known_of_its_shapes(affine, engine, shape, check_finite):
    graph = graph_of(lambda x: affine(x, W, BIAS), [X], lambda *_: shape)
    assert_is_affine(gs.simulate(graph, feed_of([X]), engine=engine, check_finite=check_finite)[0])


def test_a_composite_runs_in_a_branch_and_on_constants(affine):
    branch = graph_of(lambda x: affine(x, W, BIAS), [X], lambda *_: None)
    assert_is_affine(compute(lambda x: ops.If(1, [x], 2, branch, branch), X))
    assert_is_affine(compute(lambda x: affine(draft_of(x).constant(X), W, BIAS), X))


def test_a_composite_is_split_exported_and_converted(affine):
    graph = graph_of(lambda x: affine(x, W, BIAS), [X])
    program = gs.shard(graph, nproc=2)
    assert max(node.type.nbytes for node in program.graphs[0].nodes if node.is_constant) == W.nbytes // 2
    for form in (program, gs.shard(graph, nproc=2, hints={"Affine_0:0": 1})):
        assert_is_affine(gs.simulate(form, feed_of([X]))[1])
    assert_is_affine(in_stock_onnxruntime(graph, feed_of([X])))
    assert_is_affine(map(np.float32, gs.simulate(gs.fixed_point(graph), feed_of([X]))[0]))
    quantized = gs.quantize(graph, "q8_0")
    assert any(node.type.dtype is DataType.DT_Q8_0 for node in quantized.nodes)
    assert_is_affine(gs.simulate(quantized, feed_of([X]))[0], scale=5000)


def test_the_checker_sees_into_a_composite(affine):
    graph = graph_of(lambda x: ops.HcomAllReduce(affine(x, W, BIAS)[0], "sum", WORLD), [X])
    (finding,) = gs.check(graph, nproc=2)
    assert finding.code == "counted-n-times" and f"Affine_0/Add_0 ({__file__}:" in str(finding)


def test_fixed_point_says_which_step_it_cannot_convert(scratch_operators):
    @operator(lambda x: x)
    def Bump(x: Operand):
        return emit(Bump, locals())

    Bump.decomposition(lambda x: ops.Exp(-ops.Mish(x)) + 1)
    with pytest.raises(
        gs.GraphError, match=r"Bump_0 \(.*Bump has no fixed-point form, because it is computed with Exp"
    ):
        gs.fixed_point(graph_of(Bump, [X]))
