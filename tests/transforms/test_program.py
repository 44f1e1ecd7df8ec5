"""A Program's plan and its weights' placements, through transforms, files and checkpoints."""

import html.parser

import numpy as np
import pytest
from support import WORLD

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.builder import draft_of
from graphsdk.ir import ArrayWeight, Placement, SplitDimension
from graphsdk.ir.weights.derived import Dequantized
from graphsdk.transforms.precision import in_float64

rng = np.random.default_rng(0)
FUSED, DOWN = rng.standard_normal((32, 256), np.float32) / 8, rng.standard_normal((128, 32), np.float32) / 8


def gated_mlp(fused=FUSED, down=DOWN):
    b = gs.GraphBuilder("mlp")
    x = b.create_input(0, name="x", shape=["batch", 32])
    gate, up = ops.Split(1, x @ b.create_const(fused, name="fused"), 2, num_split=2)
    return b.build_and_reset([(ops.Relu(gate) * up) @ b.create_const(down, name="down")])


def words(program):
    return " ".join(str(program).split())


TRANSFORMS = {
    "none": lambda graphs: graphs,
    "q8_0": lambda graphs: gs.quantize(graphs, "q8_0"),
    "fixed_point": gs.fixed_point,
    "float64": in_float64,
}


@pytest.mark.parametrize("name", ["q8_0", "fixed_point", "float64"])
def test_a_transform_gives_the_kind_of_thing_that_it_gets(name):
    transform, graph = TRANSFORMS[name], gated_mlp()
    assert isinstance(transform(graph), gs.Graph)
    first, second = transform([graph, graph])
    assert first is second and first is not graph
    assert str(transform(gs.Program([graph], plan="my plan"))) == "my plan"
    assert str(transform(gs.Program([graph]))) == "<Program mlp on 1 ranks>"
    program = transform(gs.shard(graph, mesh={"tp": 2}))
    assert dict(gs.shard(graph, like=program).graphs[0].groups) == {"tp": ((0, 1),)}
    with pytest.raises(gs.GraphError, match="expected a Graph, a Program, or a list"):
        transform("mlp.pbtxt")


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_weight_is_the_part_that_its_placement_says_even_after_loading(name):
    paths = TRANSFORMS[name](gs.shard(gated_mlp(), nproc=2)).save("ranks")
    for rank, graph in enumerate(map(gs.load, paths)):
        placed = {node.name: node for node in graph.nodes if node.placement}
        assert len(placed) == 3
        segments = [placed[piece].placement.splits[0].segments for piece in ("fused[0:128]_0", "fused[128:256]_0")]
        assert segments == [((64 * rank, 64 * rank + 64),), ((128 + 64 * rank, 192 + 64 * rank),)]
        for node in placed.values():
            whole, held = DOWN if node.name == "down" else FUSED, node.attrs["value"]
            if name == "q8_0":
                whole, held = whole.T, Dequantized(held)
            assert node.placement.whole_shape(held.shape) == whole.shape
            values = held.read() / (2**24 if name == "fixed_point" else 1)
            np.testing.assert_allclose(values, node.placement.part_of(ArrayWeight(whole)).read(), atol=0.004)


def test_the_plan_shows_the_types_and_sizes_that_the_graphs_have_now():
    program = gs.shard(gated_mlp(), nproc=2)
    assert "fused[128:256]_0 float32[32, 256] split on dimension 1: 128:192, 192:256" in words(program)
    assert "rank 1 24.0 KiB of weights 0 B of variables 50% of one device's" in words(program)
    quantized = words(gs.quantize(program, "q8_0"))
    assert "down q8_0[32, 128] split on dimension 1: 0:64, 64:128" in quantized
    assert f"rank 1 {6144 * 34 / 32 / 1024:.1f} KiB of weights 0 B of variables 50% of one device's" in quantized
    fixed = words(gs.fixed_point(program))
    assert "down int32[128, 32] split" in fixed
    assert "int64[batch, 32, 2] 512*batch B joins the parts of MatMul_1" in fixed


def test_the_plan_tells_when_only_some_ranks_could_quantize_their_part():
    graph = gated_mlp(np.ones((32, 126), "f4"), np.ones((63, 32), "f4"))
    plan = words(gs.quantize(gs.shard(graph, nproc=2), "q4_0"))
    assert "down q4_0[32, 63] rank 0 has dimension 1, 0:32 of 63" in plan
    assert "down float32[63, 32] rank 1 has dimension 0, 32:63 of 63" in plan


def test_a_slice_of_segments_is_the_slice_of_their_elements():
    placement = Placement((SplitDimension(1, 20, ((12, 15), (2, 6), (8, 9))), SplitDimension(0, 5, ((0, 1), (3, 5)))))
    whole = np.arange(100).reshape(5, 20)
    part = whole[[0, 3, 4]][:, [12, 13, 14, 2, 3, 4, 5, 8]]
    for start in range(9):
        for stop in range(start, 9):
            narrowed = placement.narrowed(1, 8, start, stop)
            np.testing.assert_array_equal(narrowed.part_of(ArrayWeight(whole)).read(), part[:, start:stop])


def test_sharding_a_constant_of_segments_prints_the_segments_of_each_rank():
    b = gs.GraphBuilder()
    placement = Placement((SplitDimension(0, 12, ((0, 1), (6, 9))),))
    graph = b.build_and_reset([draft_of(b).constant(np.ones((4, 2)), name="w", placement=placement) * 2])
    assert "w float64[12, 2] split on dimension 0: 0:1 and 6:7, 7:9" in words(gs.shard(graph, nproc=2, hints={"w": 0}))


def gated_training(name, rank=None):
    """A step for a fused [gate|up] variable. Each of two ranks holds one segment of each half."""
    b, first, placement = gs.GraphBuilder(), FUSED[:4, :12].copy(), None
    if rank is not None:
        placement = Placement((SplitDimension(1, 12, ((3 * rank, 3 * rank + 3), (3 * rank + 6, 3 * rank + 9))),))
        first = first.reshape(4, 2, 2, 3)[:, :, rank].reshape(4, 6)
    fused = draft_of(b).variable(first, name=name, placement=placement)
    gate, up = ops.Split(1, b.create_const(DOWN[:2, :4]) @ fused, 2, num_split=2)
    loss = ops.ReduceSum(ops.Tanh(gate) * up, [0, 1])
    if rank is not None:
        loss = ops.HcomAllReduce(loss, "sum", WORLD)
    training.minimize(loss, training.SGD(1.0, momentum=0.5))
    return b.build_and_reset([loss])


def test_a_variable_of_segments_goes_through_files_and_checkpoints(world, own_name):
    name = own_name("fused")
    whole = gated_training(name)
    ranks = [gs.load(path) for path in gs.Program([gated_training(name, rank) for rank in range(2)]).save("ranks")]
    with gs.Session() as session:
        np.testing.assert_array_equal(training.read_variables(world(2), ranks)[name], FUSED[:4, :12])
        session.run(whole)
        training.load_checkpoint(world(2), ranks, training.save_checkpoint(session, whole, "one.safetensors"))
        session.run(whole)
        wanted = training.read_variables(session, whole)
    world(2).run(ranks)
    with gs.Session() as session:
        training.load_checkpoint(session, whole, training.save_checkpoint(world(2), ranks, "two.safetensors"))
        got = training.read_variables(session, whole)
    assert got.keys() == {name, f"{name}/momentum"}
    for key, array in got.items():
        np.testing.assert_allclose(array, wanted[key], atol=1e-6)


class Page(html.parser.HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_a_notebook_shows_users_names_as_text():
    name = "<script>&amp;"
    b = gs.GraphBuilder(name)
    x = b.create_input(0, name=f"x{name}", shape=[2, 32])
    graph = b.build_and_reset([x @ b.create_const(FUSED, name=f"w{name}")])
    for shown in (graph, gs.shard(graph, mesh={name: 2, "dp": 2}), gs.Program([graph], f"w{name}")):
        page = Page(shown)
        assert "script" not in page.tags and f"w{name}" in page.texts
    assert {f"x{name}", "float32[2, 256]", "MatMul"} <= set(Page(graph).texts)
    assert "split on dimension 1: 0:128, 128:256" in Page(gs.shard(graph, nproc=2)).texts


def test_a_notebook_cuts_a_big_graph_short():
    b = gs.GraphBuilder()
    graph = b.build_and_reset([ops.ConcatV2([b.create_const(np.ones(size + 1)) for size in range(1000)], 0)])
    for shown in (graph, gs.shard(graph, nproc=1)):
        page = Page(shown)
        assert page.tags.count("tr") < 220 and "... and 800 more rows" in page.texts
