"""Saving graphs with `weights=False`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from google.protobuf import text_format
from scheme_models import Decoder
from support import DATA, WORLD

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.formats.safetensors import read_header
from graphsdk.ir import FileWeight, dtypes

rng = np.random.default_rng(0)
UP, DOWN = rng.standard_normal((64, 512), np.float32), rng.standard_normal((512, 64), np.float32)


def mlp(up=UP, down=DOWN):
    b = gs.GraphBuilder("mlp")
    x = b.create_input(0, name="x", shape=["batch", 64])
    hidden = ops.Relu(x @ b.create_const(up, name="up")) * 0.5
    y = hidden @ b.create_const(down, name="down") + b.create_const(DOWN[0], name="bias")
    return b.build_and_reset([ops.Reshape(y, [-1, 8, 8])])


def missing_names(graph):
    return {node.name for node in graph.missing_weights}


def codes(graphs):
    return [finding.code for finding in gs.check(graphs)]


def without_weights(graphs):
    """Each rank is saved by a call of its own, as the ranks of a job would do it."""
    return [gs.load(graph.save(f"rank{rank}.pbtxt", weights=False)) for rank, graph in enumerate(graphs)]


def test_weights_go_and_settings_stay():
    path = mlp().dump_to_file(weights=False)
    assert [own.name for own in Path().iterdir()] == [path.name] and path.stat().st_size < 20_000
    loaded = gs.load(path)
    assert missing_names(loaded) == {"up", "down", "bias"}
    assert str(gs.shard(loaded, nproc=2)) == str(gs.shard(mlp(), nproc=2))
    assert path.read_bytes() == mlp(UP.copy()).save("again.pbtxt", weights=False).read_bytes()
    assert path.read_bytes() == loaded.save("again.pbtxt", weights=False).read_bytes()
    with pytest.raises(gs.GraphError, match="no values for the weights 'up'"):
        gs.simulate(loaded, {"x": np.ones((1, 64))})
    with pytest.raises(gs.ConfigError, match="weights must be True or False"):
        loaded.save("again.pbtxt", weights="no")


def test_quantized_weights_keep_their_format_and_no_file_is_read(monkeypatch):
    safetensors.numpy.save_file({"up": UP, "down": DOWN}, "model.safetensors")
    program = gs.quantize(gs.shard(mlp(**read_header("model.safetensors")[0]), nproc=2), "q4_0")
    monkeypatch.setattr(FileWeight, "read", pytest.fail)
    paths = program.save("ranks", weights=False)
    assert sorted(Path("ranks").iterdir()) == paths
    onnx.checker.check_model(text_format.Parse(paths[0].read_text(), onnx.ModelProto()))
    first, second = loaded = [gs.load(path) for path in paths]
    assert [node.types for node in first.nodes] == [node.types for node in program.graphs[0].nodes]
    assert codes(loaded) == []
    for name, is_equal in {"up": False, "down": False, "bias": True}.items():
        one, other = (graph.values_by_name[name].node.attrs["value"] for graph in (first, second))
        assert (one.fingerprint == other.fingerprint) is is_equal


def test_a_file_with_missing_blocks_opens_and_shards():
    path = DATA / "format_3_missing_blocks" / "mlp.pbtxt"
    program = gs.shard(gs.load(path), nproc=2)
    assert program.graphs[0].values_by_name["up"].type.dtype is dtypes.BLOCKS_BY_NAME["q4_0"]
    assert codes(program) == []
    Path("bad.pbtxt").write_text(path.read_text().replace('denotation: "q4_0"', 'denotation: "q3"'))
    with pytest.raises(gs.FileError, match="not whole blocks of a format 'q3'"):
        gs.load("bad.pbtxt")


def test_weights_in_branches_go():
    def branch(weight):
        inner = gs.GraphBuilder()
        return inner.build_and_reset([inner.create_input(0, shape=[2, 64]) @ inner.create_const(weight, name="w")])

    b = gs.GraphBuilder()
    flag, x = b.create_input(0, data_type=np.bool_, shape=[]), b.create_input(1, shape=[2, 64])
    graph = b.build_and_reset(ops.If(flag, [x], 1, branch(UP), branch(-UP)))
    assert len(without_weights([graph])[0].missing_weights) == 2


def split_by_hand(rank, *, has_parts, is_reduced, is_trained=False):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2, 64], replicated=True)
    create = b.create_variable if is_trained else b.create_const
    own = slice(16 * rank, 16 * rank + 16) if has_parts else slice(16)
    hidden = ops.Relu(x @ create(UP[:, own], name="up") + create(np.zeros(16, np.float32), name="bias"))
    y = hidden @ create(DOWN[own], name="down")
    y = ops.HcomAllReduce(y, "sum", WORLD) if is_reduced else y
    loss = ops.ReduceSum(ops.Tanh(y), [0, 1])
    if is_trained:
        training.minimize(loss, training.AdamW(0.1))
    return b.build_and_reset([loss, ops.HcomAllReduce(b.create_input(1, shape=[]), "sum", WORLD)])


@pytest.mark.parametrize(
    "settings, is_right",
    [
        ({"has_parts": True, "is_reduced": True}, True),
        ({"has_parts": True, "is_reduced": False}, False),
        ({"has_parts": True, "is_reduced": True, "is_trained": True}, True),
        ({"has_parts": False, "is_reduced": True, "is_trained": True}, False),
    ],
)
def test_the_checker_finds_what_it_finds_with_weights(settings, is_right):
    graphs = [split_by_hand(rank, **settings) for rank in range(2)]
    assert (codes(graphs) == []) is is_right
    assert codes(without_weights(graphs)) == codes(graphs)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [{"tp": 2, "pp": 2}, {"tp": 2, "dp": 2, "zero": 3}])
def test_a_sharded_training_step_has_no_variable_left_and_checks(scheme):
    program = gs.shard(Decoder().step(), **scheme)
    loaded = [gs.load(path) for path in program.save("ranks", weights=False)]
    assert all(node.has_missing_weight for graph in loaded for node in graph.nodes if node.is_variable)
    assert codes(loaded) == []
