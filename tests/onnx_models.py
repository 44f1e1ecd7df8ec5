"""Small ONNX models from text, and a comparison with onnxruntime, for the tests of importing."""

import numpy as np
import onnx
import onnxruntime

import graphsdk as gs


def model_from(text, opset=18, **weights):
    """A model from a graph and its functions in ONNX's text form. The keywords become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(own), name) for name, own in weights.items())
    return model


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_matches_onnxruntime(model, *feeds):
    """Import the model, compare it on each dict of feeds, and return the graph."""
    graph = gs.import_onnx(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    reference = onnxruntime.InferenceSession(model.SerializeToString(), options)
    with gs.Session() as session:
        for feed in feeds:
            arrays = {name: np.asarray(value) for name, value in feed.items()}
            for result, expected in zip(session.run(graph, arrays), reference.run(None, arrays), strict=True):
                np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5, strict=True)
    return graph
