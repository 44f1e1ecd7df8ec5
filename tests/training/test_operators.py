"""Dropout, the losses and the Apply operators."""

import numpy as np
import pytest
import torch
from support import ENGINES, assert_close, assert_same_bits, bfloat16, compute, feed_of, graph_of, in_stock_onnxruntime

import graphsdk as gs
from graphsdk import ops

ONES = np.ones((60, 500), np.float32)


def dropped(seed, p=0.25, x=ONES, **options):
    return compute(lambda x, seed: ops.Dropout(x, seed, p=p, **options), x, seed)[0]


def test_dropout_drops_its_share_and_keeps_the_mean():
    y = dropped(3)
    assert set(np.unique(y)) == {0, np.float32(1 / 0.75)}
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert (dropped(3, 0) == 1).all()


def test_dropout_takes_ges_name_for_its_rate():
    assert_same_bits([dropped(3, p=None, dropout_ratio=0.25)], [dropped(3)])
    with pytest.raises(gs.GraphError, match="give only one"):
        dropped(3, dropout_ratio=0.25)


def test_the_mask_is_the_one_that_released_checkpoints_were_trained_with():
    assert (dropped(7, 0.5, np.ones(16)) > 0).astype(int).tolist() == [0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1, 0, 0]


def test_seeds_streams_and_calls_are_independent():
    twice = compute(lambda x: [ops.Dropout(x, 3, p=0.25) for _ in range(2)], ONES)
    assert_same_bits(twice, [dropped(3), dropped(3, stream=1)])
    masks = [*twice, dropped(4), dropped(-3), dropped([3, 0]), dropped(3 + 2**32)]
    assert np.abs(np.corrcoef([mask.ravel() for mask in masks]) - np.eye(len(masks))).max() < 0.03


def in_a_branch(function, x):
    branch = graph_of(function, [ONES])
    return ops.If(True, [x], 1, branch, branch)[0]


def test_dropout_in_a_branch_has_a_mask_of_its_own_unless_it_names_its_stream():
    def drop(x, **options):
        return ops.Dropout(x, 3, p=0.25, **options)

    def build(x):
        nested = in_a_branch(lambda y: drop(y) + 2 * in_a_branch(drop, y), x)
        return [nested, drop(x), in_a_branch(drop, x), in_a_branch(lambda y: drop(y, stream=0), x), drop(x)]

    nested, *others = compute(build, ONES)
    assert_close(nested, dropped(3, stream=0) + 2 * dropped(3, stream=1))
    assert_same_bits(others, [dropped(3, stream=stream) for stream in (2, 3, 0, 4)])


def test_the_backward_pass_of_a_branch_drops_the_same():
    def build(x):
        y = in_a_branch(lambda inner: ops.Dropout(inner, 1, p=0.5), ops.Dropout(x, 1, p=0.5))
        return [y, *gs.grad(y, [x])]

    y, dx = compute(build, ONES)
    assert (y != 0).mean() == pytest.approx(0.25, abs=0.01)
    assert_same_bits([dx], [y])


@pytest.mark.parametrize("engine", ENGINES)
def test_the_backward_pass_drops_the_same(engine):
    y, dx = compute(lambda x: [y := ops.Dropout(x, 1, p=0.5), *gs.grad(y, [x])], ONES, engine=engine)
    assert_same_bits([dx], [y])


@pytest.mark.parametrize(("size", "dim"), [(2, 0), (3, 0), (3, 1)])
def test_shards_drop_what_one_device_drops(world, size, dim):
    graph = graph_of(lambda x: ops.Dropout(x, 3, p=0.25), [ONES], lambda *_: ["batch", 500])
    program = gs.shard(graph, nproc=size, hints={"x0": dim})
    assert program.graphs[0].values_by_name["ApplyDropout_0"].type.shape != ("batch", 500)
    for results in world(size).run(program, {"x0": ONES}):
        assert_same_bits(results, [dropped(3)])


def test_cross_entropy_holds_up_to_large_scores_and_hidden_classes():
    loss, backprop = compute(ops.SparseSoftmaxCrossEntropyWithLogits, np.float16([[6e4, -6e4, -np.inf]]), [1])
    assert (loss.tolist(), backprop.tolist()) == ([120000], [[1, -1, 0]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.Dropout(x, 1, p=1), r"Dropout \(.*test_operators.py:\d+\): p is the share to drop"),
        (lambda x: ops.Dropout(x, 1.5, p=0.1), "seed must be int32 or int64"),
        (lambda x: ops.Dropout(ONES, 1, p=0.1), "x must be a tensor"),
        (lambda x: ops.Dropout(x, 1), "the call is Dropout"),
        (lambda x: ops.MseLoss(x[:, :1], x[:, 0]), r"predict is \[2, 1\] and label is \[2\]"),
        (lambda x: ops.MseLoss(x, x, reduction="max"), "'max' is not implemented"),
        (lambda x: ops.SparseSoftmaxCrossEntropyWithLogits(x, x), "labels must be int32 or int64"),
        (
            lambda x: ops.SparseSoftmaxCrossEntropyWithLogits(x, [0, -100]),
            "labels holds -100, outside the range 0 to 2",
        ),
        (lambda x: ops.ApplyAdam(x, x, x, *[0.5] * 6, x), "must be three variables"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        compute(function, np.ones((2, 3), np.float32))


VAR, M, V, GRAD = np.random.default_rng(0).uniform([[-1], [-1], [0.1], [-1]], 1, (4, 40))


def stepping(apply, dtype=np.float64, is_read=False):
    b = gs.GraphBuilder()
    state = [b.create_variable(x.astype(dtype), name=name) for name, x in (("var", VAR), ("m", M), ("v", V))]
    new = apply(*state, b.create_input(0, name="x0", data_type=np.dtype(dtype), shape=[40]))
    with gs.control_dependency_scope([new if isinstance(new, gs.TensorHolder) else new.ref_var] * is_read):
        return b.build_and_reset([ops.Identity(x) for x in state])


def in_every_way(apply, expected, dtype):
    """In place, where the old values are outputs; not in place, where the new ones are; and exported."""
    with gs.Session() as session:
        old, new = (session.run(stepping(apply, dtype), {"x0": GRAD}) for _ in range(2))
    assert_same_bits(old, [x.astype(dtype) for x in (VAR, M, V)])
    ways = [new, gs.simulate(stepping(apply, dtype, is_read=True), {"x0": GRAD})[0]]
    if dtype is np.float32:
        ways.append(in_stock_onnxruntime(stepping(apply, dtype, is_read=True), feed_of([np.float32(GRAD)]))[:3])
    for results in ways:
        for got, want in zip(results, expected, strict=True):
            assert_close(got, want, 2)


each_dtype = pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, bfloat16])


@each_dtype
@pytest.mark.parametrize("nesterov", [False, True])
def test_apply_adam_follows_its_formula(dtype, nesterov):
    m, v = 0.75 * M + 0.25 * GRAD, 0.875 * V + 0.125 * GRAD**2
    var = VAR - 0.1 * np.sqrt(1 - 0.875**3) / (1 - 0.75**3) * (0.75 * m + 0.25 * GRAD if nesterov else m) / (
        v**0.5 + 0.3
    )
    settings = (0.75**3, 0.875**3, 0.1, 0.75, 0.875, 0.3)
    in_every_way(lambda *xs: ops.ApplyAdam(*xs[:3], *settings, xs[3], use_nesterov=nesterov), [var, m, v], dtype)


@each_dtype
@pytest.mark.parametrize("maximize", [False, True])
def test_apply_adam_w_is_torchs(dtype, maximize):
    var = torch.tensor(VAR)
    optimizer = torch.optim.AdamW([var], 0.1, (0.75, 0.875), 0.3, 0.5, maximize=maximize)
    state = optimizer.state[var] = {
        "step": torch.tensor(2.0),
        "exp_avg": torch.tensor(M),
        "exp_avg_sq": torch.tensor(V),
    }
    var.grad = torch.tensor(GRAD)
    optimizer.step()
    settings, expected = (0.75**2, 0.875**2, 0.1, 0.5, 0.75, 0.875, 0.3), (var, state["exp_avg"], state["exp_avg_sq"])
    in_every_way(
        lambda *xs: ops.ApplyAdamW(*xs[:3], *settings, xs[3], maximize=maximize), [x.numpy() for x in expected], dtype
    )


def test_powers_that_would_divide_by_zero_are_refused_and_nothing_is_lost():
    with gs.Session() as session:
        with pytest.raises(gs.RunError, match="ApplyAdam_0.* they start at beta, not at 1"):
            session.run(stepping(lambda *xs: ops.ApplyAdam(*xs[:3], 1, 1, 0.1, 0.9, 0.9, 1e-8, xs[3])), {"x0": GRAD})
        assert_same_bits(session.run(stepping(lambda *xs: xs[0]), {"x0": GRAD}), [VAR, M, V])


def test_a_gradient_that_is_another_variable_is_read_before_that_is_updated():
    b = gs.GraphBuilder()
    x, y = b.create_variable([1.0], name="x"), b.create_variable([-0.5], name="y")
    for var, grad in ((y, ops.Identity(x) * -1), (x, ops.Reshape(y, [1]))):
        ops.ApplyAdam(var, b.create_variable([0.0]), b.create_variable([0.0]), 0.5, 0.5, 1, 0.5, 0.5, 1e-9, grad)
    graph = b.build_and_reset([x, y])
    with gs.Session() as session:
        assert [np.round(session.run(graph), 5).tolist() for _ in range(2)] == [[[1], [-0.5]], [[2], [0.5]]]
