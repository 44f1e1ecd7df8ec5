"""The collectives of one group of ranks.

Reductions always run in rank order, and in fp32 for half types. So every rank gets the same bits, whatever the
transport, the size of the message or its batching. gloo's own ring all-reduce does not promise that.
"""

from collections.abc import Sequence
from typing import Any

import torch

from graphsdk.runtime.transport.base import Transport, all_reduces_in_one_round

Tensor = torch.Tensor


class Group:
    """One rank's view of a group. A root, a source and a destination are indices into `members`, and not ranks."""

    def __init__(self, transport: Transport, members: Sequence[int]) -> None:
        self.transport = transport
        self.members = members
        self.size = len(members)
        self.index = members.index(transport.rank)

    def _others(self, tensors: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """Pair each member but this one with its tensor."""
        return [pair for pair in zip(self.members, tensors, strict=True) if pair[0] != self.transport.rank]

    def _reduce_own(self, blocks: Sequence[Tensor], reduction: str, out: Tensor | None = None) -> Tensor:
        """Send each member its block, and reduce the blocks that are meant for this one."""
        if out is None:
            out = self.transport.pool.empty_like(blocks[self.index])
        return self.transport.reduce_blocks(self.members, blocks, reduction, out)

    def all_reduce(self, x: Tensor, reduction: str) -> Tensor:
        """Return the reduction of all members' tensors."""
        x = x.contiguous()
        out = self.transport.pool.empty_like(x)
        if all_reduces_in_one_round(x.nbytes, self.size):
            return self.transport.reduce_blocks(self.members, [x] * self.size, reduction, out)
        blocks = out.view(-1).tensor_split(self.size)
        own = self._reduce_own(x.view(-1).tensor_split(self.size), reduction, blocks[self.index])
        self.transport.exchange(self._others([own] * self.size), self._others(blocks))
        return out

    def reduce_scatter(self, x: Tensor, reduction: str) -> Tensor:
        """Return this member's block of the reduction, as a flat tensor."""
        return self._reduce_own(x.contiguous().view(-1).tensor_split(self.size), reduction)

    def reduce(self, x: Tensor, reduction: str, root: int) -> Tensor:
        """Return the reduction on the root, and zeros on the other members."""
        x = x.contiguous()
        blocks = [x if index == root else x.new_empty(0) for index in range(self.size)]
        result = self._reduce_own(blocks, reduction)
        return result if self.index == root else torch.zeros_like(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """Return all members' tensors, stacked along a new first dimension."""
        out = x.new_empty((self.size, *x.shape))
        blocks = out.unbind()
        own = blocks[self.index].copy_(x)
        self.transport.exchange(self._others([own] * self.size), self._others(blocks))
        return out

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> Sequence[Tensor]:
        """Return the root's tensors on every member."""
        if self.index == root:
            sends = []
            for tensor in tensors:
                sends += self._others([tensor.contiguous()] * self.size)
            self.transport.exchange(sends, ())
            return tensors
        received = [x.new_empty(x.shape) for x in tensors]
        self.transport.exchange((), [(self.members[root], x) for x in received])
        return received

    def all_to_all(self, x: Tensor, sent: Sequence[slice], out: Tensor, received: Sequence[slice]) -> Tensor:
        """Send the slice `sent[i]` of `x` to member i, and put what member i sends into `out[received[i]]`."""
        flat = x.contiguous().view(-1)
        sends = [flat[block] for block in sent]
        receives = [out[block] for block in received]
        receives[self.index].copy_(sends[self.index])
        self.transport.exchange(self._others(sends), self._others(receives))
        return out

    def send(self, x: Tensor, destination: int) -> tuple[Any, ...]:
        """Send a tensor, and wait until it has been received. The result is empty, as the operator has no outputs."""
        self.transport.exchange([(self.members[destination], x.contiguous())], ())
        self.transport.await_delivery(self.members[destination])
        return ()

    def receive(self, out: Tensor, source: int) -> Tensor:
        """Fill `out` with the tensor that the source sends, and return it."""
        self.transport.exchange((), [(self.members[source], out)])
        return out
