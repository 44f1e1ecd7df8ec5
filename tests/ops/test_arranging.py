"""Particular values and refusals of the operators that sort, pick, repeat or multiply along dimensions."""

import numpy as np
import pytest
import torch
from support import ENGINES, TARGETS, assert_close, compiled_for, compute, compute_on, feed_of, graph_of

import graphsdk as gs
from graphsdk import DataType, ops

each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.mark.parametrize("target", ["torch", "export"])
def test_the_gradients_of_products_are_right_at_zeros(target):
    x = np.array([[2, 0, 3, 0, 5], [1.5, 2, 0, -1, 4]])

    def two_orders(loss, x, grad):
        (first,) = grad(loss, x)
        return [first, *grad((first + 1) ** 2, x)]

    def function(x):
        losses = [ops.Cumprod(x, 1), ops.ReduceProd(x, [1]), ops.ReduceProd(x[:, :3], [0, 1])]
        return [dx for loss in losses for dx in two_orders(loss, x, lambda y, x: gs.grad(y, [x]))]

    def by_autograd(y, x):
        return torch.autograd.grad(y.sum(), x, create_graph=True)

    leaf = torch.tensor(x, requires_grad=True)
    running = [leaf[:, 0]]
    for column in leaf.T[1:]:
        running.append(running[-1] * column)
    losses = [torch.stack(running), running[-1], running[2][0] * running[2][1]]
    expected = [dx.detach().numpy() for loss in losses for dx in two_orders(loss, leaf, by_autograd)]
    for got, want in zip(compute_on(target, function, x), expected, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("ours", "theirs"), [("max", "amax"), ("min", "amin"), ("mul", "prod")])
def test_ties_in_a_scatter_share_the_gradient_as_in_torch(ours, theirs):
    x, places, updates = np.array([2.0, 1, 5]), np.array([0, 0, 1, 1, 1]), np.array([2.0, 2, 3, 3, -1])

    def function(x, updates):
        y = ops.ScatterNdUpdate(x, places[:, None], updates, reduction=ours)
        return [y, *gs.grad(y * y, [x, updates])]

    leaves = [torch.tensor(array, requires_grad=True) for array in (x, updates)]
    y = leaves[0].scatter_reduce(0, torch.tensor(places), leaves[1], theirs)
    for got, want in zip(compute(function, x, updates), [y, *torch.autograd.grad((y * y).sum(), leaves)], strict=True):
        assert_close(got, want.detach().numpy())


@each_target
def test_an_index_that_would_land_in_the_next_row_is_refused(target):
    problem = "out of data bounds" if target == "export" else r"indices\[..., 1\] holds 3, outside the range 0 to 2"
    with pytest.raises(Exception, match=problem):
        compute_on(target, ops.GatherNd, np.ones((2, 3)), [[0, 3]])


def test_a_negative_index_is_refused_with_the_remedy():
    with pytest.raises(gs.RunError, match="GatherNd_0.*pass negative_index_support=True"):
        compute(ops.GatherNd, np.ones((2, 3)), [[0, -1]])


@each_target
def test_one_index_picks_one_element(target):
    def function(x, place, update):
        return [ops.GatherNd(x, place), ops.ScatterNdUpdate(x, place, update)]

    picked, updated = compute_on(target, function, np.arange(6).reshape(2, 3), [1, 0], 9)
    assert (picked.tolist(), updated.tolist()) == (3, [[0, 1, 2], [9, 4, 5]])


@each_target
def test_multiples_and_depths_may_be_named_sizes(target):
    def function(x):
        results = [ops.Tile(x, ["n"]), ops.OneHot(x, "2*n", True, False, axis=0)]
        assert [y.shape for y in results] == [("n*n",), ("2*n", "n")]
        return results

    with compiled_for(target, function, [np.arange(2)], lambda *_: ["n"]) as run:
        tiled, codes = run(np.arange(3))
    assert tiled.tolist() == [0, 1, 2] * 3
    np.testing.assert_array_equal(codes, np.eye(6, 3, dtype=bool), strict=True)


@each_target
def test_what_follows_non_zero_has_a_size_that_depends_on_data(target):
    def function(x):
        picked = ops.GatherNd(x, ops.NonZero(x > 0))
        return [picked, *gs.grad(picked * picked, [x]), ops.NonZero(x, transpose=True, dtype=DataType.DT_INT32)]

    with compiled_for(target, function, [np.ones((2, 2))]) as run:
        for x in (np.array([[1.0, -2], [0, 3]]), np.zeros((2, 2))):
            for got, want in zip(run(x), [x[x > 0], 2 * x.clip(0), np.array(x.nonzero())], strict=True):
                assert_close(got, want)


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_non_zero_of_a_scalar_is_as_in_torch(value):
    assert compute(ops.NonZero, value)[0].shape == torch.tensor(value).nonzero().shape


@each_target
def test_a_diagonal_may_lie_far_outside_the_matrix(target):
    def function(x):
        return [triangle(x, diagonal=far) for triangle in (ops.Tril, ops.Triu) for far in (2**63 - 1, 1 - 2**63)]

    assert [got.sum() for got in compute_on(target, function, np.ones((2, 3)))] == [6, 0, 0, 6]


@pytest.mark.parametrize("operator", [ops.FloorDiv, ops.FloorMod, ops.Mod], ids=lambda operator: operator.name)
@pytest.mark.parametrize("engine", ENGINES)
def test_an_integer_division_by_zero_is_refused(operator, engine):
    with pytest.raises(gs.RunError, match="an integer is divided by zero"):
        compute(operator, [1, 2], [1, 0], engine=engine)


@each_target
def test_a_floor_division_does_not_round_its_quotient_up(target):
    assert compute_on(target, ops.FloorDiv, np.float32([1, -1]), np.float32(0.1))[0].tolist() == [9, -10]


def test_the_gradients_at_a_bound_and_at_zero_are_torchs():
    def function(x):
        results = [ops.ClipByValue(x, 0, 1), ops.Elu(x, alpha=0.5), ops.LeakyRelu(x, negative_slope=0.25)]
        return [gs.grad(y, [x])[0] for y in results]

    assert [dx.tolist() for dx in compute(function, [0.0, 1.0])] == [[1, 1], [0.5, 1], [0.25, 1]]


def test_a_scatter_in_fixed_point_adds_exactly():
    arrays = [np.array([100.0]), np.zeros((3, 1), np.int32), np.array([100, -120, 0.5])]
    graph = graph_of(lambda *x: ops.ScatterNdUpdate(*x, reduction="add"), arrays)
    assert gs.simulate(gs.fixed_point(graph), feed_of(arrays))[0][0].tolist() == [80.5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.GatherNd(x, [[0, 0, 0]]), "from 1 to x's rank, which is 2; it has 3"),
        (lambda x: ops.GatherNd(x, 0), "indices cannot be a scalar"),
        (lambda x: ops.ScatterNdUpdate(x, [[0]], x), r"updates must have the shape \[1, 3\]"),
        (lambda x: ops.ScatterNdUpdate(x > 0, [[0]], x[:1] > 0, reduction="add"), "x must be .*, not bool"),
        (lambda x: ops.Tile(x, [2]), "for 1 multiples, x must have 1 dimensions"),
        (lambda x: ops.Tile(x, [2, -1]), "cannot hold a negative size"),
        (lambda x: ops.Tril(x[0]), "at least 2 dimensions"),
        (lambda x: ops.OneHot(x, 3, 1, 0), "x must be .*, not float64"),
        (lambda x: ops.Sort(x, axis=2), "axis 2 is out of range"),
        (ops.SwiGlu, "dimension 1 of x must divide by 2, but it is 3"),
        (lambda x: ops.ReduceAny(x, [0]), "x must be bool"),
        (lambda x: ops.BitwiseAnd(x, x), "x1 must be .*, not float64"),
        (lambda x: ops.LogSoftmaxV2(x, axes=[0, -2]), "name a dimension twice"),
        (lambda x: ops.MoeInitRouting(x, [[0]], [[0]], active_num=0), r"expert_idx must have the shape \[2, 1\]"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(gs.GraphError, match=message):
        graph_of(function, [np.ones((2, 3))])
