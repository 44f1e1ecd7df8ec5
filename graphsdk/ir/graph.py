"""The Graph, and the Program that holds one for each rank."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, TypeVar, cast

from graphsdk.errors import GraphError
from graphsdk.ir.graph_html import graph_html, ranks_html
from graphsdk.ir.node import Node, RankSets, Value
from graphsdk.ir.opdef import Effect
from graphsdk.ir.plan import ShardPlan
from graphsdk.ir.plan_text import plan_html, plan_text
from graphsdk.support import notebook
from graphsdk.support.files import PathLike


class Graph:
    """An immutable computation graph. Get one from `GraphBuilder.build_and_reset` or `load`, not by calling the class.

    The arguments are kept as attributes of the same names, and `inputs` holds the Data nodes in order.

    Args:
        name: The name that dumps and messages carry.
        nodes: The nodes, each after those that it reads.
        outputs: The values that a run gives.
        output_names: The name of each output.
        groups: The ranks of each declared group, by name.
    """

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
        self.inputs = tuple(sorted((node for node in nodes if node.is_input), key=lambda node: node.attrs["index"]))

    @functools.cached_property
    def effect(self) -> Effect:
        """What a run does besides giving its outputs: it may assign variables, and it may communicate."""
        return functools.reduce(Effect.__or__, {node.effect for node in self.nodes}, Effect.NONE)

    @functools.cached_property
    def depth(self) -> int:
        """How deep subgraphs nest below this graph."""
        return max((1 + graph.depth for node in self.nodes for graph in node.subgraphs.values()), default=0)

    @functools.cached_property
    def missing_weights(self) -> tuple[Node, ...]:
        """The constants and variables that have no data, including those in branches."""
        return tuple(node for node in self.walk() if node.has_missing_weight)

    @functools.cached_property
    def opaque_nodes(self) -> tuple[Node, ...]:
        """The nodes that stand for operators which graphsdk does not know."""
        return tuple(node for node in self.walk() if node.traits.opaque)

    @functools.cached_property
    def node_names(self) -> frozenset[str]:
        """The names of the nodes, without those in branches."""
        return frozenset([node.name for node in self.nodes])

    @functools.cached_property
    def values_by_name(self) -> Mapping[str, Value]:
        """Each value under the name `<node>:<index>`. A node's first output is also under the node's name."""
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
        """Visit every node, including those in the branches of an If.

        Returns:
            An iterator over the nodes, in which an If comes before the nodes of its branches.
        """
        for node in self.nodes:
            yield node
            for graph in node.subgraphs.values():
                yield from graph.walk()

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names under which the inputs are fed, in order."""
        return tuple(node.name for node in self.inputs)

    @functools.cached_property
    def _input_name_set(self) -> frozenset[str]:
        return frozenset(self.input_names)

    def save(self, path: PathLike, *, weights: bool = True) -> Path:
        """Write the graph as ONNX pbtxt, with its big weights in a file beside it.

        Args:
            path: The file to write. If it ends in `.dot`, a drawing for Graphviz is written instead.
            weights: With False, the weights and variables are written as missing weights, which have only a type.
                The file then loads, shards and checks, but does not run.

        Returns:
            The path of the file.

        Raises:
            FileError: The file cannot be written.
        """
        from graphsdk.formats import pbtxt  # The formats are built on this class.

        return pbtxt.save(self, path, weights=weights)

    def dump_to_file(
        self, suffix: str | None = None, *, directory: PathLike | None = None, weights: bool = True
    ) -> Path:
        """Save the graph under a new name of GE's form, `ge_onnx_<n>_graph_0_<suffix>.pbtxt`.

        Args:
            suffix: The end of the file's name. The default is the graph's name.
            directory: The folder to write in. The default is `$DUMP_GRAPH_PATH`, or else the current one.
            weights: With False, the weights are left out, as in `save`.

        Returns:
            The path of the file.

        Raises:
            FileError: The file cannot be written.
        """
        from graphsdk.formats import pbtxt  # The formats are built on this class.

        return pbtxt.dump_to_file(self, self.name if suffix is None else suffix, directory, weights=weights)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.name}: {node.type}" for node in self.inputs)
        outputs = ", ".join(str(value.type) for value in self.outputs)
        return f"<Graph {self.name}({inputs}) -> ({outputs}), {len(self.nodes)} nodes>"

    def _repr_html_(self) -> str:
        return graph_html(self)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Program:
    """One graph for each rank, as `shard` gives it. It runs wherever a list of graphs does, and prints as its plan.

    Args:
        graphs: The graph of each rank. They are kept as the list `graphs`.
        plan: The text that `print` shows. `shard` passes its decisions instead, and the text is then made from those
            and from the graphs.
    """

    def __init__(self, graphs: Sequence[Graph], plan: str | ShardPlan = "") -> None:
        self.graphs = list(graphs)
        self._plan = plan

    def save(self, directory: PathLike, *, weights: bool = True) -> list[Path]:
        """Write `rank<r>.pbtxt` for each rank, all or none, and remove those of an earlier Program's other ranks.

        The numbers are padded with zeros, so that `*.pbtxt` lists the files in order. Each file says which part of a
        weight it holds. The rest of the plan is not saved.

        Args:
            directory: The folder to write in.
            weights: With False, the weights are left out, as in `Graph.save`.

        Returns:
            The path of each rank's file.

        Raises:
            FileError: A file cannot be written.
        """
        from graphsdk.formats import pbtxt  # The formats are built on this class.

        digits = len(str(len(self.graphs) - 1))
        by_file_name = {f"rank{rank:0{digits}}.pbtxt": graph for rank, graph in enumerate(self.graphs)}
        return pbtxt.save_all(by_file_name, directory, replaces=r"rank[0-9]+\.pbtxt", weights=weights)

    def __str__(self) -> str:
        if isinstance(self._plan, ShardPlan):
            return plan_text(self._plan, self.graphs)
        return self._plan or repr(self)

    def __repr__(self) -> str:
        return f"<Program {self.graphs[0].name} on {len(self.graphs)} ranks>"

    def _repr_html_(self) -> str:
        title = notebook.heading(f"Program {self.graphs[0].name} on {len(self.graphs)} ranks")
        if isinstance(self._plan, ShardPlan):
            return title + plan_html(self._plan, self.graphs)
        text = notebook.paragraph(self._plan) if self._plan else ""
        return title + text + ranks_html(self.graphs)


Graphs = Graph | Program | Sequence[Graph]
GraphsT = TypeVar("GraphsT", bound=Graph | Program | list[Graph])


def plan_of(program: Program) -> ShardPlan | None:
    """Return the decisions of `shard`, or None for a Program that was put together by hand."""
    return program._plan if isinstance(program._plan, ShardPlan) else None


def map_graphs(transform: Callable[[Graph], Graph], graphs: GraphsT) -> GraphsT:
    """Apply a transform to a Graph, or to each graph of a list or a Program, and return the same kind of thing.

    A Program keeps its plan. A graph that several ranks share is transformed once, and stays shared.
    """
    per_rank = graph_per_rank(graphs, None)
    transformed = {graph: transform(graph) for graph in dict.fromkeys(per_rank)}
    results = [transformed[graph] for graph in per_rank]
    if isinstance(graphs, Program):
        return cast(GraphsT, Program(results, graphs._plan))
    return cast(GraphsT, results[0] if isinstance(graphs, Graph) else results)


def graph_per_rank(graphs: Graphs, world_size: int | None) -> list[Graph]:
    """Return one graph for each rank. With no world size, the world is as large as the list or the Program."""
    if isinstance(graphs, Graph):
        return [graphs] * (world_size or 1)
    if isinstance(graphs, Program):
        if world_size not in (None, len(graphs.graphs)):
            raise GraphError(
                f"the Program is for {len(graphs.graphs)} ranks, not {world_size}; shard it with nproc={world_size}"
            )
        return graphs.graphs
    is_list_of_graphs = isinstance(graphs, list | tuple) and all(isinstance(graph, Graph) for graph in graphs)
    if not is_list_of_graphs or not graphs:
        raise GraphError(
            f"expected a Graph, a Program, or a list with one for each rank; got {graphs!r:.80}. "
            "A Graph comes from GraphBuilder.build_and_reset() or graphsdk.load()"
        )
    if world_size not in (None, len(graphs)):
        raise GraphError(f"got {len(graphs)} graphs for {world_size} ranks; pass one Graph, or one for each rank")
    return list(graphs)
