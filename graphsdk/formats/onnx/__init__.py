"""Translating graphs to standard ONNX, for exported files and for the onnxruntime engine."""

from pathlib import Path

from graphsdk.ir.graph import Graph
from graphsdk.support.files import PathLike


def export_onnx(graph: Graph, path: PathLike) -> Path:
    """Write a single-rank graph as a standard ONNX model, which other runtimes can run.

    The model's inputs and outputs have the graph's names. A variable that the graph assigns becomes an input, whose
    default is the variable's initial value, and an output called `<name>.next`. If the weights take more than 1 GiB in
    all, they go into a second file beside the model.

    Args:
        graph: The graph to export. It must have no collectives, and the rank of each input must be known.
        path: The file to write, which usually ends in `.onnx`. An existing file is replaced.

    Returns:
        The path of the model.

    Raises:
        GraphError: A node cannot be written in standard ONNX. The message names it, and nothing is written.
        FileError: The file cannot be written.
    """
    from graphsdk.formats.onnx.model import write_model  # onnx takes a second to import.

    return write_model(graph, path)
