"""Times follow from the hardware file by closed forms, and waits and bubbles show in the trace."""

import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import WORLD

import graphsdk as gs
from graphsdk import ops
from graphsdk.ir import MissingWeight, dtypes
from graphsdk.planning.hardware import read_hardware, shipped_text
from graphsdk.topology.table import Card, RankTable

ROUND_FIGURES = """
card = {memory_gib = 1, memory_gb_per_s = 1000, operator_us = 0, fuses_operators = false, tflops = {fp32 = 0.002}}
server.cards = 2
links.inside = {gb_per_s = 2, latency_us = 0}
links.between = {gb_per_s = 0.2, latency_us = 1000}
efficiency = {products = 0.5, attention = 0.25, memory = 1, links = 0.5}
"""
PRODUCT_SECONDS = 2  # of 1000 x 1000 x 1000
MATRIX_BYTES = 4e6


def hardware(*changes):
    text = ROUND_FIGURES
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    Path("card.toml").write_text(text)
    return "card.toml"


def graph_of(function, rows=1000):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[rows, 1000])
    return b.build_and_reset([function(x, lambda: b.create_variable(MissingWeight(dtypes.FP32, (1000, 1000))))])


def test_an_operator_takes_the_longer_of_its_arithmetic_and_its_memory():
    assert gs.estimate(graph_of(lambda x, w: x @ w()), hardware=hardware()).seconds == pytest.approx(PRODUCT_SECONDS)
    slow_memory = hardware(("memory_gb_per_s = 1000", "memory_gb_per_s = 0.001"))
    assert gs.estimate(graph_of(lambda x, w: x @ w()), hardware=slow_memory).seconds == pytest.approx(12)


@pytest.mark.parametrize(("fuses", "passes"), [("false", 2 + 3 + 2), ("true", 2)])
def test_fused_operators_keep_their_values_out_of_memory(fuses, passes):
    estimate = gs.estimate(graph_of(lambda x, _: ops.Exp(ops.Tanh(x) * x)), hardware=hardware(("false", fuses)))
    assert estimate.seconds == pytest.approx(passes * MATRIX_BYTES / 1e12)


def table(*servers):
    cards = tuple(Card(server, servers[:rank].count(server)) for rank, server in enumerate(servers))
    Path("table.json").write_text(RankTable(cards, {"a": "127.0.0.1", "b": "127.0.0.2"}).to_json())
    return "table.json"


def test_a_rank_table_says_which_links_a_group_uses():
    graph = graph_of(lambda x, _: ops.HcomAllReduce(x, "sum", WORLD))
    assert gs.estimate(graph, hardware=hardware(), nproc=2).seconds == pytest.approx(MATRIX_BYTES / 1e9)
    apart = gs.estimate(graph, hardware=hardware(), rank_table=table("a", "b"))
    assert apart.seconds == pytest.approx(MATRIX_BYTES / 1e8 + 2e-3)
    two_rings = gs.estimate(graph, hardware=hardware(), nproc=4)
    assert two_rings.seconds == pytest.approx(1.5 * MATRIX_BYTES / 2e8 + 3e-3)
    with pytest.raises(gs.ConfigError, match="has 3 ranks on the server 'a', but .* server.cards = 2"):
        gs.estimate(graph, hardware=hardware(), rank_table=table("a", "a", "a"))


def test_the_faster_rank_waits_at_a_collective():
    graphs = [
        graph_of(lambda x, w: ops.HcomAllReduce(x @ w(), "sum", WORLD) @ w() @ w()),
        graph_of(lambda x, w: ops.HcomAllReduce(x @ w() @ w() @ w(), "sum", WORLD)),
    ]
    assert gs.estimate(graphs, hardware=hardware()).seconds == pytest.approx(5 * PRODUCT_SECONDS, rel=1e-3)


def test_ranks_that_would_hang_get_no_time():
    graphs = [graph_of(lambda x, _: ops.HcomAllReduce(x, "sum", WORLD)), graph_of(lambda x, _: -x)]
    with pytest.raises(gs.CheckError, match="missing-collective"):
        gs.estimate(graphs, hardware=hardware())


def pipeline(**split):
    def step(x, weight):
        weights = [weight() for _ in range(8)]
        for own in weights:
            x = ops.Tanh(x @ own)
        for own, gradient in zip(weights, gs.grad(x, weights), strict=True):
            ops.Assign(own, own - gradient)
        return ops.ReduceSum(x, [0, 1])

    fast_links = hardware(("gb_per_s = 2,", "gb_per_s = 1000,"), ("cards = 2", "cards = 4"))
    return gs.estimate(graph_of(step, rows=8000), hardware=fast_links, split={"pp": 4, "microbatches": 8, **split})


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_pipeline_has_the_bubble_of_one_forward_one_backward(chunks):
    turn = 2 * 3 * PRODUCT_SECONDS
    first_layer_saves = PRODUCT_SECONDS  # Nobody needs the gradient of its input.
    assert pipeline(chunks=chunks).seconds == pytest.approx((8 + 3 / chunks) * turn - first_layer_saves, rel=0.01)


def test_the_trace_has_each_pass_and_each_wait_in_nested_slices():
    estimate = pipeline()
    events = json.loads(estimate.save_trace("trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"][-1] == "rank 3"
    slices = [event for event in events if event["ph"] == "X" and event["pid"] == 3]
    passes = [event for event in slices if event["cat"] == "pass"]
    names = [event["name"] for event in passes if "ward" in event["name"]]
    assert names[:4] == ["forward 0", "backward 0", "forward 1", "backward 1"] and len(names) == 16
    first_wait = next(event for event in slices if event["cat"] == "wait")
    assert first_wait["dur"] == pytest.approx(6 * PRODUCT_SECONDS * 1e6, rel=0.01)
    for level in (passes, [event for event in slices if event["cat"] != "pass"]):
        assert all(first["ts"] + first["dur"] <= second["ts"] + 1e-4 for first, second in itertools.pairwise(level))
    assert max(event["ts"] + event["dur"] for event in events if "ts" in event) == pytest.approx(estimate.seconds * 1e6)


def test_without_hardware_there_are_no_times():
    estimate = gs.estimate(graph_of(lambda x, w: x @ w()))
    assert (estimate.seconds, estimate.fits) == (None, None)
    with pytest.raises(gs.ConfigError, match="depend on the hardware"):
        estimate.save_trace("trace.json")


def test_a_name_stays_text_in_the_chart_and_in_a_notebook():
    b = gs.GraphBuilder("<script>&")
    estimate = gs.estimate(b.build_and_reset([b.create_const(np.ones(500)) * 2]), hardware=hardware())
    texts = [element.text for element in ElementTree.parse(estimate.save_chart("chart.svg")).iter()]
    assert "<script>& on 1 rank" in texts and "<script>" not in estimate._repr_html_()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory_gib = 1, ", "", "it lacks card.memory_gib$"),
        ("memory_gib", "memory_gb", r"no setting 'card.memory_gb' \(did you mean 'card.memory_gib'\?\)$"),
        ("memory_gib = 1", 'memory_gib = "80 GB"', "card.memory_gib must be a number .* but it is '80 GB'"),
        ("memory_gib = 1", "memory_gib = 80e9", "in the unit that its name gives"),
        ("memory_gib = 1", "memory_gib = nan", "must be a number"),
        ("memory_gib = 1", "memory_gib = 80 GB", "is not valid TOML: .*line 2"),
        ("cards = 2", "cards = true", "server.cards must be a whole number"),
        ("products = 0.5", "products = 50", "must be a share"),
        (", latency_us = 1000", "", "it lacks links.between.latency_us"),
        ("fp32", "fp16", "multiplies in fp32, but the hardware 'card' lacks card.tflops.fp32"),
        ("links.between = {gb_per_s = 0.2, latency_us = 1000}", "", "several servers, but .* lacks links.between"),
    ],
)
def test_a_mistake_in_the_hardware_file_is_named(old, new, message):
    graph = graph_of(lambda x, w: ops.HcomAllReduce(x @ w(), "sum", WORLD))
    with pytest.raises(gs.ConfigError, match=message):
        gs.estimate(graph, hardware=hardware((old, new)), nproc=4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(encoding):
    Path("card.toml").write_text(shipped_text("a100-80g"), encoding=encoding, newline="\r\n")
    assert read_hardware("card.toml") == read_hardware("a100-80g")


def test_the_template_claims_nothing_and_has_every_setting():
    Path("card.toml").write_text(shipped_text("template"))
    with pytest.raises(gs.ConfigError, match="it lacks card.memory_gib, "):
        read_hardware("card.toml")
    lines = [line[2:] + " 1" if line.endswith(" =") else line for line in shipped_text("template").splitlines()]
    Path("card.toml").write_text("\n".join(lines).replace("fuses_operators = 1", "fuses_operators = true"))
    assert read_hardware("card.toml").between.latency == 1e-6
