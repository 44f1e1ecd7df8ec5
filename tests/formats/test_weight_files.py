"""Weights that stay in their file until a rank reads them, when that file changes."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import graphsdk as gs
from graphsdk import training

PATH = Path("model.safetensors")
OLD = np.arange(6, dtype=np.float32)


def graph_from_file():
    safetensors.numpy.save_file({"w": OLD}, PATH)
    b = gs.GraphBuilder()
    return b.build_and_reset([b.create_const(gs.load_safetensors(PATH)["w"])])


def save_a_checkpoint_over_it():
    b = gs.GraphBuilder()
    with gs.Session() as session:
        training.save_checkpoint(session, b.build_and_reset([b.create_variable(OLD + 1, name="w")]), PATH)


def overwrite_in_place():
    PATH.write_bytes(safetensors.numpy.save({"w": OLD + 1}))


def move_a_twin_over_it():
    safetensors.numpy.save_file({"w": OLD + 1}, "twin")
    os.utime("twin", ns=(0, PATH.stat().st_mtime_ns))
    os.replace("twin", PATH)


@pytest.mark.parametrize("change", [save_a_checkpoint_over_it, overwrite_in_place, move_a_twin_over_it])
def test_a_changed_file_is_never_read_at_the_old_offsets(change):
    graph = graph_from_file()
    change()
    for use in (gs.simulate, lambda graph: graph.save("g.pbtxt"), lambda graph: gs.export_onnx(graph, "m.onnx")):
        with pytest.raises(gs.FileError, match="model.safetensors has changed since it was opened"):
            use(graph)
    assert os.listdir() == [PATH.name]


def test_a_rank_in_another_process_notices_too(world):
    graph = graph_from_file()
    assert world(1).run(graph)[0][0].tolist() == OLD.tolist()
    graph = graph_from_file()
    overwrite_in_place()
    with pytest.raises(gs.FileError, match="has changed"):
        world(1).run(graph)


def test_a_session_keeps_the_weights_that_it_has_read():
    graph = graph_from_file()
    with gs.Session() as session:
        session.run(graph)
        save_a_checkpoint_over_it()
        assert session.run(graph)[0].tolist() == OLD.tolist()


def test_a_loaded_graph_survives_being_saved_over_itself():
    b, large = gs.GraphBuilder(), np.arange(50_000.0)
    loaded = gs.load(b.build_and_reset([b.create_const(large)]).save("g.pbtxt"))
    loaded.save("g.pbtxt")
    assert np.array_equal(gs.simulate(loaded)[0][0], large)


@pytest.mark.parametrize("shape", [[0, 2**70], [1] * 99 + [0]])
def test_an_empty_tensor_of_an_impossible_shape_is_refused(shape):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    PATH.write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(gs.FileError, match="impossible shape"):
        gs.load_safetensors(PATH)
