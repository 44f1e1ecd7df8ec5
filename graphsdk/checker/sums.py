"""Findings that rest on what is equal across ranks: conditions that can differ, and sums that count too much."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import CommunicationTrace, Communicator, Event, reduction_of
from graphsdk.analysis.linearity import before_copies, divides_by, first_input, is_zeros, scaling_of
from graphsdk.analysis.partitions import RankPartition
from graphsdk.analysis.value_numbers import CollectiveCall, NumberedVariance, WorldVariance
from graphsdk.checker.findings import LocatedFinding, finding
from graphsdk.ir import Node, Value
from graphsdk.ir.graph import Graph


def check_values(graphs: Sequence[Graph], traces: Mapping[int, CommunicationTrace]) -> list[LocatedFinding]:
    """Return the findings about conditions and sums. The graphs' communication must be known to match."""
    world = WorldVariance(graphs, [traces[rank].groups for rank in range(len(graphs))])
    findings: list[LocatedFinding] = []
    # On a large mesh, many sets of ranks make the same calls with the same equalities. One check clears them all.
    clean_cases: set[Hashable] = set()
    for communicator, calls_by_rank in _calls_by_communicator(world, traces).items():
        ranks = communicator.ranks
        if len(ranks) == 1:
            continue
        equalities = frozenset(world.partitions.uniting(ranks))
        case = (tuple(map(id, calls_by_rank.values())), equalities)
        if case not in clean_cases:
            own_findings = list(_CommunicatorCheck(world, ranks, equalities).run(calls_by_rank))
            findings += own_findings
            if not own_findings:
                clean_cases.add(case)
    return findings


def _calls_by_communicator(
    world: WorldVariance, traces: Mapping[int, CommunicationTrace]
) -> dict[Communicator, dict[int, list[CollectiveCall]]]:
    # Ranks that run the same graph share its lists, so the time does not grow with ranks times events.
    lists_by_graph: dict[NumberedVariance, list[tuple[Event, list[CollectiveCall]]]] = {}
    calls: dict[Communicator, dict[int, list[CollectiveCall]]] = {}
    for rank, variance in enumerate(world.by_rank):
        trace = traces[rank]
        if variance not in lists_by_graph:
            lists_by_graph[variance] = _split_by_communicator(trace, variance)
        for first_event, own_calls in lists_by_graph[variance]:
            calls.setdefault(trace.communicator(first_event, rank, len(traces)), {})[rank] = own_calls
    return calls


def _split_by_communicator(
    trace: CommunicationTrace, variance: NumberedVariance
) -> list[tuple[Event, list[CollectiveCall]]]:
    """Return a graph's calls in one list for each communicator, each with the event of its first call."""
    lists: dict[Hashable, tuple[Event, list[CollectiveCall]]] = {}
    for event, call in zip(trace.events, variance.calls, strict=True):
        _, calls = lists.setdefault((event.group, event.peer, event.direction), (event, []))
        calls.append(call)
    return list(lists.values())


class _Term(NamedTuple):
    """A term of a sum, and the node that adds it."""

    value: Value
    adder: Node


class _CommunicatorCheck:
    """Checks the calls of one set of ranks. Ranks that run the same graph are looked at once, by its analysis."""

    def __init__(self, world: WorldVariance, ranks: Sequence[int], equalities: Collection[RankPartition]) -> None:
        """`equalities` are the partitions in which these ranks all lie in one set."""
        self._partitions = world.partitions
        self._ranks = ranks
        self._variance_of = {rank: world.by_rank[rank] for rank in ranks}
        self._rank_with = {variance: rank for rank, variance in self._variance_of.items()}  # one rank for each graph
        self._common_numbers = set.intersection(*(variance.numbers for variance in self._rank_with))
        self._equalities = equalities
        self._searched: dict[NumberedVariance, set[Value]] = {variance: set() for variance in self._rank_with}
        self._reported_ifs: set[Node] = set()

    def run(self, calls_by_rank: Mapping[int, list[CollectiveCall]]) -> Iterator[LocatedFinding]:
        for matching in zip(*(calls_by_rank[rank] for rank in self._rank_with.values()), strict=True):
            calls = dict(zip(self._rank_with, matching, strict=True))
            found = self._divergent_condition(calls)
            if found is None:
                found = self._overcounted_sum({variance: call.node for variance, call in calls.items()})
            if found is not None:
                yield found

    def _is_equal(self, variance: NumberedVariance, value: Value) -> bool:
        """Return whether every one of the ranks computes this value of one graph, with the same result."""
        return variance.equal_among[value] in self._equalities and variance.number_of[value] in self._common_numbers

    def _finding(
        self, code: str, message: str, places: Mapping[NumberedVariance, str], nodes: Iterable[Node] = ()
    ) -> LocatedFinding:
        by_rank = {rank: places[variance] for rank, variance in self._variance_of.items()}
        return LocatedFinding(finding(code, message, by_rank), tuple(nodes))

    def _divergent_condition(self, calls: Mapping[NumberedVariance, CollectiveCall]) -> LocatedFinding | None:
        first = next(iter(calls.values()))
        for depth, (if_node, number, _) in enumerate(first.conditions):
            conditions = [call.conditions[depth] for call in calls.values()]
            is_equal = all(own.number == number and own.equal_among in self._equalities for own in conditions)
            if not is_equal and if_node not in self._reported_ifs:
                self._reported_ifs.add(if_node)
                message = f"{first.node.name} runs under {if_node.name}, whose condition can differ between the ranks"
                places = {
                    variance: f"{call.node.label} under {call.conditions[depth].if_node.label}"
                    for variance, call in calls.items()
                }
                return self._finding("divergent-condition", message, places)
        return None

    def _overcounted_sum(self, nodes: Mapping[NumberedVariance, Node]) -> LocatedFinding | None:
        variance, node = next(iter(nodes.items()))
        if reduction_of(node) != "sum":
            return None
        if not node.provenance.is_forward:
            return None  # A backward pass counts what its forward pass counts.
        users = variance.users.get(node.outputs[0], [])
        if users and all(user is not None and self._divides_by_size(user) for user in users):
            return None  # It is a mean, in which equal terms count once.
        return self._already_reduced(nodes) or self._counted_n_times(nodes)

    def _already_reduced(self, nodes: Mapping[NumberedVariance, Node]) -> LocatedFinding | None:
        first_variance, first_node = next(iter(nodes.items()))
        earlier = first_variance.earlier_all_reduce[first_input(first_node)]
        if earlier is None or first_node.traits.addends:
            return None
        inputs = {variance: first_input(node) for variance, node in nodes.items()}
        if not all(self._is_equal(variance, value) for variance, value in inputs.items()):
            return None
        if len({variance.number_of[value] for variance, value in inputs.items()}) > 1:
            return None
        if self._partitions.within([earlier.attrs["group"]]) not in self._equalities:
            return None  # The earlier all-reduce was over other ranks, so it is not what made the input equal.
        size = len(self._ranks)
        message = f"{first_node.name} sums what {earlier.name} already reduced, so it is {size} times too large"
        places = {
            variance: f"{node.label} after {(variance.earlier_all_reduce[inputs[variance]] or earlier).label}"
            for variance, node in nodes.items()
        }
        return self._finding("already-reduced", message, places, nodes.values())

    def _counted_n_times(self, nodes: Mapping[NumberedVariance, Node]) -> LocatedFinding | None:
        first_variance, first_node = next(iter(nodes.items()))
        terms = {variance: self._equal_terms(variance, node) for variance, node in nodes.items()}
        for number, term in terms[first_variance].items():
            if all(number in own_terms for own_terms in terms.values()):
                size = len(self._ranks)
                message = f"{term.value.node.name} is equal on all ranks, so {first_node.name} counts it {size} times"
                places = {
                    variance: f"added by {terms[variance][number].adder.label}, summed by {node.label}"
                    for variance, node in nodes.items()
                }
                adders = [own_terms[number].adder for own_terms in terms.values()]
                return self._finding("counted-n-times", message, places, [*adders, *nodes.values()])
        return None

    def _equal_terms(self, variance: NumberedVariance, collective: Node) -> dict[int, _Term]:
        """Return the terms of what a collective sums that are equal on all ranks, by their numbers."""
        pending: list[tuple[Value, Node | None]] = []  # values to look at, each with the node that adds it
        if collective.traits.addends:
            pending += [(addend, collective) for addend in _addends(collective.outputs[0])]
        else:
            pending.append((first_input(collective), None))
        searched = self._searched[variance]
        terms = {}
        while pending:
            value, adder = pending.pop()
            is_equal = self._is_equal(variance, value)
            if value in searched and not is_equal:
                continue
            searched.add(value)
            source = value.node
            if is_equal and adder is not None:
                if not self._is_harmless(value):
                    terms[variance.number_of[value]] = _Term(value, adder)
            elif value.index in source.traits.addends and not source.traits.collective:
                pending += [(addend, source) for addend in _addends(value)]
            elif source.traits.is_linear:
                pending.append((first_input(source), adder))
            else:
                scaling = scaling_of(source)
                # A factor that differs by rank, such as 1 on the first and 0 on the others, may count a term once.
                factors = [own for own in source.operands if scaling is not None and own != scaling.value]
                is_factor_equal = all(self._is_equal(variance, own) for own in factors)
                if scaling is not None and is_factor_equal and not self._divides_by_size(source):
                    pending.append((scaling.value, adder))
        return terms

    def _divides_by_size(self, node: Node) -> bool:
        return divides_by(node, len(self._ranks))

    def _is_harmless(self, term: Value) -> bool:
        """Return whether every rank may add this term, because it is zero or was divided by the number of ranks."""
        return is_zeros(term) or self._divides_by_size(before_copies(term).node)


def _addends(total: Value) -> list[Value]:
    node = total.node
    return [addend for port in node.traits.addends[total.index] for addend in node.input_list(port)]
