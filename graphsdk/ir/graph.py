"""The graph as users hold it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from graphsdk.errors import GraphError
from graphsdk.ir.node import Node, RankSets, Value
from graphsdk.ir.opdef import Effect
from graphsdk.support.files import PathLike


class Graph:
    """An immutable computation graph, from `GraphBuilder.build_and_reset` or `load`."""

    def __init__(
        self,
        name: str,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        output_names: Sequence[str],
        groups: Mapping[str, RankSets],
    ) -> None:
        self.name = name
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)
        self.output_names = tuple(output_names)
        self.groups = MappingProxyType(dict(groups))
        self.inputs = tuple(sorted((n for n in nodes if n.is_input), key=lambda n: n.attrs["index"]))

    @functools.cached_property
    def effect(self) -> Effect:
        return functools.reduce(Effect.__or__, {node.effect for node in self.nodes}, Effect.NONE)

    @functools.cached_property
    def depth(self) -> int:
        """How deep subgraphs nest below this graph."""
        return max((1 + graph.depth for node in self.nodes for graph in node.subgraphs.values()), default=0)

    @functools.cached_property
    def values_by_name(self) -> Mapping[str, Value]:
        """Under `<node>:<index>`, and a node's first output under the node's name too."""
        values = {value.name: value for node in self.nodes for value in node.outputs}
        return values | {node.name: node.outputs[0] for node in self.nodes if node.types}

    @functools.cached_property
    def users(self) -> Mapping[Value, list[Node | None]]:
        """The nodes that read each value, in order and once for each port. None stands for an output."""
        users: dict[Value, list[Node | None]] = {value: [] for node in self.nodes for value in node.outputs}
        for node in self.nodes:
            for value in node.operands:
                users[value].append(node)
        for value in self.outputs:
            users[value].append(None)
        return users

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs.values():
                yield from graph.walk()

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.inputs)

    @functools.cached_property
    def _input_name_set(self) -> frozenset[str]:
        return frozenset(self.input_names)

    def save(self, path: PathLike) -> Path:
        """Write the graph as ONNX pbtxt, with its big weights in a file beside it; or, as `*.dot`, for Graphviz."""
        from graphsdk.formats import pbtxt  # The formats are built on this class.

        return pbtxt.save(self, path)

    def dump_to_file(self, suffix: str | None = None, *, directory: PathLike | None = None) -> Path:
        """Save under a new name of GE's form, `ge_onnx_<n>_graph_0_<suffix>.pbtxt`, and return it."""
        from graphsdk.formats import pbtxt  # The formats are built on this class.

        return pbtxt.dump_to_file(self, self.name if suffix is None else suffix, directory)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.name}: {node.type}" for node in self.inputs)
        outputs = ", ".join(str(value.type) for value in self.outputs)
        return f"<Graph {self.name}({inputs}) -> ({outputs}), {len(self.nodes)} nodes>"

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Program:
    """One graph for each rank, from `shard`. It runs wherever a list of graphs does, and prints as its plan."""

    def __init__(self, graphs: Sequence[Graph], plan: str = "") -> None:
        self.graphs = list(graphs)
        self._plan = plan
        # From `shard`: its mesh, and for each named variable the dimension that each axis splits.
        self._placement: tuple[dict[str, int], dict[str, dict[str, Any]]] | None = None

    def save(self, directory: PathLike) -> list[Path]:
        """Write `rank<r>.pbtxt` for each rank, all or none, and remove those of an earlier Program's other ranks.

        Numbers are padded, so that `*.pbtxt` is in order.
        """
        digits = len(str(len(self.graphs) - 1))
        by_file_name = {f"rank{rank:0{digits}}.pbtxt": graph for rank, graph in enumerate(self.graphs)}
        from graphsdk.formats import pbtxt  # The formats are built on this class.

        return pbtxt.save_all(by_file_name, directory, replaces=r"rank[0-9]+\.pbtxt")

    def _transformed(self, graphs: Sequence[Graph], change: str) -> "Program":
        """A Program that is split as this one is, with the graphs that a transform made of this one's."""
        plan = self._plan and f"{self._plan}\nThen it was {change}; the types and sizes above are from before that."
        program = Program(graphs, plan)
        program._placement = self._placement
        return program

    def __str__(self) -> str:
        return self._plan or repr(self)

    def __repr__(self) -> str:
        return f"<Program {self.graphs[0].name} on {len(self.graphs)} ranks>"


Graphs = Graph | Program | Sequence[Graph]


def graph_per_rank(graphs: Graphs, world_size: int | None) -> list[Graph]:
    """One graph for each rank. With no world size, a list is as long as the world."""
    if isinstance(graphs, Graph):
        return [graphs] * (world_size or 1)
    if isinstance(graphs, Program):
        if world_size not in (None, len(graphs.graphs)):
            raise GraphError(
                f"the Program is for {len(graphs.graphs)} ranks, not {world_size}; shard it with nproc={world_size}"
            )
        return graphs.graphs
    if not isinstance(graphs, list | tuple) or not graphs or not all(isinstance(g, Graph) for g in graphs):
        raise GraphError(
            f"expected a Graph, a Program, or a list with one for each rank; got {graphs!r:.80}. "
            "A Graph comes from GraphBuilder.build_and_reset() or graphsdk.load()"
        )
    if world_size not in (None, len(graphs)):
        raise GraphError(f"got {len(graphs)} graphs for {world_size} ranks; pass one Graph, or one for each rank")
    return list(graphs)
