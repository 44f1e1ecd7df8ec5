"""`graphsdk view` with --layer, --around and --collectives: the models that it serves, and netron's picture of them."""

import contextlib
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from ge_dump_files import GeGraph
from netron_page import netron_page
from support import GRAPHSDK, WORLD, finish, started
from weightless_llama import SEVENTY_B, TINY, llama, rank_of

import graphsdk as gs
from graphsdk import ops
from graphsdk.cli import excerpts, main

ONNX_TEXT = """<ir_version: 8, opset_import: ["" : 17]> g (float[n, 2] x) => (float[n, 2] y)
  <float[2, 2] w = {1, 2, 3, 4}, int64[2] sizes = {-1, 2}> { h = MatMul(x, w)  r = Reshape(h, sizes)  y = %s(r) }"""


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    return str(rank_of(llama(**TINY), tp=2).save(tmp_path_factory.mktemp("rank") / "rank.pbtxt"))


def picture(path, layer=None, around=None, steps=3, collectives=False):
    return excerpts.choose_picture(str(path), layer=layer, around=around, steps=steps, only_collectives=collectives)


def names(items):
    return [item.name for item in items]


def rows(model):
    return [tensor.name.rpartition(" (row")[0] for tensor in model.graph.initializer]


def edges(model):
    """The edges of a picture of collectives, as (from, label, to)."""
    sources = {edge: node.name for node in model.graph.node for edge in node.output}
    return [
        (sources[edge], edge.split()[-1], node.name)
        for node in model.graph.node
        for edge in node.input
        if edge in sources
    ]


def onnx_file(last_operator="Relu"):
    onnx.save(onnx.parser.parse_model(ONNX_TEXT % last_operator), "model.onnx")
    return "model.onnx"


def ge_dump(**options):
    graph = GeGraph()
    first = graph.all_reduce(4, 8, name="first")
    reshaped = graph.add("Reshape", [first, graph.const([8, 4])], outputs=[("DT_FLOAT16", [8, 4])])
    graph.all_reduce(2, name="apart", stream=1)
    graph.add("HcomAllReduce", [reshaped], name="second", group=WORLD)
    graph.all_reduce(2, name="third")
    graph.subgraph("inner").all_reduce(3, name="inside")
    return graph.write("dumps", **options)


def refusal(capsys, *arguments):
    assert main(["view", *arguments, "--no-browser"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_a_layer_has_typed_ends_and_named_weights_but_no_shapes(rank):
    model, note = picture(rank, layer=1)
    assert names(model.graph.input) == ["Add_1: bfloat16[8, 8, 32]"]
    assert names(model.graph.output) == ["Add_3: bfloat16[8, 8, 32]"]
    assert "layers.1.mlp.up_proj.weight" in rows(model)
    assert not any("Const" in name for name in rows(model) + names(model.graph.node))
    assert note == "showing layer 1, with 26 nodes; the graph has layers 0 to 3"


def test_the_surroundings_reach_as_far_as_the_steps(rank):
    model, _ = picture(rank, around="Swish_1", steps=1)
    assert [node.op_type for node in model.graph.node] == ["BatchMatMulV2", "Swish", "Mul"]
    assert {"Swish_1", "layers.1.mlp.gate_proj.weight"} <= set(rows(model))
    assert len(model.graph.input) == 2 and names(model.graph.output) == ["Mul_1: bfloat16[8, 8, 48]"]
    assert len(picture(rank, around="Swish_1", steps=2).model.graph.node) == 5
    assert len(picture(rank, around="cos", steps=1).model.graph.node) == 1 + 8


def test_a_repeated_node_is_found_by_its_own_name():
    path = rank_of(llama(**TINY | {"layers": 2}), 1, pp=2, microbatches=2).save("stage.pbtxt")
    model, note = picture(path, around="Swish_1", steps=1)
    assert "'Swish_1/microbatch_0'" in note
    assert names(model.graph.output)[0].startswith("Mul_1\N{DIVISION SLASH}microbatch_0: ")
    assert "first micro-batch" in picture(path, layer=0).note and "own layers from 0" in picture(path, layer=0).note


def test_collectives_have_their_order_and_only_their_direct_dependencies():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[4])
    first = ops.HcomAllReduce(x, "sum", WORLD).named("first")
    second = ops.HcomAllReduce(ops.Relu(first), "sum", WORLD).named("second")
    apart = ops.HcomAllReduce(x, "max", WORLD).named("apart")
    last = ops.HcomAllReduce(first + second, "sum", WORLD).named("last")
    model, _ = picture(b.build_and_reset([apart, last]).save("g.pbtxt"), collectives=True)
    assert edges(model) == [
        ("first", "feeds", "second"),
        ("second", "then", "apart"),
        ("second", "feeds", "last"),
        ("apart", "then", "last"),
    ]


def test_too_many_boxes_are_cut_down_with_a_note(rank, monkeypatch):
    monkeypatch.setattr(excerpts, "MAX_BOXES", 4)
    assert "collectives 1 to 4 of 10" in picture(rank, collectives=True).note
    model, note = picture(rank, collectives=True, around="HcomAllReduce_5")
    assert "4 to 7 of 10" in note and "6. HcomAllReduce_5" in rows(model)
    assert "the nearest 4 of" in picture(rank, around="Swish_1", steps=10**9).note
    assert names(picture(rank, collectives=True, layer=1).model.graph.node) == ["HcomAllReduce_3", "HcomAllReduce_4"]


def test_only_a_big_graph_gets_a_line_about_the_flags(rank, monkeypatch):
    assert picture(rank).note == ""
    monkeypatch.setattr(excerpts, "_BIG_GRAPH_NODES", 5)
    assert "--layer N, --around NODE or --collectives" in picture(rank).note
    assert "--layer" not in picture(ge_dump()).note


def test_an_onnx_model(capsys):
    assert rows(picture(onnx_file(), layer=0).model) == ["w"]
    model, _ = picture(onnx_file("Det"), around="r", steps=1)
    assert [node.op_type for node in model.graph.node] == ["MatMul", "Reshape", "Det"]
    assert names(model.graph.input) == ["x: float32[n, 2]"] and "sizes" not in rows(model)
    assert "--collectives finds none" in refusal(capsys, "model.onnx", "--collectives")
    assert main(["view", "model.onnx", "--layer", "0"]) == 1
    assert "--layer needs a file that graphsdk can load" in capsys.readouterr().err


def test_a_dump_by_ge(capsys):
    model, _ = picture(ge_dump(), collectives=True)
    assert names(model.graph.node) == ["first", "apart", "second", "third", "inside"]
    assert edges(model) == [("first", "feeds", "second"), ("second", "then", "third")]
    assert edges(picture(ge_dump(level=3, backwards=True), collectives=True).model) == [("first", "feeds", "second")]
    model, _ = picture(ge_dump(), around="Reshape_0", steps=1)
    assert names(model.graph.node) == ["first", "Reshape_0", "second"]
    assert names(model.graph.input) == ["Data_0: float16[4, 8]"]
    assert "--layer cannot find layers" in refusal(capsys, ge_dump(), "--layer", "0")


def test_a_file_that_has_lost_its_weights_has_surroundings(capsys):
    b = gs.GraphBuilder()
    y = b.create_input(0, name="x", shape=[1, 256]) @ b.create_const(np.ones((256, 256), np.float32), name="w")
    path = b.build_and_reset([y]).save("g.pbtxt")
    next(Path().glob("weights_*.bin")).unlink()
    assert "w" in rows(picture(path, around="output_0").model)
    assert "--around and --collectives work" in refusal(capsys, "g.pbtxt", "--layer", "0")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer 4", "there is no layer 4: the graph has layers 0 to 3"),
        ("--layer -1", "there is no layer -1: the graph has layers 0 to 3"),
        ("--around swish_1", "no node 'swish_1' (did you mean 'Swish_1'?)"),
        ("--around ???", "no node '???'; it has '"),
        ("--steps 2", "--steps is only for --around"),
    ],
)
def test_a_wrong_flag_gets_one_message(rank, capsys, flags, message):
    assert message in refusal(capsys, rank, *flags.split())


@contextlib.contextmanager
def drawn(*arguments):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with started(*GRAPHSDK, "view", *arguments, "--no-browser") as process:
        url = next(word for word in process.stdout.readline().split() if word.startswith("http://127.0.0.1:"))
        with netron_page(chromium, url) as page:
            page.locator("body.default").wait_for()  # netron's class for a graph that is laid out
            yield page
        process.send_signal(signal.SIGINT)
        assert finish(process, seconds=10).stderr == ""


@pytest.mark.slow
def test_netron_draws_each_part_of_a_70b_rank():
    path = rank_of(llama(**SEVENTY_B), tp=8).save("rank.pbtxt")
    with drawn(path, "--layer", "79") as page:
        assert page.locator(".graph-node", has_text="layers.79.").count() == 9
        assert page.get_by_text("layers.79.self_attn.q_proj.weight").first.is_visible()
        assert page.locator(".graph-input", has_text="Add_157: bfloat16[8, 2048, 8192]").count() == 1
        assert page.locator(".graph-node", has_text="Const").count() == 0
    with drawn(path, "--around", "Swish_40", "--steps", "1") as page:
        assert page.locator(".graph-node").count() == 3
        assert page.get_by_text("layers.40.mlp.gate_proj.weight").first.is_visible()
    with drawn(path, "--collectives") as page:
        assert page.locator(".graph-node", has_text='group = "tp"').count() == 162
        assert page.locator(".edge-label", has_text="feeds").count() == 161


@pytest.mark.slow
def test_netron_shows_names_as_text():
    name = "a/<b>bold</b>', 'c"
    b = gs.GraphBuilder()
    x = b.create_input(0, name="in/<b>x", shape=[1, 2])
    with gs.attr_scope({"note": "<b>bold</b>"}):
        y = x @ b.create_const(np.ones((2, 2), np.float32), name=name)
    with drawn(b.build_and_reset([y]).save("g.pbtxt"), "--layer", "0") as page:
        assert page.locator(".graph-node", has_text=name).count() == 1
        assert page.locator(".graph-input", has_text="in\N{DIVISION SLASH}<b>x").count() == 1
        page.locator(".graph-node .node-item-type").click()
        page.locator("#sidebar").get_by_text("<b>bold</b>", exact=True).wait_for()
        assert page.locator("b", has_text="bold").filter(has_not_text="<b>").count() == 0
