"""Reading graphs: from files, and from the messages that carry them to a rank."""

from graphsdk.files import PathLike
from graphsdk.graph import Graph
from graphsdk.io.safetensors import load_safetensors

__all__ = ["load", "load_safetensors"]


def load(path: PathLike) -> Graph:
    """Read a graph that `Graph.save` or `Graph.dump_to_file` wrote. Big weights are read when it first runs."""
    from graphsdk.io import model_text, pbtxt  # onnx takes a second to import

    return pbtxt.to_graph(model_text.read_model(path), path)
