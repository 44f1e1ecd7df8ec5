"""What a way of moving tensors has to offer."""

import abc
import enum
import time
from collections.abc import Mapping, Sequence

import torch

Transfers = Sequence[tuple[int, torch.Tensor]]  # pairs of a rank and a contiguous tensor

_NOTE_BYTES = 256
_LENGTH_BYTES = 8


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

    def exchange(self, sends: Transfers, receives: Transfers, lane: Lane = Lane.PAYLOAD) -> None:
        """Do all these transfers at once, and return when they are done. Both sides know each size."""
        sends = [transfer for transfer in sends if transfer[1].numel()]
        receives = [transfer for transfer in receives if transfer[1].numel()]
        start = time.monotonic()
        self._exchange(sends, receives, lane)
        if self.waits is not None:
            self.waits.append((start, time.monotonic() - start))
            self.bytes_sent += sum(tensor.nbytes for _, tensor in sends if lane is Lane.PAYLOAD)

    def swap_notes(self, notes: Mapping[int, bytes], lane: Lane) -> dict[int, bytes]:
        """Give each of these ranks its note, and get one from each. Short notes take a single exchange."""
        framed = {
            rank: bytearray(len(note).to_bytes(_LENGTH_BYTES) + note).ljust(_NOTE_BYTES) for rank, note in notes.items()
        }
        heads = {rank: bytearray(_NOTE_BYTES) for rank in notes}
        self.exchange(_tensors({rank: frame[:_NOTE_BYTES] for rank, frame in framed.items()}), _tensors(heads), lane)
        ends = {rank: _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES]) for rank, head in heads.items()}
        tails = {rank: bytearray(max(0, end - _NOTE_BYTES)) for rank, end in ends.items()}
        sends, receives = (_tensors({rank: frame[_NOTE_BYTES:] for rank, frame in framed.items()}), _tensors(tails))
        if sends or receives:
            self.exchange(sends, receives, lane)
        return {rank: bytes((heads[rank] + tails[rank])[_LENGTH_BYTES:end]) for rank, end in ends.items()}

    @abc.abstractmethod
    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None: ...

    @abc.abstractmethod
    def close(self, failure: str | None = None) -> None:
        """Leave the world. With a `failure`, the other ranks stop too, and are told why."""


def _tensors(buffers: Mapping[int, bytearray]) -> Transfers:
    return [(rank, torch.frombuffer(buffer, dtype=torch.uint8)) for rank, buffer in buffers.items() if buffer]
