"""Findings that rest on what is equal across ranks: conditions that can differ, and sums that count too much."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

from graphsdk.analysis.communication import SEND, Event, Stream, Trace
from graphsdk.analysis.variance import Fact, Site, Variance
from graphsdk.checker.findings import Finding, finding
from graphsdk.ir import Node, Value
from graphsdk.ir.graph import Graph


def check_values(graphs: Sequence[Graph], traces: Mapping[int, Trace]) -> list[Finding]:
    """For graphs whose communication is known to match."""
    distinct = dict.fromkeys(graphs)
    numbers: dict[Hashable, int] = {}
    variances = {graph: Variance(graph, numbers, len(distinct) > 1) for graph in distinct}
    sites: dict[Graph, dict[Hashable, tuple[Event, list[Site]]]] = {graph: {} for graph in distinct}
    streams: dict[Stream, dict[int, list[Site]]] = {}
    for rank, graph in enumerate(graphs):
        trace = traces[rank]
        if not sites[graph]:
            for event, site in zip(trace.events, variances[graph].sites, strict=True):
                kind = (event.group, event.peer, event.op == SEND)
                sites[graph].setdefault(kind, (event, []))[1].append(site)
        for event, stream in sites[graph].values():
            streams.setdefault(trace.stream(event, rank, len(graphs)), {})[rank] = stream
    found: list[Finding] = []
    for (_, ranks, _), by_rank in streams.items():
        if len(ranks) > 1:
            found += _Group({rank: variances[graphs[rank]] for rank in ranks}, traces[ranks[0]], len(graphs)).check(
                by_rank
            )
    return found


class _Group:
    def __init__(self, variances: Mapping[int, Variance], trace: Trace, world_size: int) -> None:
        self.variances = variances
        self.size = len(variances)
        self.speakers = {variance: rank for rank, variance in variances.items()}  # one rank for each graph
        first = next(iter(variances))
        self.within = {
            name for name in trace.groups if set(variances) <= set(trace.members(name, first, world_size) or ())
        }
        self.everywhere = set.intersection(*(variance.numbers for variance in self.speakers))
        self.searched: dict[Variance, set[Value]] = {variance: set() for variance in self.speakers}
        self.blamed: set[Node] = set()

    def is_equal(self, fact: Fact) -> bool:
        return fact.scope is not None and fact.scope <= self.within and fact.number in self.everywhere

    def all_equal(self, facts: Sequence[Fact]) -> bool:
        return all(self.is_equal(fact) and fact.number == facts[0].number for fact in facts)

    def check(self, streams: Mapping[int, list[Site]]) -> Iterator[Finding]:
        for meeting in zip(*(streams[rank] for rank in self.speakers.values()), strict=True):
            sites = dict(zip(self.speakers, meeting, strict=True))
            if found := self.divergent(sites) or self.overcounted({v: site.node for v, site in sites.items()}):
                yield found

    def report(self, code: str, message: str, places: Mapping[Variance, str]) -> Finding:
        return finding(code, message, {rank: places[variance] for rank, variance in self.variances.items()})

    def divergent(self, sites: Mapping[Variance, Site]) -> Finding | None:
        first = next(iter(sites.values()))
        for depth, (node, _) in enumerate(first.conditions):
            if node not in self.blamed and not self.all_equal([site.conditions[depth][1] for site in sites.values()]):
                self.blamed.add(node)
                message = f"{first.node.name} runs under {node.name}, whose condition can differ between the ranks"
                places = {v: f"{site.node.label} under {site.conditions[depth][0].label}" for v, site in sites.items()}
                return self.report("divergent-condition", message, places)
        return None

    def overcounted(self, nodes: Mapping[Variance, Node]) -> Finding | None:
        variance, node = next(iter(nodes.items()))
        if node.attrs.get("reduction", node.attrs.get("reduce_op")) != "sum":
            return None
        if not node.provenance.is_forward:
            return None  # These count what the forward pass counts.
        users = variance.users.get(node.outputs[0], [])
        if users and all(user is not None and self.is_share(user) for user in users):
            return None  # It is a mean, in which equal terms count once.
        facts = {v: v.facts[n.operands[0]] for v, n in nodes.items()}
        earlier = facts[variance].reduction
        if earlier and not node.traits.addends and self.all_equal(list(facts.values())):
            message = f"{node.name} sums what {earlier.name} already reduced, so it is {self.size} times too large"
            places = {v: f"{n.label} after {(facts[v].reduction or earlier).label}" for v, n in nodes.items()}
            return self.report("already-reduced", message, places)
        terms = {v: dict(self.equal_terms(v, n)) for v, n in nodes.items()}
        for number, (term, _) in terms[variance].items():
            if all(number in found for found in terms.values()):
                message = f"{term.node.name} is equal on all ranks, so {node.name} counts it {self.size} times"
                places = {v: f"added by {terms[v][number][1].label}, summed by {n.label}" for v, n in nodes.items()}
                return self.report("counted-n-times", message, places)
        return None

    def equal_terms(self, variance: Variance, node: Node) -> Iterator[tuple[int, tuple[Value, Node]]]:
        """The terms of a sum's input that are equal on all ranks, each with the node that adds it."""
        pending: list[tuple[Value | None, Node | None]] = [(node.operands[0], None)]
        if node.traits.addends:
            pending = [(node.optional_input(port), node) for port in node.traits.addends[0]]
        while pending:
            value, adder = pending.pop()
            if value is None or (value in self.searched[variance] and not self.is_equal(variance.facts[value])):
                continue
            self.searched[variance].add(value)
            source = value.node
            if adder is not None and self.is_equal(variance.facts[value]):
                if not self.is_harmless(value):
                    yield variance.facts[value].number, (value, adder)
            elif value.index in source.traits.addends and not source.traits.collective:
                pending += [(source.optional_input(port), source) for port in source.traits.addends[value.index]]
            elif source.traits.is_linear:
                pending.append((source.operands[0], adder))
            elif (scaled := _scaled(source)) and not self.is_share(source):
                pending.append((scaled[0], adder))

    def is_share(self, node: Node) -> bool:
        scaled = _scaled(node)
        return scaled is not None and math.isclose(scaled[1] * self.size, 1, rel_tol=1e-2)

    def is_harmless(self, term: Value) -> bool:
        node = _origin(term).node
        if node.is_constant:
            return not node.attrs["value"].read().any()
        is_zero = node.op.name == "ZerosLike" or (node.op.name == "Fill" and _scalar(node.operands[1]) == 0)
        return is_zero or self.is_share(node)


def _origin(value: Value) -> Value:
    while value.node.traits.copies_input:
        value = value.node.operands[0]
    return value


def _scalar(value: Value) -> float | None:
    node = _origin(value).node
    if node.is_constant and math.prod(node.type.sizes) == 1:
        return float(node.attrs["value"].read().item())
    return None


def _scaled(node: Node) -> tuple[Value, float] | None:
    """The value and the factor, if the node multiplies or divides by a constant scalar."""
    if node.op.name in ("Div", "RealDiv") and (divisor := _scalar(node.operands[1])):
        return node.operands[0], 1 / divisor
    if node.op.name == "Mul":
        for value, other in (node.operands, node.operands[::-1]):
            if (factor := _scalar(other)) is not None:
                return value, factor
    return None
