"""K-quants and the other types that are decoded to fp32, against the gguf package and llama.cpp."""

import json

import gguf
import llama_cpp_programs as llama_cpp
import numpy as np
import pytest
from gguf_files import PROMPT, feeds, last_logits, relative_error, write, write_llama
from support import GRAPHSDK, run

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.formats.gguf.files import read_gguf
from graphsdk.ir import FileWeight

DECODED = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"]
DECODED += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]


def random_blocks(type_name, rows, width):
    kind = gguf.GGMLQuantizationType[type_name]
    shape = gguf.quant_shape_to_byte_shape((rows, width), kind)
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8), kind


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random scales can be infinite.
@pytest.mark.parametrize("type_name", DECODED)
def test_any_part_of_a_tensor_is_that_part_of_its_values(type_name):
    packed, kind = random_blocks(type_name, 6, 1024)
    weight = read_gguf(write("m.gguf", "llama", {}, {"w": (packed, kind)})).tensors["w"]
    want = gguf.dequantize(packed, kind)
    np.testing.assert_array_equal(weight.read(), want)
    for start, stop in [(0, 256), (100, 130), (255, 769), (1000, 1024)]:
        part = weight.part(1, start, stop).part(0, 2, 5)
        np.testing.assert_array_equal(part.read(), want[2:5, start:stop])
        np.testing.assert_array_equal(part.part(1, 3, 20).read(), want[2:5, start + 3 : start + 20])


def test_a_part_reads_only_the_blocks_that_it_touches():
    weight = read_gguf(write("m.gguf", "llama", {}, {"w": random_blocks("Q6_K", 6, 1024)})).tensors["w"]
    before = FileWeight.bytes_read
    part = weight.part(1, 384, 700).part(0, 0, 3)
    assert FileWeight.bytes_read == before
    part.read()
    assert FileWeight.bytes_read - before == 3 * 2 * 210  # rows, blocks, bytes


@pytest.mark.parametrize("type_name", ["Q8_K", "I32"])
def test_a_type_with_no_decoder_is_named(type_name):
    write_llama(tensors={"output.weight": random_blocks(type_name, 259, 256)})
    with pytest.raises(gs.FileError, match=f"the tensor output.weight has the unsupported type {type_name}"):
        gs.models.build_graph("m.gguf")


def quantized_by_llama_cpp(kind, **options):
    """Two ranks cut rows of 256 in the middle of a block."""
    llama_cpp.run("llama-quantize", write_llama("f32.gguf", width=256, **options), "m.gguf", kind, 1)
    return "m.gguf"


def decoded_by_llama_cpp(path):
    llama_cpp.run("llama-quantize", "--allow-requantize", path, "decoded.gguf", "F32", 1)
    return "decoded.gguf"


@pytest.mark.parametrize(
    "kind",
    [
        "Q4_0",
        "Q4_K_M",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("Q5_1", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K", "IQ3_S", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0")
        ),
    ],
)
def test_a_stock_file_agrees_with_llama_cpp(world, kind):
    path = quantized_by_llama_cpp(kind)
    assert "Q6_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} or kind == "IQ3_S"
    exact, theirs = last_logits(decoded_by_llama_cpp(path)), llama_cpp.last_logits(path, PROMPT)
    for size, engine in [(1, "torch"), (2, "torch"), (1, "onnxruntime"), (2, "onnxruntime")]:
        results = world(size, engine=engine).run(gs.shard(gs.models.build_graph(path), size), feeds(path))
        got = results[size - 1][0][0, -1]
        # llama.cpp rounds activations to int8, and so does onnxruntime where weights stay packed.
        rounds_activations = engine == "onnxruntime" and kind in ("Q4_0", "Q5_1")
        assert relative_error(got, exact) < (0.03 if rounds_activations else 1e-5)
        assert relative_error(got, theirs) < 0.03


def test_a_tied_stock_file_survives_saving_and_loading():
    path = quantized_by_llama_cpp("Q4_0", tensors={"output.weight": None})
    want = last_logits(decoded_by_llama_cpp(path))
    program = gs.shard(gs.models.build_graph(path), 2)
    loaded = [gs.load(graph.save(f"rank{rank}.pbtxt")) for rank, graph in enumerate(program.graphs)]
    assert relative_error(gs.simulate(gs.Program(loaded), feeds(path))[0][0][0, -1], want) < 1e-5


def test_decoded_weights_can_be_packed_again_but_not_written_again(capsys):
    path = quantized_by_llama_cpp("Q4_K_M")
    graph = gs.quantize(gs.models.build_graph(path), "q8_0")
    assert sum(node.op.name == "Const" and node.type.dtype is gs.DataType.DT_Q8_0 for node in graph.nodes) == 9
    got = gs.simulate(gs.shard(graph, 2), feeds(path))[0][0][0, -1]
    assert 0 < relative_error(got, last_logits(path)) < 0.03
    assert main(["quantize", path, "again.gguf", "q8_0"]) == 1
    assert "already quantized: output.weight is q6_k" in capsys.readouterr().err


@pytest.mark.slow
def test_generate_says_that_it_quantizes_again():
    path = quantized_by_llama_cpp("Q4_K_M")
    flags = ["--prompt", PROMPT, "--max-new-tokens", 1, "--json", "--nproc", 2, "--quantize", "q8_0"]
    result = run(*GRAPHSDK, "generate", path, *flags, "--engine", "torch")
    assert "Its matrices in q4_k, q6_k are converted again" in result.stderr
    rounded_twice = gs.quantize(gs.models.build_graph(decoded_by_llama_cpp(path)), "q8_0")
    assert json.loads(result.stdout)["token_ids"] == [gs.simulate(rounded_twice, feeds(path))[0][0][0, -1].argmax()]
