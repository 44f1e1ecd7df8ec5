"""The interface of a transport, and the operations that all transports build from `exchange`."""

from __future__ import annotations

import abc
import enum
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphsdk.runtime.transport.pool import Pool

if TYPE_CHECKING:
    from torch import Tensor

    from graphsdk.runtime.transport.pipes import Pipes

Transfers = Sequence[tuple[int, "Tensor"]]  # pairs of a rank and a contiguous tensor

# A note is a message of bytes that ranks use to check each other. Its head is its first NOTE_BYTES bytes.
NOTE_BYTES = 256
_LENGTH_BYTES = 8  # A note starts with its length.
# Up to this many bytes, it is faster to send the whole tensor to every member than to take two rounds of less traffic.
_ONE_ROUND_BYTES = 256 << 10

_TORCH_FUNCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def all_reduces_in_one_round(nbytes: int, group_size: int) -> bool:
    """Whether every member gets the whole tensor. Otherwise each reduces one block, and then sends its result."""
    return group_size <= 2 or nbytes * (group_size - 1) <= _ONE_ROUND_BYTES


def combine(parts: Sequence[Tensor], reduction: str, out: Tensor) -> Tensor:
    """Reduce the parts, in order, into `out`, which may be one of the first two parts. Half types add up in fp32."""
    import torch

    function = getattr(torch, _TORCH_FUNCTIONS[reduction])
    if len(parts) == 1:
        return out.copy_(parts[0])
    if len(parts) > 2 and out.dtype in (torch.float16, torch.bfloat16):
        total = parts[0].float()
        for part in parts[1:]:
            function(total, part, out=total)
        return out.copy_(total)
    function(parts[0], parts[1], out=out)
    for part in parts[2:]:
        function(out, part, out=out)
    return out


class Lane(enum.IntEnum):
    """An independent sequence of messages between two ranks, so that a note is never mistaken for a tensor."""

    PAYLOAD = 0  # the tensors of collectives
    PLAN = 1  # the notes that ranks compare before a run
    GUARD = 2  # the notes that ranks compare before a single collective


class Transport(abc.ABC):
    """One rank's connection to all the other ranks. A subclass implements `_exchange` and `close`."""

    pipes: Pipes | None = None  # to the ranks of this machine, if they share memory

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.position = ""  # the node that this rank is running, for the report of a stall
        # While a run is profiled, `waits` collects the start and duration of each exchange, and bytes are counted.
        self.waits: list[tuple[float, float]] | None = None
        self.bytes_sent = 0
        self.pool = Pool()
        # False during a run that involves other ranks. If that run fails it stays False, and the rank is unusable.
        self.is_in_sync = True

    def exchange(self, sends: Transfers, receives: Transfers, lane: Lane = Lane.PAYLOAD) -> None:
        """Do all these transfers at once, and return when they are done. Both sides must know each tensor's size."""
        sends = [transfer for transfer in sends if transfer[1].numel()]
        receives = [transfer for transfer in receives if transfer[1].numel()]
        start = time.monotonic()
        self._exchange(sends, receives, lane)
        if self.waits is not None:
            self.waits.append((start, time.monotonic() - start))
            self.bytes_sent += sum(tensor.nbytes for _, tensor in sends if lane is Lane.PAYLOAD)

    def reduce_blocks(self, members: Sequence[int], blocks: Sequence[Tensor], reduction: str, out: Tensor) -> Tensor:
        """Send each member its block, and reduce into `out` the blocks that are meant for this rank."""
        own = members.index(self.rank)
        first_other = 1 if own == 0 else 0
        parts = []
        sends = []
        receives = []
        for index, member in enumerate(members):
            if index == own:
                parts.append(blocks[index])
                continue
            # One block is received straight into the result, which saves a buffer.
            part = out if index == first_other else self.pool.empty_like(out)
            parts.append(part)
            sends.append((member, blocks[index]))
            receives.append((member, part))
        self.exchange(sends, receives)
        return combine(parts, reduction, out)

    def swap_heads(self, heads: Mapping[int, bytes], lane: Lane) -> Mapping[int, bytes]:
        """Send each of these ranks its message of exactly NOTE_BYTES bytes, and return the message that each sent."""
        answers = {rank: bytearray(NOTE_BYTES) for rank in heads}
        self._swap_bytes(heads, answers, lane)
        return {rank: bytes(answer) for rank, answer in answers.items()}

    def swap_notes(self, notes: Mapping[int, bytes], lane: Lane) -> dict[int, bytes]:
        """Send each of these ranks its note, and return the note that each sent.

        Notes may have any length. Those that fit into a head take one exchange, and longer ones take a second.
        """
        framed = {rank: (len(note).to_bytes(_LENGTH_BYTES) + note).ljust(NOTE_BYTES) for rank, note in notes.items()}
        heads = self.swap_heads({rank: frame[:NOTE_BYTES] for rank, frame in framed.items()}, lane)
        ends = {rank: _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES]) for rank, head in heads.items()}
        tails = {rank: bytearray(max(0, end - NOTE_BYTES)) for rank, end in ends.items()}
        own_tails = {rank: frame[NOTE_BYTES:] for rank, frame in framed.items()}
        if any(own_tails.values()) or any(tails.values()):
            self._swap_bytes(own_tails, tails, lane)
        return {rank: (heads[rank] + tails[rank])[_LENGTH_BYTES:end] for rank, end in ends.items()}

    def _swap_bytes(self, sends: Mapping[int, bytes], receives: Mapping[int, bytearray], lane: Lane) -> None:
        if not sends and not receives:  # A rank that is alone need not import torch for this.
            return
        start = time.monotonic()
        self._exchange_bytes(sends, receives, lane)
        if self.waits is not None:
            self.waits.append((start, time.monotonic() - start))

    def _exchange_bytes(self, sends: Mapping[int, bytes], receives: Mapping[int, bytearray], lane: Lane) -> None:
        """Send each of some ranks its bytes, and fill a buffer from each of some ranks. Empty ones are skipped."""
        own_copies = {rank: bytearray(message) for rank, message in sends.items()}  # torch takes no read-only memory.
        self._exchange(_as_transfers(own_copies), _as_transfers(receives), lane)

    def await_delivery(self, peer: int) -> None:  # noqa: B027
        """Wait until the peer has received all that was sent to it, because a send on an NPU blocks in that way."""

    @abc.abstractmethod
    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None:
        """Do the transfers of `exchange`, none of which is empty."""

    @abc.abstractmethod
    def close(self, failure: str | None = None) -> None:
        """Disconnect from the other ranks. If `failure` is given, they stop too, with that text as their error."""


def _as_transfers(buffers: Mapping[int, bytearray]) -> Transfers:
    import torch

    return [(rank, torch.frombuffer(buffer, dtype=torch.uint8)) for rank, buffer in buffers.items() if buffer]
