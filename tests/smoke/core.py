"""With no extra: build, save, load, run on two ranks, train, export and view."""

import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import safetensors.numpy
from common import assert_extras, command

import graphsdk as gs
from graphsdk import DataType, ops, training

rng = np.random.default_rng(0)
X, UP, DOWN = (rng.standard_normal(shape, np.float32) for shape in [(3, 64), (64, 4096), (4096, 8)])
EXPECTED = np.maximum(X.astype(np.float64) @ UP, 0) @ DOWN


def build_save_and_load():
    safetensors.numpy.save_file({"up": UP}, "up.safetensors")
    b = gs.GraphBuilder("größe")
    x = b.create_input(0, name="x", shape=["batch", 64])
    hidden = ops.Relu(x @ b.create_const(gs.load_safetensors("up.safetensors")["up"]))
    b.set_graph_output(hidden @ DOWN, 0, name="y")
    b.build_and_reset().save("g.pbtxt")
    assert "größe" in command("info", "g.pbtxt")

    # With a comment the text is no longer as graphsdk lays it out, and protobuf's own parser reads it.
    Path("edited.pbtxt").write_text("# edited\n" + Path("g.pbtxt").read_text())
    np.testing.assert_allclose(gs.simulate(gs.load("edited.pbtxt"), {"x": X})[0][0], EXPECTED, atol=1e-2)
    Path("nested.pbtxt").write_text("graph { " + "node { attribute { g { " * 2000)
    assert "nested.pbtxt" in command("info", "nested.pbtxt", status=1)


def keep_every_dtype():
    for dtype in (ml_dtypes.bfloat16, np.float16, np.float64, np.int8, np.uint64):
        values = np.arange(6).astype(dtype)
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", data_type=values.dtype, shape=[6])
        graph = gs.load(b.build_and_reset([x + values]).save("typed.pbtxt"))
        ((result,),) = gs.simulate(graph, {"x": values})
        assert (result.dtype, result.tolist()) == (values.dtype, [0, 2, 4, 6, 8, 10])


def run_on_two_ranks():
    command("shard", "g.pbtxt", "--nproc", 2, "--out", "sharded")
    np.savez("x.npz", x=X)
    command("run", "sharded/rank0.pbtxt", "sharded/rank1.pbtxt", "--nproc", 2, "--input", "x.npz", "--out", "out")
    for rank in range(2):
        np.testing.assert_allclose(np.load(f"out/rank{rank}.npz")["y"], EXPECTED, atol=1e-2)
    assert "[Success]" in command("sample")  # from the files that the wheel holds


def run_natively():
    """The wheel has brought the compiled core."""
    ((y,),) = gs.simulate(gs.load("g.pbtxt"), {"x": X}, engine="native")
    np.testing.assert_allclose(y, EXPECTED, atol=1e-2)


def save_a_checkpoint():
    b = gs.GraphBuilder()
    weight = b.create_variable(np.ones(4, ml_dtypes.bfloat16), name="weight")
    (slope,) = gs.grad(ops.Cast(weight * weight, dst_type=DataType.DT_FLOAT), [weight])
    step = b.build_and_reset([ops.Assign(weight, weight + slope)])
    with gs.Session() as session:
        session.run(step, {})
        training.save_checkpoint(session, step, "state.safetensors", extra={"step": 1})
    with gs.Session() as session:
        assert training.load_checkpoint(session, step, "state.safetensors") == {"step": 1}
        assert session.run(step, {})[0].tolist() == [9] * 4


def export():
    command("export", "g.pbtxt", "g.onnx")
    onnx.checker.check_model("g.onnx", full_check=True)
    (y,) = onnx.reference.ReferenceEvaluator("g.onnx").run(None, {"x": X})
    np.testing.assert_allclose(y, EXPECTED, atol=1e-2)


def view():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    arguments = [sys.executable, "-m", "graphsdk", "view", "g.pbtxt", "--no-browser"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", viewer.stdout.readline())[0]
            page = opener.open(url, timeout=30).read().decode()
            model_path = re.search(r'<meta name="file" content="(.*?)">', page)[1]
            model = onnx.load_from_string(opener.open(url + model_path, timeout=30).read())
            assert "Relu" in str([node.op_type for node in model.graph.node])
            for file in ("index.js", "view.js", "onnx.js", "onnx-metadata.json", "grapher.css"):
                assert opener.open(f"{url}/{file}", timeout=30).read()
        finally:
            viewer.terminate()


def name_the_missing_extras():
    assert "[models]" in command("embed", "some/model", "text", status=1)
    arguments = ["g.pbtxt", "--nproc", 1, "--input", "x.npz", "--out", "out", "--engine", "onnxruntime"]
    assert "[fast]" in command("run", *arguments, status=1)


assert_extras()
build_save_and_load()
keep_every_dtype()
run_on_two_ranks()
run_natively()
save_a_checkpoint()
export()
view()
name_the_missing_extras()
