"""The gradients of MatmulReduceScatter and AllGatherMatmul are those of the single-device program."""

import numpy as np
import pytest
import torch
from support import WORLD, assert_close, feed_of

import graphsdk as gs
from graphsdk import ops

pytestmark = pytest.mark.filterwarnings("error::graphsdk.CheckWarning")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) / 2 for shape in shapes]


def total(x):
    return ops.ReduceSum(x, [], noop_with_empty_axes=False)


def assert_like_torch(build, in_torch, arrays, dims, size=2, *, rows=None):
    """Split each array along its dimension, or replicate it for None, and return the graph of `build`'s gradients."""

    def parts(wholes, rank):
        pairs = zip(wholes, dims, strict=True)
        return [whole if dim is None else np.split(whole, size, dim)[rank] for whole, dim in pairs]

    b = gs.GraphBuilder()
    xs = []
    for at, (part, dim) in enumerate(zip(parts(arrays, 0), dims, strict=True)):
        shape = [rows, *part.shape[1:]] if rows and at == 0 else part.shape
        xs.append(b.create_input(at, name=f"x{at}", data_type=part.dtype, shape=shape, replicated=dim is None))
    graph = b.build_and_reset(build(*xs))
    results = gs.simulate(graph, [feed_of(parts(arrays, rank)) for rank in range(size)])

    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = [dx.numpy() for dx in torch.autograd.grad(in_torch(*inputs), inputs, materialize_grads=True)]
    for rank, own in enumerate(results):
        for got, want in zip(own, parts(expected, rank), strict=True):
            assert_close(got, want, 100)
    return graph


def backward_collectives(graph):
    """Those that move more than a number."""
    nodes = [node for node in graph.nodes if node.traits.collective and node.provenance.gradient_of]
    return [node.op.name for node in nodes if node.types and node.type.shape]


MLP_DIMS = [0, 1, 0, 0]  # of x, up, its bias, and down


def mlp(x, up, bias, down, size=2, group=WORLD, **options):
    hidden = ops.Tanh(ops.AllGatherMatmul(x, up, bias, group=group, rank_size=size, **options).y)
    return total(ops.Sin(x + ops.MatmulReduceScatter(hidden, down, group=group, rank_size=size)))


def mlp_in_torch(x, up, bias, down):
    return (x + torch.tanh(x @ up + bias) @ down).sin().sum()


@pytest.mark.parametrize(("size", "x_shape", "rows"), [(2, (6, 4), None), (3, (6, 2, 4), None), (2, (6, 2, 4), "s")])
@pytest.mark.parametrize("is_gather_out", [True, False])
def test_a_sequence_parallel_mlp(size, x_shape, rows, is_gather_out):
    def build(*xs):
        return gs.grad(mlp(*xs, size, is_gather_out=is_gather_out), xs, sum_over=WORLD)

    graph = assert_like_torch(build, mlp_in_torch, normal(x_shape, (4, 6), (6,), (6, 4)), MLP_DIMS, size, rows=rows)
    assert backward_collectives(graph) == ["HcomAllGather"] * (1 if is_gather_out else 2) + ["HcomReduceScatter"]


def test_only_the_gradients_that_are_asked_for_communicate():
    def collectives(index):
        b = gs.GraphBuilder()
        xs = [b.create_input(at, shape=[4, 4]) for at in range(2)]
        y, _ = ops.AllGatherMatmul(*xs, group=WORLD, rank_size=2, is_gather_out=False)
        return backward_collectives(b.build_and_reset(gs.grad(y, [xs[index]], sum_over=WORLD)))

    assert [collectives(0), collectives(1)] == [["HcomReduceScatter"], ["HcomAllGather"]]


def test_second_derivatives():
    def build(*xs):
        first = gs.grad(ops.HcomAllReduce(mlp(*xs), "sum", WORLD), xs)
        return gs.grad(sum(total(dx * dx) for dx in first), xs, sum_over=WORLD)

    def in_torch(*xs):
        return sum(dx.square().sum() for dx in torch.autograd.grad(mlp_in_torch(*xs), xs, create_graph=True))

    assert_like_torch(build, in_torch, normal((6, 4), (4, 6), (6,), (6, 4)), MLP_DIMS)


@pytest.mark.parametrize("arrange", [lambda whole: whole, lambda whole: ops.Reshape(whole, [6, 4])])
def test_a_second_product_of_gather_out_shares_the_reduce_scatter(arrange):
    def build(x, gate, up):
        y, whole = ops.AllGatherMatmul(x, gate, group=WORLD, rank_size=2, is_trans_b=True)
        return gs.grad(ops.Tanh(y) * (arrange(whole) @ up), [x, gate, up], sum_over=WORLD)

    def in_torch(x, gate, up):
        return (torch.tanh(x @ gate.T) * (x @ up)).sum()

    graph = assert_like_torch(build, in_torch, normal((6, 4), (6, 4), (4, 6)), [0, 0, 1])
    assert backward_collectives(graph) == ["HcomReduceScatter"]


@pytest.mark.parametrize("uses_y", [True, False])
def test_gather_out_in_a_shared_loss(uses_y):
    def build(x, w):
        y, whole = ops.AllGatherMatmul(x, w, group=WORLD, rank_size=2)
        loss = total(ops.Sin(whole))
        return gs.grad(loss + ops.HcomAllReduce(total(ops.Sin(y)), "sum", WORLD) if uses_y else loss, [x, w])

    assert_like_torch(build, lambda x, w: x.sin().sum() + uses_y * (x @ w).sin().sum(), normal((6, 4), (4, 6)), [0, 1])


def test_a_replicated_weight_makes_the_product_a_shared_value():
    def build(*xs):
        return gs.grad(ops.Sin(ops.AllGatherMatmul(*xs, group=WORLD, rank_size=2).y), xs)

    arrays = normal((6, 4), (4, 6), (6,))
    graph = assert_like_torch(build, lambda x, w, bias: (x @ w + bias).sin().sum(), arrays, [0, None, None])
    assert backward_collectives(graph) == []


def test_a_split_weight_does_not_give_a_shared_loss():
    b = gs.GraphBuilder()
    x, w = (b.create_input(at, name=f"x{at}", shape=[2, 2]) for at in range(2))
    graph = b.build_and_reset(gs.grad(ops.AllGatherMatmul(x, w, group=WORLD, rank_size=2).y, [w]))
    with pytest.raises(gs.RunError, match="theirs differ"):
        gs.simulate(graph, [feed_of([np.eye(2), np.eye(2) * rank]) for rank in range(2)])


def test_a_scattered_product_with_transposes_and_a_shared_bias():
    def build(x, w, bias):
        y = ops.MatmulReduceScatter(x, w, bias / 2, group=WORLD, rank_size=2, is_trans_a=True, is_trans_b=True)
        return gs.grad(ops.Sin(y), [x, w, bias], sum_over=WORLD)

    arrays = normal((4, 6), (5, 4), (5,))
    assert_like_torch(build, lambda x, w, bias: (x.T @ w.T + bias).sin().sum(), arrays, [0, 1, None])


def test_sequence_and_data_parallelism():
    arrays = normal((8, 4), (4, 6), (6,), (6, 4))

    def parts(x, up, bias, down, rank):
        return [np.split(x, 4)[rank], *(np.split(*cut)[rank % 2] for cut in ((up, 2, 1), (bias, 2), (down, 2)))]

    b = gs.GraphBuilder()
    tp, dp = b.create_group("tp", [[0, 1], [2, 3]]), b.create_group("dp", [[0, 2], [1, 3]])
    xs = [
        b.create_input(at, name=f"x{at}", data_type=part.dtype, shape=part.shape, replicated=dp if at else False)
        for at, part in enumerate(parts(*arrays, 0))
    ]
    graph = b.build_and_reset(gs.grad(mlp(*xs, size=0, group=tp), xs, sum_over=[tp, dp]))
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = [dx.numpy() for dx in torch.autograd.grad(mlp_in_torch(*inputs), inputs)]
    for rank, own in enumerate(gs.simulate(graph, [feed_of(parts(*arrays, rank)) for rank in range(4)])):
        for got, want in zip(own, parts(*expected, rank), strict=True):
            assert_close(got, want, 100)
