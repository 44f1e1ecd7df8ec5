"""Payloads through shared memory between the ranks of one machine. gloo carries whatever crosses servers."""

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
from graphsdk.runtime.transport.watchdog import Wait
from graphsdk.topology.place import Place, Timeouts, core_count

Tensor = torch.Tensor

_SLOTS = 2  # so that one can be filled while the other is read
_BUDGET_BYTES = 32 << 20
_MIN_CHUNK, _MAX_CHUNK = 4 << 10, 1 << 20
_SPINS = 4000  # about two milliseconds, which covers the usual skew between ranks
_YIELDS = 20
_SLEEP_SECONDS = 0.05
_FIRST_STREAM = 2 * len(Lane)  # The watchdog's lower streams are gloo's.


class _Pipe:
    """One direction of one lane between two ranks, as seen from one end."""

    def __init__(self, memory: mmap.mmap, offset: int, chunk: int, peer: int, stream: int) -> None:
        base = segment.address_of(memory) + offset
        self.filled, self.free = ctypes.c_void_p(base), ctypes.c_void_p(base + SEMAPHORE_BYTES)
        self.chunk, self.peer, self.stream = chunk, peer, stream
        self.count = 0  # chunks that this end has finished
        starts = [offset + 2 * SEMAPHORE_BYTES + slot * chunk for slot in range(_SLOTS)]
        self.bytes = [memoryview(memory)[start : start + chunk] for start in starts]
        self._views: dict[tuple[torch.dtype, torch.Size], list[Tensor]] = {}

    def slot(self, like: Tensor) -> Tensor:
        """The current slot, with a tensor's dtype and shape."""
        views = self._views.get(key := (like.dtype, like.shape))
        if views is None:
            if len(self._views) > 64:
                self._views.clear()
            views = self._views[key] = [
                torch.frombuffer(b, dtype=like.dtype, count=like.numel()).view(like.shape) for b in self.bytes
            ]
        return views[self.count % _SLOTS]


_Route = list[tuple[int, _Pipe, _Pipe]]  # for each other member of a group: its index, and the pipes to and from it


class ShmTransport(GlooTransport):
    def __init__(self, place: Place, timeouts: Timeouts) -> None:
        super().__init__(place, timeouts, "shm")
        ranks = place.neighbours
        self._spins = range(_SPINS if len(ranks) <= core_count() else 0)  # Otherwise it would hold up the very peer.
        self._outgoing: list[dict[int, _Pipe]] = [{} for _ in Lane]
        self._incoming: list[dict[int, _Pipe]] = [{} for _ in Lane]
        self._routes: dict[Sequence[int], _Route] = {}
        try:
            if len(ranks) > 1:
                self._connect(ranks, min(max(timeouts.connect, 5), 1e8))
        except BaseException as error:
            self.close(str(error))
            raise
        pipes = [pipe for ends in (*self._outgoing, *self._incoming) for pipe in ends.values()]
        self._watchdog.other_posts = lambda: [(pipe.peer, pipe.stream, pipe.count) for pipe in pipes]

    def _connect(self, ranks: Sequence[int], seconds: float) -> None:
        pairs = list(itertools.permutations(ranks, 2))
        self._chunk = max(
            _MIN_CHUNK, min(_MAX_CHUNK, _BUDGET_BYTES // (_SLOTS * len(pairs)) // _MIN_CHUNK * _MIN_CHUNK)
        )
        chunks = [self._chunk if lane is Lane.PAYLOAD else NOTE_BYTES for lane in Lane]
        size = len(pairs) * sum(2 * SEMAPHORE_BYTES + _SLOTS * chunk for chunk in chunks)
        control, is_owner = self._watchdog.control, self.rank == ranks[0]
        descriptor = segment.create(size) if is_owner else segment.fetch(control, ranks[0], seconds)
        try:
            memory, offset = mmap.mmap(descriptor, size), 0
            for (source, target), (lane, chunk) in itertools.product(pairs, enumerate(chunks)):
                if is_owner or self.rank in (source, target):
                    is_source = source == self.rank
                    pipe = _Pipe(
                        memory,
                        offset,
                        chunk,
                        target if is_source else source,
                        _FIRST_STREAM + 2 * lane + (not is_source),
                    )
                    if is_owner:
                        segment.initialize(pipe.filled, 0)
                        segment.initialize(pipe.free, _SLOTS)
                    if self.rank in (source, target):
                        (self._outgoing if is_source else self._incoming)[lane][pipe.peer] = pipe
                offset += 2 * SEMAPHORE_BYTES + _SLOTS * chunk
            if is_owner:
                segment.hand_out(descriptor, control, ranks[1:], seconds)
        finally:
            os.close(descriptor)

    def _wait(self, semaphore: ctypes.c_void_p, pipe: _Pipe, needed: int) -> None:
        """The slow way to a semaphore: spin, yield, then sleep. The peer has to finish `needed` chunks."""
        for _ in self._spins:
            if not try_wait(semaphore):
                return
        for _ in range(_YIELDS):
            os.sched_yield()
            if not try_wait(semaphore):
                return
        watchdog, control = self._watchdog, self._watchdog.control
        watchdog.wait = Wait(pipe.peer, pipe.stream, needed, time.monotonic())
        try:
            while not segment.timed_wait(semaphore, _SLEEP_SECONDS):
                if (control.failure or pipe.peer in control.gone) and try_wait(semaphore):
                    raise watchdog.explain_break(pipe.peer)
                if control.failure or pipe.peer in control.gone:
                    return  # The last try got it.
        finally:
            watchdog.wait = None

    def _put(self, pipe: _Pipe, tensor: Tensor) -> None:
        if try_wait(pipe.free):
            self._wait(pipe.free, pipe, pipe.count + 1 - _SLOTS)
        pipe.slot(tensor).copy_(tensor)
        pipe.count += 1
        post(pipe.filled)

    def _peek(self, pipe: _Pipe, like: Tensor) -> Tensor:
        if try_wait(pipe.filled):
            self._wait(pipe.filled, pipe, pipe.count + 1)
        return pipe.slot(like)

    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None:
        outgoing, incoming = self._outgoing[lane], self._incoming[lane]
        far = [[transfer for transfer in transfers if transfer[0] not in outgoing] for transfers in (sends, receives)]
        started = self._start(far[0], far[1], lane) if far[0] or far[1] else []
        to_send, to_receive = _chunks(sends, outgoing), _chunks(receives, incoming)
        # Round by round, so that no rank fills a pipe while its peer is filling the opposite one.
        for index in range(max(map(len, (*to_send.values(), *to_receive.values())), default=0)):
            for pipe, chunks in to_send.items():
                if index < len(chunks):
                    self._put(pipe, chunks[index])
            for pipe, chunks in to_receive.items():
                if index < len(chunks):
                    chunks[index].copy_(self._peek(pipe, chunks[index]))
                    pipe.count += 1
                    post(pipe.free)
        self._finish(started)

    def reduce_blocks(self, members: Sequence[int], blocks: Sequence[Tensor], reduction: str, out: Tensor) -> Tensor:
        """Reduces straight out of the peers' slots, a chunk at a time, while that is still in the cache."""
        route, size = self._routes.get(members) or self._route(members), out.nbytes
        is_even = blocks[0].nbytes == blocks[-1].nbytes == size > 0 and (
            len(blocks) == 2 or len({b.nbytes for b in blocks}) == 1
        )
        if not route or not is_even or self.waits is not None:
            return super().reduce_blocks(members, blocks, reduction, out)
        if size <= self._chunk:
            return self._reduce_chunk(route, list(blocks), reduction, out)
        split = {
            key: x.view(-1).split(self._chunk // x.element_size())
            for key, x in {id(x): x for x in (out, *blocks)}.items()
        }
        for target, *chunks in zip(*(split[id(x)] for x in (out, *blocks)), strict=True):
            self._reduce_chunk(route, chunks, reduction, target)
        return out

    def repeated_sum(self, members: Sequence[int], out: Tensor) -> Callable[[Tensor], Tensor]:
        """Between two layers of a decoder the caches are cold, and each call into torch costs several microseconds.

        So this uses views that are made once, and numpy.
        """
        route, general = self._route(members), super().repeated_sum(members, out)
        if not route or not 0 < out.nbytes <= self._chunk or out.dtype in (torch.float16, torch.bfloat16):
            return general
        total, size, own = out.numpy().reshape(-1), out.nbytes, members.index(self.rank)
        sends = [(pipe, [slot[:size] for slot in pipe.bytes]) for _, pipe, _ in route]
        receives = [(pipe, [np.frombuffer(slot[:size], total.dtype) for slot in pipe.bytes]) for *_, pipe in route]
        with np.errstate(all="ignore"):  # An overflow is no news here, and errstate itself is too slow for each call.
            add: Callable[..., Any] = functools.partial(cast(Any, contextvars.copy_context().run), np.add)
        source: Any = None  # the last input, and two views of it
        values = data = source

        def run(x: Tensor) -> Tensor:
            nonlocal source, values, data
            if x is not source or self.waits is not None:
                if self.waits is not None or x.untyped_storage().nbytes() != size or not x.is_contiguous():
                    return general(x)
                source, values = x, x.numpy().reshape(-1)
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
        """Empty unless all the members are on this machine."""
        outgoing, incoming = self._outgoing[Lane.PAYLOAD], self._incoming[Lane.PAYLOAD]
        route = [(at, outgoing[member], incoming[member]) for at, member in enumerate(members) if member in outgoing]
        return self._routes.setdefault(members, route if len(route) == len(members) - 1 else [])

    def _reduce_chunk(self, route: _Route, parts: list[Tensor], reduction: str, out: Tensor) -> Tensor:
        for at, outgoing, _ in route:
            self._put(outgoing, parts[at])
        for at, _, incoming in route:
            parts[at] = self._peek(incoming, out)
        combine(parts, reduction, out)
        for _, _, incoming in route:
            incoming.count += 1
            post(incoming.free)
        return out

    def swap_heads(self, heads: Mapping[int, bytes], lane: Lane) -> Mapping[int, bytes]:
        outgoing, incoming = self._outgoing[lane], self._incoming[lane]
        if self.waits is not None or not heads.keys() <= outgoing.keys():
            return super().swap_heads(heads, lane)
        for peer, head in heads.items():
            if try_wait((pipe := outgoing[peer]).free):
                self._wait(pipe.free, pipe, pipe.count + 1 - _SLOTS)
            pipe.bytes[pipe.count % _SLOTS][:] = head
            pipe.count += 1
            post(pipe.filled)
        answers = {}
        for peer in heads:
            if try_wait((pipe := incoming[peer]).filled):
                self._wait(pipe.filled, pipe, pipe.count + 1)
            answers[peer] = pipe.bytes[pipe.count % _SLOTS].tobytes()
            pipe.count += 1
            post(pipe.free)
        return answers

    def await_delivery(self, peer: int) -> None:
        if pipe := self._outgoing[Lane.PAYLOAD].get(peer):
            for slot in range(_SLOTS):
                if try_wait(pipe.free):
                    self._wait(pipe.free, pipe, pipe.count + 1 + slot - _SLOTS)
            for _ in range(_SLOTS):
                post(pipe.free)

    def _abort(self, peer: int) -> None:
        if peer not in self._outgoing[Lane.PAYLOAD]:  # A wait on a semaphore looks out for failures itself.
            super()._abort(peer)


def _chunks(transfers: Transfers, pipes: Mapping[int, _Pipe]) -> dict[_Pipe, list[Tensor]]:
    found: dict[_Pipe, list[Tensor]] = {}
    for peer, tensor in transfers:
        if pipe := pipes.get(peer):
            is_small = tensor.nbytes <= pipe.chunk
            found.setdefault(pipe, []).extend(
                [tensor] if is_small else tensor.view(-1).split(pipe.chunk // tensor.element_size())
            )
    return found
