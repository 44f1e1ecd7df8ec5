"""Turning what a user feeds into the arrays that a graph's inputs take."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphsdk.builder import specialize
from graphsdk.builder.constants import is_python_value, view_as_array
from graphsdk.errors import FeedError, GraphError, RuleError, suggestion
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.graph import Graph

Feed = Mapping[str, Any]
Feeds = Feed | Sequence[Feed] | None
Shapes = tuple[tuple[int, ...], ...]
# For each named dimension: its size, and the name of the input whose feed set that size.
_NamedSizes = dict[str, tuple[int, str]]


def feed_per_rank(feeds: Feeds, world_size: int) -> Sequence[Feed]:
    """Return one feed for each rank. A single dict serves all ranks."""
    if feeds is None:
        return [{}] * world_size
    if isinstance(feeds, Mapping):
        return [feeds] * world_size
    if not isinstance(feeds, list | tuple) or not all(isinstance(feed, Mapping) for feed in feeds):
        raise FeedError("feeds must be a dict from input names to arrays, or a list with one such dict for each rank")
    if len(feeds) != world_size:
        raise FeedError(f"got {len(feeds)} feed dicts for {world_size} ranks; pass one dict, or one for each rank")
    return feeds


def bind(graph: Graph, feed: Feed) -> list[Array]:
    """Return the feed as arrays that have the inputs' dtypes and stand in the inputs' order."""
    if feed.keys() != graph._input_name_set:
        raise _wrong_names(graph, feed)
    named_sizes: _NamedSizes = {}
    arrays = []
    for node in graph.inputs:
        try:
            arrays.append(_bind_one(node, feed[node.name], named_sizes))
        except RuleError as error:
            where = f" ({node.source})" if node.source else ""
            raise FeedError(f"the input {node.name!r}{where} is {node.type}, but {error}") from None
    return arrays


def with_shapes(graph: Graph, shapes: Shapes) -> Graph:
    """Return the graph specialised to feeds of these shapes, which checks every type rule again."""
    types = [TensorType(node.type.dtype, shape) for node, shape in zip(graph.inputs, shapes, strict=True)]
    try:
        return specialize(graph, types)
    except GraphError as error:
        fed = ", ".join(f"{name}: {type}" for name, type in zip(graph.input_names, types, strict=True))
        raise FeedError(f"{error}\n  with the feeds {fed}") from None


def _wrong_names(graph: Graph, feed: Feed) -> FeedError:
    names = graph.input_names
    problems = [f"there is no input {key!r}{suggestion(key, names)}" for key in feed if key not in names]
    problems += [f"the input {name!r} is not fed" for name in names if name not in feed]
    return FeedError(f"{'; '.join(problems)}. The graph {graph.name!r} takes: {', '.join(names) or 'nothing'}")


def _bind_one(node: Node, value: Any, named_sizes: _NamedSizes) -> Array:
    input_type = node.type
    wanted, shape = input_type.dtype, input_type.shape
    if type(value) is np.ndarray and value.shape == shape and value.dtype == wanted.numpy:
        return value
    array = view_as_array(value)
    given = dtypes.from_numpy(array.dtype)
    if given is not wanted and not _may_convert(value, array, given, wanted):
        raise RuleError(f"its feed is {given}, another kind of dtype; convert it with astype")
    if shape is not None and shape != array.shape:
        if dims.shapes_differ(shape, array.shape):
            raise RuleError(f"its feed has the shape {dims.show(array.shape)}")
        for dim, size in zip(shape, array.shape, strict=True):
            if isinstance(dim, str):
                first_size, first_input = named_sizes.setdefault(dim, (size, node.name))
                if first_size != size:
                    raise RuleError(f"its feed makes {dim} {size}, and that of {first_input!r} makes it {first_size}")
    return dtypes.convert(array, wanted)


def _may_convert(value: Any, array: Array, given: DataType, wanted: DataType) -> bool:
    """Return whether a feed is converted silently: within its kind of dtype, or from Python's ints to floats."""
    wanted_kind = next(kind for kind in (dtypes.FLOATS, dtypes.INTEGERS, {dtypes.BOOL}) if wanted in kind)
    if given in wanted_kind:
        return True
    is_int_for_float = given in dtypes.INTEGERS and wanted in dtypes.FLOATS
    return is_python_value(value) and (array.size == 0 or is_int_for_float)
