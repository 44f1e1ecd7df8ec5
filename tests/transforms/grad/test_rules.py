"""Each operator's gradient, against torch's autograd and against finite differences."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_case import Case, between, fixed, indices
from op_cases import CASES
from support import (
    ENGINES,
    assert_close,
    assert_same_bits,
    compute,
    feed_of,
    gradients_of,
    graph_of,
    in_stock_onnxruntime,
    slope_along,
    widened,
)

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.ir import REGISTRY, Effect


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.square().mean(list(range(-gamma.dim(), 0)), True) + epsilon).rsqrt()
    return F.rms_norm(x, gamma.shape, gamma, epsilon), rstd


def layer_norm(x, gamma, beta, start, epsilon):
    variance, mean = torch.var_mean(x, list(range(start, x.dim())), correction=0, keepdim=True)
    return F.layer_norm(x, x.shape[start:], eps=epsilon) * gamma + beta, mean, variance


def write_at(var, starts, updates):
    starts = starts.expand(len(var)).tolist()
    return torch.stack([v.slice_scatter(u, 1, s, s + 2) for v, s, u in zip(var, starts, updates, strict=True)])


def cross_entropy(x, labels):
    return F.cross_entropy(x.movedim(-1, 1), labels.long(), reduction="none"), x.softmax(-1) - F.one_hot(
        labels.long(), 4
    )


def scatter(how):
    return lambda x, i, u: x.scatter_reduce(1, i % 5, u, how) if how else x.scatter(1, i % 5, u)


SAME_NAME = (
    "Add Sub Mul Div Pow Maximum Minimum Neg Abs Relu Exp Log Sqrt Rsqrt Sin Cos Tanh Erf Sigmoid MatMul Squeeze"
)
IN_TORCH = {name: getattr(torch, name.lower()) for name in SAME_NAME.split()} | {
    "RealDiv": torch.div,
    "Div by another dtype": torch.div,
    "Gelu": lambda x: F.gelu(x, approximate="tanh"),
    "GeluV2": F.gelu,
    "GeluV2 tanh": lambda x: F.gelu(x, approximate="tanh"),
    "Swish": F.silu,
    "Swish scaled": lambda x: x * torch.sigmoid(1.7 * x),
    "Identity": lambda x: x,
    "Select": torch.where,
    "SelectV2": torch.where,
    "Exp to a base": lambda x: torch.exp2(0.5 * x - 1),
    "Log to a base": lambda x: torch.log10(0.5 * x + 3),
    "MaskedFill": lambda x, mask: x.masked_fill(mask, -3),
    "Fill": lambda v: v.expand(2, 3),
    "Fill by a fed shape": lambda sizes, v: v.expand(*sizes),
    "Reshape": lambda x: x.reshape(-1, 6),
    "Reshape by a fed shape": lambda x, sizes: x.reshape(*sizes),
    "Reshape a run": lambda x: x.reshape(2, 3, 2, 2),
    "Transpose": lambda x: x.permute(2, 0, 1),
    "Unsqueeze": lambda x: x[None, :, :, None],
    "Squeeze one": lambda x: x[..., 0],
    "BroadcastTo": lambda x: x.expand(2, 3, 4),
    "ConcatV2": lambda *x: torch.cat(x, 1),
    "Split": lambda x: x.chunk(2, 2),
    "SplitV": lambda x: x.split([1, 3, 0], -1),
    "Slice": lambda x: x[:, 1:, 1:3],
    "Slice at fed offsets": lambda x, start: x[start[0] :][:2],
    "StridedSlice": lambda x: x[-1, None].flip(-1)[..., ::2],
    "GatherV2": lambda x, i: x[:, i],
    "GatherV2 in batches": lambda x, i: torch.stack([part[:, own] for part, own in zip(x, i, strict=True)]),
    "GatherElements": lambda x, i: x.gather(1, i.long() % 3),
    "UnsortedSegmentSum": lambda x, i: x.new_zeros(5, 4).index_add(0, i.flatten(), x.flatten(0, 1)),
    "ScatterElements none": scatter(None),
    "ScatterElements add": scatter("sum"),
    "ScatterElements mul": scatter("prod"),
    "Scatter": write_at,
    "Scatter at one index": write_at,
    "ReduceSum": lambda x: x.sum((0, -1)),
    "ReduceSum of no axes": lambda x: x,
    "ReduceSum of all": torch.sum,
    "ReduceMean": lambda x: x.mean(1, True),
    "ReduceMax": lambda x: x.amax((1, 2)),
    "ReduceMin": lambda x: x.amin(0),
    "TopKV2": lambda x: x.topk(3),
    "TopKV2 smallest": lambda x: x.topk(2, 0, largest=False),
    "SoftmaxV2": lambda x: x.softmax(-1),
    "SoftmaxV2 over two axes": lambda x: (x - x.logsumexp((0, 2), True)).exp(),
    "MatMul transposed with bias": lambda a, b, bias: a.T @ b.T + bias,
    "BatchMatMul": torch.matmul,
    "BatchMatMul of int8 and float": lambda a, b: a.double() @ b,
    "BatchMatMulV2": lambda a, b, bias: a @ b.T + bias,
    "RmsNorm": rms_norm,
    "RmsNorm over two": lambda *x: rms_norm(*x, 0.1),
    "AddRmsNorm": lambda a, b, gamma: (*rms_norm(a + b, gamma), a + b),
    "LayerNorm": lambda *x: layer_norm(*x, 0, 1e-7),
    "LayerNorm of rows": lambda *x: layer_norm(*x, 2, 1e-5),
    "LayerNorm with narrow parameters": lambda *x: layer_norm(*x, 1, 1e-7),
    "RotaryMul": lambda x, cos, sin: x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin,
    "MoeGatingTopKSoftmax": lambda x, _: x.softmax(-1).topk(2)[:1],
    "Cross-entropy": cross_entropy,
    "MseLoss": F.mse_loss,
    "MseLoss summed": lambda a, b: F.mse_loss(a, b, reduction="sum"),
}


def branching(cond, x, w):
    b = gs.GraphBuilder()
    product = b.build_and_reset(
        [ops.Tanh(b.create_input(0, data_type=x.data_type) * b.create_input(1, data_type=x.data_type))]
    )
    return ops.If(cond, [x, w], 1, product, b.build_and_reset([ops.Exp(b.create_input(0, data_type=x.data_type))]))


MORE = [
    Case("MatMulV2", ops.MatMulV2, lambda a, b, c: a @ b + c, [(3, 4), (4, 5), (5,)]),
    Case("adjoint", lambda a, b: ops.BatchMatMul(a, b, adj_x1=True), lambda a, b: a.mT @ b, [(2, 4, 3), (4, 5)]),
    Case("a matrix by a batch", ops.BatchMatMul, torch.matmul, [(3, 4), (2, 4, 5)]),
    Case("embedding", lambda x, i: ops.GatherV2(x, i, 0), lambda x, i: x[i], [(4, 3), indices(0, 4, 2, 6)]),
    Case("Cast", lambda x: ops.Cast(x, dst_type=DataType.DT_DOUBLE), lambda x: x, [(3,)]),
    Case("a filled value", lambda x, v: ops.MaskedFill(x, x > 0, v), lambda x, v: torch.where(x > 0, v, x), [(9,), ()]),
    Case("one tensor twice", lambda x: x * x / (x + 9), lambda x: x * x / (x + 9), [(3,)]),
    Case(
        "powers", lambda x: x**2 + x**3 + x**0 + 2**x, lambda x: x**2 + x**3 + x**0 + 2**x, [fixed([0, -1, 2], float)]
    ),
    Case("one part", lambda x: ops.Split(0, x, 3, num_split=3)[1], lambda x: x[1:2], [(3, 2)]),
    Case("only rstd", lambda *x: ops.RmsNorm(*x).rstd, lambda *x: rms_norm(*x)[1], [(3, 4), (4,)]),
    Case("one sine", ops.RotaryMul, IN_TORCH["RotaryMul"], [(3, 4), (4,), (3, 1)]),
    Case(
        "factors of zero",
        lambda *x: ops.ScatterElements(*x, axis=1, reduction="mul"),
        lambda x, i, u: x * torch.stack([u[0, :2].prod(), u[0, 2:4].prod()]),
        [between(1, 2, 1, 2), fixed([[0, 0, 1, 1]]), lambda _, dtype: np.array([[0, 2, 0, 0, 7]], dtype)],
    ),
    Case("If taken", branching, lambda _, x, w: torch.tanh(x * w), [fixed(1), (2, 3), (3,)]),
    Case("If not taken", branching, lambda _, x, w: x.exp(), [fixed(0), (2, 3), (3,)]),
]


def is_smooth_in_float64(case):
    """Whether finite differences can check the gradient of a row of op_cases.py."""
    if np.float64 not in case.dtypes:
        return False
    graph = graph_of(case.function, case.arrays(0, np.float64))
    in_double = [node for node in graph.nodes if node.type.dtype is DataType.DT_DOUBLE]
    is_blocked = any(node.traits.no_gradient for node in graph.nodes)
    is_blocked |= any(not node.traits.passes_gradient for node in in_double)
    return not is_blocked and graph.outputs[0].type.dtype is DataType.DT_DOUBLE


WITH_AUTOGRAD = [case._replace(reference=IN_TORCH[case.name]) for case in CASES if case.name in IN_TORCH] + MORE
# Any other row is checked without torch, so that a new operator needs no entry in this file.
DIFFERENTIABLE = WITH_AUTOGRAD + [case for case in CASES if case.name not in IN_TORCH and is_smooth_in_float64(case)]
each_case = pytest.mark.parametrize("case", DIFFERENTIABLE, ids=lambda case: case.name)
each_case_with_autograd = pytest.mark.parametrize("case", WITH_AUTOGRAD, ids=lambda case: case.name)


def by_autograd(function, arrays):
    inputs = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in map(widened, arrays)]
    results = function(*inputs)
    floats = [y for y in (results if isinstance(results, tuple) else [results]) if y.is_floating_point()]
    loss = sum(torch.sin(y + at).sum() for at, y in enumerate(floats))
    wanted = [x for x in inputs if x.requires_grad]
    return [dx.numpy() for dx in torch.autograd.grad(loss, wanted, materialize_grads=True)]


def has_gradient(op):
    has_rule = op.rules.gradient or op.rules.decomposition
    return has_rule and op.traits.passes_gradient and not isinstance(op.traits.no_gradient, str)


def test_every_operator_has_a_gradient_or_says_why_not():
    for op in REGISTRY.values():
        is_source_or_if = not op.ports or op is ops.If
        assert has_gradient(op) or op.traits.no_gradient or not op.traits.passes_gradient or is_source_or_if, (
            f"give {op.name} a gradient rule or a decomposition, or one of the traits stops_gradient, zero_gradient "
            "and no_gradient"
        )


def test_every_gradient_is_tested():
    graphs = [graph_of(gradients_of(case.function), case.arrays(0, np.float64)) for case in DIFFERENTIABLE]
    tested = {node.op.name for graph in graphs for node in graph.walk()}
    in_other_files = {"PromptFlashAttention", "IncreFlashAttention", "AttentionWithDropout", "AttentionGrad"}
    in_other_files |= {"ApplyDropout", "SumToShape"}
    expected = {name for name, op in REGISTRY.items() if has_gradient(op) and op.effect is Effect.NONE}
    assert expected - tested - in_other_files == set(), "give these a row in op_cases.py that takes float64"


@each_case_with_autograd
@pytest.mark.parametrize("engine", ENGINES)
def test_matches_autograd(case, engine):
    scales = {"float64": 100, "float32": 10, "float16": 40}
    for dtype in (np.float64, np.float32, np.float16):
        arrays = case.arrays(0, dtype)
        got = compute(gradients_of(case.function), *arrays, engine=engine)
        assert [dx.dtype for dx in got] == [x.dtype for x in arrays if x.dtype.kind == "f"]
        for dx, want in zip(got, by_autograd(case.reference, arrays), strict=True):
            assert_close(dx, want, scales[dx.dtype.name])


@each_case
@pytest.mark.parametrize("order", [1, 2])
def test_matches_finite_differences(case, order):
    function = case.function if order == 1 else gradients_of(case.function)
    exact, estimate = slope_along(function, case.arrays(1, np.float64))
    assert exact == pytest.approx(estimate, rel=1e-5, abs=1e-6)


@each_case_with_autograd
@pytest.mark.parametrize("sizes", ["named", "unknown", "unknown rank"])
def test_with_open_shapes(case, sizes):
    arrays = case.arrays(2, np.float64)
    shapes = {"named": lambda i, a: [f"n{n}" for n in a.shape], "unknown": lambda i, a: [-1] * a.ndim}
    try:
        graph = graph_of(gradients_of(case.function), arrays, shapes.get(sizes, lambda i, a: None))
    except gs.GraphError as error:
        assert sizes == "unknown rank" and "give the inputs shapes" in str(error)
        assert case.name.startswith(("RmsNorm", "AddRmsNorm", "only rstd", "LayerNorm", "GatherV2", "Scatter"))
        return
    for dx, want in zip(gs.simulate(graph, feed_of(arrays))[0], by_autograd(case.reference, arrays), strict=True):
        assert_close(dx, want, 100)


@each_case
def test_a_backward_graph_dumps_exports_and_shards(case):
    arrays = [np.float32(x) if x.dtype.kind == "f" else x for x in case.arrays(3, np.float32)]
    arrays = list(map(np.asarray, arrays))
    graph, feeds = graph_of(gradients_of(case.function), arrays), feed_of(arrays)
    (expected,) = gs.simulate(graph, feeds)
    assert_same_bits(gs.simulate(gs.load(graph.save("g.pbtxt")), feeds)[0], expected)
    others = [in_stock_onnxruntime(graph, feeds)]
    for name, array in feeds.items():
        for dim in (dim for dim, size in enumerate(array.shape) if size > 1 and array.dtype.kind == "f"):
            program = gs.shard(graph, nproc=2, hints={name: dim})
            assert gs.check(program) == []
            others += gs.simulate(program, feeds)
    for results in others:
        for got, want in zip(results, expected, strict=True):
            assert_close(got, want, 10)


def test_a_named_size_may_turn_out_to_be_one():
    graph = graph_of(lambda a, b: gs.grad(a * b, [a, b]), [np.ones(1)] * 2, lambda i, a: ["mn"[i]])
    da, db = gs.simulate(graph, {"x0": np.array([2.0]), "x1": np.array([1.0, 2, 4])})[0]
    assert (da.tolist(), db.tolist()) == ([7], [2, 2, 2])


def test_of_updates_to_one_place_only_the_one_that_stays_has_a_gradient():
    def function(data, updates):
        y = ops.ScatterElements(data, [1, 1], updates)
        return [y, *gs.grad(y, [data, updates])]

    y, ddata, dupdates = compute(function, np.zeros(2), [5.0, 7.0])
    assert (ddata.tolist(), dupdates.tolist()) == ([1, 0], [y[1] == 5, y[1] == 7])


def test_ties_share_the_gradient():
    def function(x):
        return gs.grad(ops.ReduceMax(x, [0]), [x]) + gs.grad(ops.Maximum(x, 3), [x])

    assert [dx.tolist() for dx in compute(function, [3.0, 1, 3])] == [[0.5, 0, 0.5]] * 2
