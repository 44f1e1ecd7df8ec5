"""What a caller asks of a run, checked before any rank computes: feeds, fetches, and that the ranks fit."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphsdk.builder import specialize
from graphsdk.builder.constants import is_python_value, view_as_array
from graphsdk.checker.check import check_ranks
from graphsdk.checker.findings import CheckWarning, raise_errors
from graphsdk.checker.replicas import check_feeds
from graphsdk.errors import FeedError, GraphError, RuleError, suggestion
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.support.lru_cache import LRUCache

Feed = Mapping[str, Any]
Feeds = Feed | Sequence[Feed] | None
Shapes = tuple[tuple[int, ...], ...]


def feed_per_rank(feeds: Feeds, world_size: int) -> Sequence[Feed]:
    if feeds is None or isinstance(feeds, Mapping):
        return [{} if feeds is None else feeds] * world_size
    if not isinstance(feeds, list | tuple) or not all(isinstance(feed, Mapping) for feed in feeds):
        raise FeedError("feeds must be a dict from input names to arrays, or a list with one such dict for each rank")
    if len(feeds) != world_size:
        raise FeedError(f"got {len(feeds)} feed dicts for {world_size} ranks; pass one dict, or one for each rank")
    return feeds


def bind(graph: Graph, feed: Feed) -> list[Array]:
    """The feed as arrays of the inputs' dtypes, in the inputs' order."""
    if feed.keys() != graph._input_name_set:
        names = graph.input_names
        problems = [f"there is no input {key!r}{suggestion(key, names)}" for key in feed if key not in names]
        problems += [f"the input {name!r} is not fed" for name in names if name not in feed]
        raise FeedError(f"{'; '.join(problems)}. The graph {graph.name!r} takes: {', '.join(names) or 'nothing'}")
    sizes: dict[str, tuple[int, str]] = {}
    arrays = []
    for node in graph.inputs:
        try:
            arrays.append(_bind_one(node, feed[node.name], sizes))
        except RuleError as error:
            where = f" ({node.source})" if node.source else ""
            raise FeedError(f"the input {node.name!r}{where} is {node.type}, but {error}") from None
    return arrays


def _bind_one(node: Node, value: Any, sizes: dict[str, tuple[int, str]]) -> Array:
    wanted, shape, _ = node.type
    if type(value) is np.ndarray and value.shape == shape and value.dtype == wanted.numpy:
        return value
    array = view_as_array(value)
    given = dtypes.from_numpy(array.dtype)
    if given is not wanted:
        kind = next(kind for kind in (dtypes.FLOATS, dtypes.INTEGERS, {dtypes.BOOL}) if wanted in kind)
        is_plain = is_python_value(value) and (array.size == 0 or (given in dtypes.INTEGERS and kind is dtypes.FLOATS))
        if given not in kind and not is_plain:
            raise RuleError(f"its feed is {given}, another kind of dtype; convert it with astype")
    if shape is not None and shape != array.shape:
        if dims.shapes_differ(shape, array.shape):
            raise RuleError(f"its feed has the shape {dims.show(array.shape)}")
        for dim, size in zip(shape, array.shape, strict=True):
            if isinstance(dim, str) and sizes.setdefault(dim, (size, node.name))[0] != size:
                raise RuleError(f"its feed makes {dim} {size}, and that of {sizes[dim][1]!r} makes it {sizes[dim][0]}")
    return dtypes.convert(array, wanted)


def with_shapes(graph: Graph, shapes: Shapes) -> Graph:
    """The graph with every rule checked for these feeds."""
    types = [TensorType(node.type.dtype, shape) for node, shape in zip(graph.inputs, shapes, strict=True)]
    try:
        return specialize(graph, types)
    except GraphError as error:
        fed = ", ".join(f"{name}: {type}" for name, type in zip(graph.input_names, types, strict=True))
        raise FeedError(f"{error}\n  with the feeds {fed}") from None


def fetch_names(fetch: Sequence[str]) -> tuple[str, ...]:
    names = (fetch,) if isinstance(fetch, str) else fetch
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise GraphError(f"fetch takes a list of names, such as [tensor.name]; got {fetch!r:.60}")
    return tuple(names)


def with_fetches(graph: Graph, fetch: Sequence[str]) -> Graph:
    """A new graph that also returns these values, each named `<node>` or `<node>:<index>`."""
    values = graph.values_by_name if fetch else {}
    for name in fetch:
        if name not in values:
            raise GraphError(
                f"cannot fetch {name!r}: the graph {graph.name!r} has no such value{suggestion(name, values)}"
            )
        if values[name].type.dtype in dtypes.BLOCKS:
            raise GraphError(f"cannot fetch {name!r}, which is {values[name].type.dtype}; fetch a Cast of it")
    names = [*graph.output_names, *(f"fetched {index}: {name}" for index, name in enumerate(fetch))]
    return Graph(graph.name, graph.nodes, [*graph.outputs, *(values[name] for name in fetch)], names, graph.groups)


class Preflight:
    """Checks the runs of a whole world, once for each new combination of graphs and shapes."""

    def __init__(self, warn: bool = True) -> None:
        self._warn = warn
        self._passed: LRUCache[None] = LRUCache(256)

    def bind(self, graphs: Sequence[Graph], feeds: Feeds, fetch: Sequence[str]) -> list[list[Array]]:
        """Each rank's arrays."""
        bound: dict[tuple[Graph, int], list[Array]] = {}
        arrays = []
        for rank, (graph, feed) in enumerate(zip(graphs, feed_per_rank(feeds, len(graphs)), strict=True)):
            if (key := (graph, id(feed))) not in bound:
                try:
                    bound[key] = bind(graph, feed)
                except FeedError as error:
                    raise FeedError(f"rank {rank}: {error}") from None
            arrays.append(bound[key])
        calls = [(graph, tuple(array.shape for array in own)) for graph, own in zip(graphs, arrays, strict=True)]
        combination = (tuple((weakref.ref(graph), shapes) for graph, shapes in calls), fetch)
        self._passed.get(combination, lambda: _check(calls, arrays, fetch, self._warn))
        return arrays


def _check(
    calls: Sequence[tuple[Graph, Shapes]], arrays: Sequence[Sequence[Array]], fetch: Sequence[str], warn: bool
) -> None:
    specialized = {call: with_shapes(with_fetches(call[0], fetch), call[1]) for call in dict.fromkeys(calls)}
    findings = check_ranks([specialized[call] for call in calls])
    raise_errors(findings)
    findings += check_feeds([graph for graph, _ in calls], arrays)
    for finding in findings if warn else ():
        warnings.warn(str(finding), CheckWarning, stacklevel=6)
