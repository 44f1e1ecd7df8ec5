"""Findings about what several ranks hold under one name: whether the copies are equal, and will stay so."""

import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import communicates
from graphsdk.analysis.optimizers import weight_updates
from graphsdk.analysis.partitions import lowest_connected_rank
from graphsdk.analysis.variance import declared_groups
from graphsdk.checker.findings import Finding, finding
from graphsdk.ir import Node, Weight
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of
from graphsdk.ir.weights.base import raw_bytes

_NORM_WEIGHT_PORTS = ("gamma", "beta")


class Contents(NamedTuple):
    """What is compared of a value."""

    checksum: str
    is_uniform: bool  # All its elements are the same, as in a bias of zeros.

    @classmethod
    def of(cls, array: Array) -> "Contents":
        checksum = f"{array.dtype}{list(array.shape)} {zlib.crc32(raw_bytes(array)):08x}"
        return cls(checksum, array.size > 1 and bool((array == array.flat[0]).all()))


class Replica(NamedTuple):
    """One rank's copy of a variable, as plain data. A set of ranks is known by the lowest rank in it."""

    name: str
    label: str
    declared_set: int | None  # the ranks that `replicated=` says have the same value
    gradient_set: int | None  # the ranks that get the same gradient, if `grad` worked across ranks
    stage: int | None  # in a pipeline, the ranks that this one's forward pass has collectives with
    readers: str  # the operators that read it in the forward pass
    is_trained: bool
    is_norm_weight: bool


def replicas_of(graph: Graph, rank: int) -> dict[Node, Replica]:
    """The variables that are declared replicated, or that `grad` took to be shared by certain ranks."""
    variables = [node for node in graph.nodes if node.is_variable]
    if not variables:
        return {}
    trained = set(map(variable_of, weight_updates(graph)))
    stage = _stage_of(graph, rank)
    replicas = {}
    for node in variables:
        declared_set = _declared_set(graph, node, rank) if _is_relied_on(graph, node) else None
        gradient_groups = node.provenance.gradient_groups
        if declared_set is not None or gradient_groups is not None:
            replicas[node] = Replica(
                name=node.attrs["shared_name"] or node.label,
                label=node.label,
                declared_set=declared_set,
                gradient_set=None
                if gradient_groups is None
                else lowest_connected_rank(graph.groups, gradient_groups, rank),
                stage=stage,
                readers=_forward_readers(graph, node),
                is_trained=node in trained,
                is_norm_weight=_is_norm_weight(graph, node),
            )
    return replicas


def _stage_of(graph: Graph, rank: int) -> int | None:
    communicating = [node for node in graph.nodes if communicates(node) and not node.subgraphs]
    exchanges = {node for node in communicating if node.direction}
    if all(node.provenance.is_forward for node in exchanges):
        return None
    groups = {node.attrs["group"] for node in communicating if node not in exchanges and node.provenance.is_forward}
    return lowest_connected_rank(graph.groups, sorted(groups), rank)


def _forward_readers(graph: Graph, variable: Node) -> str:
    readers = filter(None, graph.users[variable.outputs[0]])
    return " ".join(sorted({reader.op.name for reader in readers if reader.provenance.is_forward}))


def _declared_set(graph: Graph, node: Node, rank: int) -> int | None:
    """Return the set of ranks that an input or a variable is declared to be equal on, or None if it is not."""
    groups = declared_groups(node)
    return lowest_connected_rank(graph.groups, groups, rank) if groups else None


def _is_relied_on(graph: Graph, variable: Node) -> bool:
    """False in a graph that only assigns the variable or sends it, as one does that makes the copies equal."""
    value = variable.outputs[0]
    for user in graph.users[value]:
        is_only_assigned = user is not None and user.is_assign and user.inputs[1] != value
        if user is not None and not is_only_assigned and not communicates(user):
            return True
    return False


def _is_norm_weight(graph: Graph, variable: Node) -> bool:
    value = variable.outputs[0]
    for user in filter(None, graph.users[value]):
        if user.op.name == "Cast" and _is_norm_weight(graph, user):
            return True
        ports = user.op.port_of_each(len(user.inputs))
        if any(port.name in _NORM_WEIGHT_PORTS and own == value for port, own in zip(ports, user.inputs, strict=True)):
            return True
    return False


def _grouped(copies: Mapping[int, Replica], key: Callable[[int], Hashable]) -> list[dict[int, Replica]]:
    """The copies by key, leaving out those whose key is None."""
    groups: dict[Hashable, dict[int, Replica]] = {}
    for rank, copy in copies.items():
        if (own := key(rank)) is not None:
            groups.setdefault(own, {})[rank] = copy
    return list(groups.values())


def _have_different_gradients(copies: Mapping[int, Replica]) -> bool:
    return len({copy.gradient_set for copy in copies.values()} - {None}) > 1


def _look_like_one_weight(copies: Mapping[int, Replica]) -> bool:
    """Whether equal copies that get different gradients are meant to be one weight.

    Stages that read theirs in the same way are taken for separate layers, which one function made from one seed.
    """
    if not _have_different_gradients(copies):
        return False
    if any(copy.stage is None for copy in copies.values()) or len({copy.readers for copy in copies.values()}) > 1:
        return True
    return any(map(_have_different_gradients, _grouped(copies, lambda rank: copies[rank].stage)))


def _report(code: str, problem: str, copies: Mapping[int, Replica]) -> Finding:
    name = next(iter(copies.values())).name
    return finding(code, f"{name!r} {problem}", {rank: copy.label for rank, copy in copies.items()})


def unequal_values(copies: Mapping[int, Replica], contents: Mapping[int, Contents]) -> Iterator[Finding]:
    """`copies` are those of one variable, by rank."""
    for declared in _grouped(copies, lambda rank: copies[rank].declared_set):
        if len({contents[rank].checksum for rank in declared}) > 1:
            yield _report("replicas-differ", "is declared replicated, but the ranks hold different values", declared)


def unequal_gradients(copies: Mapping[int, Replica], contents_on: Callable[[int], Contents]) -> Iterator[Finding]:
    """`copies` are those of one variable, by rank. Their contents are asked for only if they matter."""
    if not _have_different_gradients(copies):
        return
    for declared in filter(_have_different_gradients, _grouped(copies, lambda rank: copies[rank].declared_set)):
        is_certain = all(copy.is_trained and copy.stage is not None for copy in declared.values())
        problem = "is declared replicated, but its gradient is not summed over all the ranks that hold it"
        yield _report("tied-mismatch" if is_certain else "unsummed-gradient", problem, declared)
        return

    def distinctive_checksum(rank: int) -> str | None:
        """The parts of a split bias all start as zeros, so being equal says nothing of them."""
        if not copies[rank].is_trained:
            return None
        contents = contents_on(rank)
        return None if contents.is_uniform and not copies[rank].is_norm_weight else contents.checksum

    for equal in filter(_look_like_one_weight, _grouped(copies, distinctive_checksum)):
        problem = (
            "has the same value on these ranks but is not declared replicated, so each rank trains it with a "
            "partial sum of its gradient, and the copies drift apart"
        )
        yield _report("unsummed-gradient", problem, equal)
        return


_first_contents: weakref.WeakKeyDictionary[Weight, Contents] = weakref.WeakKeyDictionary()


def _contents_of(weight: Weight) -> Contents:
    if weight not in _first_contents:
        _first_contents[weight] = Contents.of(weight.read())
    return _first_contents[weight]


def check_gradients(graphs: Sequence[Graph]) -> list[Finding]:
    """`unequal_gradients` for a whole world, judged by the variables' first values."""
    differentiated = {
        graph for graph in set(graphs) if any(node.provenance.gradient_groups is not None for node in graph.nodes)
    }
    copies: dict[str, dict[int, Replica]] = {}
    weights: dict[tuple[str, int], Weight] = {}
    for rank, graph in enumerate(graphs):
        for node, replica in replicas_of(graph, rank).items() if graph in differentiated else ():
            copies.setdefault(replica.name, {})[rank] = replica
            weights[replica.name, rank] = node.attrs["value"]

    def findings_for(name: str) -> Iterator[Finding]:
        return unequal_gradients(copies[name], lambda rank: _contents_of(weights[name, rank]))

    return [found for name in copies for found in findings_for(name)]


def check_feeds(graphs: Sequence[Graph], arrays: Sequence[Sequence[Array]]) -> list[Finding]:
    """The inputs that are declared replicated, and that the ranks are fed different values for."""
    fed: dict[tuple[str, int], dict[int, tuple[Node, Array]]] = {}
    for rank, (graph, own_arrays) in enumerate(zip(graphs, arrays, strict=True)):
        for node, array in zip(graph.inputs, own_arrays, strict=True):
            if (declared_set := _declared_set(graph, node, rank)) is not None:
                fed.setdefault((node.name, declared_set), {})[rank] = node, array
    found = []
    for (name, _), by_rank in fed.items():
        distinct = {id(array): array for _, array in by_rank.values()}
        if len(distinct) > 1 and len({Contents.of(array).checksum for array in distinct.values()}) > 1:
            message = f"the input {name!r} is declared replicated, but the ranks are fed different values"
            found.append(finding("feeds-differ", message, {rank: node.label for rank, (node, _) in by_rank.items()}))
    return found
