"""Checking that the ranks' copies of one variable or input are equal, and that training keeps them equal."""

import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import communicates
from graphsdk.analysis.optimizers import weight_updates
from graphsdk.analysis.partitions import lowest_connected_rank
from graphsdk.analysis.variance import declared_groups
from graphsdk.checker.findings import Finding, LocatedFinding, finding
from graphsdk.ir import MissingWeight, Node, Weight
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of
from graphsdk.ir.weights.base import raw_bytes

_NORM_WEIGHT_PORTS = ("gamma", "beta")


class Contents(NamedTuple):
    """A summary of an array, by which the ranks compare their copies."""

    checksum: str
    is_uniform: bool  # All its elements are the same, as in a bias of zeros.

    @classmethod
    def of(cls, array: Array) -> "Contents":
        checksum = f"{array.dtype}{list(array.shape)} {zlib.crc32(raw_bytes(array)):08x}"
        return cls(checksum, array.size > 1 and bool((array == array.flat[0]).all()))


class Replica(NamedTuple):
    """One rank's copy of a variable, as plain data. A set of ranks is known by the lowest rank in it."""

    name: str
    label: str  # of its node
    declared_set: int | None  # the ranks that `replicated=` says have the same value
    gradient_set: int | None  # the ranks that get the same gradient, if `grad` worked across ranks
    stage: int | None  # in a pipeline, the ranks that this one's forward pass has collectives with
    readers: str  # the operators that read it in the forward pass
    is_trained: bool
    is_norm_weight: bool
    may_drift: bool  # The user has silenced the warning `unsummed-gradient` at it.


def replicas_of(graph: Graph, rank: int) -> dict[Node, Replica]:
    """Return the variables that are declared replicated, or whose gradient `grad` took across ranks."""
    variables = [node for node in graph.nodes if node.is_variable]
    if not variables:
        return {}
    trained = set(map(variable_of, weight_updates(graph)))
    stage = _stage_of(graph, rank)
    replicas = {}
    for node in variables:
        declared_set = _declared_set(graph, node, rank) if _is_relied_on(graph, node) else None
        gradient_groups = node.provenance.gradient_groups
        gradient_set = None if gradient_groups is None else lowest_connected_rank(graph.groups, gradient_groups, rank)
        if declared_set is not None or gradient_set is not None:
            replicas[node] = Replica(
                name=node.attrs["shared_name"] or node.label,
                label=node.label,
                declared_set=declared_set,
                gradient_set=gradient_set,
                stage=stage,
                readers=_forward_readers(graph, node),
                is_trained=node in trained,
                is_norm_weight=_is_norm_weight(graph, node),
                may_drift="unsummed-gradient" in node.provenance.ignored_findings,
            )
    return replicas


def _stage_of(graph: Graph, rank: int) -> int | None:
    """Return the set of ranks that make up this rank's stage, or None if the graph is not a trained pipeline's."""
    communicating = [node for node in graph.nodes if node.traits.collective]
    exchanges = {node for node in communicating if node.direction}
    if all(node.provenance.is_forward for node in exchanges):
        return None
    groups = {node.attrs["group"] for node in communicating if node not in exchanges and node.provenance.is_forward}
    return lowest_connected_rank(graph.groups, sorted(groups), rank)


def _forward_readers(graph: Graph, variable: Node) -> str:
    """Return the names of the operators that read a variable in the forward pass, as one text."""
    readers = filter(None, graph.users[variable.outputs[0]])
    return " ".join(sorted({reader.op.name for reader in readers if reader.provenance.is_forward}))


def _declared_set(graph: Graph, node: Node, rank: int) -> int | None:
    """Return the set of ranks that an input or a variable is declared to be equal on, or None if it is not."""
    groups = declared_groups(node)
    return lowest_connected_rank(graph.groups, groups, rank) if groups else None


def _is_relied_on(graph: Graph, variable: Node) -> bool:
    """Return whether a graph computes with a variable.

    A graph that only assigns it or sends it does not. Such a graph may be the one that makes the copies equal.
    """
    value = variable.outputs[0]
    for user in filter(None, graph.users[value]):
        only_overwrites = user.is_assign and user.input("value") != value
        only_sends = communicates(user) and user.traits.transpose_flags is None
        if not only_overwrites and not only_sends:
            return True
    return False


def _is_norm_weight(graph: Graph, node: Node) -> bool:
    """Return whether a norm reads a node's output as its scale or its offset, perhaps after a Cast."""
    value = node.outputs[0]
    for user in filter(None, graph.users[value]):
        only_copies = user.traits.elementwise and user.traits.copies_input
        if only_copies and _is_norm_weight(graph, user):
            return True
        ports = user.op.port_of_each(len(user.inputs))
        if any(port.name in _NORM_WEIGHT_PORTS and own == value for port, own in zip(ports, user.inputs, strict=True)):
            return True
    return False


def _grouped(copies: Mapping[int, Replica], key: Callable[[int], Hashable]) -> list[dict[int, Replica]]:
    """Group the copies by the key of their rank, leaving out those whose key is None."""
    groups: dict[Hashable, dict[int, Replica]] = {}
    for rank, copy in copies.items():
        own_key = key(rank)
        if own_key is not None:
            groups.setdefault(own_key, {})[rank] = copy
    return list(groups.values())


def _have_different_gradients(copies: Mapping[int, Replica]) -> bool:
    return len({copy.gradient_set for copy in copies.values()} - {None}) > 1


def _look_like_one_weight(copies: Mapping[int, Replica]) -> bool:
    """Return whether equal copies that get different gradients are meant to be one weight.

    Stages of a pipeline that read their copies with the same operators are taken for separate layers, which are equal
    only because one function made them from one seed.
    """
    if not _have_different_gradients(copies):
        return False
    is_pipeline = all(copy.stage is not None for copy in copies.values())
    are_read_alike = len({copy.readers for copy in copies.values()}) == 1
    if not (is_pipeline and are_read_alike):
        return True
    return any(map(_have_different_gradients, _grouped(copies, lambda rank: copies[rank].stage)))


def _report(code: str, problem: str, copies: Mapping[int, Replica]) -> Finding:
    name = next(iter(copies.values())).name
    return finding(code, f"{name!r} {problem}", {rank: copy.label for rank, copy in copies.items()})


def unequal_values(copies: Mapping[int, Replica], contents: Mapping[int, Contents]) -> Iterator[Finding]:
    """Yield an error for each set of ranks whose copies of one variable are declared equal but are not."""
    for declared in _grouped(copies, lambda rank: copies[rank].declared_set):
        if len({contents[rank].checksum for rank in declared}) > 1:
            yield _report("replicas-differ", "is declared replicated, but the ranks hold different values", declared)


def unequal_gradients(copies: Mapping[int, Replica], contents_on: Callable[[int], Contents]) -> Iterator[Finding]:
    """Yield at most one finding about copies of one variable that get different gradients, and so would drift apart.

    `contents_on` gives the contents of a rank's copy. That may read a file, so it is called only where needed.
    """
    if not _have_different_gradients(copies):
        return
    for declared in filter(_have_different_gradients, _grouped(copies, lambda rank: copies[rank].declared_set)):
        is_certain = all(copy.is_trained and copy.stage is not None for copy in declared.values())
        problem = "is declared replicated, but its gradient is not summed over all the ranks that hold it"
        yield _report("tied-mismatch" if is_certain else "unsummed-gradient", problem, declared)
        return

    def distinctive_checksum(rank: int) -> str | None:
        """Return None where equal contents prove nothing, as for the parts of a split bias, which all start at 0."""
        if not copies[rank].is_trained or copies[rank].may_drift:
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


_initial_contents: weakref.WeakKeyDictionary[Weight, Contents] = weakref.WeakKeyDictionary()


def _contents_of(weight: Weight) -> Contents:
    if isinstance(weight, MissingWeight):
        return Contents(f"{weight.type} {weight.identity}", is_uniform=False)
    if weight not in _initial_contents:
        _initial_contents[weight] = Contents.of(weight.read())
    return _initial_contents[weight]


def check_gradients(graphs: Sequence[Graph]) -> list[LocatedFinding]:
    """Apply `unequal_gradients` to every variable of a whole world, going by the variables' initial values."""
    differentiated = {
        graph for graph in set(graphs) if any(node.provenance.gradient_groups is not None for node in graph.nodes)
    }
    copies: dict[str, dict[int, Replica]] = {}
    nodes: dict[str, dict[int, Node]] = {}
    for rank, graph in enumerate(graphs):
        if graph not in differentiated:
            continue
        for node, replica in replicas_of(graph, rank).items():
            copies.setdefault(replica.name, {})[rank] = replica
            nodes.setdefault(replica.name, {})[rank] = node

    def findings_for(name: str) -> Iterator[Finding]:
        return unequal_gradients(copies[name], lambda rank: _contents_of(nodes[name][rank].attrs["value"]))

    return [LocatedFinding(found, tuple(nodes[name].values())) for name in copies for found in findings_for(name)]


def check_feeds(graphs: Sequence[Graph], arrays: Sequence[Sequence[Array]]) -> list[Finding]:
    """Warn of each input that is declared replicated but is fed different values. `arrays` has each rank's feeds."""
    fed: dict[tuple[str, int], dict[int, tuple[Node, Array]]] = {}  # by the input's name and set of ranks
    for rank, (graph, own_arrays) in enumerate(zip(graphs, arrays, strict=True)):
        for node, array in zip(graph.inputs, own_arrays, strict=True):
            declared_set = _declared_set(graph, node, rank)
            if declared_set is not None:
                fed.setdefault((node.name, declared_set), {})[rank] = node, array
    found = []
    for (name, _), by_rank in fed.items():
        distinct = {id(array): array for _, array in by_rank.values()}
        if len(distinct) > 1 and len({Contents.of(array).checksum for array in distinct.values()}) > 1:
            message = f"the input {name!r} is declared replicated, but the ranks are fed different values"
            found.append(finding("feeds-differ", message, {rank: node.label for rank, (node, _) in by_rank.items()}))
    return found
