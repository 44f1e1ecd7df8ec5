"""Making sure, before any payload moves, that the other ranks are about to do the matching thing."""

import collections
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence

from graphsdk.analysis.agreement import Agreement, agree
from graphsdk.analysis.communication import Event, Trace, event_from_json
from graphsdk.checker.deadlock import count_mismatches, mismatches, play
from graphsdk.checker.findings import finding, raise_errors
from graphsdk.checker.groups import check_groups, size_faults
from graphsdk.runtime.transport.base import NOTE_BYTES, Lane, Transport
from graphsdk.support.lru_cache import LRUCache


class Offer:
    """One rank's communication for one set of feed shapes."""

    def __init__(self, trace: Trace, rank: int, world_size: int, variable_names: Sequence[str]) -> None:
        """With other `variable_names`, the same communication is a new offer, and those variables are compared."""
        raise_errors(check_groups({rank: trace}, world_size))
        self.trace = trace
        self.text = trace.to_json().encode()
        self.digest = hashlib.sha256(self.text + json.dumps(variable_names).encode()).digest().ljust(NOTE_BYTES)
        streams = {trace.stream(event, rank, world_size) for event in trace.events}
        self.peers = sorted({peer for stream in streams for peer in stream.ranks} - {rank})
        self.heads = dict.fromkeys(self.peers, self.digest)


class Handshake:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        # The two ranks of a pair see the same digests in the same order, so both know when a trace is new.
        self._heard: dict[int, LRUCache[Trace]] = collections.defaultdict(lambda: LRUCache(256))
        self._agreements: LRUCache[Agreement] = LRUCache(256)
        self._last: tuple[bytes, Mapping[int, bytes], Agreement] = (b"", {}, Agreement())

    def __call__(self, offer: Offer, on_first_meeting: Callable[[Sequence[int]], None]) -> Agreement:
        """One small exchange, and a second one the first time that two plans meet.

        Then `on_first_meeting` is called with the peers for which that is so. They call theirs at the same time.
        """
        if not offer.trace.events:
            return Agreement()
        transport = self._transport
        transport.position = offer.trace.events[0].label
        digests = transport.swap_heads(offer.heads, Lane.PLAN)
        if self._last[:2] != (offer.digest, digests):
            self._last = (offer.digest, digests, self._compare(offer, digests, on_first_meeting))
        return self._last[2]

    def _compare(
        self, offer: Offer, digests: Mapping[int, bytes], on_first_meeting: Callable[[Sequence[int]], None]
    ) -> Agreement:
        transport = self._transport
        new = [peer for peer in offer.peers if (offer.digest, digests[peer]) not in self._heard[peer]]
        asked = [peer for peer in new if digests[peer] != offer.digest]
        texts = transport.swap_notes(dict.fromkeys(asked, offer.text), Lane.PLAN) if asked else {}
        traces = {transport.rank: offer.trace}
        for peer in offer.peers:
            if (key := (offer.digest, digests[peer])) not in self._heard[peer]:
                trace = Trace.from_json(texts[peer].decode()) if peer in texts else offer.trace
            traces[peer] = self._heard[peer].get(key, lambda: trace)  # noqa: B023  (called at once)
        agreement = self._agreements.get(
            (offer.digest, *digests.values()), lambda: self._agree(dict(sorted(traces.items())))
        )
        if new:
            on_first_meeting(new)
        return agreement

    def _agree(self, traces: dict[int, Trace]) -> Agreement:
        raise_errors(play(traces, self._transport.world_size))
        return agree(self._transport.rank, traces, self._transport.world_size)


def guard(transport: Transport, members: Sequence[int], event: Event, is_skipped: bool = False) -> None:
    """Compare one event at the moment it is reached: its shape, or whether it happens at all, was open till now."""
    ranks = members if event.peer is None else (transport.rank, members[event.peer])
    transport.position = event.label
    note = json.dumps([event._replace(branch=""), is_skipped]).encode()
    notes = transport.swap_notes({rank: note for rank in ranks if rank != transport.rank}, Lane.GUARD)
    answers = {rank: json.loads(notes.get(rank, note)) for rank in ranks}
    events = {rank: event_from_json(fields) for rank, (fields, _) in answers.items()}
    if len({skipped for _, skipped in answers.values()}) > 1:
        places = {rank: f"{'skips' if answers[rank][1] else 'runs'} {events[rank].label}" for rank in ranks}
        raise_errors([finding("divergent-condition", f"the ranks took different branches around {event.name}", places)])
    if not is_skipped:
        found = [
            finding(code, f"{other.name} {problem}, but its group has {len(members)} ranks", {rank: other.label})
            for rank, other in events.items()
            for code, problem in size_faults(other, len(members))
        ]
        raise_errors(found or mismatches(events) or count_mismatches(events, members))
