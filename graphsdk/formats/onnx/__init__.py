"""Translating graphs to standard ONNX, for exported files and the onnxruntime engine, and ONNX models to graphs."""

from pathlib import Path
from typing import TYPE_CHECKING

from graphsdk.ir.graph import Graph
from graphsdk.support.files import PathLike

if TYPE_CHECKING:
    import onnx

DEFAULT_OPSET = 21  # It is the newest that graphsdk writes, and the one that the rules are written for.


def import_onnx(path_or_model: "PathLike | onnx.ModelProto") -> Graph:
    """Turn a standard ONNX model of opset 11 or later into a graph, which can be run, split and differentiated.

    Importing runs no code from the file. Weights keep their names, and those in files of their own are read only when
    the graph first runs. Such files must lie inside the model's folder.

    Args:
        path_or_model: The `.onnx` file, or an `onnx.ModelProto` that holds all its weights.

    Returns:
        The graph, with the model's input and output names. An input that has an initializer becomes a constant.

    Raises:
        GraphError: The model uses operators, attributes or dtypes that are not supported. The message lists them all.
        FileError: The file or its external data is missing or damaged, or the model is not valid ONNX.
    """
    from graphsdk.formats.onnx.importing.model import import_model  # onnx takes a second to import.

    return import_model(path_or_model)


def export_onnx(graph: Graph, path: PathLike, *, opset: int = DEFAULT_OPSET) -> Path:
    """Write a single-rank graph as a standard ONNX model, which other runtimes can run.

    The model's inputs and outputs have the graph's names. A variable that the graph assigns becomes an input, whose
    default is the variable's initial value, and an output called `<name>.next`. If the weights take more than 1 GiB in
    all, they go into a second file beside the model.

    Args:
        graph: The graph to export. It must have no collectives, and the rank of each input must be known.
        path: The file to write, which usually ends in `.onnx`. An existing file is replaced.
        opset: The version of ONNX's operators, from 17 to 21. Huawei's ATC documents 17.

    Returns:
        The path of the model.

    Raises:
        GraphError: A node cannot be written in standard ONNX. The message names it, and nothing is written.
        ConfigError: `opset` is not one of those.
        FileError: The file cannot be written.
    """
    from graphsdk.formats.onnx.model import write_model  # onnx takes a second to import.

    return write_model(graph, path, opset)
