"""Reading the operators of `c10d`, which the functions of torch.distributed dispatch, as transfers between ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.messages import Kind

Tensors = Sequence[torch.Tensor]
Reduction = tuple[str, float | None]  # its name, and the factor of a PREMUL_SUM

# By the numbers of torch's ReduceOp.
_REDUCTIONS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor", "premul_sum")


class Transfer(NamedTuple):
    """One collective, send or receive. The rank sends the elements of `inputs`, and those that arrive fill `outputs`.

    The other fields are those of a `RecordedCall`, but for `factor`, by which the inputs are multiplied first.
    """

    kind: Kind
    inputs: Tensors = ()
    outputs: Tensors = ()
    shape: Sequence[int] | None = None
    send_counts: Sequence[int] | None = None
    recv_counts: Sequence[int] | None = None
    reduction: str | None = None
    factor: float | None = None
    root: int | None = None
    peer: int | None = None
    tag: int | None = None
    # The tensors whose memory a backend hands to the network as it is. It copies the others.
    direct: Tensors = ()


class Transfers:
    """Makes the transfers of one rank in one group, and refuses the arguments that a backend would."""

    def __init__(self, group: torch.distributed.ProcessGroup) -> None:
        self.place = group.rank()
        self.size = group.size()

    def all_reduce(self, x: torch.Tensor, y: torch.Tensor, reduction: Reduction) -> Transfer:
        return Transfer("all_reduce", [x], [y], x.shape, reduction=reduction[0], factor=reduction[1], direct=[y])

    def reduce(self, x: torch.Tensor, reduction: Reduction, root: int) -> Transfer:
        outputs = [x] if self._is_root(root) else []
        return self.all_reduce(x, x, reduction)._replace(kind="reduce", outputs=outputs, root=root)

    def broadcast(self, x: torch.Tensor, root: int) -> Transfer:
        inputs, outputs = ([x], []) if self._is_root(root) else ([], [x])
        return Transfer("broadcast", inputs, outputs, x.shape, root=root, direct=[x])

    def all_gather(self, x: torch.Tensor, blocks: Tensors) -> Transfer:
        counts = self._counts(blocks, own=x)
        shape = x.shape if len(set(counts)) == 1 else None
        return Transfer("all_gather", [x], blocks, shape, [x.numel()] * self.size, counts, direct=[x])

    def all_gather_into(self, x: torch.Tensor, whole: torch.Tensor) -> Transfer:
        self._check_whole(whole, x)
        counts = [x.numel()] * self.size
        return Transfer("all_gather", [x], [whole], x.shape, counts, counts, direct=[x, whole])

    def gather(self, x: torch.Tensor, blocks: Tensors, root: int) -> Transfer:
        if self._is_root(root):
            self._check_even(blocks, x)
        return Transfer("gather", [x], blocks, x.shape, root=root)

    def scatter(self, blocks: Tensors, y: torch.Tensor, root: int) -> Transfer:
        if self._is_root(root):
            self._check_even(blocks, y)
        return Transfer("scatter", blocks, [y], y.shape, [y.numel()] * self.size, root=root)

    def reduce_scatter(self, blocks: Tensors, y: torch.Tensor, reduction: Reduction) -> Transfer:
        counts = self._counts(blocks, own=y)
        shape = y.shape if len(set(counts)) == 1 else None
        return Transfer("reduce_scatter", blocks, [y], shape, counts, [y.numel()] * self.size, *reduction, direct=[y])

    def reduce_scatter_of(self, whole: torch.Tensor, y: torch.Tensor, reduction: Reduction) -> Transfer:
        self._check_whole(whole, y)
        counts = [y.numel()] * self.size
        return Transfer("reduce_scatter", [whole], [y], y.shape, counts, counts, *reduction, direct=[whole, y])

    def all_to_all(self, inputs: Tensors, outputs: Tensors) -> Transfer:
        counts = self._counts(inputs), self._counts(outputs)
        return Transfer("all_to_all", inputs, outputs, None, *counts)

    def all_to_all_of(
        self, x: torch.Tensor, y: torch.Tensor, input_rows: Sequence[int], output_rows: Sequence[int]
    ) -> Transfer:
        counts = self._counts_of_rows(x, input_rows), self._counts_of_rows(y, output_rows)
        shape = None if input_rows or output_rows or x.shape != y.shape else x.shape
        return Transfer("all_to_all", [x], [y], shape, *counts, direct=[x, y])

    def send(self, x: torch.Tensor, peer: int, tag: int) -> Transfer:
        return Transfer("send", [x], [], x.shape, peer=self._checked_rank(peer), tag=tag, direct=[x])

    def receive(self, y: torch.Tensor, peer: int | None, tag: int) -> Transfer:
        return Transfer("receive", [], [y], y.shape, peer=peer and self._checked_rank(peer), tag=tag, direct=[y])

    def _is_root(self, root: int) -> bool:
        return self._checked_rank(root) == self.place

    def _checked_rank(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"there is no rank {rank} in a group of {self.size} ranks")
        return rank

    def _counts(self, blocks: Tensors, own: torch.Tensor | None = None) -> list[int]:
        if len(blocks) != self.size:
            raise ValueError(f"the list has {len(blocks)} tensors, but the group has {self.size} ranks")
        if own is not None and blocks[self.place].numel() != own.numel():
            sizes = list(blocks[self.place].shape), list(own.shape)
            raise ValueError(f"this rank's tensor in the list has the shape {sizes[0]}, but needs {sizes[1]}")
        return [block.numel() for block in blocks]

    def _check_even(self, blocks: Tensors, own: torch.Tensor) -> None:
        if len(set(self._counts(blocks, own))) > 1:
            raise ValueError(f"all tensors in the list need the shape {list(own.shape)}")

    def _check_whole(self, whole: torch.Tensor, block: torch.Tensor) -> None:
        if whole.numel() != self.size * block.numel():
            raise ValueError(f"{list(whole.shape)} is not {self.size} blocks of the shape {list(block.shape)}")

    def _counts_of_rows(self, x: torch.Tensor, rows: Sequence[int]) -> list[int]:
        length = x.shape[0]
        if not rows and length % self.size:
            raise ValueError(f"dimension 0 has the size {length}, which does not divide among {self.size} ranks")
        if rows and (len(rows) != self.size or sum(rows) != length):
            raise ValueError(f"the split sizes {list(rows)} must be {self.size} numbers that add up to {length}")
        return [count * math.prod(x.shape[1:]) for count in rows or [length // self.size] * self.size]


def reduction_named(name: str) -> Reduction:
    return "prod" if name == "product" else name, None


def _reduction(arguments: Mapping[str, Any]) -> Reduction:
    name = _REDUCTIONS[arguments["reduce_op"].op()]
    return ("sum", internals.current_premultiplier()) if name == "premul_sum" else (name, None)


def _all_reduces(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.all_reduce(x, x, _reduction(given)) for x in given["tensors"]]


def _reduces(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.reduce(x, _reduction(given), given["root_rank"]) for x in given["tensors"]]


def _broadcasts(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.broadcast(x, given["root_rank"]) for x in given["tensors"]]


def _all_gathers(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return list(map(make.all_gather, given["input_tensors"], given["output_tensors"]))


def _coalesced_all_gathers(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return list(map(make.all_gather, given["input_list"], zip(*given["output_lists"], strict=True)))


def _all_gathers_into(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.all_gather_into(x, y) for x, y in _pairs(given)]


def _reduce_scatters(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    pairs = zip(given["input_tensors"], given["output_tensors"], strict=True)
    return [make.reduce_scatter(blocks, y, _reduction(given)) for blocks, y in pairs]


def _reduce_scatters_of(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.reduce_scatter_of(x, y, _reduction(given)) for x, y in _pairs(given)]


def _pairs(given: Mapping[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return each input with its output, for an operator that takes one of each or a coalesced list."""
    if "inputs" in given:
        return list(zip(given["inputs"], given["outputs"], strict=True))
    return [(given["input_tensor"], given["output_tensor"])]


def _gathers(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.gather(given["input_tensors"][0], next(iter(given["output_tensors"]), []), given["root_rank"])]


def _scatters(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.scatter(next(iter(given["input_tensors"]), []), given["output_tensors"][0], given["root_rank"])]


def _all_to_all(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.all_to_all(given["input_tensors"], given["output_tensors"])]


def _all_to_all_of(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [
        make.all_to_all_of(given["input"], given["output"], given["input_split_sizes"], given["output_split_sizes"])
    ]


def _sends(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.send(x, given["dst"], given["tag"]) for x in given["tensors"]]


def _receives(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [make.receive(y, given.get("src"), given["tag"]) for y in given["tensors"]]


def _barrier(make: Transfers, given: Mapping[str, Any]) -> list[Transfer]:
    return [Transfer("barrier", shape=())]


# By the operator's name. Each gets the operator's arguments under the names of its schema.
READERS: dict[str, Callable[[Transfers, Mapping[str, Any]], list[Transfer]]] = {
    "allreduce_": _all_reduces,
    "allreduce_coalesced_": _all_reduces,
    "reduce_": _reduces,
    "broadcast_": _broadcasts,
    "allgather_": _all_gathers,
    "allgather_coalesced_": _coalesced_all_gathers,
    "_allgather_base_": _all_gathers_into,
    "allgather_into_tensor_coalesced_": _all_gathers_into,
    "reduce_scatter_": _reduce_scatters,
    "_reduce_scatter_base_": _reduce_scatters_of,
    "reduce_scatter_tensor_coalesced_": _reduce_scatters_of,
    "gather_": _gathers,
    "scatter_": _scatters,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_of,
    "send": _sends,
    "recv_": _receives,
    "recv_any_source_": _receives,
    "barrier": _barrier,
    "monitored_barrier_": _barrier,
}
