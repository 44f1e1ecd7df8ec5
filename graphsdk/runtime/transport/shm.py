"""The transport that uses shared memory between the ranks of one machine, and gloo between servers.

Each ordered pair of ranks has a pipe for each lane: a ring of two slots, with one semaphore that counts the filled
slots and one that counts the free slots. A tensor that is larger than a slot goes through in chunks.

`try_wait` returns 0 on success, so `if try_wait(...)` means "if the semaphore was not available". The few lines that
write or read a slot are repeated in several methods, because a call would be a large part of their cost.
"""

import contextvars
import ctypes
import functools
import itertools
import mmap
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from graphsdk.runtime.transport import segment
from graphsdk.runtime.transport.base import NOTE_BYTES, Lane, Transfers, combine
from graphsdk.runtime.transport.gloo import GlooTransport
from graphsdk.runtime.transport.segment import SEMAPHORE_BYTES, post, try_wait
from graphsdk.runtime.transport.watchdog import Wait, receive_stream, send_stream
from graphsdk.topology.place import Place, Timeouts, core_count

Tensor = torch.Tensor

_SLOTS = 2  # so that one can be filled while the other is read
_BUDGET_BYTES = 32 << 20  # for the payload slots of all pipes together
_MIN_CHUNK_BYTES = 4 << 10
_MAX_CHUNK_BYTES = 1 << 20
_MAX_CACHED_VIEWS = 64
_SPINS = 4000  # about two milliseconds, which covers the usual skew between ranks
_YIELDS = 20
_SLEEP_SECONDS = 0.05
_FIRST_STREAM = 2 * len(Lane)  # The watchdog's lower stream numbers belong to gloo's transfers.


class _Pipe:
    """One direction of one lane between two ranks, as seen from one end."""

    def __init__(self, memory: mmap.mmap, *, offset: int, chunk_bytes: int, peer: int, stream: int) -> None:
        base = segment.address_of(memory) + offset
        self.filled = ctypes.c_void_p(base)
        self.free = ctypes.c_void_p(base + SEMAPHORE_BYTES)
        self.chunk_bytes = chunk_bytes
        self.peer = peer
        self.stream = stream
        self.count = 0  # how many chunks this end has written or read
        starts = [offset + 2 * SEMAPHORE_BYTES + slot * chunk_bytes for slot in range(_SLOTS)]
        self.slots = [memoryview(memory)[start : start + chunk_bytes] for start in starts]
        self._views: dict[tuple[torch.dtype, torch.Size], list[Tensor]] = {}

    def current_slot(self, like: Tensor) -> Tensor:
        """Return a view of the slot that is next in turn, with the dtype and shape of `like`."""
        key = (like.dtype, like.shape)
        views = self._views.get(key)
        if views is None:
            if len(self._views) > _MAX_CACHED_VIEWS:
                self._views.clear()
            views = self._views[key] = [
                torch.frombuffer(slot, dtype=like.dtype, count=like.numel()).view(like.shape) for slot in self.slots
            ]
        return views[self.count % _SLOTS]


_Route = list[tuple[int, _Pipe, _Pipe]]  # for each other member of a group: its index, and the pipes to and from it


def _pipe_bytes(chunk_bytes: int) -> int:
    return 2 * SEMAPHORE_BYTES + _SLOTS * chunk_bytes


def _payload_chunk_bytes(pipe_count: int) -> int:
    """Return the largest size of a slot, in whole pages, with which this many pipes stay within the budget."""
    share = _BUDGET_BYTES // (_SLOTS * pipe_count)
    rounded = share - share % _MIN_CHUNK_BYTES
    return max(_MIN_CHUNK_BYTES, min(_MAX_CHUNK_BYTES, rounded))


class ShmTransport(GlooTransport):
    """Sends tensors through pipes to the ranks of this machine, and through gloo to all others."""

    def __init__(self, place: Place, timeouts: Timeouts) -> None:
        super().__init__(place, timeouts, "shm")
        ranks = place.neighbours
        # With more ranks than cores, spinning would take the core from the peer that this rank waits for.
        self._spins = range(_SPINS if len(ranks) <= core_count() else 0)
        self._outgoing: list[dict[int, _Pipe]] = [{} for _ in Lane]  # by lane, then by peer
        self._incoming: list[dict[int, _Pipe]] = [{} for _ in Lane]
        self._routes: dict[Sequence[int], _Route] = {}
        try:
            if len(ranks) > 1:
                self._connect(ranks)
        except BaseException as error:
            self.close(str(error))
            raise
        pipes = [pipe for by_peer in (*self._outgoing, *self._incoming) for pipe in by_peer.values()]
        self._watchdog.shared_memory_counts = lambda: [(pipe.peer, pipe.stream, pipe.count) for pipe in pipes]

    def _connect(self, ranks: Sequence[int]) -> None:
        """Set up the pipes between these ranks. The first of them creates the memory and passes it to the others."""
        pairs = list(itertools.permutations(ranks, 2))
        self._chunk_bytes = _payload_chunk_bytes(len(pairs))
        chunk_bytes = {lane: self._chunk_bytes if lane is Lane.PAYLOAD else NOTE_BYTES for lane in Lane}
        size = len(pairs) * sum(map(_pipe_bytes, chunk_bytes.values()))
        control = self._watchdog.control
        is_owner = self.rank == ranks[0]
        if is_owner:
            descriptor = segment.create(size)
        else:
            descriptor = segment.receive_descriptor(control, ranks[0], self._setup_seconds)
        try:
            memory = mmap.mmap(descriptor, size)
            offset = 0
            for (source, target), lane in itertools.product(pairs, Lane):
                is_source = source == self.rank
                is_target = target == self.rank
                if is_owner or is_source or is_target:
                    peer = target if is_source else source
                    stream = _FIRST_STREAM + (send_stream(lane) if is_source else receive_stream(lane))
                    pipe = _Pipe(memory, offset=offset, chunk_bytes=chunk_bytes[lane], peer=peer, stream=stream)
                    if is_owner:
                        segment.initialize(pipe.filled, 0)
                        segment.initialize(pipe.free, _SLOTS)
                    if is_source:
                        self._outgoing[lane][peer] = pipe
                    if is_target:
                        self._incoming[lane][peer] = pipe
                offset += _pipe_bytes(chunk_bytes[lane])
            if is_owner:
                segment.send_descriptor(descriptor, control, ranks[1:], self._setup_seconds)
        finally:
            os.close(descriptor)

    def _wait(self, semaphore: ctypes.c_void_p, pipe: _Pipe, needed: int) -> None:
        """Take a semaphore that was not available at once: first spin, then yield, then sleep.

        It becomes available when the peer has finished `needed` chunks, which the watchdog has to know.
        """
        for _ in self._spins:
            if not try_wait(semaphore):
                return
        for _ in range(_YIELDS):
            os.sched_yield()
            if not try_wait(semaphore):
                return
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

    def _put(self, pipe: _Pipe, tensor: Tensor) -> None:
        """Copy one chunk into a pipe, waiting for a free slot."""
        if try_wait(pipe.free):
            self._wait(pipe.free, pipe, pipe.count + 1 - _SLOTS)
        pipe.current_slot(tensor).copy_(tensor)
        pipe.count += 1
        post(pipe.filled)

    def _peek(self, pipe: _Pipe, like: Tensor) -> Tensor:
        """Wait for the next chunk, and return a view of its slot. The caller frees the slot when it is done."""
        if try_wait(pipe.filled):
            self._wait(pipe.filled, pipe, pipe.count + 1)
        return pipe.current_slot(like)

    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None:
        outgoing = self._outgoing[lane]
        incoming = self._incoming[lane]
        remote_sends = [transfer for transfer in sends if transfer[0] not in outgoing]
        remote_receives = [transfer for transfer in receives if transfer[0] not in incoming]
        pending = self._start(remote_sends, remote_receives, lane) if remote_sends or remote_receives else []
        to_send = _chunks_by_pipe(sends, outgoing)
        to_receive = _chunks_by_pipe(receives, incoming)
        # Send and receive one chunk at a time. If both sides sent everything first, both would block on full pipes.
        rounds = max(map(len, (*to_send.values(), *to_receive.values())), default=0)
        for index in range(rounds):
            for pipe, chunks in to_send.items():
                if index < len(chunks):
                    self._put(pipe, chunks[index])
            for pipe, chunks in to_receive.items():
                if index < len(chunks):
                    chunks[index].copy_(self._peek(pipe, chunks[index]))
                    pipe.count += 1
                    post(pipe.free)
        self._finish(pending)

    def reduce_blocks(self, members: Sequence[int], blocks: Sequence[Tensor], reduction: str, out: Tensor) -> Tensor:
        """Reduce straight out of the peers' slots, one chunk at a time, while the chunk is still in the cache."""
        route = self._routes.get(members) or self._route(members)
        size = out.nbytes
        has_equal_blocks = size > 0 and blocks[0].nbytes == blocks[-1].nbytes == size
        if has_equal_blocks and len(blocks) > 2:
            has_equal_blocks = all(block.nbytes == size for block in blocks)
        is_profiled = self.waits is not None
        if not route or not has_equal_blocks or is_profiled:
            return super().reduce_blocks(members, blocks, reduction, out)
        if size <= self._chunk_bytes:
            return self._reduce_chunk(route, list(blocks), reduction, out)

        # An all-reduce passes one tensor as every block, and it is split only once.
        tensors = (out, *blocks)
        distinct = {id(tensor): tensor for tensor in tensors}
        chunk_elements = self._chunk_bytes // out.element_size()
        chunks_of = {key: tensor.view(-1).split(chunk_elements) for key, tensor in distinct.items()}
        for out_chunk, *block_chunks in zip(*(chunks_of[id(tensor)] for tensor in tensors), strict=True):
            self._reduce_chunk(route, block_chunks, reduction, out_chunk)
        return out

    def repeated_sum(self, members: Sequence[int], out: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that all-reduces a small tensor into `out`, using numpy and views that are made once.

        Between two layers of a decoder the caches are cold, and each call into torch costs several microseconds.
        """
        route = self._route(members)
        general_sum = super().repeated_sum(members, out)
        size = out.nbytes
        if not route or not 0 < size <= self._chunk_bytes or out.dtype in (torch.float16, torch.bfloat16):
            return general_sum
        total = out.numpy().reshape(-1)
        own = members.index(self.rank)
        sends = [(pipe, [slot[:size] for slot in pipe.slots]) for _, pipe, _ in route]
        receives = [(pipe, [np.frombuffer(slot[:size], total.dtype) for slot in pipe.slots]) for _, _, pipe in route]
        # An overflow must not warn. Entering errstate in each call is too slow, so its context is captured once.
        with np.errstate(all="ignore"):
            add: Callable[..., Any] = functools.partial(cast(Any, contextvars.copy_context().run), np.add)
        # The input is usually the same tensor in each call, so its views as numbers and as bytes are kept.
        last_input: Any = None
        values: Any = None
        data: Any = None

        def run(x: Tensor) -> Tensor:
            nonlocal last_input, values, data
            if self.waits is not None:  # The run is being profiled.
                return general_sum(x)
            if x is not last_input:
                if x.untyped_storage().nbytes() != size or not x.is_contiguous():
                    return general_sum(x)
                last_input = x
                values = x.numpy().reshape(-1)
                data = values.view(np.uint8).data
            for pipe, slots in sends:
                if try_wait(pipe.free):
                    self._wait(pipe.free, pipe, pipe.count + 1 - _SLOTS)
                slots[pipe.count % _SLOTS][:] = data
                pipe.count += 1
                post(pipe.filled)
            parts = []
            for pipe, arrays in receives:
                if try_wait(pipe.filled):
                    self._wait(pipe.filled, pipe, pipe.count + 1)
                parts.append(arrays[pipe.count % _SLOTS])
            parts.insert(own, values)
            add(parts[0], parts[1], total)
            for part in parts[2:]:
                add(total, part, total)
            for pipe, _ in receives:
                pipe.count += 1
                post(pipe.free)
            return out

        return run

    def _route(self, members: Sequence[int]) -> _Route:
        """Return the pipes to and from the other members, or an empty list if some are on another machine."""
        outgoing = self._outgoing[Lane.PAYLOAD]
        incoming = self._incoming[Lane.PAYLOAD]
        route = [(index, outgoing[rank], incoming[rank]) for index, rank in enumerate(members) if rank in outgoing]
        if len(route) < len(members) - 1:
            route = []
        return self._routes.setdefault(members, route)

    def _reduce_chunk(self, route: _Route, parts: list[Tensor], reduction: str, out: Tensor) -> Tensor:
        """Send each member its part, and reduce what they send together with this rank's own part."""
        for index, outgoing, _ in route:
            self._put(outgoing, parts[index])
        for index, _, incoming in route:
            parts[index] = self._peek(incoming, out)
        combine(parts, reduction, out)
        for _, _, incoming in route:
            incoming.count += 1
            post(incoming.free)
        return out

    def swap_heads(self, heads: Mapping[int, bytes], lane: Lane) -> Mapping[int, bytes]:
        """Copy the bytes straight through the slots, without making tensors of them."""
        outgoing = self._outgoing[lane]
        incoming = self._incoming[lane]
        if self.waits is not None or not heads.keys() <= outgoing.keys():
            return super().swap_heads(heads, lane)
        for peer, head in heads.items():
            pipe = outgoing[peer]
            if try_wait(pipe.free):
                self._wait(pipe.free, pipe, pipe.count + 1 - _SLOTS)
            pipe.slots[pipe.count % _SLOTS][:] = head
            pipe.count += 1
            post(pipe.filled)
        answers = {}
        for peer in heads:
            pipe = incoming[peer]
            if try_wait(pipe.filled):
                self._wait(pipe.filled, pipe, pipe.count + 1)
            answers[peer] = pipe.slots[pipe.count % _SLOTS].tobytes()
            pipe.count += 1
            post(pipe.free)
        return answers

    def await_delivery(self, peer: int) -> None:
        """Take all free slots and give them back, which is possible only when the peer has emptied the pipe."""
        if pipe := self._outgoing[Lane.PAYLOAD].get(peer):
            for slot in range(_SLOTS):
                if try_wait(pipe.free):
                    self._wait(pipe.free, pipe, pipe.count + 1 + slot - _SLOTS)
            for _ in range(_SLOTS):
                post(pipe.free)

    def _abort(self, peer: int) -> None:
        if peer not in self._outgoing[Lane.PAYLOAD]:  # A wait on a semaphore checks for failures by itself.
            super()._abort(peer)


def _chunks_by_pipe(transfers: Transfers, pipes: Mapping[int, _Pipe]) -> dict[_Pipe, list[Tensor]]:
    """Cut the tensors into chunks that fit into a slot. Transfers to ranks that have no pipe are left out."""
    chunks_by_pipe: dict[_Pipe, list[Tensor]] = {}
    for peer, tensor in transfers:
        pipe = pipes.get(peer)
        if pipe is None:
            continue
        chunks = chunks_by_pipe.setdefault(pipe, [])
        if tensor.nbytes <= pipe.chunk_bytes:
            chunks.append(tensor)
        else:
            chunks.extend(tensor.view(-1).split(pipe.chunk_bytes // tensor.element_size()))
    return chunks_by_pipe
