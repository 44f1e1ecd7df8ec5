"""Checking, before any payload moves, that the other ranks are about to run matching collectives."""

import collections
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence

from graphsdk.analysis.agreement import Agreement, agree
from graphsdk.analysis.communication import CommunicationTrace, Event, event_from_json
from graphsdk.checker.deadlock import check_communication, count_mismatches, mismatches
from graphsdk.checker.findings import finding, raise_errors
from graphsdk.checker.groups import check_groups, size_faults
from graphsdk.runtime.transport.base import NOTE_BYTES, Lane, Transport
from graphsdk.support.lru_cache import LRUCache

_NO_COMMUNICATION = Agreement()


class PlanDigest:
    """The communication that one rank plans for one graph and one set of feed shapes, with a hash of it."""

    def __init__(self, trace: CommunicationTrace, rank: int, world_size: int, variable_names: Sequence[str]) -> None:
        """The names of the replicated variables are hashed too, so that new variables lead to a new comparison."""
        raise_errors(check_groups({rank: trace}, world_size))
        self.trace = trace
        self.trace_json = trace.to_json().encode()
        self.hash = hashlib.sha256(self.trace_json + json.dumps(variable_names).encode()).digest().ljust(NOTE_BYTES)
        communicators = {trace.communicator(event, rank, world_size) for event in trace.events}
        self.peers = sorted({peer for communicator in communicators for peer in communicator.ranks} - {rank})
        self.hash_for_each_peer = dict.fromkeys(self.peers, self.hash)
        self.first_label = trace.events[0].label if trace.events else ""


class Handshake:
    """Compares this rank's planned communication with that of its peers at the start of each run."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        # For each peer, its traces by the pair of hashes. Both ranks of a pair see the same hashes in the same
        # order, so their caches hold the same pairs, and both know when traces must be exchanged.
        self._peer_traces: dict[int, LRUCache[CommunicationTrace]] = collections.defaultdict(lambda: LRUCache(256))
        self._agreements: LRUCache[Agreement] = LRUCache(256)
        self._last_hashes: tuple[bytes, Mapping[int, bytes]] = (b"", {})  # this rank's and its peers'
        self._last_agreement = _NO_COMMUNICATION

    def __call__(
        self,
        digest: PlanDigest,
        on_new_peers: Callable[[Sequence[int]], None],
        swap: Callable[[], Mapping[int, bytes]] | None = None,
    ) -> Agreement:
        """Exchange hashes with the peers, and raise a CheckError if the plans do not match.

        The first time that two plans meet, the ranks also exchange their whole traces. Then `on_new_peers` is called
        with the peers for which this is the first time. Those peers make the same call at the same point.
        `swap` is a faster way to exchange the hashes.
        """
        if not digest.trace.events:
            return _NO_COMMUNICATION
        transport = self._transport
        transport.position = digest.first_label
        peer_hashes = swap() if swap else transport.swap_heads(digest.hash_for_each_peer, Lane.PLAN)
        if self._last_hashes != (digest.hash, peer_hashes):
            self._last_agreement = self._compare(digest, peer_hashes, on_new_peers)
            self._last_hashes = (digest.hash, peer_hashes)
        return self._last_agreement

    def _compare(
        self, digest: PlanDigest, peer_hashes: Mapping[int, bytes], on_new_peers: Callable[[Sequence[int]], None]
    ) -> Agreement:
        transport = self._transport
        new_peers = [peer for peer in digest.peers if (digest.hash, peer_hashes[peer]) not in self._peer_traces[peer]]
        # A peer with the same hash has the same trace, so it need not be asked.
        asked = [peer for peer in new_peers if peer_hashes[peer] != digest.hash]
        received = transport.swap_notes(dict.fromkeys(asked, digest.trace_json), Lane.PLAN) if asked else {}

        def new_trace(peer: int) -> CommunicationTrace:
            return CommunicationTrace.from_json(received[peer].decode()) if peer in received else digest.trace

        traces = {transport.rank: digest.trace}
        for peer in digest.peers:
            key = (digest.hash, peer_hashes[peer])
            traces[peer] = self._peer_traces[peer].get(key, functools.partial(new_trace, peer))
        all_hashes = (digest.hash, *peer_hashes.values())
        agreement = self._agreements.get(all_hashes, lambda: self._agree(dict(sorted(traces.items()))))
        if new_peers:
            on_new_peers(new_peers)
        return agreement

    def _agree(self, traces: dict[int, CommunicationTrace]) -> Agreement:
        raise_errors(check_communication(traces, self._transport.world_size))
        return agree(self._transport.rank, traces, self._transport.world_size)


def guard(transport: Transport, members: Sequence[int], event: Event, is_skipped: bool = False) -> None:
    """Compare one collective with the other ranks at the moment it is reached, and raise if they differ.

    This is for a collective that the handshake could not check, because its shape depends on data or it stands in a
    branch. `is_skipped` says that this rank did not take that branch.
    """
    ranks = members if event.peer is None else (transport.rank, members[event.peer])
    transport.position = event.label
    own_note = json.dumps([event._replace(branch=""), is_skipped]).encode()
    notes = transport.swap_notes({rank: own_note for rank in ranks if rank != transport.rank}, Lane.GUARD)
    events: dict[int, Event] = {}
    skipped: dict[int, bool] = {}
    for rank in ranks:
        event_fields, skipped[rank] = json.loads(notes.get(rank, own_note))
        events[rank] = event_from_json(event_fields)
    if len(set(skipped.values())) > 1:
        places = {rank: f"{'skips' if skipped[rank] else 'runs'} {events[rank].label}" for rank in ranks}
        raise_errors([finding("divergent-condition", f"the ranks took different branches around {event.name}", places)])
    if not is_skipped:
        size_findings = [
            finding(code, f"{other.name} {problem}, but its group has {len(members)} ranks", {rank: other.label})
            for rank, other in events.items()
            for code, problem in size_faults(other, len(members))
        ]
        raise_errors(size_findings or mismatches(events) or count_mismatches(events, members))
