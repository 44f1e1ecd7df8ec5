"""Reading GE's dumps: their odd corners, and their size."""

from pathlib import Path

import pytest
from ge_dump_files import WORLD, GeGraph

import graphsdk as gs
from graphsdk.formats import schema
from graphsdk.formats.pbtxt.ge.calls import communication_of
from graphsdk.formats.pbtxt.ge.files import DumpFile, is_dump
from graphsdk.formats.pbtxt.ge.graphs import Dump
from graphsdk.formats.pbtxt.summary import summarize


def calls_in(path):
    return communication_of(Dump.read(DumpFile.at(path))).calls


def test_zeros_are_not_printed_but_are_read():
    g = GeGraph()
    g.add("HcomBroadcast", [g.data(4)], group=WORLD, root_rank=0)
    g.receive(4, source=0)
    path = g.write(".")
    assert "i: 0" not in Path(path).read_text()
    broadcast, receive = calls_in(path)
    assert (broadcast.event.root, broadcast.stream, receive.event.peer, receive.event.tag) == (0, 0, 0, 0)


def test_ports_in_json():
    g = GeGraph()
    g.add("HcomAllReduce", [g.data(size, dtype="DT_BF16") for size in range(25)], group=WORLD)
    for data in g.nodes[:-1]:
        data.name = f"scope/{data.name}:x"
    del g.nodes[:-1]  # So the types can come only from the node itself.
    (call,) = calls_in(g.write("."))
    assert call.event.shapes == tuple((size,) for size in range(25)) and set(call.event.dtypes) == {"bfloat16"}


def test_nested_subgraphs_are_placed_by_their_names():
    g = GeGraph()
    g.all_reduce(3, after=[g.add("While", name="loop", after=[g.all_reduce(1)])])
    g.add("If", name="loop_exit")
    g.subgraph("sub_0").all_reduce(2)
    g.subgraph("loop_body").add("PartitionedCall", name="sub_0_PartitionedCall_0")
    calls = calls_in(g.write(".", level=2))
    assert [(call.event.shapes[0], call.subgraph, bool(call.event.branch), call.after) for call in calls] == [
        ((1,), None, False, 0b0),
        ((2,), "sub_0", True, 0b1),
        ((3,), None, False, 0b11),
    ]


def test_only_a_loops_edge_may_lead_back():
    g = GeGraph()
    first = g.all_reduce(4)
    first.after = [g.add("NextIteration", [first])]
    assert len(calls_in(g.write("."))) == 1
    first.after = [g.add("Relu", [first])]
    with pytest.raises(gs.GraphSDKError, match="edges form a cycle"):
        calls_in(g.write("."))


def test_large_weights_are_skipped_and_do_not_count_towards_the_limit(monkeypatch):
    g = GeGraph()
    g.add("HcomAllReduce", [g.const(range(20_000))], group=WORLD)
    path = g.write(".")
    monkeypatch.setattr(schema, "MAX_TEXT_BYTES", 50_000)
    summary = summarize(path)
    assert (summary.weight_bytes, summary.collectives[0].type) == (160_000, "int64[20000]")
    Path(path).write_text(Path(path).read_text()[:300_000])
    with pytest.raises(gs.GraphSDKError, match="cut short"):
        summarize(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dump_that_was_saved_on_windows(encoding):
    g = GeGraph()
    g.all_reduce(4)
    path = Path(g.write("."))
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert is_dump(path) and calls_in(path)[0].event.payload == "float16[4]"


def test_a_dump_still_cannot_be_loaded():
    g = GeGraph()
    g.data(4)
    with pytest.raises(gs.GraphSDKError, match="written by GE itself and cannot run"):
        gs.load(g.write("."))
