"""Reading graphs: from files, and from the messages that carry them to a rank."""

from graphsdk.formats.safetensors import load_safetensors
from graphsdk.ir.graph import Graph
from graphsdk.support.files import PathLike

__all__ = ["load", "load_safetensors"]


def load(path: PathLike) -> Graph:
    """Read a graph that `Graph.save` or `Graph.dump_to_file` wrote. Big weights are read when it first runs."""
    from graphsdk.formats.pbtxt import model_text, reader  # onnx takes a second to import

    return reader.to_graph(model_text.read_model(path), path)
