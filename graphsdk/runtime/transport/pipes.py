"""The pipes through which the ranks of one machine pass bytes in shared memory.

Each ordered pair of ranks has a pipe for each lane: a ring of two slots, with one semaphore that counts the filled
slots and one that counts the free slots. A message that is larger than a slot goes through in chunks. The native
engine uses the same pipes from C, so `Pipe` in its exchange.c has the same layout.

`try_wait` returns 0 on success, so `if try_wait(...)` means "if the semaphore was not available".
"""

import ctypes
import itertools
import mmap
import os
import time
from collections.abc import Mapping, Sequence

import numpy as np

from graphsdk.runtime.transport import segment
from graphsdk.runtime.transport.base import NOTE_BYTES, Lane
from graphsdk.runtime.transport.segment import post, try_wait
from graphsdk.runtime.transport.watchdog import Wait, Watchdog, receive_stream, send_stream
from graphsdk.topology.place import core_count

_SLOTS = 2  # so that one can be filled while the other is read
# Before its slots, a pipe has these four fields. Each has a cache line to itself.
_FILLED, _FREE, _WRITTEN, _READ, _FIRST_SLOT = range(0, 5 * 64, 64)
_BUDGET_BYTES = 32 << 20  # for the payload slots of all pipes together
_MIN_CHUNK_BYTES = 4 << 10
_MAX_CHUNK_BYTES = 1 << 20
_SPINS = 4000  # about two milliseconds, which covers the usual skew between ranks
_YIELDS = 20
_SLEEP_SECONDS = 0.05
_FIRST_STREAM = 2 * len(Lane)  # The watchdog's lower stream numbers belong to gloo's transfers.


class Pipe:
    """One direction of one lane between two ranks, as seen from one end.

    Attributes:
        offset: Where it starts in the shared memory.
        count: Its one item is the number of chunks that this end has written or read.
    """

    def __init__(self, memory: mmap.mmap, offset: int, *, chunk_bytes: int, peer: int, lane: Lane, sends: bool) -> None:
        base = segment.address_of(memory) + offset
        own = memoryview(memory)[offset : offset + _pipe_bytes(chunk_bytes)]
        self.offset = offset
        self.nbytes = len(own)
        self.filled = ctypes.c_void_p(base + _FILLED)
        self.free = ctypes.c_void_p(base + _FREE)
        self.count = own[_WRITTEN if sends else _READ :].cast("q")[:1]
        self.slots = [own[_FIRST_SLOT + slot * chunk_bytes :][:chunk_bytes] for slot in range(_SLOTS)]
        self.chunk_bytes = chunk_bytes
        self.peer = peer
        self.stream = _FIRST_STREAM + (send_stream(lane) if sends else receive_stream(lane))

    def publish(self) -> None:
        """Hand the slot that this end has filled to the reader."""
        self.count[0] += 1
        post(self.filled)

    def release(self) -> None:
        """Give the slot that this end has read back to the writer."""
        self.count[0] += 1
        post(self.free)


def _pipe_bytes(chunk_bytes: int) -> int:
    return _FIRST_SLOT + _SLOTS * chunk_bytes


def _payload_chunk_bytes(pipe_count: int) -> int:
    """Return the largest size of a slot, in whole pages, with which this many pipes stay within the budget."""
    share = _BUDGET_BYTES // (_SLOTS * pipe_count)
    rounded = share - share % _MIN_CHUNK_BYTES
    return max(_MIN_CHUNK_BYTES, min(_MAX_CHUNK_BYTES, rounded))


class Pipes:
    """One rank's ends of the pipes to the other ranks of its machine.

    Attributes:
        array: The bytes of the shared memory.
        chunk_bytes: The size of a slot of the payload lane.
        may_spin: False with more ranks than cores, where spinning would take the core from the awaited peer.
        outgoing: The pipes to the peers, by lane and then by rank.
        incoming: Those from the peers.
    """

    def __init__(self, ranks: Sequence[int], watchdog: Watchdog, setup_seconds: float) -> None:
        """Connect these ranks, which are at least two. The first creates the memory and passes it to the others."""
        self._watchdog = watchdog
        self.may_spin = len(ranks) <= core_count()
        self.outgoing: list[dict[int, Pipe]] = [{} for _ in Lane]
        self.incoming: list[dict[int, Pipe]] = [{} for _ in Lane]
        pairs = list(itertools.permutations(ranks, 2))
        self.chunk_bytes = _payload_chunk_bytes(len(pairs))
        size = len(pairs) * sum(_pipe_bytes(self.chunk_bytes_of(lane)) for lane in Lane)
        control = watchdog.control
        is_owner = control.rank == ranks[0]
        descriptor = segment.create(size) if is_owner else segment.receive_descriptor(control, ranks[0], setup_seconds)
        try:
            memory = mmap.mmap(descriptor, size)
            self.array = np.frombuffer(memory, np.uint8)
            self._lay_out(memory, pairs, is_owner)
            if is_owner:
                segment.send_descriptor(descriptor, control, ranks[1:], setup_seconds)
        finally:
            os.close(descriptor)
        pipes = self._all = [pipe for by_peer in (*self.outgoing, *self.incoming) for pipe in by_peer.values()]
        watchdog.shared_memory_counts = lambda: [(pipe.peer, pipe.stream, pipe.count[0]) for pipe in pipes]

    def chunk_bytes_of(self, lane: Lane) -> int:
        return self.chunk_bytes if lane is Lane.PAYLOAD else NOTE_BYTES

    def _lay_out(self, memory: mmap.mmap, pairs: Sequence[tuple[int, int]], is_owner: bool) -> None:
        rank = self._watchdog.control.rank
        offset = 0
        for (source, target), lane in itertools.product(pairs, Lane):
            chunk_bytes = self.chunk_bytes_of(lane)
            sends = source == rank
            peer = target if sends else source
            if is_owner or rank in (source, target):
                pipe = Pipe(memory, offset, chunk_bytes=chunk_bytes, peer=peer, lane=lane, sends=sends)
                if is_owner:
                    segment.initialize(pipe.filled, 0)
                    segment.initialize(pipe.free, _SLOTS)
                if rank in (source, target):
                    (self.outgoing if sends else self.incoming)[lane][peer] = pipe
            offset += _pipe_bytes(chunk_bytes)

    def free_slot(self, pipe: Pipe) -> int:
        """Wait until the next slot can be filled, and return its index."""
        count = pipe.count[0]
        if try_wait(pipe.free):
            self._wait(pipe.free, pipe, count + 1 - _SLOTS)
        return count % _SLOTS

    def filled_slot(self, pipe: Pipe) -> int:
        """Wait for the next chunk, and return the index of its slot."""
        count = pipe.count[0]
        if try_wait(pipe.filled):
            self._wait(pipe.filled, pipe, count + 1)
        return count % _SLOTS

    def exchange_bytes(self, sends: Mapping[int, bytes], receives: Mapping[int, bytearray], lane: Lane) -> None:
        """Send each of some ranks its bytes, and fill a buffer from each of some ranks."""
        chunk_bytes = self.chunk_bytes_of(lane)
        longest = max(map(len, (*sends.values(), *receives.values())), default=0)
        # Send and receive one chunk at a time. If both sides sent everything first, both would block on full pipes.
        for start in range(0, longest, chunk_bytes):
            for peer, message in sends.items():
                if chunk := message[start : start + chunk_bytes]:
                    pipe = self.outgoing[lane][peer]
                    pipe.slots[self.free_slot(pipe)][: len(chunk)] = chunk
                    pipe.publish()
            for peer, buffer in receives.items():
                if (size := min(chunk_bytes, len(buffer) - start)) > 0:
                    pipe = self.incoming[lane][peer]
                    buffer[start : start + size] = pipe.slots[self.filled_slot(pipe)][:size]
                    pipe.release()

    def await_delivery(self, pipe: Pipe) -> None:
        """Take all free slots and give them back, which is possible only when the peer has emptied the pipe."""
        for slot in range(_SLOTS):
            if try_wait(pipe.free):
                self._wait(pipe.free, pipe, pipe.count[0] + 1 + slot - _SLOTS)
        for _ in range(_SLOTS):
            post(pipe.free)

    def await_semaphore(self, offset: int, needed: int) -> None:
        """Sleep until the semaphore at this place in the memory is available, and leave it for the native engine."""
        pipe = next(pipe for pipe in self._all if offset - pipe.offset in (_FILLED, _FREE))
        semaphore = pipe.filled if offset - pipe.offset == _FILLED else pipe.free
        self._sleep(semaphore, pipe, needed)
        post(semaphore)

    def _wait(self, semaphore: ctypes.c_void_p, pipe: Pipe, needed: int) -> None:
        """Take a semaphore that was not available at once: first spin, then yield, then sleep."""
        for _ in range(_SPINS if self.may_spin else 0):
            if not try_wait(semaphore):
                return
        for _ in range(_YIELDS):
            os.sched_yield()
            if not try_wait(semaphore):
                return
        self._sleep(semaphore, pipe, needed)

    def _sleep(self, semaphore: ctypes.c_void_p, pipe: Pipe, needed: int) -> None:
        """Take a semaphore, which the peer posts when it has finished `needed` chunks. The watchdog must know that."""
        watchdog = self._watchdog
        control = watchdog.control
        watchdog.wait = Wait(pipe.peer, pipe.stream, needed, time.monotonic())
        try:
            while not segment.timed_wait(semaphore, _SLEEP_SECONDS):
                if control.failure or pipe.peer in control.disconnected:
                    if try_wait(semaphore) == 0:  # The peer may have posted it just before it ended.
                        return
                    raise watchdog.connection_error(pipe.peer)
        finally:
            watchdog.wait = None
