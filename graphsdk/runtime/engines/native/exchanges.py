"""The instruction Exchange, and its use for the hashes that ranks compare before each run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphsdk.ir.dtypes import UINT8
from graphsdk.runtime.engines.handshake import PlanDigest
from graphsdk.runtime.engines.native.arena import Arena
from graphsdk.runtime.engines.native.encoding import FORMATS, LIMITS, REDUCTIONS, Bytecode
from graphsdk.runtime.engines.native.processor import Processor
from graphsdk.runtime.engines.native.program import NativeProgram
from graphsdk.runtime.engines.native.views import Buffer, View
from graphsdk.runtime.transport.base import NOTE_BYTES, Lane, Transport


class PipeTransfer(NamedTuple):
    """What goes to one rank and comes from it. For this rank itself, `sent` is its own part of a reduction."""

    rank: int
    sent: View | None
    received: View | None


def shares_memory_with(transport: Transport, ranks: Sequence[int]) -> bool:
    """Whether each of these ranks is this one, or has pipes to it."""
    neighbours = transport.pipes.outgoing[Lane.PAYLOAD] if transport.pipes else {}
    return all(rank == transport.rank or rank in neighbours for rank in ranks)


def exchange_fields(
    transport: Transport,
    transfers: Sequence[PipeTransfer],
    *,
    lane: Lane = Lane.PAYLOAD,
    reduction: str = "none",
    result: View | None = None,
    awaits_delivery: bool = False,
) -> dict[str, Any]:
    """Return the fields of an Exchange. With a reduction, what is received is only combined into `result`."""
    pipes = transport.pipes
    assert pipes is not None and len(transfers) <= LIMITS["max_members"]
    members: list[dict[str, Any]] = []
    for rank, sent, received in transfers:
        is_peer = rank != transport.rank
        member: dict[str, Any] = {"sent": sent, "received": received, "outgoing": None, "incoming": None}
        member["sent_bytes"] = sent.nbytes if sent and is_peer else 0
        member["received_bytes"] = received.nbytes if received and is_peer else 0
        if is_peer:
            for field, pipe in (("outgoing", pipes.outgoing[lane][rank]), ("incoming", pipes.incoming[lane][rank])):
                member[field] = View.whole(Buffer(pipe.nbytes, pipes.array, pipe.offset), UINT8, (pipe.nbytes,))
        members.append(member)
    chunk_bytes = pipes.chunk_bytes_of(lane)
    longest = max(max(member["sent_bytes"], member["received_bytes"]) for member in members)
    return {
        "chunk_bytes": chunk_bytes,
        "rounds": math.ceil(longest / chunk_bytes),
        "awaits_delivery": awaits_delivery,
        "reduction": REDUCTIONS[reduction],
        "format": FORMATS[str(result.dtype)] if result else 0,
        "result": result,
        "result_bytes": result.nbytes if result else 0,
        "member_count": len(members),
        "members": members,
    }


class HashSwap:
    """Does what `Transport.swap_heads` does with a plan's hash. In Python, that is a third of a small run's time."""

    def __init__(self, digest: PlanDigest, transport: Transport, processor: Processor, arena: Arena) -> None:
        self._peers = digest.peers
        self._inbox = np.zeros((len(self._peers), NOTE_BYTES), np.uint8)
        own, inbox = View.of_array(np.frombuffer(digest.hash, np.uint8)), View.of_array(self._inbox)
        transfers = [PipeTransfer(peer, own, inbox.indexed([row])) for row, peer in enumerate(self._peers)]
        code = Bytecode()
        code.append("Exchange", 1, exchange_fields(transport, transfers, lane=Lane.PLAN))
        self._program = NativeProgram(code, [], processor, arena, transport=transport)
        self._last_received = b""
        self._hashes: dict[int, bytes] = {}

    def __call__(self) -> Mapping[int, bytes]:
        """Send this rank's hash to its peers, and return theirs."""
        self._program.run()
        received = self._inbox.tobytes()
        if received != self._last_received:
            self._hashes = {peer: row.tobytes() for peer, row in zip(self._peers, self._inbox, strict=True)}
            self._last_received = received
        return self._hashes
