"""A compiled graph as one rank runs it, and the steps that every engine's run of it takes."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from graphsdk.analysis.agreement import Agreement
from graphsdk.checker.replicas import Replica
from graphsdk.ir import Node, Value
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of
from graphsdk.runtime.engines.compiler import Compiled
from graphsdk.runtime.engines.handshake import PlanDigest
from graphsdk.runtime.engines.nodes import is_resolved
from graphsdk.runtime.engines.variables import Variables
from graphsdk.runtime.interrupts import RUN_GRACE_SECONDS, DeferredSignals
from graphsdk.runtime.profile import TimedSpan
from graphsdk.runtime.transport.base import Transport
from graphsdk.transforms.optimize.buffers import state_updated_in_place

Results = TypeVar("Results")
Spans = list[TimedSpan] | None  # It is None unless the run is profiled.


class Prepared:
    """What a rank knows about a compiled graph before it has met its peers."""

    def __init__(self, compiled: Compiled, transport: Transport, replicas: Mapping[str, Replica]) -> None:
        self.compiled = compiled
        self.graph = compiled.graph
        self.replicas = replicas  # by node name
        replica_names = [replica.name for replica in replicas.values()]
        self.digest = PlanDigest(compiled.trace, transport.rank, transport.world_size, replica_names)
        self.variables = [node for node in self.graph.nodes if node.is_variable]
        # The variables that a node, such as a cache update, overwrites during the run, each with that node.
        self.in_place = {
            variable: node for variable, node in state_updated_in_place(self.graph).items() if is_resolved(node)
        }

    def updates(self, assigns_to_skip: Iterable[Node] = ()) -> dict[Node, Value]:
        """Return the variables that a result replaces after the run, each with that result."""
        skipped = set(assigns_to_skip)
        assigns = (node for node in self.graph.nodes if node.is_assign and node not in skipped)
        assigned = {variable_of(node): node.outputs[0] for node in assigns}
        return {variable: value for variable, value in assigned.items() if variable not in self.in_place}


class Execution(abc.ABC, Generic[Results]):
    """Runs a prepared graph, under one agreement with the peers. Making one loads the graph's weights.

    The methods' `graph` is the user's own, by which the variables are found. Holding it would keep it alive for good.
    """

    def __init__(self, prepared: Prepared, agreement: Agreement, transport: Transport, variables: Variables) -> None:
        self.agreement = agreement
        self._prepared = prepared
        self._transport = transport
        self._variables = variables
        self._overwrites_alone = bool(prepared.in_place) and not prepared.digest.peers
        self._changes_variables_afterwards = False

    def run(self, graph: Graph, feeds: Sequence[Array], spans: Spans) -> list[Array]:
        """Compute the graph, update the variables, and return the graph's outputs.

        Ctrl-C is deferred while variables are half updated, but never while this rank may be waiting for another.
        """
        if self._overwrites_alone:
            with DeferredSignals(RUN_GRACE_SECONDS):
                return self._store(graph, self._compute(graph, feeds, spans), spans)
        results = self._compute(graph, feeds, spans)
        if not self._changes_variables_afterwards:
            return self._store(graph, results, spans)
        with DeferredSignals():
            outputs = self._store(graph, results, spans)
            self._transport.is_in_sync = True  # The run is complete, so a deferred Ctrl-C leaves the Session open.
        return outputs

    @abc.abstractmethod
    def _compute(self, graph: Graph, feeds: Sequence[Array], spans: Spans) -> Results:
        """Compute the outputs and the variables' new values. If that fails, mark what it has overwritten as lost."""

    @abc.abstractmethod
    def _store(self, graph: Graph, results: Results, spans: Spans) -> list[Array]:
        """Update the variables from the results of `_compute`, and return the graph's outputs."""

    def _mark_as_lost(self, graph: Graph, variables: Iterable[Node]) -> None:
        for variable in variables:
            self._variables.write(graph, variable, None)
