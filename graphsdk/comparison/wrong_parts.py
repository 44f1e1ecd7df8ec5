"""Causes in which a rank holds another part of a value than it should. Its slices are looked up in the reference."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from graphsdk.analysis.labels import NodeLabel, labels_of
from graphsdk.comparison.causes import Cause
from graphsdk.comparison.combinations import Combined
from graphsdk.comparison.expected import Expected
from graphsdk.comparison.matches import Matches, data_inputs
from graphsdk.ir import Node, Value
from graphsdk.ir.dtypes import Array

_MAX_PARTS_IN_ALL_ORDERS = 5
_MAX_PARTS_SWAPPED_IN_PAIRS = 16


def _positions(part: Array, whole: Expected, dim: int, width: int, tolerance: float) -> list[list[int]] | None:
    """Find each unit of a part, such as a head, among those of the whole. A unit is `width` entries of a dimension.

    Return the positions at which each unit is found, or None if one is found nowhere.
    """
    other_sizes = [(*array.shape[:dim], *array.shape[dim + 1 :]) for array in (part, whole.exact)]
    if (
        part.ndim != whole.exact.ndim
        or other_sizes[0] != other_sizes[1]
        or not part.size
        or whole.exact.shape[dim] % width
    ):
        return None
    whole_units = np.split(whole.exact, whole.exact.shape[dim] // width, dim)
    found = []
    for unit in np.split(part.astype(np.float64), part.shape[dim] // width, dim):
        places = [place for place, own in enumerate(whole_units) if whole._replace(exact=own).accepts(unit, tolerance)]
        if not places:
            return None
        found.append(places)
    return found


def wrong_kv_head(value: Value, matches: Matches) -> Cause | None:
    """Return the cause if a rank's query heads meet the keys or values of other heads than on one device."""
    node = value.node
    if not node.traits.matmul and not any(label.follows is not None for label in labels_of(node)):
        return None
    if not all(own.node in matches.from_feeds for own in data_inputs(node).values() if node.traits.matmul):
        return None
    for reference in (own for own in matches.reference.nodes if own.op is node.op):
        for queries, keys in _head_labels(reference):
            for rank, own in matches.nodes(node).items():
                if mismatch := _head_mismatch(own, reference, queries, keys, rank, node, matches):
                    remedy = "give each rank the KV heads of its own query heads; consecutive query heads share one"
                    return Cause("wrong-kv-head", node, f"on rank {rank}, {mismatch}", remedy)
    return None


def _head_labels(node: Node) -> Iterator[tuple[NodeLabel, NodeLabel]]:
    """Yield the label of the query heads with that of the KV heads. In a plain product they are a batch dimension."""
    labels = labels_of(node)
    for label in labels:
        if label.follows is not None:
            yield labels[label.follows], label
        elif node.traits.matmul and len(node.type.shape or ()) > 3 and label.outputs.get(0) == 1 and 1 in label.inputs:
            yield label, label._replace(inputs={1: label.inputs[1]})


def _head_mismatch(
    own: Node, reference: Node, queries: NodeLabel, keys: NodeLabel, rank: int, node: Node, matches: Matches
) -> str | None:
    def heads_at(index: int, label: NodeLabel) -> list[list[int]] | None:
        operand, whole = node.inputs[index], reference.inputs[index]
        if operand is None or whole is None or index not in label.inputs or rank not in matches.nodes(operand.node):
            return None
        expected, dim = matches.expected[whole], label.inputs[index]
        width = expected.exact.shape[dim] // int(label.units)
        part = matches.arrays(operand)[rank]
        fits = part.ndim == expected.exact.ndim and part.shape[dim] % width == 0
        return _positions(part, expected, dim, width, matches.tolerance) if fits else None

    query_heads = heads_at(0, queries) if len(own.inputs) == len(reference.inputs) else None
    for index in keys.inputs if query_heads else ():
        kv_heads = heads_at(index, keys)
        for place, found in enumerate(query_heads if query_heads and kv_heads else ()):
            assert query_heads and kv_heads
            met = kv_heads[place * len(kv_heads) // len(query_heads)]
            wanted = [head * int(keys.units) // int(queries.units) for head in found]
            if not set(wanted) & set(met):
                name = node.op.port_of_each(len(node.inputs))[index].name
                return f"query head {found[0]} meets head {met[0]} of the reference's {name}, and should meet head {wanted[0]}"
    return None


def fused_weight(value: Value, matches: Matches) -> Cause | None:
    """Return the cause if a node takes a fused product apart, although each rank has one plain slice of it."""
    node = value.node
    if not (node.op.rules.slicing or node.traits.reshapes):
        return None
    operand = node.input("x")
    if not _is_from_product(operand):
        return None
    piece = _piece_of_reshape(node, matches) if node.traits.reshapes else _piece_of_slice(value, matches)
    if piece is None:
        return None
    message = (
        f"it takes {operand.node.name} apart as if each rank had its share of every part, but the fused weight was "
        f"cut across its parts: {piece}"
    )
    return Cause("fused-weight", node, message, "split each part of the weight by itself, and fuse each rank's slices")


def _is_from_product(value: Value) -> bool:
    node = value.node
    while not node.traits.matmul and not node.traits.weight_ports:
        computed = [own for own in data_inputs(node).values() if own.node.inputs]
        if not (node.traits.copies_input or node.traits.addends) or not computed:
            return False
        node = computed[0].node
    return True


def _piece_of_slice(value: Value, matches: Matches) -> str | None:
    """Say so if the first and the last rank's piece begin in different values of the reference."""
    arrays = matches.arrays(value)
    first_rank, last_rank = min(arrays), max(arrays)
    piece, fused = arrays[first_rank], matches.arrays(value.node.input("x"))[first_rank]
    cut_dims = [dim for dim in range(piece.ndim) if piece.ndim == fused.ndim and piece.shape[dim] != fused.shape[dim]]
    bounds = {tuple(own.type.known for own in node.operands) for node in matches.nodes(value.node).values()}
    if len(cut_dims) != 1 or first_rank == last_rank or len(bounds) > 1:
        return None
    (dim,) = cut_dims

    def smallest_holder(rank: int) -> Expected | None:
        column = arrays[rank].take([0], dim)
        holders = [
            own
            for own in matches.expected.values()
            if own.from_feeds and _positions(column, own, dim, 1, matches.tolerance) and own.is_distinctive()
        ]
        return min(holders, key=lambda own: own.exact.size, default=None)

    of_first, of_last = smallest_holder(first_rank), smallest_holder(last_rank)
    if of_first is None or of_last is None or of_first.value is None or of_last.value in (None, of_first.value):
        return None
    assert of_last.value is not None
    return (
        f"on rank {first_rank} this piece is from the reference's {of_first.value.name}, and on rank {last_rank} from "
        f"{of_last.value.name}"
    )


def _piece_of_reshape(node: Node, matches: Matches) -> str | None:
    """Say so if the reference makes [parts, heads, size] of the split dimension, and the ranks have fewer heads."""
    for match in matches.all(node.input("x")):
        if match.how is not Combined.CONCATENATED or match.expected.value is None:
            continue
        for reader in matches.reference.users[match.expected.value]:
            if reader is None or not reader.traits.reshapes:
                continue
            whole, own = matches.expected[reader.outputs[0]].exact.shape, node.type.sizes
            dim = match.combination.dim
            if (
                len(whole) == len(own) > dim + 1
                and whole[: dim + 1] == own[: dim + 1]
                and whole[dim] > 1
                and whole != own
            ):
                return f"in the reference's {reader.label}, that dimension holds {whole[dim]} parts one after the other"
    return None


def swapped_shards(value: Value, matches: Matches) -> Cause | None:
    """Return the cause if the ranks' parts give a value of the reference in another order."""
    for combination, expected in matches.candidates(value):
        if combination.parts and expected.is_distinctive():
            for order in _orders(len(combination.parts)):
                reordered = np.concatenate([combination.parts[index] for index in order], combination.dim)
                if expected.accepts(reordered, matches.tolerance):
                    message = (
                        f"its shards are swapped: they make the reference's {expected.label} "
                        f"in the order {list(order)}, along dimension {combination.dim}"
                    )
                    return Cause("swapped-shards", value.node, message, "give each rank the part of its own number")
    return None


def _orders(count: int) -> Iterator[Sequence[int]]:
    """Yield every order of a few parts. Of many, yield the reverse order, the rotations and the swaps of two."""
    if count <= _MAX_PARTS_IN_ALL_ORDERS:
        yield from itertools.permutations(range(count))
        return
    yield range(count)[::-1]
    for shift in range(1, count):
        yield [(index + shift) % count for index in range(count)]
    for first, second in itertools.combinations(range(min(count, _MAX_PARTS_SWAPPED_IN_PAIRS)), 2):
        order = list(range(count))
        order[first], order[second] = second, first
        yield order


def reordered_gather(value: Value, matches: Matches) -> Cause | None:
    """Return the cause if gathered blocks end up with a reference value's shape and elements, in another order."""
    readers = matches.graph.users[value]
    if all(reader is not None and _only_moves(reader) for reader in readers):
        return None
    gather = value.node
    while _only_moves(gather):
        gather = next(iter(data_inputs(gather).values()), value).node
        if gather is value.node:
            return None
    match = matches.first(gather.input("x")) if gather.traits.collective and gather.traits.collective.gathers else None
    array = next(iter(matches.arrays(value).values()))
    if match is None or match.how is not Combined.CONCATENATED or array.shape != match.expected.exact.shape:
        return None
    dim = match.combination.dim
    message = f"its input is split along dimension {dim}, but {value.node.name} has the blocks in another order"
    return Cause(
        "wrong-dimension", gather, message, f"join the blocks along dimension {dim}, in the order of the ranks"
    )


def _only_moves(node: Node) -> bool:
    is_concatenation = (
        node.op.has_lists and not node.effect and not node.traits.whole_ports and not node.traits.weight_ports
    )
    return node.traits.copies_input or node.op.rules.slicing is not None or is_concatenation
