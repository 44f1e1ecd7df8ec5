"""Reading and writing graphs and weights: as files, and as the messages that carry a graph to a rank."""

from graphsdk.formats.kinds import is_onnx_file, refuse_torch_file
from graphsdk.formats.onnx import import_onnx
from graphsdk.formats.safetensors import load_safetensors
from graphsdk.ir.graph import Graph
from graphsdk.support.files import PathLike

__all__ = ["load", "load_safetensors"]


def load(path: PathLike) -> Graph:
    """Read a graph from a file that `Graph.save` or `Graph.dump_to_file` wrote, in this or any earlier release.

    Loading runs no code from the file, and checks every node as the builder would. If the graph's weights are in a
    second file, that must lie beside it, and is read only when the graph first runs. A standard ONNX model is
    read as `import_onnx` reads it.

    Args:
        path: The `.pbtxt` or `.onnx` file.

    Returns:
        The graph. For a saved Program, load each rank's file and pass the list to `Program`.

    Raises:
        FileError: The file is missing or damaged, lacks its weights, or was written by GE or by a newer graphsdk.
        GraphError: An ONNX model uses what graphsdk does not support.
    """
    refuse_torch_file(path)
    if is_onnx_file(path):
        return import_onnx(path)
    from graphsdk.formats.pbtxt import model_text, reader  # onnx takes a second to import.

    return reader.to_graph(model_text.read_model(path), path)
