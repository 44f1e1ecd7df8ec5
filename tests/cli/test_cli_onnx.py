"""The commands that take a GRAPH, on an ONNX model."""

import urllib.request
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import floats, model_from
from support import GRAPHSDK, started

from graphsdk.cli import main

MLP = "mlp (float[batch, 16] x) => (float[batch, 16] y) { h = MatMul(x, up)  a = Relu(h)  y = MatMul(a, down) }"
COMMANDS = [
    ["info"],
    ["check", "--nproc", "2"],
    ["shard", "--nproc", "2", "--out", "out"],
    ["run", "--nproc", "1", "--out", "out"],
    ["export", "out.onnx"],
]


@pytest.fixture
def mlp():
    onnx.save(model_from(MLP, up=floats(16, 64), down=floats(64, 16)), "mlp.onnx")
    return "mlp.onnx"


@pytest.mark.slow
def test_info_check_shard_export_and_run(mlp, capsys):
    x = floats(3, 16)
    np.savez("x.npz", x=x)
    assert main(["info", mlp]) == main(["check", mlp, "--nproc", "2"]) == main(["export", mlp, "again.onnx"]) == 0
    assert main(["shard", mlp, "--nproc", "2", "--out", "parts"]) == 0
    assert main(["run", mlp, "--nproc", "1", "--input", "x.npz", "--out", "out", "--fetch", "h"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for part in ("x float32[batch, 16]", "weights: 8192 bytes", "errors: 0", "up float32[16, 64] split on dimension 1"):
        assert part in printed
    expected = np.maximum(x @ floats(16, 64), 0) @ floats(64, 16)
    np.testing.assert_allclose(np.load("out/rank0.npz")["y"], expected, atol=1e-4)
    np.testing.assert_allclose(onnxruntime.InferenceSession("again.onnx").run(None, {"x": x})[0], expected, atol=1e-4)


@pytest.mark.slow
def test_view_serves_even_a_model_that_cannot_be_imported():
    onnx.save(model_from("g (float[2, 2] x) => (float y) { y = Det(x) }"), "det.onnx")
    with started(*GRAPHSDK, "view", "det.onnx", "--no-browser") as process:
        url = process.stdout.readline().split()[3]
        with urllib.request.urlopen(f"{url}/data/det.onnx", timeout=10) as response:
            assert response.read() == Path("det.onnx").read_bytes()


@pytest.mark.parametrize("command", [*COMMANDS, ["view", "--no-browser"]], ids=lambda command: command[0])
def test_a_damaged_model_and_a_torch_file_get_one_message(command, mlp, capsys):
    Path("cut.onnx").write_bytes(Path(mlp).read_bytes()[:1000])
    Path("model.pt").write_bytes(b"PK\x03\x04")
    for name, problem in {"cut.onnx": "cut short", "model.pt": "from_torch"}.items():
        assert main([command[0], name, *command[1:]]) != 0
        (line,) = capsys.readouterr().err.splitlines()
        assert name in line and problem in line
    assert not Path("out").exists()
