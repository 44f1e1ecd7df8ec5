"""The ranks of a run, and the collectives among them.

Every collective returns new tensors, and hands the back end only contiguous ones: gloo reduces a strided view
wrongly, with no error. Sends and receives are paired by their order alone, because HCCL ignores tags.
"""

import datetime
import zlib
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from graphsdk.errors import RuleError, require

# torch 2.13 gave these two new names, and warns of the old ones.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
# gloo, NCCL and HCCL all move these. A tensor of any other dtype travels as its bytes.
_MOVED_AS_THEY_ARE = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int8)


class RankGroup:
    """Ranks that communicate. A rank's number within the group is its place in `members`.

    Attributes:
        members: The ranks of the world that belong to the group, in the group's order.
        rank: This rank's number within the group.
        size: The number of members.
    """

    def __init__(
        self, members: Sequence[int], process_group: dist.ProcessGroup | None, *, checks_shapes: bool = False
    ) -> None:
        """With `checks_shapes`, the ranks compare their shapes before each collective, which takes another one."""
        self.members = list(members)
        self.rank = self.members.index(dist.get_rank())
        self.size = len(self.members)
        self._process_group = process_group
        self._checks_shapes = checks_shapes
        self._uses_gloo = dist.get_backend(process_group) == "gloo"
        # torch numbers the ranks of a process group in ascending order, whatever the order of the members.
        self._in_torch_order = sorted(range(self.size), key=self.members.__getitem__)
        self._in_own_order = [self._in_torch_order.index(rank) for rank in range(self.size)]

    def all_reduce(self, x: Tensor, reduction: str = "sum") -> Tensor:
        """Return the element-wise reduction of all ranks' x: "sum", "prod", "max" or "min"."""
        self._check_same_shape(x)
        buffer = self._to_reduce(x, reduction)
        if buffer.numel():
            dist.all_reduce(buffer, _REDUCTIONS[reduction], self._process_group)
        return _reduced(buffer, x, reduction)

    def reduce(self, x: Tensor, root: int, reduction: str = "sum") -> Tensor:
        """Return the reduction on the root, and zeros on the other ranks."""
        self._check_same_shape(x)
        buffer = self._to_reduce(x, reduction)
        if buffer.numel():
            dist.reduce(buffer, self.members[root], _REDUCTIONS[reduction], self._process_group)
        return _reduced(buffer, x, reduction) if self.rank == root else torch.zeros_like(x)

    def reduce_scatter(self, x: Tensor, reduction: str = "sum") -> Tensor:
        """Return this rank's block of dimension 0 of the reduction."""
        self._check_same_shape(x)
        require(x.shape[0] % self.size == 0, "dimension 0 of a reduce-scatter must divide by the number of ranks")
        blocks = self._reordered(self._to_reduce(x, reduction), self._in_torch_order)
        own = blocks.new_empty((x.shape[0] // self.size, *blocks.shape[1:]))
        if own.numel():
            _reduce_scatter(own, blocks, _REDUCTIONS[reduction], self._process_group)
        return _reduced(own, x, reduction)

    def all_gather(self, x: Tensor) -> Tensor:
        """Return the x of all ranks, joined along dimension 0."""
        self._check_same_shape(x)
        return self._gathered(x)

    def all_to_all(self, x: Tensor) -> Tensor:
        """Cut the elements of x into a block for each rank. Block j of rank i becomes block i of rank j."""
        self._check_same_shape(x)
        require(x.numel() % self.size == 0, "the elements of an all-to-all must divide by the number of ranks")
        if not x.numel():
            return x.clone()
        sent = self._reordered(self._to_move(x), self._in_torch_order)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._process_group)
        return _arrived(self._reordered(received, self._in_own_order), x)

    def all_to_all_v(
        self,
        x: Tensor,
        send_counts: Sequence[int],
        send_starts: Sequence[int],
        receive_counts: Sequence[int],
        receive_starts: Sequence[int],
    ) -> Tensor:
        """Exchange blocks of uneven sizes of the flat x. The result is flat, with zeros between its blocks."""
        self._check_counts(send_counts, receive_counts, x.device)
        flat = x.reshape(-1)
        order = self._in_torch_order
        sent = self._to_move(torch.cat([flat.narrow(0, send_starts[rank], send_counts[rank]) for rank in order]))
        scale = x.element_size() // sent.element_size()
        received = sent.new_empty(sum(receive_counts) * scale)
        sent_sizes = [send_counts[rank] * scale for rank in order]
        received_sizes = [receive_counts[rank] * scale for rank in order]
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._process_group)

        result = x.new_zeros(max(start + count for start, count in zip(receive_starts, receive_counts, strict=True)))
        for rank, block in zip(order, received.to(x.device).split(received_sizes), strict=True):
            if block.numel():
                result.narrow(0, receive_starts[rank], receive_counts[rank]).copy_(block.view(x.dtype))
        return result

    def broadcast(self, x: Tensor, root: int) -> Tensor:
        """Return the root's x."""
        self._check_same_shape(x)
        if not x.numel():
            return x.clone()
        buffer = self._to_move(x).clone()
        dist.broadcast(buffer, self.members[root], self._process_group)
        return _arrived(buffer, x)

    def send(self, x: Tensor, destination: int) -> None:
        """Send x to a rank of the group."""
        if self._checks_shapes:
            dist.send(self._to_move(_shape_code(x)), self.members[destination], self._process_group)
        if x.numel():
            dist.send(self._to_move(x), self.members[destination], self._process_group)

    def receive(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, source: int) -> Tensor:
        """Return the next tensor that a rank of the group sends to this one."""
        result = torch.empty(tuple(shape), dtype=dtype, device=device)
        if self._checks_shapes:
            own_code = _shape_code(result)
            if not torch.equal(self._received(torch.empty_like(own_code), source), own_code):
                raise _shapes_differ(result)
        return self._received(result, source) if result.numel() else result

    def check_same_loss(self, loss: Tensor) -> None:
        """Fail unless all ranks have the same loss, as the backward pass takes for granted."""
        losses = self._gathered(loss.reshape(1, -1))
        tolerance = 16 * torch.finfo(loss.dtype).eps if loss.is_floating_point() else 0  # Cards may round differently.
        if not torch.allclose(losses, losses[0], rtol=tolerance, atol=0, equal_nan=True):
            raise RuleError(
                f"the gradient is for one loss that the ranks {self.members} share, but theirs differ: "
                f"{losses.flatten().tolist()}. Feed them the same inputs"
            )

    def close(self) -> None:
        """Let go of the process group. No collective works afterwards."""
        del self._process_group

    def _gathered(self, x: Tensor) -> Tensor:
        shape = (self.size * x.shape[0], *x.shape[1:])
        if not x.numel():
            return x.new_empty(shape)
        own = self._to_move(x)
        gathered = own.new_empty(self.size * own.shape[0])
        _all_gather(gathered, own, self._process_group)
        return _arrived(self._reordered(gathered, self._in_own_order), x, shape)

    def _received(self, empty: Tensor, source: int) -> Tensor:
        buffer = self._to_move(empty)
        dist.recv(buffer, self.members[source], self._process_group)
        return _arrived(buffer, empty)

    def _to_reduce(self, x: Tensor, reduction: str) -> Tensor:
        """Return a contiguous copy of x that every back end can reduce."""
        dtype = x.dtype
        if dtype is torch.int16:  # gloo and NCCL lack it.
            dtype = torch.int32
        elif dtype is torch.bfloat16 and reduction == "prod":  # HCCL lacks that on A2 and A3.
            dtype = torch.float32
        if _can_lose_nan(x, reduction):  # So each element travels with a mark that wins the comparison if it is NaN.
            x = torch.stack([x, x.isnan().to(dtype) * (1 if reduction == "max" else -1)], -1)
        device = torch.device("cpu") if self._uses_gloo else x.device
        return x.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _to_move(self, x: Tensor) -> Tensor:
        """Return the elements of x as a flat tensor that every back end can move. It may share the memory of x."""
        flat = (x.cpu() if self._uses_gloo else x).reshape(-1)  # gloo sends only from the host's memory.
        if x.dtype in _MOVED_AS_THEY_ARE:
            return flat if flat.is_contiguous() else flat.clone(memory_format=torch.contiguous_format)
        return flat.clone(memory_format=torch.contiguous_format).view(torch.int8)

    def _reordered(self, blocks: Tensor, order: list[int]) -> Tensor:
        """Return a tensor with one block of dimension 0 for each rank, with the blocks in another order."""
        if order == list(range(self.size)):
            return blocks
        parts = blocks.tensor_split(self.size)
        return torch.cat([parts[rank] for rank in order])

    def _check_same_shape(self, x: Tensor) -> None:
        if self._checks_shapes and len(set(self._gathered(_shape_code(x)).tolist())) > 1:
            raise _shapes_differ(x)

    def _check_counts(self, send_counts: Sequence[int], receive_counts: Sequence[int], device: torch.device) -> None:
        require(len(send_counts) == self.size, "an all-to-all needs one count for each rank of its group")
        if self._checks_shapes:
            arriving = self._gathered(torch.tensor([send_counts], device=device))[:, self.rank].tolist()
            require(arriving == list(receive_counts), f"the ranks send {arriving} elements, not {receive_counts}")


def _can_lose_nan(x: Tensor, reduction: str) -> bool:
    return reduction in ("max", "min") and x.is_floating_point()


def _reduced(buffer: Tensor, like: Tensor, reduction: str) -> Tensor:
    """Undo `_to_reduce` on what a collective gave."""
    result = buffer.to(like.device, like.dtype)
    if not _can_lose_nan(like, reduction):
        return result
    values, marks = result.unbind(-1)
    return values.masked_fill(marks != 0, torch.nan)


def _arrived(buffer: Tensor, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Undo `_to_move` on what a collective gave."""
    if buffer.dtype is not like.dtype:
        buffer = buffer.view(like.dtype)
    return buffer.to(like.device).view(like.shape if shape is None else tuple(shape))


def _shape_code(x: Tensor) -> Tensor:
    """Return one int32 that stands for the shape of x."""
    code = zlib.crc32(str(list(x.shape)).encode()) >> 1
    return torch.tensor([code], dtype=torch.int32, device=x.device)


def _shapes_differ(x: Tensor) -> RuleError:
    return RuleError(
        f"this rank brings the shape {list(x.shape)} to a collective, and another rank a different one; "
        "give the ranks inputs of sizes that fit together"
    )


class RankWorld:
    """This rank's place among all ranks.

    Attributes:
        rank: This rank's number.
        size: The number of ranks.
        device: The device that this rank computes on.
    """

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self._groups: dict[str, RankGroup] = {}

    def make_groups(
        self,
        all_groups: Sequence[Sequence[int]],
        own: Mapping[str, Sequence[int]],
        *,
        checks_shapes: bool = False,
        timeout: datetime.timedelta | None = None,
    ) -> None:
        """Make the process groups. All ranks must call this.

        Args:
            all_groups: The ranks of every group of the world. torch needs all ranks to make all of them, in one order.
            own: The members of this rank's groups, by name.
            checks_shapes: As in RankGroup.
            timeout: How long a rank waits in a collective. By default torch decides.
        """
        made = {
            frozenset(members): None if len(members) == self.size else dist.new_group(sorted(members), timeout)
            for members in all_groups
        }
        for name, members in own.items():
            process_group = None if len(members) == self.size else made[frozenset(members)]
            self._groups[name] = RankGroup(members, process_group, checks_shapes=checks_shapes)

    def close(self) -> None:
        """Let go of the process groups, so that their threads end when torch destroys them."""
        while self._groups:
            self._groups.popitem()[1].close()

    def group(self, name: str) -> RankGroup:
        """Return one of this rank's groups, by its name in the graph."""
        return self._groups[name]
