"""What is not supported, damaged files, and external data."""

import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import floats, model_from

import graphsdk as gs
from graphsdk.ir import FileWeight

LINEAR = "g (float[n, 40] x) => (float[n, 40] y) { h = MatMul(x, w)  y = Relu(h) }"


def refusal(model, kind=gs.GraphError):
    with pytest.raises(kind) as caught:
        gs.import_onnx(model)
    return str(caught.value)


def test_one_error_lists_all_that_is_not_supported():
    text = """g (float[1, 1, 4, 4] x, string[2] words, bool c) => (float[] y) {
        det = Det(x)  again = Det(det)  fused = own.Fused(again)
        resized = Resize<antialias = 1>(fused, "", scales)  small = Cast<to = 17>(resized)  odd = Relu<slope = 2>(det)
        known = Det(x)  cube = Unsqueeze(known, axes)  pooled = MaxPool<kernel_shape = [1, 1, 1]>(cube)
        y = If(c) <
            then_branch = a () => (float[] p) { p = RandomNormalLike(x) },
            else_branch = b () => (float[] q) { q = Bernoulli(x) }
        >
    }"""
    message = refusal(model_from(text, 19, scales=floats(4), axes=[0, 1, 2], complex=np.ones(2, np.complex64)))
    for part in [
        "- the dtype STRING is not supported\n    at the input 'words'",
        "- the dtype COMPLEX64 is not supported\n    at the initializer 'complex'",
        "- Det: the operator is not supported\n    at the node 'det', the node 'again', the node 'known'",
        "- own.Fused: the operator is not supported\n    at the node 'fused'",
        "- Resize: antialias = 1 is not supported, only 0\n    at the node 'resized'",
        "- Cast: the dtype FLOAT8E4M3FN is not supported\n    at the node 'small'",
        "- Relu: the attribute slope is not supported\n    at the node 'odd'",
        "- MaxPool: 3 spatial dimensions are not supported, only 1 and 2\n    at the node 'pooled'",
        "- RandomNormalLike: the operator is not supported\n    at the node 'p'",
        "- Bernoulli, which ONNX defines with RandomUniformLike: the operator is not supported\n    at the node 'q'",
    ]:
        assert part in message
    assert message.count("\n- ") == 10


def test_the_error_has_the_line_that_torch_recorded():
    model = model_from("g (float[2, 2] x) => (float y) { y = Det(x) }")
    trace = 'File "outer.py", line 3, in forward\n  x = self.inner(x)\nFile "inner.py", line 17, in forward\n  x.det()'
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    assert "the node 'y' (inner.py:17)" in refusal(model)


@pytest.mark.parametrize(("opset", "problem"), [(10, "older than 11.*version_converter"), (99, "newer than")])
def test_an_opset_outside_the_range_is_named(opset, problem):
    with pytest.raises(gs.GraphError, match=f"opset {opset} is {problem}"):
        gs.import_onnx(model_from(LINEAR, opset, w=floats(40, 40)))


def test_a_function_that_calls_itself_is_refused():
    text = """g (float[2] x) => (float[2] y) { y = own.Twice(x) }
    <domain: "own", opset_import: ["" : 18, "own" : 1]> Twice (a) => (c) { b = own.Twice(a)  c = own.Twice(b) }"""
    assert "own.Twice: the function calls itself" in refusal(model_from(text))


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("y = Add(x, missing)", "reads 'missing', which is no input"),
        ("y = Neg(h)  h = Neg(y)", "reads 'h'"),
        ("y = Neg(x)  y = Neg(x)", "two values have the name 'y'"),
        ("y = Add(x)", "has 1 inputs"),
        ("y = Concat(x, x)", "lacks its attribute axis"),
        ("y = LeakyRelu<alpha = [1, 2]>(x)", "attribute alpha that is not of the type FLOAT"),
        ("y = Cast<to = 7>(x)", "declared as float32, but is int64"),
    ],
)
def test_an_invalid_model_is_told_apart_from_an_unsupported_one(nodes, problem):
    with pytest.raises(gs.FileError, match=f"not a valid ONNX model: .*{problem}"):
        gs.import_onnx(model_from(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_every_cut_and_every_changed_byte_gives_a_graph_or_a_clear_error():
    text = """g (float[n, 4] x) => (float[] y) {
        s = Shape(x)  r = Reshape(x, s)  t = Transpose<perm = [1, 0]>(r)  h = Slice(t, a, b)  y = Gemm<transA = 1>(h, w)
    }"""
    data = model_from(text, a=[0], b=[2], w=floats(2, 2)).SerializeToString()
    for length in range(len(data) - len(b"\x42\x07\x0a\x03own\x10\x01")):  # The last opset is not used.
        Path("cut.onnx").write_bytes(data[:length])
        assert "cut.onnx is not a valid ONNX model" in refusal("cut.onnx", gs.FileError)
    refused = 0
    for position in range(len(data)):
        for mask in (0x01, 0x80):
            Path("bad.onnx").write_bytes(data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :])
            try:
                gs.load("bad.onnx")
            except gs.GraphSDKError as error:
                refused += "bad.onnx" in str(error)
    assert refused > len(data)


@pytest.mark.parametrize(
    ("contents", "problem"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"some words", "another kind of file"),
    ],
)
def test_another_kind_of_file_is_named(contents, problem):
    Path("model.onnx").write_bytes(contents)
    with pytest.raises(gs.FileError, match=problem):
        gs.load("model.onnx")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("read", [gs.load, gs.import_onnx])
def test_no_torch_file_is_opened_under_any_name(read):
    for name in ("model.pt", "model.PTH", "pickle.onnx", "pickle.bin"):
        Path(name).write_bytes(pickle.dumps(MakesAFolder()))
    for name in ("model.pt2", "zip.onnx"):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("data.pkl", pickle.dumps(MakesAFolder()))
    for name in os.listdir():
        with pytest.raises(gs.FileError, match=r"graphsdk\.from_torch"):
            read(name)
    assert not Path("ran").exists()


def test_load_goes_by_the_contents_where_the_name_misleads():
    onnx.save(model_from(LINEAR, w=floats(40, 40)), "model.bin")
    graph = gs.load("model.bin")
    for name in ("saved.onnx", "saved.pt"):
        assert gs.load(graph.save("saved.pbtxt").rename(name)).output_names == ("y",)
    assert "graphsdk.load" in refusal("saved.onnx", gs.FileError)
    assert "path of a file or an onnx.ModelProto" in refusal(b"\x08", gs.FileError)


def with_external_data(**entries):
    """The path of a model whose weight is in a file beside it, with these entries of its external data changed."""
    Path("folder").mkdir()
    path = Path("folder/model.onnx")
    onnx.save(model_from(LINEAR, w=floats(40, 40)), path, save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def assert_computes_the_layer(graphs):
    (result,) = gs.simulate(graphs, {"x": floats(3, 40)})[-1]
    np.testing.assert_allclose(result, np.maximum(floats(3, 40) @ floats(40, 40), 0), atol=1e-5)


def test_external_data_is_read_only_by_the_run():
    path = with_external_data()
    before = FileWeight.bytes_read
    program = gs.shard(gs.import_onnx(path), nproc=2, hints={"w": 1})
    assert FileWeight.bytes_read == before
    os.chdir("folder")
    assert_computes_the_layer(program)
    assert FileWeight.bytes_read == before + floats(40, 40).nbytes


def test_external_data_that_has_changed_or_cannot_be_found_is_an_error():
    path = with_external_data()
    assert "pass the path" in refusal(onnx.load(path, load_external_data=False), gs.FileError)
    graph = gs.import_onnx(path)
    Path("folder/weights.bin").write_bytes(bytes(6400))
    with pytest.raises(gs.GraphSDKError, match="has changed"):
        assert_computes_the_layer(graph)


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "{here}/outside.bin"}, "outside the model's folder"),
        ({"location": "{here}/folder/weights.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "up/outside.bin"}, "outside the model's folder"),
        ({"location": "loop.bin"}, "loop.bin"),
        ({"location": "pipe"}, "is missing"),
        ({"location": ""}, "is missing"),
        ({"location": "x" * 5000}, "cannot read the tensor 'w'"),
        ({"offset": "4"}, "cut short or the offset is wrong"),
        ({"offset": "-4"}, "has the offset '-4'"),
        ({"offset": "9" * 30}, "has the offset"),
        ({"length": "4"}, "needs 6400 bytes"),
    ],
)
def test_external_data_must_lie_whole_inside_the_models_folder(entries, problem):
    path = with_external_data(**{key: value.format(here=Path.cwd()) for key, value in entries.items()})
    Path("outside.bin").write_bytes(bytes(6400))
    for name, target in {"link.bin": "../outside.bin", "up": "..", "loop.bin": "loop.bin"}.items():
        Path("folder", name).symlink_to(target)
    os.mkfifo("folder/pipe")
    assert problem in refusal(path, gs.FileError)


def test_a_model_and_its_data_can_both_be_links_as_in_hugging_faces_cache():
    with_external_data()
    Path("snapshot").mkdir()
    for name, blob in {"model.onnx": "1f", "weights.bin": "2e"}.items():
        Path("folder", name).rename(Path("folder", blob))
        Path("snapshot", name).symlink_to(f"../folder/{blob}")
    assert_computes_the_layer(gs.load("snapshot/model.onnx"))
