"""Provenance and placement in graph files: in version 3, and as the annotations of versions 1 and 2.

The release that wrote versions 1 and 2 made the samples format_1_training and format_2_sharded, with their results.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import DATA, WORLD, assert_close

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.builder import draft_of, with_provenance
from graphsdk.formats import wire
from graphsdk.formats.pbtxt.model_text import read_model
from graphsdk.formats.pbtxt.summary import summarize
from graphsdk.ir import ArrayWeight, Placement, Provenance, SplitDimension
from graphsdk.ops.state import Variable

TRAINING = DATA / "format_1_training"
QUANTIZED = DATA / "format_2_sharded"
GATED = DATA / "format_3"


def grid(*shape):
    """The feeds and weights of the samples."""
    return (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7 - 3) / 8


def load_program(folder):
    return gs.Program([gs.load(path) for path in sorted(folder.glob("rank*.pbtxt"))])


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def by_name(graph):
    return {node.name: node for node in graph.nodes}


def records(graph):
    return [(node.name, node.provenance, node.placement, dict(node.annotations)) for node in graph.nodes]


def one_segment(dim, start, stop, whole_size):
    return Placement((SplitDimension(dim, whole_size, ((start, stop),)),))


def test_the_annotations_of_a_released_training_step_become_typed_fields():
    """It is Adam on the mean of (x @ w)^2. A 2 x 2 mesh splits the 5 rows of x and the 4 columns of w."""
    graph = load_program(TRAINING).graphs[3]
    nodes = by_name(graph)
    assert not any(node.annotations for node in graph.nodes)
    assert nodes["released_w"].placement == one_segment(1, 2, 4, whole_size=4)
    assert nodes["released_w"].provenance == Provenance()
    moments = [node for node in graph.nodes if node.is_variable and node.placement and node.name != "released_w"]
    assert [node.provenance for node in moments] == [Provenance(update_of="released_adam")] * 2
    assert "MatMul_0" in {node.provenance.gradient_of for node in graph.nodes}
    assert {node.provenance.mean_share for node in graph.nodes if node.op is ops.Mul} == {None, (2, 5), (1, 2)}
    assert any(node.provenance.only_moves for node in graph.nodes if node.op is ops.StridedSlice)

    path = graph.save("again.pbtxt")
    assert summarize(path).origin == "graphsdk format 3"
    assert records(gs.load(path)) == records(graph)


def test_a_released_training_step_gives_the_released_loss_and_bits():
    program, want, feeds = load_program(TRAINING), expected(TRAINING), {"x": grid(5, 3) / 3}
    assert gs.check(program) == []
    np.testing.assert_allclose(gs.simulate(program, feeds), [[want["losses"][0]]] * 4, rtol=1e-5)
    assert [loss * 2**24 for (loss,) in gs.simulate(gs.fixed_point(program), feeds)] == [want["fixed_losses"][0]] * 4


@pytest.mark.slow
def test_a_released_program_continues_from_its_checkpoint(world):
    program, want, feeds = load_program(TRAINING), expected(TRAINING), {"x": grid(5, 3) / 3}
    executor = world(4)
    training.load_checkpoint(executor, program, TRAINING / "after_one_step.safetensors")
    np.testing.assert_allclose(executor.run(program, feeds), [[want["losses"][1]]] * 4, rtol=1e-5)
    assert_close(training.read_variables(executor, program)["released_w"], want["weight"])

    fixed = gs.fixed_point(program)
    assert [executor.run(fixed, feeds)[0][0] * 2**24 for _ in range(2)] == want["fixed_losses"]
    assert (training.read_variables(executor, fixed)["released_w"] * 2**24).tolist() == want["fixed_weight"]


def test_a_released_program_that_was_quantized_and_has_dropout_and_annotations_with_the_same_names():
    program = load_program(QUANTIZED)
    nodes = by_name(program.graphs[1])
    assert nodes["w"].type.shape == (3, 32)
    assert nodes["w"].placement == one_segment(0, 3, 6, whole_size=6)  # The file says dimension 1, as before quantize.
    own = {"_share": (1, 2), "_moves": True, "_split": "by hand", "_update": 3, "_tied": "mine"}
    assert (dict(nodes["marked"].annotations), nodes["marked"].provenance) == (own, Provenance())
    assert records(gs.load(program.graphs[1].save("again.pbtxt"))) == records(program.graphs[1])
    for (y,) in gs.simulate(program, {"x": grid(2, 32)}):
        assert_close(y, expected(QUANTIZED)["y"])


def test_annotations_that_look_like_the_old_records_stay_annotations():
    builder = gs.GraphBuilder()
    with gs.attr_scope({"_gradient_of": "x", "_split": "dimension 0, 0:2 of 4"}):
        graph = builder.build_and_reset([builder.create_const([1.0, 2.0])])
    assert records(gs.load(graph.save("g.pbtxt"))) == records(graph)


def gated(rank):
    """One rank's step on a fused [gate|up] weight of 8 columns. tests/data/format_3 holds ranks 0 and 1."""
    builder = gs.GraphBuilder("gated")
    x = builder.create_input(0, name="x", shape=[2, 3], replicated=True)
    segments = tuple((half + 2 * rank, half + 2 * rank + 2) for half in (0, 4))
    part = np.concatenate([grid(3, 8)[:, start:stop] for start, stop in segments], axis=1)
    attrs = {"value": ArrayWeight(part), "shared_name": "gate_up"}
    placement = Placement((SplitDimension(1, 8, segments),))
    (weight,) = draft_of(builder).add(Variable, (), attrs, name="gate_up", placement=placement)
    gate, up = ops.Split(1, x @ weight, 2, num_split=2)
    mean = ops.ReduceMean(gate * up, [0, 1])
    with with_provenance(mean_share=(1, 2)):
        weighted = (mean * 0.5).named("weighted")
    loss = ops.HcomAllReduce(weighted, "sum", WORLD)
    training.minimize(loss, training.SGD(0.5), name="sgd")
    return builder.build_and_reset([loss])


def test_a_file_of_format_3_opens_whole():
    program = load_program(GATED)
    nodes = by_name(program.graphs[1])
    assert nodes["gate_up"].placement == Placement((SplitDimension(1, 8, ((2, 4), (6, 8))),))
    assert nodes["gate_up"].provenance.gradient_groups is not None
    assert nodes["weighted"].provenance == Provenance(mean_share=(1, 2))
    assert {node.provenance.update_of for node in nodes.values() if node.is_assign} == {"sgd"}
    gate, up = np.split(np.float64(grid(2, 3)) @ grid(3, 8), 2, axis=1)
    for (loss,) in gs.simulate(program, {"x": grid(2, 3)}):
        assert_close(loss, (gate * up).mean())


@pytest.mark.slow
def test_a_variable_of_several_segments_is_read_whole(world):
    np.testing.assert_array_equal(training.read_variables(world(2), load_program(GATED))["gate_up"], grid(3, 8))


def test_records_survive_a_file_and_the_way_to_a_rank():
    graph = gated(1)
    path = graph.save("g.pbtxt")
    onnx.checker.check_model(read_model(path), full_check=True)
    assert records(gs.load(path)) == records(wire.decode(wire.encode(graph))) == records(graph)


def test_a_field_that_does_not_fit_its_node_is_neither_saved_nor_obeyed():
    builder = gs.GraphBuilder()
    x = builder.create_input(0, name="x", shape=[2])
    square = x * x
    with with_provenance(mean_share=(1, 2), only_moves=True, gradient_of="x"):
        y = ops.Tanh(square).named("y")
    graph = builder.build_and_reset([ops.HcomAllReduce(y, "sum", WORLD)])
    assert by_name(gs.load(graph.save("g.pbtxt")))["y"].provenance == Provenance(gradient_of="x")
    assert_close(np.float32(gs.simulate(gs.fixed_point(graph), {"x": [1, 2]})[0][0]), np.tanh([1, 4]))


def test_the_summary_lists_the_records():
    summary = summarize(GATED / "rank1.pbtxt")
    assert summary.split_weights == [("gate_up", "float32[3, 4]", "dimension 1, 2:4 and 6:8 of 8")]
    assert [name for name, _ in summary.added_nodes] == ["the backward pass", "the optimiser 'sgd'"]


def placement(**changes):
    return [{"dim": 1, "whole_size": 8, "segments": [[2, 4], [6, 8]]} | changes]


@pytest.mark.parametrize(
    ("node", "key", "value", "message"),
    [
        ("weighted", "provenance", [], "provenance entry is damaged"),
        ("weighted", "provenance", {"origin": 1}, "the field 'origin'; a newer graphsdk"),
        ("weighted", "provenance", {"gradient_of": None}, "gradient_of must be a string"),
        ("weighted", "provenance", {"only_moves": 1}, "only_moves must be true or false"),
        ("weighted", "provenance", {"mean_share": [1]}, "mean_share must be two integers"),
        ("weighted", "provenance", {"mean_share": [0, 2]}, "mean_share must be a fraction"),
        ("weighted", "provenance", {"mean_share": [3, 2]}, "mean_share must be a fraction"),
        ("weighted", "provenance", {"mean_share": [1, 2**70]}, "mean_share must be a 64-bit"),
        ("weighted", "provenance", {"only_moves": True}, "only_moves belongs on"),
        ("weighted", "provenance", {"gradient_groups": []}, "gradient_groups belongs on a variable"),
        ("weighted", "provenance", {"reuses_input": 2}, "reuses_input must be the index"),
        ("MatMul_0", "provenance", {"mean_share": [1, 2]}, "mean_share belongs on a Mul"),
        ("Mul_0", "provenance", {"mean_share": [1, 2]}, "whose first input is a mean"),
        ("gate_up", "provenance", {"gradient_groups": "tp"}, "must be a list of names"),
        ("gate_up", "placement", {}, "placement entry is damaged"),
        ("gate_up", "placement", [1], "placement is damaged"),
        ("gate_up", "placement", placement(dim=True), "placement is damaged"),
        ("gate_up", "placement", placement(axis="tp"), "placement is damaged"),
        ("gate_up", "placement", placement(whole_size=7), "placement is damaged"),
        ("gate_up", "placement", placement(segments=[[2, 4], [3, 5]]), "placement is damaged"),
        ("gate_up", "placement", placement(segments=[[-2, 2]]), "placement is damaged"),
        ("gate_up", "placement", placement(segments=[[6, 2]]), "placement is damaged"),
        ("gate_up", "placement", placement(segments=[[2, 4]]), "does not fit"),
        ("gate_up", "placement", placement(dim=-1), "does not fit"),
        ("gate_up", "placement", placement() * 2, "does not fit"),
        ("MatMul_0", "placement", placement(), "only a weight"),
    ],
)
def test_damaged_records_are_refused(node, key, value, message):
    model = read_model(GATED / "rank1.pbtxt")
    (entries,) = [proto.metadata_props for proto in model.graph.node if proto.name == node]
    entry = next((entry for entry in entries if entry.key == key), None) or entries.add(key=key)
    entry.value = json.dumps(value)
    onnx.save(model, "g.pbtxt")
    with pytest.raises(gs.FileError, match=f"cannot load g.pbtxt: node '{node}': .*{message}"):
        gs.load("g.pbtxt")


def test_records_in_a_file_of_an_older_version_are_refused():
    text = (GATED / "rank1.pbtxt").read_text()
    Path("g.pbtxt").write_text(text.replace('format"\n  value: "3"', 'format"\n  value: "1"'))
    with pytest.raises(gs.FileError, match="need format version 3"):
        gs.load("g.pbtxt")
