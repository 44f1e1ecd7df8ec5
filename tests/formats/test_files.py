import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, WORLD, assert_same_bits, bfloat16, by_hand, run, write_script

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.formats.pbtxt.model_text import read_model

FEED = {"x": np.float32([[1, -2, 3, 0.1]]), "flag": True}


def every_feature(weight_rows=4):
    """tests/data/format_1 is this graph, saved with 9,000 rows."""
    inner = gs.GraphBuilder("scale")
    scaled = inner.build_and_reset([ops.Swish(inner.create_input(0, name="x"), scale=0.1)])
    summed = inner.build_and_reset([ops.HcomAllReduce(inner.create_input(0, name="x"), "sum", WORLD)])
    b = gs.GraphBuilder("every feature")
    x = b.create_input(0, name="x", shape=["batch", 4])
    flag = b.create_input(1, name="flag", data_type=DataType.DT_BOOL, shape=[], replicated=True)
    weight = b.create_const(np.arange(weight_rows * 4, dtype=np.float32).reshape(-1, 4) % 7, name="w")
    count = b.create_variable(np.array([2], bfloat16), name="count")
    with gs.attr_scope({"_label": "é", "on": True, "rate": 0.1, "sizes": [1, 2], "none": []}):
        step = ops.Assign(count, count + 1)
    with gs.control_dependency_scope([step]):
        y = ops.MatMul(x, weight, transpose_x2=True)[:, :2] + count
    b.set_graph_output(ops.HcomAllReduce(y, "max", b.create_group("own", [[0], [1]])), 0, name="y")
    b.set_graph_output(ops.If(flag, [x], 1, scaled, summed)[0], 1)
    return b.build_and_reset()


def contents(graph):
    def plain(value):
        return (
            contents(value)
            if isinstance(value, gs.Graph)
            else value.read().tobytes()
            if hasattr(value, "read")
            else repr(value)
        )

    nodes = [
        (
            n.op,
            n.name,
            [v and v.name for v in n.inputs],
            [c.name for c in n.controls],
            n.types,
            {key: plain(value) for key, value in {**n.attrs, **n.annotations}.items()},
        )
        for n in graph.nodes
    ]
    return graph.name, nodes, [v.name for v in graph.outputs], graph.output_names, dict(graph.groups)


@pytest.mark.parametrize("rows", [4, 9000])
def test_a_dump_is_valid_onnx_and_loses_nothing(rows):
    graph = every_feature(rows)
    path = graph.dump_to_file(suffix="a/b")
    assert re.fullmatch(r"ge_onnx_\d{8}_graph_0_a_b.pbtxt", path.name)
    assert len(list(Path().glob("weights_*.bin"))) == (rows > 4)
    assert path.stat().st_size < 20_000
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert onnx.numpy_helper.to_array(model.graph.node[2].attribute[0].t).shape == (rows, 4)
    assert read_model(path) == text_format.Parse(path.read_text(), onnx.ModelProto())
    loaded = gs.load(path)
    assert contents(loaded) == contents(graph)
    assert loaded.nodes[0].source == ("test_files.py", graph.nodes[0].source.line)
    assert_same_bits(gs.simulate(loaded, FEED)[0], gs.simulate(graph, FEED)[0])
    assert loaded.save("b/c.pbtxt").read_bytes() == every_feature(rows).dump_to_file().read_bytes() == path.read_bytes()


def test_a_file_of_format_1_still_opens_whole(world):
    graph = gs.load(DATA / "format_1" / "graph.pbtxt")
    assert contents(graph) == contents(every_feature(9000))
    y, scaled = world(2).run(graph, FEED)[0]
    np.testing.assert_allclose(y, [[7.3, 15]], rtol=1e-6)
    np.testing.assert_allclose(scaled, FEED["x"] / (1 + np.exp(-0.1 * FEED["x"])), rtol=1e-6)


names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=8) | st.sampled_from(
    ['"', "a:0", "x:-1", "}\n", "\\", "# {", "<script>"]
)


@given(names, names)
def test_users_text_stays_text(tmp_path_factory, name, label):
    b = gs.GraphBuilder(label)
    with gs.attr_scope({f"_{label}": name}):
        x = b.create_input(0, name=name, shape=["größe"])
    with gs.control_dependency_scope([x]):
        b.set_graph_output(ops.HcomAllReduce(x, "sum", b.create_group(label, [0])), 0, name=label)
    graph = b.build_and_reset()
    path = graph.dump_to_file(directory=tmp_path_factory.getbasetemp() / "names")
    assert contents(gs.load(path)) == contents(graph)
    assert read_model(path) == text_format.Parse(path.read_text(), onnx.ModelProto())


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"# a note\n{text}\n\n".replace("  ", "\t").encode(),
        lambda text: text.replace("\n", " ").encode(),
    ],
)
def test_a_dump_that_an_editor_saved_still_loads(resave):
    path = every_feature().save("g.pbtxt")
    path.write_bytes(resave(path.read_text()))
    assert contents(gs.load(path)) == contents(every_feature())


def test_no_truncation_loads():
    text = every_feature().save("g.pbtxt").read_text()
    for length in [*range(0, len(text), 97), *range(len(text) - 200, len(text) - 1)]:
        Path("cut.pbtxt").write_text(text[:length])
        try:
            assert contents(gs.load("cut.pbtxt")) == contents(every_feature())
            assert text[:length].rstrip().endswith('"graphsdk.format"\n  value: "1"\n}')
        except gs.FileError as error:
            assert "cut.pbtxt" in str(error)


@given(st.randoms(use_true_random=False))
def test_an_edited_file_loads_or_is_refused(tmp_path_factory, random):
    path = every_feature(9000).save(tmp_path_factory.getbasetemp() / "edited" / "g.pbtxt")
    lines = path.read_text().splitlines()
    at = random.choice([at for at, line in enumerate(lines) if ": " in line])
    odd = random.choice(["-1", "0", "9" * 18, '""', '"["', '"\\377"', random.choice(lines).partition(": ")[2]])
    lines[at] = random.choice(["", f"{lines[at].partition(':')[0]}: {odd}"])
    path.write_text("\n".join(lines))
    try:
        assert len(gs.load(path).nodes) == len(every_feature().nodes)
    except gs.FileError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"ge:MatMul"', '"ge:MatMull"', r"'MatMull' is unknown \(did you mean 'MatMul'"),
        ('format"\n  value: "1"', 'format"\n  value: "4"', "format version 4, .* upgrade"),
        ('"transpose_x1"', '"transpose_x3"', "no attribute 'transpose_x3'"),
        ('input: "w:0"', 'input: "v:0"', "no earlier node yields the edge 'v:0'"),
        ('value: "weights_', 'value: "gone_', "gone_.* is missing"),
        ('value: "weights_', 'value: "../weights_', "outside the graph's folder"),
        ('value: "weights_', 'value: "/weights_', "outside the graph's folder"),
        ("graph {", "graph {" + "\nnode {\nattribute {\ng {" * 5000, "nests more than 40"),
        ("graph {", "graph {" + " node { attribute { g {" * 5000, "not a whole ONNX pbtxt"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_files(old, new, message):
    path = every_feature(9000).save("g.pbtxt")
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(gs.FileError, match=message):
        gs.load(path)


def test_foreign_and_huge_files():
    model = onnx.helper.make_model(onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "g", [], []))
    for data, message in [
        (str(model).encode(), "from elsewhere"),
        (b"\xff\x00\x80", "not text"),
        (b"{}", "not a whole"),
    ]:
        Path("g.pbtxt").write_bytes(data)
        with pytest.raises(gs.FileError, match=message):
            gs.load("g.pbtxt")
    os.truncate("g.pbtxt", 600 << 20)
    with pytest.raises(gs.FileError, match="over 512.0 MiB"):
        gs.load("g.pbtxt")


def test_damaged_weights_are_never_used():
    path = every_feature(9000).save("folder/g.pbtxt")
    (weights,) = path.parent.glob("*.bin")
    data = weights.read_bytes()
    weights.write_bytes(data[:-1] + b"\1")
    with pytest.raises(gs.FileError, match="damaged"):
        gs.simulate(gs.load(path), FEED)
    weights.write_bytes(data[:-1])
    with pytest.raises(gs.FileError, match="cut short"):
        gs.load(path)
    weights.unlink()
    Path("elsewhere.bin").write_bytes(data)
    weights.symlink_to("../elsewhere.bin")
    with pytest.raises(gs.FileError, match="outside"):
        gs.load(path)


def test_saving_over_a_file_does_not_disturb_a_graph_loaded_from_it():
    loaded = gs.load(every_feature(9000).save("g.pbtxt"))
    every_feature(9500).save("g.pbtxt")
    assert contents(loaded) == contents(every_feature(9000))


def test_a_failed_write_raises_and_leaves_what_was_there():
    Path("g.pbtxt").write_text("before")
    Path("folder.pbtxt").mkdir()
    with pytest.raises(gs.FileError, match="cannot write folder.pbtxt"):
        every_feature(9000).save("folder.pbtxt")
    script = write_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        try:
            all_reduce_graph().save("g.pbtxt")
        except gs.FileError as error:
            print(error)
    """)
    assert "cannot write g.pbtxt: File too large" in run(sys.executable, "-B", script).stdout
    assert sorted(os.listdir()) == ["folder.pbtxt", "g.pbtxt", script]
    assert Path("g.pbtxt").read_text() == "before"


def test_processes_that_share_a_folder_keep_their_own_dumps():
    script = write_script("""
        b = gs.GraphBuilder()
        graph = b.build_and_reset([b.create_const(RANK)])
        graph.dump_to_file()
        del os.environ["RANK_ID"]
        graph.dump_to_file()
    """)
    by_hand(script, range(2))
    assert sorted(gs.simulate(gs.load(path))[0][0] for path in Path().glob("*.pbtxt")) == [0, 0, 1, 1]
    assert len(list(Path().glob("*_rank[01].pbtxt"))) == 2
