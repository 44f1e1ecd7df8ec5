"""The stacked matrices of experts are read late, and only in the part that is needed."""

import io
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from tiny_models import edit_json, reference

import graphsdk as gs
from graphsdk.formats import wire
from graphsdk.ir import FileWeight
from graphsdk.ir.weights import base
from graphsdk.models.catalog import build_from, open_checkpoint

UP = "model.layers.1.mlp.experts.up_proj.weight"


@pytest.mark.parametrize("name", ["qwen3_moe", "stacked qwen3_moe"])
def test_a_slice_of_the_experts_reads_only_itself(tiny, name):
    whole = reference(tiny(name)).model.layers[1].mlp.experts.gate_up_proj.detach().numpy()[:, 24:]
    read_before = FileWeight.bytes_read
    graph = wire.decode(wire.encode(gs.models.build_graph(tiny(name))))
    (weight,) = (node.attrs["value"] for node in graph.nodes if node.name == UP)
    parts = [
        (weight.part(0, 1, 3), whole[1:3]),
        (weight.part(1, 6, 12), whole[:, 6:12]),
        (weight.part(2, 5, 9).part(0, 2, 5).part(0, 1, 2), whole[3:4, :, 5:9]),
        (weight.part(0, 2, 2), whole[:0]),
        (weight.part(1, 0, 0), whole[:, :0]),
    ]
    assert len({part.fingerprint for part, _ in parts}) == len(parts)
    assert FileWeight.bytes_read == read_before
    for part, want in parts:
        np.testing.assert_array_equal(part.read(), want, strict=True)
    assert FileWeight.bytes_read - read_before == sum(want.nbytes for _, want in parts)


def test_rows_of_large_stacked_matrices_are_read_without_the_other_rows(monkeypatch):
    stacked = np.arange(4 * 10 * 8, dtype=np.float32).reshape(4, 10, 8)
    safetensors.numpy.save_file({"stacked": stacked}, "w.safetensors")
    part, sizes = gs.load_safetensors("w.safetensors")["stacked"].part(0, 1, 4).part(1, 2, 5), []

    class Counting(io.FileIO):
        def read(self, size):
            sizes.append(size)
            return super().read(size)

    with monkeypatch.context() as patch:
        patch.setattr(base, "_BUFFER_BYTES", 100)
        patch.setattr(base.Path, "open", lambda path, mode: Counting(path))
        np.testing.assert_array_equal(part.read(), stacked[1:, 2:5])
    assert sum(sizes) == part.nbytes


def test_a_missing_expert_is_named(copy_of):
    path = copy_of("qwen3_moe") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    del tensors["model.layers.1.mlp.experts.3.down_proj.weight"]
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(gs.ModelError, match="lacks the tensor model.layers.1.mlp.experts.3.down_proj.weight"):
        gs.models.build_graph("model")


def test_building_and_sharding_do_not_allocate_the_cache(copy_of):
    edit_json(copy_of("deepseek_v3") / "config.json", max_position_embeddings=200_000)
    checkpoint = open_checkpoint("model")
    tracemalloc.start()
    try:
        program = gs.shard(build_from(checkpoint, capacity=200_000), nproc=2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    cache_bytes = sum(node.type.nbytes for node in program.graphs[0].nodes if node.is_variable)
    assert peak < cache_bytes / 4
