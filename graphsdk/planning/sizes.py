"""Giving every size of a graph a number: named sizes from the user, and an assumption where the data decides."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graphsdk.analysis.linearity import first_input
from graphsdk.builder import specialize
from graphsdk.errors import ConfigError, GraphError, suggestion
from graphsdk.ir import Graph, Node, TensorType, Value, dims
from graphsdk.ir.plan import rule_for_sizes
from graphsdk.ops.rules.work import count_elements

Sizes = Mapping[str, int]


def named_sizes(graphs: Iterable[Graph]) -> list[str]:
    """Return the names in the shapes of the graphs' inputs."""
    shapes = (node.type.shape or () for graph in graphs for node in graph.inputs)
    terms = (names for shape in shapes for size in shape if isinstance(size, str) for names in dims.terms(size))
    return list(dict.fromkeys(name for names in terms for name in names))


def checked_sizes(graphs: Iterable[Graph], sizes: Sizes | None) -> dict[str, int]:
    """Return the user's sizes, which must give each name in the graphs' inputs a value, and no other name."""
    if not isinstance(sizes or {}, Mapping):
        raise ConfigError(f"sizes must be a dict by name, such as {{'batch': 8}}; got {sizes!r:.60}")
    graphs, given = list(graphs), dict(sizes or {})
    names = named_sizes(graphs)
    for name, size in given.items():
        if name not in names:
            known = f"its named sizes are {', '.join(names)}" if names else "all its sizes are fixed"
            raise ConfigError(f"the graph has no size named {name!r}{suggestion(name, names)}; {known}")
        if not isinstance(size, numbers.Integral) or isinstance(size, bool) or size < 1:
            raise ConfigError(f"the size {name!r} must be a whole number of at least 1; got {size!r:.60}")
    if missing := [name for name in names if name not in given]:
        raise ConfigError(
            f"there is no value for the named size {' or '.join(map(repr, missing))}; give one with "
            f"--size {missing[0]}=N, or with sizes={{{missing[0]!r}: N}}"
        )
    for node in (node for graph in graphs for node in graph.inputs):
        if node.type.shape is None or dims.UNKNOWN in node.type.shape:
            raise GraphError(
                f"the input {node.label} is {node.type}, so its size cannot be given; build the graph with a name or "
                "a number for each dimension"
            )
    return {name: int(size) for name, size in given.items()}


def with_sizes(graph: Graph, sizes: Sizes) -> Graph:
    """Return the graph with numbers for its inputs' named sizes. A type rule that they break raises a GraphError."""
    types = [node.type.with_shape(tuple(_number(own, sizes) for own in node.type.shape or ())) for node in graph.inputs]
    return specialize(graph, types)


@contextlib.contextmanager
def explaining_sizes(sizes: Sizes, keywords: Mapping[str, Any]) -> Iterator[None]:
    """If the sizes break a type rule in the `with` block, add what these keywords of `shard` ask of them."""
    try:
        yield
    except GraphError as error:
        if not (sizes and (rule := rule_for_sizes(keywords))):
            raise
        given = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise GraphError(f"the sizes {given} do not suit the split, in which {rule}\n  {error}") from None


def _number(size: dims.Dim, sizes: Sizes) -> int:
    value = sum(factor * math.prod(sizes[name] for name in names) for names, factor in dims.terms(size).items())
    if value < 0 or value != int(value):
        raise ConfigError(f"with these sizes, an input's dimension {size!r} is {value}; choose other sizes")
    return int(value)


class StaticTypes:
    """The type of each value of a graph whose inputs have fixed shapes, with a guess where the data decides a size.

    Tokens are taken to spread evenly over the experts, so a rank gets as many rows as it sends. Any other open size
    is taken to be as large as it can be.

    Attributes:
        guessed: The nodes, other than those of experts, at which a size first depends on the data.
    """

    def __init__(self, graph: Graph) -> None:
        self.guessed: list[Node] = []
        self._types: dict[Value, TensorType] = {}
        self._open_sizes: dict[Node, int] = {}  # the number that stands for -1 in each node's outputs
        exchanged = (first_input(node).type for node in graph.nodes if _exchanges_rows(node))
        self._routed_rows = next((type.sizes[0] for type in exchanged if type.is_static and type.shape), None)
        for node in graph.nodes:
            for value in node.outputs:
                if not value.type.is_static:
                    self._types[value] = value.type.with_shape(self._guess_shape(value))

    def __getitem__(self, value: Value) -> TensorType:
        return self._types.get(value, value.type) if self._types else value.type

    def _guess_shape(self, value: Value) -> tuple[int, ...]:
        node = value.node
        counts = [count_elements(self[own]) for own in node.operands] or [1]
        if value.type.shape is None:
            self.guessed.append(node)
            return (max(counts),)
        fixed = [int(size) for size in value.type.shape if dims.is_static(size)]
        inherited = [self._open_sizes[own.node] for own in node.operands if own.node in self._open_sizes]
        if _exchanges_rows(node) or node.traits.reshapes:
            open_size = counts[0] // max(math.prod(fixed), 1)
        elif inherited:
            open_size = max(inherited)
        elif self._routed_rows is not None:
            open_size = self._routed_rows
        else:
            self.guessed.append(node)
            open_size = max(counts)
        self._open_sizes[node] = open_size
        first_open = next(dim for dim, size in enumerate(value.type.shape) if not dims.is_static(size))
        has_whole_count = node.traits.reshapes  # Its open sizes together hold what the fixed ones leave.
        return tuple(
            int(size) if dims.is_static(size) else 1 if has_whole_count and dim != first_open else open_size
            for dim, size in enumerate(value.type.shape)
        )


def _exchanges_rows(node: Node) -> bool:
    return node.traits.collective is not None and node.traits.collective.count_ports is not None
