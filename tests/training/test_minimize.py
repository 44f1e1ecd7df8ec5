"""`training.minimize` against torch.optim."""

import numpy as np
import pytest
import torch
from support import ENGINES, WORLD, assert_close, assert_same_bits

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.builder import draft_of

rng = np.random.default_rng(0)
UP, DOWN, BIAS = rng.standard_normal((8, 12)) / 3, rng.standard_normal((12, 8)) / 3, rng.standard_normal(8)
BATCHES, RATES = rng.standard_normal((5, 6, 8)), [0.1, 0.05, 0.0, 0.02, 0.1]
pytestmark = pytest.mark.filterwarnings("error::graphsdk.CheckWarning")


def build(optimizer, name=str, tp=None, dp=False, dtype=np.float64, compute=None, **options):
    """`tp` is a rank and a size, for a graph that is split by hand, as `dp` is."""
    b, (rank, size) = gs.GraphBuilder(), tp or (0, 1)
    x = b.create_input(0, name="x", data_type=np.dtype(dtype), shape=["batch", 8])
    lr = b.create_input(1, name="lr", data_type=np.dtype(dtype), shape=[])
    arrays = {"up": np.split(UP, size, 1)[rank], "down": np.split(DOWN, size)[rank], "bias": BIAS}
    variables = [b.create_variable(array.astype(dtype), name=name(key), replicated=dp) for key, array in arrays.items()]
    x, up, down, bias = (ops.Cast(v, dst_type=compute) if compute else v for v in (x, *variables))
    y = ops.Tanh(x @ up) @ down
    loss = ops.MseLoss((ops.HcomAllReduce(y, "sum", WORLD) if tp else y) + bias, x)
    loss = ops.HcomAllReduce(loss, "sum", WORLD) / ops.HcomRankSize(b, WORLD) if dp else loss
    step = training.minimize(loss, optimizer(lr), no_decay=variables[2:], name=name("optimizer"), **options)
    return b.build_and_reset([loss, *(x for x in step[1:] if x is not None)])


def by_torch(optimizer, clip_value=None, clip_norm=None):
    up, down, bias = weights = [torch.tensor(array, requires_grad=True) for array in (UP, DOWN, BIAS)]
    stepper, results = optimizer([{"params": weights[:2]}, {"params": [bias], "weight_decay": 0}]), []
    for x, lr in zip(torch.tensor(BATCHES), RATES, strict=True):
        stepper.zero_grad()
        (loss := (torch.tanh(x @ up) @ down + bias - x).square().mean()).backward()
        if clip_value:
            torch.nn.utils.clip_grad_value_(weights, clip_value)
        results.append(
            [loss.item(), *([torch.nn.utils.clip_grad_norm_(weights, clip_norm).item()] if clip_norm else [])]
        )
        for group in stepper.param_groups:
            group["lr"] = lr
        stepper.step()
    return np.array(results), [w.detach().numpy() for w in weights]


OPTIMIZERS = {
    "SGD": (training.SGD, torch.optim.SGD),
    "SGD with momentum": (
        lambda lr: training.SGD(lr, momentum=0.9, weight_decay=0.1),
        lambda groups: torch.optim.SGD(groups, momentum=0.9, weight_decay=0.1),
    ),
    "Adam": (lambda lr: training.Adam(lr, epsilon=1e-30), lambda groups: torch.optim.Adam(groups, eps=1e-30)),
    "AdamW": (training.AdamW, torch.optim.AdamW),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("clips", [{}, {"clip_value": 0.1}, {"clip_norm": 1.5}, {"clip_value": 0.1, "clip_norm": 0.7}])
@pytest.mark.parametrize("engine", ENGINES)
def test_follows_torch(name, clips, engine):
    ours, theirs = OPTIMIZERS[name]
    graph, (history, weights) = gs.load(build(ours, **clips).save("g.pbtxt")), by_torch(theirs, **clips)
    with gs.Session(engine=engine) as session:
        assert_close(
            np.array([session.run(graph, {"x": x, "lr": lr}) for x, lr in zip(BATCHES, RATES, strict=True)]),
            history,
            100,
        )
        trained = training.read_variables(session, graph)
    for key, want in zip(("up", "down", "bias"), weights, strict=True):
        assert_close(trained[key], want, 100)


def spread(how, size, **options):
    """The graphs, and a function from a batch to the ranks' parts of it."""
    if how == "tp by hand":
        return [build(tp=(rank, size), **options) for rank in range(size)], lambda x: [x] * size
    if how == "dp by hand":
        return build(dp=True, **options), lambda x: np.split(x, size)
    return gs.shard(build(**options), nproc=size, hints={"x": 0} if how == "dp" else None), lambda x: [x] * size


each_way = pytest.mark.parametrize("how", ["tp", "dp", "tp by hand", "dp by hand"])


@each_way
@pytest.mark.parametrize("size", [2, 3])
def test_the_global_norm_is_that_of_one_device(world, own_name, how, size):
    graphs, parts = spread(how, size, optimizer=training.AdamW, name=own_name, clip_norm=0.7)
    history, weights = by_torch(torch.optim.AdamW, clip_norm=0.7)
    for x, lr, want in zip(BATCHES, RATES, history, strict=True):
        for results in world(size).run(graphs, [{"x": own, "lr": lr} for own in parts(x)]):
            assert_close(np.array(results), want, 100)
    split = {own_name("up"): 1, own_name("down"): 0} if how == "tp by hand" else None
    assert_close(training.read_variables(world(size), graphs, split=split)[own_name("up")], weights[0], 100)


HALF = {"dtype": np.float32, "compute": DataType.DT_FLOAT16}


@each_way
@pytest.mark.parametrize("name", ["SGD with momentum", "Adam", "AdamW"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(world, own_name, how, name):
    scale = training.LossScale(256, interval=2)
    graphs, parts = spread(how, 2, optimizer=OPTIMIZERS[name][0], name=own_name, loss_scale=scale, clip_value=9, **HALF)
    split = {own_name("up"): 1, own_name("down"): 0} if how == "tp by hand" else None

    def step(x):
        """Whether the ranks skipped, their scales, and whether anything but the scale changed."""
        before = training.read_variables(world(2), graphs, split=split)
        results = world(2).run(graphs, [{"x": own, "lr": 0.1} for own in parts(x)])
        after = training.read_variables(world(2), graphs, split=split)
        changed = any(
            after[k].tobytes() != v.tobytes() for k, v in before.items() if not k.endswith(("scale", "steps"))
        )
        return *{(bool(own[2]), float(own[3])) for own in results}, changed

    huge = BATCHES[0].copy()
    huge[-1] *= 1e4
    assert [step(x) for x in (huge, *BATCHES[:3], huge, BATCHES[3])] == [
        ((True, 256), False),
        *[((False, 128), True)] * 2,
        ((False, 256), True),
        ((True, 256), False),
        ((False, 128), True),
    ]


def test_half_precision_follows_full_precision():
    graph = build(training.AdamW, loss_scale=training.LossScale(1024), clip_norm=0.7, **HALF)
    with gs.Session() as session:
        history = [session.run(graph, {"x": x, "lr": lr})[:2] for x, lr in zip(BATCHES, RATES, strict=True)]
        assert training.read_variables(session, graph)["up"].dtype == np.float32
    np.testing.assert_allclose(history, by_torch(torch.optim.AdamW, clip_norm=0.7)[0], rtol=5e-3)


def test_the_scale_saves_gradients_that_would_vanish():
    def gradient(scale):
        b = gs.GraphBuilder()
        half = ops.Cast(b.create_variable([1.0], name="w"), dst_type=DataType.DT_FLOAT16)
        step = training.minimize(
            ops.Cast(half, dst_type=DataType.DT_FLOAT) * 2.0**-30, training.SGD(1), loss_scale=scale
        )
        return gs.simulate(b.build_and_reset(step.gradients))[0][0].item()

    assert [gradient(None), gradient(training.LossScale())] == [0, 2.0**-30]


def test_a_step_that_fails_changes_nothing():
    b = gs.GraphBuilder()
    table, picks = (
        b.create_variable(UP, name="table"),
        b.create_input(0, name="i", data_type=DataType.DT_INT64, shape=[]),
    )
    training.minimize(table * table, training.AdamW(0.1))
    graph = b.build_and_reset([ops.GatherV2(table, picks, 0)])
    with gs.Session() as session:
        with pytest.raises(gs.RunError, match="outside the range"):
            session.run(graph, {"i": 99})
        assert_same_bits(session.run(graph, {"i": 1}), [UP[1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: training.minimize(w, "adam"), "optimizer must be an SGD, Adam or AdamW"),
        (lambda w: training.minimize(w, training.SGD(1), [w * 2]), "is not from create_variable"),
        (lambda w: training.minimize(w, training.SGD(1), [w, w]), "twice"),
        (lambda w: training.minimize(w, training.SGD(1), clip_norm=0), "clip_norm must be a number above 0"),
        (lambda w: training.minimize(w, training.SGD(1), loss_scale=128), "must be a training.LossScale"),
        (lambda w: training.minimize(draft_of(w).constant(1.0), training.SGD(1)), "nothing to train"),
        (lambda w: training.minimize(draft_of(w).variable(np.float16(1)), training.SGD(1)), "keep it in float32"),
        (lambda w: training.SGD(-1), "lr, unless it is a tensor, must be a number at least 0"),
        (lambda w: training.Adam(w), r"lr must be one float, but it is float32\[2\]"),
        (lambda w: training.AdamW(1, betas=(0.9, 1)), "each of betas must be a number at least 0 and below 1"),
        (lambda w: training.LossScale(float("nan")), "initial must be a number"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        call(gs.GraphBuilder().create_variable([1.0, 2], name="w"))
