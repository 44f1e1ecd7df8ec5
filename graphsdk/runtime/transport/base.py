"""What a way of moving tensors has to offer."""

import abc
import enum
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from graphsdk.runtime.transport.pool import Pool

Transfers = Sequence[tuple[int, torch.Tensor]]  # pairs of a rank and a contiguous tensor

NOTE_BYTES = 256
_LENGTH_BYTES = 8


_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def combine(parts: Sequence[torch.Tensor], reduction: str, out: torch.Tensor) -> torch.Tensor:
    """Reduce into `out`, which may be one of the first two parts."""
    function = _COMBINE[reduction]
    if len(parts) <= 2:
        return function(*parts, out=out) if len(parts) == 2 else out.copy_(parts[0])
    if out.dtype in (torch.float16, torch.bfloat16):
        total = parts[0].float()
        for part in parts[1:]:
            function(total, part, out=total)
        return out.copy_(total)
    function(parts[0], parts[1], out=out)
    for part in parts[2:]:
        function(out, part, out=out)
    return out


class Lane(enum.IntEnum):
    """Each lane keeps its own order, so that a note can never be taken for a payload."""

    PAYLOAD = 0
    PLAN = 1
    GUARD = 2


class Transport(abc.ABC):
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.position = ""  # The node that this rank is at, for reports of a stall.
        self.waits: list[tuple[float, float]] | None = None  # Collected while a run is profiled, as is the next.
        self.bytes_sent = 0
        self.pool = Pool()

    def exchange(self, sends: Transfers, receives: Transfers, lane: Lane = Lane.PAYLOAD) -> None:
        """Do all these transfers at once, and return when they are done. Both sides know each size."""
        sends = [transfer for transfer in sends if transfer[1].numel()]
        receives = [transfer for transfer in receives if transfer[1].numel()]
        start = time.monotonic()
        self._exchange(sends, receives, lane)
        if self.waits is not None:
            self.waits.append((start, time.monotonic() - start))
            self.bytes_sent += sum(tensor.nbytes for _, tensor in sends if lane is Lane.PAYLOAD)

    def reduce_blocks(
        self, members: Sequence[int], blocks: Sequence[torch.Tensor], reduction: str, out: torch.Tensor
    ) -> torch.Tensor:
        """Send each member its block, and reduce into `out` the blocks that are meant for this rank."""
        own = members.index(self.rank)
        first_other = int(own == 0)  # Its block can land right in the result.
        parts = [
            blocks[at] if at == own else out if at == first_other else self.pool.empty_like(out)
            for at in range(len(members))
        ]
        self.exchange(*([p for p in zip(members, xs, strict=True) if p[0] != self.rank] for xs in (blocks, parts)))  # type: ignore[arg-type]
        return combine(parts, reduction, out)

    def repeated_sum(self, members: Sequence[int], out: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        """A small all-reduce into `out`, made ready for being called again and again."""
        return lambda x: self.reduce_blocks(members, [x.contiguous()] * len(members), "sum", out)

    def swap_heads(self, heads: Mapping[int, bytes], lane: Lane) -> Mapping[int, bytes]:
        """Give each of these ranks NOTE_BYTES bytes, and get as many from each."""
        answers = {rank: bytearray(NOTE_BYTES) for rank in heads}
        self.exchange(_tensors({rank: bytearray(head) for rank, head in heads.items()}), _tensors(answers), lane)
        return {rank: bytes(answer) for rank, answer in answers.items()}

    def swap_notes(self, notes: Mapping[int, bytes], lane: Lane) -> dict[int, bytes]:
        """The same for notes of any length. Short ones still take a single exchange."""
        framed = {rank: (len(note).to_bytes(_LENGTH_BYTES) + note).ljust(NOTE_BYTES) for rank, note in notes.items()}
        heads = self.swap_heads({rank: frame[:NOTE_BYTES] for rank, frame in framed.items()}, lane)
        ends = {rank: _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES]) for rank, head in heads.items()}
        tails = {rank: bytearray(max(0, end - NOTE_BYTES)) for rank, end in ends.items()}
        sends, receives = (
            _tensors({rank: bytearray(frame[NOTE_BYTES:]) for rank, frame in framed.items()}),
            _tensors(tails),
        )
        if sends or receives:
            self.exchange(sends, receives, lane)
        return {rank: (heads[rank] + tails[rank])[_LENGTH_BYTES:end] for rank, end in ends.items()}

    def await_delivery(self, peer: int) -> None:  # noqa: B027
        """Return when the peer has taken all that was sent to it, as a send on a card does."""

    @abc.abstractmethod
    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None: ...

    @abc.abstractmethod
    def close(self, failure: str | None = None) -> None:
        """Leave the world. With a `failure`, the other ranks stop too, and are told why."""


def _tensors(buffers: Mapping[int, bytearray]) -> Transfers:
    return [(rank, torch.frombuffer(buffer, dtype=torch.uint8)) for rank, buffer in buffers.items() if buffer]
