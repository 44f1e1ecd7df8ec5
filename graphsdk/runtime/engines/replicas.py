"""Comparing this rank's replicated variables with those of its peers, when they first use them together."""

import collections
import json
import weakref
from collections.abc import Mapping, Sequence

from graphsdk.checker.findings import Finding, raise_errors
from graphsdk.checker.replicas import Contents, Replica, replicas_of, unequal_gradients, unequal_values
from graphsdk.ir import Effect
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.runtime.transport.base import Lane, Transport


class ReplicaCheck:
    """Compares the variables' current values. A checkpoint may have replaced the initial ones in the graph."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._compared: dict[int, set[str]] = collections.defaultdict(set)  # for each peer, the variables' names
        self._replicas: weakref.WeakKeyDictionary[Graph, dict[str, Replica]] = weakref.WeakKeyDictionary()

    def replicas_in(self, graph: Graph) -> Mapping[str, Replica]:
        """Return the variables to compare, by node name. They are the same for feeds of every shape."""
        if graph not in self._replicas:
            found = replicas_of(graph, self._transport.rank) if Effect.COMMUNICATION in graph.effect else {}
            self._replicas[graph] = {node.name: replica for node, replica in found.items()}
        return self._replicas[graph]

    def compare(self, peers: Sequence[int], held: Mapping[Replica, Array]) -> list[Finding]:
        """Compare the variables that were not yet compared with these peers. Raise errors, and return warnings.

        `held` has this rank's value of each variable. Each of `peers` makes this call at the same point.
        """
        pending = {peer: [replica for replica in held if replica.name not in self._compared[peer]] for peer in peers}
        own_contents = {replica: Contents.of(held[replica]) for replica in set().union(*pending.values())}
        notes = {
            peer: json.dumps([(replica, own_contents[replica]) for replica in pending[peer]]).encode() for peer in peers
        }
        answers = self._transport.swap_notes(notes, Lane.PLAN)

        # Both of these are by variable name, and then by rank.
        rank = self._transport.rank
        replicas = {replica.name: {rank: replica} for replica in held if replica in own_contents}
        contents = {replica.name: {rank: own} for replica, own in own_contents.items()}
        for peer in peers:
            self._compared[peer].update(replica.name for replica in pending[peer])
            for replica_fields, contents_fields in json.loads(answers[peer]):
                replica = Replica(*replica_fields)
                if replica.name in replicas:
                    replicas[replica.name][peer] = replica
                    contents[replica.name][peer] = Contents(*contents_fields)

        findings: list[Finding] = []
        for name, by_rank in replicas.items():
            findings += unequal_values(by_rank, contents[name])
            findings += unequal_gradients(by_rank, contents[name].__getitem__)
        raise_errors(findings)
        return findings
