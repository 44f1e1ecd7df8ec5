"""The printed Program folds what repeats."""

import numpy as np
import pytest

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.ir import MissingWeight, dtypes
from graphsdk.support.folding import fold_names, format_numbers

TIMES = "\N{MULTIPLICATION SIGN}"


def stack(inner_sizes, is_trained=False):
    b = gs.GraphBuilder("stack")
    h = x = b.create_input(0, name="x", shape=[8, 32])
    create = b.create_variable if is_trained else b.create_const
    for layer, inner in enumerate(inner_sizes):
        up = create(MissingWeight(dtypes.FP32, (32, inner)), name=f"layers.{layer}.up")
        down = create(MissingWeight(dtypes.FP32, (inner, 32)), name=f"layers.{layer}.down")
        h = (h + ops.Relu(h @ up) @ down).named(f"layer{layer}")
    if is_trained:
        training.minimize(h := ops.MseLoss(h, x), training.AdamW(0.1))
    return b.build_and_reset([h])


def lines(program):
    return [" ".join(line.split()) for line in str(program).splitlines()]


def test_layers_ranks_and_slices_fold_with_totals():
    program = gs.shard(stack([256] * 6), nproc=8)
    assert lines(program) == [
        "stack on 8 ranks",
        "weights:",
        f"layers.{{0-5}}.up {TIMES}6 float32[32, 256] split on dimension 1: 8 equal parts",
        f"layers.{{0-5}}.down {TIMES}6 float32[256, 32] split on dimension 0: 8 equal parts",
        f"total {TIMES}12 384.0 KiB",
        "collectives, with what rank 0 brings:",
        f"HcomAllReduce_{{0-5}} {TIMES}6 float32[8, 32] 1.0 KiB joins the parts of MatMul_{{1,3,...,11}}",
        f"total {TIMES}6 6.0 KiB",
        "memory:",
        "ranks 0-7 48.0 KiB of weights 0 B of variables 12% of one device's",
        "total 384.0 KiB of weights 0 B of variables 100% of one device's",
    ]
    assert "layers.{0-5}.up" in program._repr_html_()


def test_a_layer_that_differs_keeps_its_row():
    shown = lines(gs.shard(stack([256, 256, 250, 256]), nproc=8))
    assert f"layers.{{0-1,3}}.up {TIMES}3 float32[32, 256] split on dimension 1: 8 equal parts" in shown
    assert "layers.2.up float32[32, 250] split on dimension 1: 8 parts, with sizes from 31 to 32" in shown


def test_a_small_program_has_no_totals():
    assert not any(line.startswith("total") for line in lines(gs.shard(stack([256]), nproc=2)))


def test_the_state_of_a_variable_shares_a_row():
    shown = lines(gs.shard(stack([64] * 3, is_trained=True), nproc=2))
    assert f"layers.{{0-2}}.up/{{m,v}} {TIMES}6 float32[32, 64] split on dimension 1: 0:32, 32:64" in shown


def test_stages_that_are_alike_share_their_tables():
    shown = lines(gs.shard(stack([64] * 5), pp=5))
    start = shown.index("weights of stages 1-3 together:")
    assert shown[start + 1] == f"layers.{{1-3}}.up {TIMES}3 float32[32, 64] whole"
    assert "collectives of each of stages 1-3, with what rank 1 brings:" in shown
    cuts = [f"layer{layer}" for layer in range(4)]
    assert "weights of stage 2:" in lines(gs.shard(stack([64, 64, 32, 64, 64]), pp=5, cuts=cuts))


def test_folded_names_stand_for_exactly_the_names_given():
    rng = np.random.default_rng(0)
    for _ in range(20):
        names = {f"layer{layer:02}.expert{expert}" for layer, expert in rng.integers(0, 12, (60, 2))}
        assert sorted(name for folded in fold_names(names) for name in folded.names()) == sorted(names)
    grid = [f"h.{layer}.experts.{expert}.w1" for layer in range(3, 61) for expert in range(8)]
    assert list(map(str, fold_names(grid))) == ["h.{3-60}.experts.{0-7}.w1"]


@pytest.mark.parametrize(
    "numbers, text",
    [([0, 1, 2, 8, 9], "0-2,8-9"), ([1, 4, 7, 10, 13], "1,4,...,13"), ([0, 2, 5, 7, 20], "5 of 0-20")],
)
def test_numbers(numbers, text):
    assert format_numbers(numbers) == text
