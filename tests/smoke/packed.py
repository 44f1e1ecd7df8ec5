"""With the extras `fast` and `models`: onnxruntime multiplies by packed weights, in each block format."""

import gguf
import numpy as np
from common import assert_extras, onnxruntime_operators

import graphsdk as gs

assert_extras("fast", "models")
rng = np.random.default_rng(0)
x, weight = rng.standard_normal((3, 128), np.float32), rng.standard_normal((48, 128), np.float32)
b = gs.GraphBuilder()
graph = b.build_and_reset([b.create_input(0, name="x", shape=["batch", 128]) @ weight.T])

for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0"):
    with onnxruntime_operators() as operators, gs.Session(engine="onnxruntime") as session:
        (y,) = session.run(gs.quantize(graph, name), {"x": x})
    assert "MatMulNBits" in operators, f"{name} ran on torch"

    kind = gguf.GGMLQuantizationType[name.upper()]
    expected = x.astype(np.float64) @ gguf.dequantize(gguf.quantize(weight, kind), kind).T
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    assert error < 0.02, f"{name} is off by {error:.1%}"  # The kernel rounds x to int8, which costs about 0.5%.
