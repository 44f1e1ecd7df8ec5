"""Reading torch's functional collectives, which give new tensors and are waited for through those."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphsdk.formats.torch.distributed.transfers import Transfer, Transfers, reduction_named

aten = torch.ops.aten
Compute = Callable[..., torch.Tensor]  # runs an operator on its arguments, and records it
# A transfer, and the tensor that the operator gives for it.
Started = tuple[Transfer, torch.Tensor]


class FunctionalReader:
    """Reads one call of an operator of `_c10d_functional`. Each public method has the name of such an operator."""

    def __init__(self, make: Transfers, compute: Compute, given: Mapping[str, Any]) -> None:
        self._make = make
        self._compute = compute
        self._given = given

    def _inputs(self) -> list[torch.Tensor]:
        """The coalesced form of an operator takes a list."""
        inputs: list[torch.Tensor] = self._given.get("inputs") or [self._given["input"]]
        return inputs

    def _output(self, like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        out: torch.Tensor | None = self._given.get("out")
        return self._compute(aten.new_zeros.default, like, list(shape)) if out is None else out

    def _started(self, transfer: Transfer, result: torch.Tensor) -> Started:
        """These operators make their inputs contiguous by themselves."""
        return transfer._replace(direct=transfer.outputs), result

    def all_reduce(self, *, in_place: bool = False) -> list[Started]:
        reduction = reduction_named(self._given["reduce_op"])
        pairs = [(x, x if in_place else self._output(x, x.shape)) for x in self._inputs()]
        return [self._started(self._make.all_reduce(x, y, reduction), y) for x, y in pairs]

    def all_reduce_(self) -> list[Started]:
        return self.all_reduce(in_place=True)

    def all_gather_into_tensor(self) -> list[Started]:
        pairs = [(x, self._output(x, [self._make.size * _rows(x), *x.shape[1:]])) for x in self._inputs()]
        return [self._started(self._make.all_gather_into(x, y), y) for x, y in pairs]

    def reduce_scatter_tensor(self) -> list[Started]:
        reduction = reduction_named(self._given["reduce_op"])
        pairs = [(x, self._output(x, [_rows(x) // self._make.size, *x.shape[1:]])) for x in self._inputs()]
        return [self._started(self._make.reduce_scatter_of(x, y, reduction), y) for x, y in pairs]

    def all_to_all_single(self) -> list[Started]:
        x, input_rows, output_rows = (
            self._given[name] for name in ("input", "input_split_sizes", "output_split_sizes")
        )
        y = self._output(x, [sum(output_rows) if output_rows else _rows(x), *x.shape[1:]])
        return [self._started(self._make.all_to_all_of(x, y, input_rows, output_rows), y)]

    def broadcast(self) -> list[Started]:
        y = self._compute(aten.clone.default, self._given["input"], memory_format=torch.contiguous_format)
        return [(self._make.broadcast(y, self._given["src"]), y)]

    def broadcast_(self) -> list[Started]:
        return [(self._make.broadcast(self._given["input"], self._given["src"]), self._given["input"])]

    def isend(self) -> list[Started]:
        return [self._point_to_point("isend", self._given["tensor"], self._given["dst"], self._given["tag"])]

    def irecv(self) -> list[Started]:
        return [self._point_to_point("irecv", self._given["tensor"], self._given["src"], self._given["tag"])]

    def batch_p2p_ops(self) -> list[Started]:
        lists = (self._given[name] for name in ("op_list", "tensors", "peer_list", "tag_list"))
        return list(map(self._point_to_point, *lists))

    def _point_to_point(self, function: str, tensor: torch.Tensor, peer: int, tag: int) -> Started:
        if function == "irecv":
            return self._make.receive(tensor, peer, tag), tensor
        return self._make.send(tensor, peer, tag), self._compute(aten.new_zeros.default, tensor, [0])

    all_reduce_coalesced = all_reduce
    all_reduce_coalesced_ = all_reduce_
    all_gather_into_tensor_coalesced = all_gather_into_tensor_out = all_gather_into_tensor
    reduce_scatter_tensor_coalesced = reduce_scatter_tensor_out = reduce_scatter_tensor


def _rows(x: torch.Tensor) -> int:
    return x.shape[0] if x.ndim else 1
