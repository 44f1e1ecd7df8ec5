"""Finding the inputs that have a batch, and rewriting the few nodes that would tie its rows or the stages together."""

import collections
from collections.abc import Mapping

from graphsdk import ops
from graphsdk.analysis.labels import has_sharding_rule, shape
from graphsdk.builder import Replay, rewrite, value_of
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Node, Value, dims
from graphsdk.ir.plan import holds_weight
from graphsdk.ops.dropout import DropoutMaskRows
from graphsdk.ops.rules.tensors import count_up_to
from graphsdk.transforms.shard.hints import Hints
from graphsdk.transforms.shard.mesh import reads_known_shape


def batch_inputs(graph: Graph, hints: Mapping[Value, int | None], asked: str) -> dict[Value, int]:
    """Return the inputs that have a batch, each with its dimension. `asked` is the keyword that splits it.

    Unless a hint says otherwise, the batch is dimension 0 of the inputs in which that has the commonest size.
    """
    for value, dim in hints.items():
        if not value.node.is_input and (dim is not None or not holds_weight(value.node)):
            raise GraphError(
                f"the hint for {value.node.name!r} cannot be followed along 'dp': beside {asked}, a hint can only name "
                "the batch dimension of an input, or keep an input or a weight replicated"
            )
    hinted = {value: dim for value, dim in hints.items() if dim is not None}
    others = [node.outputs[0] for node in graph.inputs if node.type.shape and node.outputs[0] not in hints]
    sizes = [shape(value)[dim] for value, dim in hinted.items()] or [shape(value)[0] for value in others]
    counts = collections.Counter(size for size in sizes if size != 1)
    if not counts:
        raise GraphError(
            f"{asked} splits dimension 0 of the inputs that have a batch, but no input has one of more than 1 row; "
            "give the inputs shapes, such as ['batch', 'length']"
        )
    # A name that follows another size in some input, as in [8, "length"], is rather a length than a batch.
    inner_names = {size for value in others for size in shape(value)[1:] if size != shape(value)[0]}
    inner_names = {size for size in inner_names if isinstance(size, str)}
    batch = max(counts, key=lambda size: (size not in inner_names, not dims.is_static(size), counts[size]))
    if hinted and len(counts) > 1:
        raise GraphError(f"the hints along 'dp' name dimensions of the sizes {list(counts)}; a batch has one size")
    return hinted | {value: 0 for value in others if shape(value)[0] == batch}


def inputs_with_unnamed_batch(graph: Graph, hints: Hints) -> list[Node]:
    """Return the inputs whose dimension 0 is -1, except those that a hint keeps whole."""
    unnamed = [node for node in graph.inputs if shape(node.outputs[0])[:1] == (dims.UNKNOWN,)]
    return [node for node in unnamed if hints.get(node.name) not in ("replicated", {"dp": "replicated"})]


def with_separable_rows(graph: Graph, *, splits_batch: bool) -> Graph:
    """Return the graph with each known shape read from the inputs, so that it ties no stage to an activation.

    With `splits_batch`, each row of a dropout mask can also be drawn alone.
    """
    if splits_batch:
        masks = {node for node in graph.nodes if _is_whole_mask(node)}
        graph = rewrite(graph, masks, _draw_by_rows)
    readers = {node for node in graph.nodes if reads_known_shape(node) and not node.input("x").node.is_input}
    return rewrite(graph, readers, _read_from_inputs)


def _is_whole_mask(node: Node) -> bool:
    return node.traits.random and not has_sharding_rule(node) and bool(node.type.shape)


def _draw_by_rows(replay: Replay, node: Node) -> None:
    sizes = replay.tensor_for(node.input("shape"))
    rows = count_up_to(sizes, sizes[0])
    replay.copy(node, op=DropoutMaskRows, inputs=[value_of(rows), *replay.inputs(node)])


def _read_from_inputs(replay: Replay, node: Node) -> None:
    replay.replace(node, [ops.Cast(replay.sizes(shape(node.input("x"))), dst_type=node.type.dtype)])
