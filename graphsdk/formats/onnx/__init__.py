"""Lowering graphs to standard ONNX, for files and for the onnxruntime engine."""

from pathlib import Path

from graphsdk.ir.graph import Graph
from graphsdk.support.files import PathLike


def export_onnx(graph: Graph, path: PathLike) -> Path:
    """Write a single-rank graph as a standard ONNX model.

    A variable that the graph assigns becomes an input, with its first value as the default, and an output
    `<name>.next`. Weights of more than 1 GiB in all go into a file beside the model.
    """
    from graphsdk.formats.onnx.model import write_model  # onnx takes a second to import

    return write_model(graph, path)
