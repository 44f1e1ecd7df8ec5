"""`graphsdk info` with several files, and with --json."""

import json

import pytest
from ge_dump_files import WORLD, device_tree, rank_files

import graphsdk as gs
from graphsdk import ops
from graphsdk.cli import main


@pytest.fixture
def info(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments):
        assert main(["info", *arguments]) == 0
        return capsys.readouterr().out

    return run


def layers(g, rank, count=2, odd=(5, 1)):
    for layer in range(count):
        g.all_reduce(8 + ((rank, layer) == odd), group="tp", stream=layer % 2)


def test_ranks_with_the_same_collectives_share_a_column(info):
    text = info(*rank_files(layers, size=8))
    assert text[text.index("collectives:") : text.index("note:")].splitlines() == [
        "collectives:",
        "      ranks 0-4, 6, 7                            rank 5",
        "  1   AllReduce float16[8] sum in tp, stream 0   AllReduce float16[8] sum in tp, stream 0",
        "* 2   AllReduce float16[8] sum in tp, stream 1   AllReduce float16[9] sum in tp, stream 1",
        "first difference, at collective 2:",
        "  ranks 0-4, 6, 7: AllReduce float16[8] sum in tp, stream 1 (HcomAllReduce_1)",
        "  rank 5: AllReduce float16[9] sum in tp, stream 1 (HcomAllReduce_1)",
    ]


def test_another_stream_is_shown_but_is_no_difference(info):
    text = info(*rank_files(lambda g, rank: g.all_reduce(4, stream=rank)))
    assert "sum, stream 0   AllReduce float16[4] sum, stream 1" in text and "first difference: none" in text


def test_a_long_list_is_shown_around_its_first_difference(info):
    text = info(*rank_files(lambda g, rank: layers(g, rank, count=60 + rank, odd=(1, 25))))
    assert "collectives 16 to 45 of 61 (--json has all):" in text and "\n* 26 " in text


def test_the_stages_of_a_pipeline_on_64_ranks_fit_on_a_screen(info):
    def build(g, rank):
        g.receive(4, source=rank - 32) if rank >= 32 else g.send(4, to=rank + 32)

    lines = info(device_tree(build, {rank: rank for rank in range(64)})).splitlines()
    assert "* 1   Send float16[4] to rank+32 tag 0, stream 0   Receive float16[4] from rank-32 tag 0, stream 0" in lines
    assert len(lines) < 24 and max(map(len, lines)) <= 120


def test_each_graph_has_its_own_table(info):
    for number in range(2):
        device_tree(
            lambda g, rank, odd=(1, number): layers(g, rank, odd=odd), {0: 0, 1: 1}, number=number, graph_id=number
        )
    _, first, second = info("dumps").split("files of graph ")
    assert "at collective 1:" in first and "at collective 2:" in second


def test_json_of_dumps(info):
    files = rank_files(lambda g, rank: layers(g, rank, count=1 + rank))
    report = json.loads(info(*files, "--json"))
    second = {
        "name": "HcomAllReduce_1",
        "op": "HcomAllReduce",
        "type": "float16[8]",
        "attributes": {"group": "tp", "reduction": "sum"},
        "stream": 1,
        "subgraph": None,
    }
    assert report["files"][1]["collectives"][1] == second
    assert report["files"][1]["operators"] == {"Data": 2, "HcomAllReduce": 2, "NetOutput": 1}
    assert report["first_difference"] == {
        "index": 1,
        "ranks": [{"rank": 0, "path": None, "collective": None}, {"rank": 1, "path": files[1], "collective": second}],
    }


def test_graphsdks_own_files_and_onnx(info):
    def graph(reduction):
        b = gs.GraphBuilder("demo")
        y = b.create_input(0, name="x", shape=["batch", 2]) * 2
        return b.build_and_reset([ops.HcomAllReduce(y, reduction, WORLD) if reduction else y])

    files = [str(graph(reduction).save(f"{reduction}.pbtxt")) for reduction in ("sum", "max")]
    assert "* 1   AllReduce float32[batch, 2] sum   AllReduce float32[batch, 2] max\n" in info(*files)
    gs.export_onnx(graph(None), "model.onnx")
    assert "collectives: none" in info("model.onnx", "model.onnx")
    for path in (files[0], "model.onnx"):
        report = json.loads(info(path, "--json"))
        (file,) = report["files"]
        assert (file["inputs"], file["weight_bytes"]) == ([{"name": "x", "type": "float32[batch, 2]"}], 4)
        assert (report["first_difference"], report["notes"]) == (None, [])
