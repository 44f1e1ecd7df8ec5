"""The collectives, among ranks that share memory.

Each sends the same bytes in the same order as transport/group.py, because a peer may be running that on torch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ops.hcom import HcomReceiveSized
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.exchanges import PipeTransfer, exchange_fields
from graphsdk.runtime.engines.native.rules.layout import zeros
from graphsdk.runtime.engines.native.rules.registry import has_only_floats, rule
from graphsdk.runtime.engines.native.views import View
from graphsdk.runtime.transport.base import all_reduces_in_one_round

Blocks = Sequence[View | None]  # one for each member of a group, or None where nothing is transferred


class _PipeGroup:
    """The ranks that a node communicates with. `index` is this rank's place among them."""

    def __init__(self, asm: Assembler, node: Node) -> None:
        transport = asm.transport
        self._asm = asm
        self._members = asm.trace.members(node.attrs["group"], transport.rank, transport.world_size) or ()
        self.size = len(self._members)
        self.index = self._members.index(transport.rank)

    def only(self, index: int, view: View) -> list[View | None]:
        """Return blocks of which only one member has one."""
        return [view if own == index else None for own in range(self.size)]

    def exchange(self, sent: Blocks, received: Blocks, *, awaits_delivery: bool = False) -> None:
        """Send each other member its block, and receive one from each."""
        others = [own for own in range(self.size) if own != self.index and (sent[own] or received[own])]
        if others:
            transfers = [PipeTransfer(self._members[own], sent[own], received[own]) for own in others]
            self._emit(exchange_fields(self._asm.transport, transfers, awaits_delivery=awaits_delivery))

    def reduce(self, sent: Blocks, reduction: str, result: View | None) -> None:
        """Send each member its block, and reduce into `result` the blocks that are meant for this one."""
        own_block = sent[self.index]
        if own_block is None or result is None:
            self.exchange(sent, [None] * self.size)
        elif self.size == 1:
            self._asm.copy(own_block, result)
        else:
            assert own_block.nbytes == result.nbytes
            transfers = [PipeTransfer(rank, block, result) for rank, block in zip(self._members, sent, strict=True)]
            self._emit(exchange_fields(self._asm.transport, transfers, reduction=reduction, result=result))

    def _emit(self, fields: dict[str, Any]) -> None:
        self._asm.emit("Exchange", bytes_sent=sum(member["sent_bytes"] for member in fields["members"]), **fields)


def _flat(asm: Assembler, view: View) -> View:
    return asm.reshaped(asm.contiguous(view), (view.size,))


def _flat_input(asm: Assembler, node: Node) -> View:
    return _flat(asm, asm.view(node.input("x")))


def _split(flat: View, count: int) -> list[View | None]:
    """Cut a vector as torch.tensor_split does: the first blocks are longer by one."""
    size, longer_count = divmod(flat.size, count)
    sizes = [size + (index < longer_count) for index in range(count)]
    return [flat.narrowed(0, sum(sizes[:index]), own) if own else None for index, own in enumerate(sizes)]


def _all_reduce(asm: Assembler, node: Node, flat: View) -> View:
    group, reduction = _PipeGroup(asm, node), node.attrs["reduction"]
    result = asm.allocate(flat.shape, flat.dtype)
    if all_reduces_in_one_round(flat.nbytes, group.size):
        group.reduce([flat] * group.size, reduction, result)
        return result
    blocks = _split(result, group.size)
    group.reduce(_split(flat, group.size), reduction, blocks[group.index])
    group.exchange([blocks[group.index]] * group.size, blocks)
    return result


@rule(ops.HcomAllReduce, when=has_only_floats)
def all_reduce(asm: Assembler, node: Node) -> View:
    return asm.reshaped(_all_reduce(asm, node, _flat_input(asm, node)), node.type.sizes)


def batched_all_reduce(asm: Assembler, nodes: Sequence[Node]) -> list[View]:
    """Return the results of all-reduces that share one message."""
    inputs = [asm.view(node.input("x")) for node in nodes]
    starts = np.cumsum([0, *(view.size for view in inputs)]).tolist()

    def parts_of(flat: View) -> list[View]:
        bounds = zip(starts, inputs, strict=False)
        return [asm.reshaped(flat.narrowed(0, start, view.size), view.shape) for start, view in bounds]

    message = asm.allocate((starts[-1],), inputs[0].dtype)
    for view, part in zip(inputs, parts_of(message), strict=True):
        asm.copy(view, part)
    return parts_of(_all_reduce(asm, nodes[0], message))


@rule(ops.HcomReduceScatter, when=has_only_floats)
def reduce_scatter(asm: Assembler, node: Node) -> View:
    group, flat = _PipeGroup(asm, node), _flat_input(asm, node)
    result = asm.allocate(node.type.sizes, node.type.dtype)
    assert result.size * group.size == flat.size
    group.reduce(_split(flat, group.size), node.attrs["reduction"], _flat(asm, result))
    return result


@rule(ops.HcomReduce, when=has_only_floats)
def reduce(asm: Assembler, node: Node) -> View:
    group, flat, root = _PipeGroup(asm, node), _flat_input(asm, node), node.attrs["root_rank"]
    result = asm.allocate(flat.shape, flat.dtype) if group.index == root else None
    group.reduce(group.only(root, flat), node.attrs["reduction"], result)
    return asm.reshaped(result, node.type.sizes) if result else zeros(asm, node)


def _fill_blocks(asm: Assembler, node: Node, group: _PipeGroup, sent: Blocks) -> View:
    """Send each member its block, and return the blocks that they all send, in their order."""
    result = asm.allocate(node.type.sizes, node.type.dtype)
    received = _split(_flat(asm, result), group.size)
    own_source, own_target = sent[group.index], received[group.index]
    assert own_source and own_target and own_source.size * group.size == result.size
    asm.copy(own_source, own_target)
    group.exchange(sent, received)
    return result


@rule(ops.HcomAllGather)
def all_gather(asm: Assembler, node: Node) -> View:
    group = _PipeGroup(asm, node)
    return _fill_blocks(asm, node, group, [_flat_input(asm, node)] * group.size)


@rule(ops.HcomAllToAll)
def all_to_all(asm: Assembler, node: Node) -> View:
    group = _PipeGroup(asm, node)
    return _fill_blocks(asm, node, group, _split(_flat_input(asm, node), group.size))


@rule(ops.HcomBroadcast, when=lambda node: len(node.types) == 1)
def broadcast(asm: Assembler, node: Node) -> View:
    group, root = _PipeGroup(asm, node), node.attrs["root_rank"]
    nothing = [None] * group.size
    if group.index == root:
        x = asm.contiguous(asm.view(node.input_list("x")[0]))
        group.exchange([x] * group.size, nothing)
        return x
    result = asm.allocate(node.type.sizes, node.type.dtype)
    group.exchange(nothing, group.only(root, result))
    return result


@rule(ops.HcomSend)
def send(asm: Assembler, node: Node) -> list[View]:
    group = _PipeGroup(asm, node)
    group.exchange(
        group.only(node.attrs["dest_rank"], _flat_input(asm, node)), [None] * group.size, awaits_delivery=True
    )
    return []


@rule(ops.HcomReceive, HcomReceiveSized)
def receive(asm: Assembler, node: Node) -> View:
    group = _PipeGroup(asm, node)
    result = asm.allocate(node.type.sizes, node.type.dtype)
    group.exchange([None] * group.size, group.only(node.attrs["src_rank"], result))
    return result


@rule(ops.HcomRankId, ops.HcomRankSize, is_view=True)
def tell(asm: Assembler, node: Node) -> View:
    group, collective = _PipeGroup(asm, node), node.traits.collective
    assert collective is not None
    return asm.weights.place(np.array(group.index if collective.tells == "rank" else group.size, node.type.dtype.numpy))
