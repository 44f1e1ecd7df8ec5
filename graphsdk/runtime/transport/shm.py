"""The transport that uses shared memory between the ranks of one machine, and gloo between servers."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphsdk.runtime.transport.base import Lane, Transfers, combine
from graphsdk.runtime.transport.gloo import GlooTransport
from graphsdk.runtime.transport.pipes import Pipe, Pipes
from graphsdk.topology.place import Place, Timeouts

if TYPE_CHECKING:
    from torch import Size, Tensor, dtype

_MAX_CACHED_VIEWS = 64  # of each pipe

_Route = list[tuple[int, Pipe, Pipe]]  # for each other member of a group: its index, and the pipes to and from it


class ShmTransport(GlooTransport):
    """Sends tensors through pipes to the ranks of this machine, which are at least two, and through gloo to others."""

    pipes: Pipes

    def __init__(self, place: Place, timeouts: Timeouts) -> None:
        super().__init__(place, timeouts, "shm", needs_gloo=len(place.neighbours) < place.table.world_size)
        self._routes: dict[Sequence[int], _Route] = {}
        self._views: dict[Pipe, dict[tuple[dtype, Size], list[Tensor]]] = collections.defaultdict(dict)
        try:
            self.pipes = Pipes(place.neighbours, self._watchdog, self._setup_seconds)
        except BaseException as error:
            self.close(str(error))
            raise

    def _slots_like(self, pipe: Pipe, like: Tensor) -> list[Tensor]:
        """Return views of a pipe's slots, with the dtype and shape of `like`."""
        key = (like.dtype, like.shape)
        cached = self._views[pipe]
        views = cached.get(key)
        if views is None:
            import torch

            if len(cached) > _MAX_CACHED_VIEWS:
                cached.clear()
            views = cached[key] = [
                torch.frombuffer(slot, dtype=like.dtype, count=like.numel()).view(like.shape) for slot in pipe.slots
            ]
        return views

    def _put(self, pipe: Pipe, tensor: Tensor) -> None:
        """Copy one chunk into a pipe, waiting for a free slot."""
        self._slots_like(pipe, tensor)[self.pipes.free_slot(pipe)].copy_(tensor)
        pipe.publish()

    def _peek(self, pipe: Pipe, like: Tensor) -> Tensor:
        """Wait for the next chunk, and return a view of its slot. The caller releases the slot when it is done."""
        return self._slots_like(pipe, like)[self.pipes.filled_slot(pipe)]

    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None:
        outgoing = self.pipes.outgoing[lane]
        incoming = self.pipes.incoming[lane]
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
                    pipe.release()
        self._finish(pending)

    def _exchange_bytes(self, sends: Mapping[int, bytes], receives: Mapping[int, bytearray], lane: Lane) -> None:
        if self.pipes.outgoing[lane].keys() >= sends.keys() | receives.keys():
            self.pipes.exchange_bytes(sends, receives, lane)
        else:
            super()._exchange_bytes(sends, receives, lane)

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
        if size <= self.pipes.chunk_bytes:
            return self._reduce_chunk(route, list(blocks), reduction, out)

        # An all-reduce passes one tensor as every block, and it is split only once.
        tensors = (out, *blocks)
        distinct = {id(tensor): tensor for tensor in tensors}
        chunk_elements = self.pipes.chunk_bytes // out.element_size()
        chunks_of = {key: tensor.view(-1).split(chunk_elements) for key, tensor in distinct.items()}
        for out_chunk, *block_chunks in zip(*(chunks_of[id(tensor)] for tensor in tensors), strict=True):
            self._reduce_chunk(route, block_chunks, reduction, out_chunk)
        return out

    def _route(self, members: Sequence[int]) -> _Route:
        """Return the pipes to and from the other members, or an empty list if some are on another machine."""
        outgoing = self.pipes.outgoing[Lane.PAYLOAD]
        incoming = self.pipes.incoming[Lane.PAYLOAD]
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
            incoming.release()
        return out

    def await_delivery(self, peer: int) -> None:
        if pipe := self.pipes.outgoing[Lane.PAYLOAD].get(peer):
            self.pipes.await_delivery(pipe)

    def _abort(self, peer: int) -> None:
        if peer not in self.pipes.outgoing[Lane.PAYLOAD]:  # A wait on a semaphore checks for failures by itself.
            super()._abort(peer)


def _chunks_by_pipe(transfers: Transfers, pipes: Mapping[int, Pipe]) -> dict[Pipe, list[Tensor]]:
    """Cut the tensors into chunks that fit into a slot. Transfers to ranks that have no pipe are left out."""
    chunks_by_pipe: dict[Pipe, list[Tensor]] = {}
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
