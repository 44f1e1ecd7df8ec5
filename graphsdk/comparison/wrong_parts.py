"""Causes in which a rank holds another part of a value than it should."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from graphsdk.analysis.communication import reduction_of
from graphsdk.analysis.linearity import first_input, is_product, linear_inputs
from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.combinations import Combined
from graphsdk.comparison.expected import Expected
from graphsdk.comparison.matches import Matches, data_inputs
from graphsdk.ir import Node, Value

_MAX_PARTS_IN_ALL_ORDERS = 5
_MAX_PARTS_SWAPPED_IN_PAIRS = 16


def fused_weight(value: Value, matches: Matches) -> RootCause | None:
    """Return the cause if a node takes a fused product apart, although each rank has one plain slice of it."""
    node = value.node
    operand = next(iter(data_inputs(node).values()))
    if not _is_from_product(operand):
        return None
    if node.traits.reshapes:
        piece = _piece_of_reshape(node, matches)
    elif node.op.rules.slicing:
        piece = _piece_of_slice(value, matches)
    else:
        piece = _piece_of_gated_activation(value, matches)
    if piece is None:
        return None
    message = (
        f"it takes {operand.node.name} apart as if each rank had its share of every part, but the fused weight was "
        f"cut across its parts: {piece}"
    )
    return RootCause(
        "fused-weight", node, message, "split each part of the weight by itself, and fuse each rank's slices"
    )


def _is_from_product(value: Value) -> bool:
    node = value.node
    while not is_product(node):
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
            if own.from_feeds and own.locate(column, dim, matches.tolerance) and own.is_distinctive()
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
            has_same_parts = len(whole) == len(own) > dim + 1 and whole[: dim + 1] == own[: dim + 1]
            if has_same_parts and whole[dim] > 1 and whole != own:
                return f"in the reference's {reader.label}, that dimension holds {whole[dim]} parts one after the other"
    return None


def _piece_of_gated_activation(value: Value, matches: Matches) -> str | None:
    """Say so if the node halves the split dimension, as SwiGlu does, and the ranks hold plain slices of it."""
    operands = list(data_inputs(value.node).values())
    match = matches.first(operands[0]) if len(operands) == 1 and value.node.op.rules.decomposition else None
    if match is None or match.how is not Combined.CONCATENATED:
        return None
    dim, own = match.combination.dim, next(iter(matches.arrays(value).values()))
    fused = next(iter(matches.arrays(operands[0]).values()))
    if own.shape != (*fused.shape[:dim], fused.shape[dim] / 2, *fused.shape[dim + 1 :]):
        return None
    return f"the reference's {match.expected.label} has two halves along dimension {dim}, one after the other"


def unmasked_lookup(suspects: Sequence[Value], matches: Matches) -> RootCause | None:
    """Return the cause if each rank looks up every index in its own rows of a table, and a sum takes them all."""
    for value in suspects:
        table = matches.first(first_input(value.node)) if value.node.traits.lookup else None
        has_own_rows = table is not None and table.how is Combined.CONCATENATED and table.combination.dim == 0
        total = _sum_of_copies(value, matches) if has_own_rows else None
        if total is not None:
            message = f"each rank has only some rows of the table, but gives {total.name} a row for every index"
            remedy = "zero the rows whose indices belong to other ranks, before the sum"
            return RootCause("unmasked-lookup", value.node, message, remedy)
    return None


def _sum_of_copies(value: Value, matches: Matches) -> Node | None:
    """Return a collective that sums a value as it is."""
    for reader in filter(None, matches.graph.users[value]):
        if reader.traits.collective and reduction_of(reader) == "sum":
            return reader
        if reader.traits.copies_input and (total := _sum_of_copies(reader.outputs[0], matches)):
            return total
    return None


def swapped_shards(value: Value, matches: Matches) -> RootCause | None:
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
                    return RootCause("swapped-shards", value.node, message, "give each rank the part of its own number")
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


def reordered_gather(suspects: Sequence[Value], matches: Matches) -> RootCause | None:
    """Return the cause if gathered blocks are used in a reference value's shape, but in another order."""
    collectives = [own.node for own in suspects if own.node.traits.collective]
    if any(node.traits.collective and node.traits.collective.scatters for node in collectives):
        return None  # It may hand the blocks back in that same order.
    gather_of = {node: node for node in collectives if node.traits.collective and node.traits.collective.gathers}
    for value in suspects:
        sources = [own.node for own in data_inputs(value.node).values() if own.node in gather_of]
        if sources and _only_moves(value):
            gather_of[value.node] = gather_of[sources[0]]
        readers = matches.graph.users[value]
        is_used = any(reader is None or not (reader.types and _only_moves(reader.outputs[0])) for reader in readers)
        match = matches.first(gather_of[value.node].input("x")) if value.node in gather_of and is_used else None
        if match and match.how is Combined.CONCATENATED and value.type.shape == match.expected.exact.shape:
            dim = match.combination.dim
            message = f"its input is split along dimension {dim}, but {value.node.name} has the blocks in another order"
            remedy = f"join the blocks along dimension {dim}, in the order of the ranks"
            return RootCause("wrong-dimension", gather_of[value.node], message, remedy)
    return None


def _only_moves(value: Value) -> bool:
    node = value.node
    is_concatenation = node.op.has_lists and linear_inputs(value) == [tuple(data_inputs(node))]
    return node.traits.copies_input or node.op.rules.slicing is not None or is_concatenation
