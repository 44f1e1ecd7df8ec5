"""Comparing this rank's replicated variables with those of its peers, when they first use them together."""

import collections
import json
import weakref
from collections.abc import Mapping, Sequence

import torch

from graphsdk.checker.findings import Finding, raise_errors
from graphsdk.checker.replicas import Contents, Replica, replicas_of, unequal_gradients, unequal_values
from graphsdk.ir import Effect
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.tensors import to_array
from graphsdk.runtime.transport.base import Lane, Transport


class ReplicaCheck:
    """It compares the values that the ranks hold, not the first ones: a checkpoint may have replaced those."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._compared: dict[int, set[str]] = collections.defaultdict(set)  # names, by peer
        self._replicas: weakref.WeakKeyDictionary[Graph, dict[str, Replica]] = weakref.WeakKeyDictionary()

    def replicas_in(self, graph: Graph) -> Mapping[str, Replica]:
        """The variables to compare, by the name of the node. They are the same for feeds of every shape."""
        if graph not in self._replicas:
            found = replicas_of(graph, self._transport.rank) if Effect.COMMUNICATION in graph.effect else {}
            self._replicas[graph] = {node.name: replica for node, replica in found.items()}
        return self._replicas[graph]

    def compare(self, peers: Sequence[int], held: Mapping[Replica, torch.Tensor]) -> list[Finding]:
        """Raise the errors and return the warnings. Each of `peers` makes this call at the same time."""
        due = {peer: [copy for copy in held if copy.name not in self._compared[peer]] for peer in peers}
        own = {copy: Contents.of(to_array(held[copy])) for copy in set().union(*due.values())}
        notes = {peer: json.dumps([(copy, own[copy]) for copy in due[peer]]).encode() for peer in peers}
        answers = self._transport.swap_notes(notes, Lane.PLAN)

        rank = self._transport.rank
        copies = {copy.name: {rank: copy} for copy in held if copy in own}
        contents = {copy.name: {rank: own_contents} for copy, own_contents in own.items()}
        for peer in peers:
            self._compared[peer].update(copy.name for copy in due[peer])
            for copy_fields, contents_fields in json.loads(answers[peer]):
                if (copy := Replica(*copy_fields)).name in copies:
                    copies[copy.name][peer] = copy
                    contents[copy.name][peer] = Contents(*contents_fields)

        found: list[Finding] = []
        for name, by_rank in copies.items():
            found += unequal_values(by_rank, contents[name])
            found += unequal_gradients(by_rank, contents[name].__getitem__)
        raise_errors(found)
        return found
