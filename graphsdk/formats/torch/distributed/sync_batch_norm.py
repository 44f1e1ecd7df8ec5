"""SyncBatchNorm on the CPU, for which torch has no kernels. It calls the collectives that it would on a card."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import SyncBatchNorm
from torch.nn.parallel import DistributedDataParallel

from graphsdk.formats.torch.distributed.patching import wrapping


def allow_sync_batch_norm() -> None:
    wrapping(SyncBatchNorm, "forward")(_forward)
    # All that this method does is to refuse the CPU.
    wrapping(DistributedDataParallel, "_passing_sync_batchnorm_handle")(lambda *args: None)


class _SumOverRanks(torch.autograd.Function):
    """Like torch, it gathers in the forward pass, and all-reduces in the backward pass."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        context.group = group
        rows = own.new_empty(dist.get_world_size(group), len(own))
        dist.all_gather_single(rows, own[None], group)
        return rows.sum(0)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total, None


def _forward(original: Callable[..., torch.Tensor], layer: SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    if not layer.training or not dist.is_initialized() or dist.get_world_size(layer.process_group) == 1:
        return original(layer, input)
    x = input.movedim(1, -1).double()
    rows = x.flatten(0, -2)
    own = torch.cat([rows.sum(0), rows.square().sum(0), rows.new_full([1], len(rows))])
    totals = _SumOverRanks.apply(own, layer.process_group)  # type: ignore[no-untyped-call]
    sums, sums_of_squares, count = totals.split([x.shape[-1], x.shape[-1], 1])
    mean = sums / count
    variance = sums_of_squares / count - mean.square()
    _update_running_statistics(layer, mean, variance * count / (count - 1))

    y: torch.Tensor = (x - mean) * (variance + layer.eps).rsqrt()
    if layer.weight is not None:
        y = y * layer.weight
    if layer.bias is not None:
        y = y + layer.bias
    return y.to(input.dtype).movedim(-1, 1).contiguous()


@torch.no_grad()
def _update_running_statistics(layer: SyncBatchNorm, mean: torch.Tensor, variance: torch.Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    layer.num_batches_tracked += 1
    share = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    layer.running_mean += share * (mean - layer.running_mean)
    layer.running_var += share * (variance - layer.running_var)
