"""The graph as users hold it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from graphsdk import dump
from graphsdk.errors import GraphError
from graphsdk.files import PathLike
from graphsdk.ir import GraphBody


class Graph(GraphBody):
    """An immutable computation graph, from `GraphBuilder.build_and_reset` or `load`."""

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.inputs)

    def save(self, path: PathLike) -> Path:
        """Write the graph as ONNX pbtxt, with its big weights in a file beside it."""
        return dump.save(self, path)

    def dump_to_file(self, suffix: str | None = None, *, directory: PathLike | None = None) -> Path:
        """Save under a new name of GE's form, `ge_onnx_<n>_graph_0_<suffix>.pbtxt`, and return it."""
        return dump.dump_to_file(self, self.name if suffix is None else suffix, directory)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.name}: {node.type}" for node in self.inputs)
        outputs = ", ".join(str(value.type) for value in self.outputs)
        return f"<Graph {self.name}({inputs}) -> ({outputs}), {len(self.nodes)} nodes>"

    def __deepcopy__(self, memo: Any) -> Self:
        return self


Graphs = Graph | Sequence[Graph]


def graph_per_rank(graphs: Graphs, world_size: int | None) -> list[Graph]:
    """One graph for each rank. With no world size, a list is as long as the world."""
    if isinstance(graphs, Graph):
        return [graphs] * (world_size or 1)
    if not isinstance(graphs, list | tuple) or not graphs or not all(isinstance(g, Graph) for g in graphs):
        raise GraphError(
            f"expected a Graph, or a list with one for each rank; got {graphs!r:.80}. "
            "A Graph comes from GraphBuilder.build_and_reset() or graphsdk.load()"
        )
    if world_size not in (None, len(graphs)):
        raise GraphError(f"got {len(graphs)} graphs for {world_size} ranks; pass one Graph, or one for each rank")
    return list(graphs)
