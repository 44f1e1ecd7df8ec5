"""MatmulReduceScatter and AllGatherMatmul: their values, their types, and what the other stages do with them."""

import numpy as np
import pytest
from support import WORLD, assert_close, assert_same_bits, bfloat16, feed_of, graph_of, random_array, widened

import graphsdk as gs
from graphsdk import ops

FUSED = [ops.MatmulReduceScatter, ops.AllGatherMatmul]


def arrays_by_rank(size, shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [[random_array(rng, shape, dtype) for shape in shapes] for _ in range(size)]


def both(size, is_gather_out=True, **options):
    def build(*operands):
        attrs = {"group": WORLD, "rank_size": size, **options}
        gathering = ops.AllGatherMatmul(*operands, is_gather_out=is_gather_out, **attrs)
        return [ops.MatmulReduceScatter(*operands, **attrs), *gathering]

    return build


def in_numpy(lists, is_gather_out=True, is_trans_b=False):
    lists = [(widened(x), widened(w.T if is_trans_b else w), sum(map(widened, bias))) for x, w, *bias in lists]
    blocks = np.split(sum(x @ w + bias for x, w, bias in lists), len(lists))
    gathered = np.concatenate([x for x, _, _ in lists])
    gather_out = gathered if is_gather_out else np.zeros(0)
    return [[block, gathered @ w + bias, gather_out] for block, (_, w, bias) in zip(blocks, lists, strict=True)]


def assert_all_close(results, expected, scale=4):
    for own, wanted in zip(results, expected, strict=True):
        for got, want in zip(own, wanted, strict=True):
            assert_close(got, want, scale)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    ("shapes", "dtype", "options"),
    [
        ([(6, 4), (4, 5)], np.float64, {}),
        ([(6, 2, 4), (5, 4), (5,)], np.float64, {"is_trans_b": True}),
        ([(6, 4), (4, 5), (5,)], np.float32, {"is_gather_out": False}),
        ([(6, 4), (4, 5), (5,)], np.float16, {}),
        ([(6, 4), (4, 5), (5,)], bfloat16, {}),
        ([(0, 4), (4, 5), (5,)], np.float64, {}),
    ],
)
def test_values(size, shapes, dtype, options):
    lists = arrays_by_rank(size, shapes, dtype)
    results = gs.simulate(graph_of(both(size, comm_turn=3, **options), lists[0]), list(map(feed_of, lists)))
    assert {array.dtype for own in results for array in own} == {np.dtype(dtype)}
    assert_all_close(results, in_numpy(lists, **options))


@pytest.mark.parametrize(
    ("transport", "engine"),
    [("gloo", "torch"), ("shm", "torch"), pytest.param("gloo", "onnxruntime", marks=pytest.mark.slow)],
)
def test_a_saved_graph_on_real_ranks(shared_executors, transport, engine):
    lists = arrays_by_rank(2, [(6, 4), (4, 5), (5,)])
    graph = graph_of(both(2), lists[0], lambda index, array: array.shape if index else ["rows", 4])
    assert [value.type.shape for value in graph.outputs[1:]] == [("2*rows", 5), ("2*rows", 4)]
    feeds = list(map(feed_of, lists))
    results = shared_executors(2, transport, engine).run(gs.load(graph.save("g.pbtxt")), feeds)
    assert_all_close(results, in_numpy(lists))
    for real, simulated in zip(results, gs.simulate(graph, feeds), strict=True):
        assert_same_bits(real, simulated)


def test_inputs_of_unknown_rank():
    lists = arrays_by_rank(2, [(6, 2, 4), (4, 5), (5,)])
    graph = graph_of(both(2), lists[0], lambda *_: None)
    assert gs.check(graph, 2) == []
    assert_all_close(gs.simulate(graph, list(map(feed_of, lists))), in_numpy(lists))


def test_a_transposed_x1_is_scattered_by_the_rows_of_the_product():
    lists = arrays_by_rank(2, [(3, 4), (3, 5)])
    graph = graph_of(lambda *x: ops.MatmulReduceScatter(*x, group=WORLD, rank_size=2, is_trans_a=True), lists[0])
    blocks = np.split(sum(x.T @ w for x, w in lists), 2)
    assert_all_close(gs.simulate(graph, list(map(feed_of, lists))), [[block] for block in blocks])


def test_a_rank_size_of_0_is_the_size_of_the_declared_group():
    lists = arrays_by_rank(4, [(2, 4), (4, 5)])
    b = gs.GraphBuilder()
    b.create_group("tp", [[0, 1], [2, 3]])
    x = [b.create_input(at, name=f"x{at}", data_type=np.float64, shape=own.shape) for at, own in enumerate(lists[0])]
    graph = b.build_and_reset(both(0, group="tp")(*x))
    assert_all_close(gs.simulate(graph, list(map(feed_of, lists))), in_numpy(lists[:2]) + in_numpy(lists[2:]))


REFUSED_BY_BOTH = [
    ({"rank_size": 0}, "rank_size is 0.*pass the number of ranks"),
    ({"rank_size": 0, "group": "uneven"}, "no create_group gives 'uneven' one size"),
    ({"rank_size": -1}, "rank_size must be at least 1"),
    ({"group": ""}, "group must have"),
    ({"x1": np.ones((4, 4), np.int8)}, "x1 must be"),
    ({"x1": np.ones(4, np.float32)}, "x1 must have at least 2 dimensions"),
    ({"x1": np.ones((4, 3), np.float32)}, "the contracted dimensions"),
    ({"x2": np.ones((4, 4), np.float16)}, "x2 must be float32"),
    ({"x2": np.ones((2, 4, 4), np.float32)}, "x2 must have 2 dimensions"),
    ({"bias": np.ones(3, np.float32)}, r"bias must have the shape \[4\]"),
]


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        *((op, *refused) for op in FUSED for refused in REFUSED_BY_BOTH),
        (ops.MatmulReduceScatter, {"reduce_op": "max"}, "reduce_op"),
        (ops.MatmulReduceScatter, {"rank_size": 3}, "dimension 0 of the product must divide by 3"),
        (ops.AllGatherMatmul, {"gather_index": 1}, "gather_index must be 0"),
        (ops.AllGatherMatmul, {"is_trans_a": True}, "is_trans_a is not implemented"),
    ],
)
def test_refusals(op, changes, message):
    b, matrix = gs.GraphBuilder(), np.ones((4, 4), np.float32)
    b.create_group("uneven", [[0], [1, 2]])
    given = {"x1": matrix, "x2": matrix, "group": WORLD, "rank_size": 2, **changes}
    with pytest.raises(gs.GraphError, match=message):
        op(**{name: b.create_const(own) if isinstance(own, np.ndarray) else own for name, own in given.items()})


@pytest.mark.parametrize("is_gather_out", [True, False])
def test_fixed_point_gives_the_bits_of_the_separate_operators(is_gather_out):
    def separate(x, w, bias):
        gathered = ops.HcomAllGather(x, 2, WORLD)
        return [ops.MatMul(gathered, w, bias), gathered]

    lists = arrays_by_rank(2, [(6, 4), (4, 5), (5,)])
    feeds = list(map(feed_of, lists))
    results = gs.simulate(gs.fixed_point(graph_of(both(2, is_gather_out), lists[0])), feeds)
    of_separate = gs.simulate(gs.fixed_point(graph_of(separate, lists[0])), feeds)
    for own, wanted, (product, _) in zip(results, in_numpy(lists, is_gather_out), of_separate, strict=True):
        assert_same_bits([own[1]], [product])
        for got, want in zip(own, wanted, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("op", FUSED)
def test_the_export_names_the_node_that_it_refuses(op):
    graph = graph_of(lambda *x: op(*x, group=WORLD, rank_size=2), [np.ones((4, 4), np.float32)] * 2)
    with pytest.raises(gs.GraphError, match=f"{op.name}_0 .* no collectives"):
        gs.export_onnx(graph, "model.onnx")
