"""The operators of a mixture of experts, in which each run of rows has a weight of its own.

The runs' lengths are read on the host, so each of these waits for the card.
"""

import itertools

import torch
from torch import Tensor

from graphsdk.errors import require
from graphsdk.formats.torch.standalone.operators import in_fp32_or_better, integer_product


def rows_of_each_group(
    group_list: Tensor, row_count: int, *, are_counts: bool, port: str = "group_list"
) -> list[slice]:
    """Return the rows of each group, given their counts or the running totals of those."""
    numbers = group_list.tolist()
    running_totals = list(itertools.accumulate(numbers)) if are_counts else numbers
    bounds = [0, *running_totals]
    require(
        bounds == sorted(bounds) and bounds[-1] <= row_count,
        f"{port} gives the running totals {running_totals}; they must never fall, nor pass the {row_count} rows of x",
    )
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def grouped_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor, *, are_counts: bool) -> Tensor:
    """Multiply each group's rows by its own matrix. Rows after the last group give zeros."""
    y = x.new_zeros((len(x), weight.shape[-1]))
    for group, rows in enumerate(rows_of_each_group(group_list, len(x), are_counts=are_counts)):
        if rows.start < rows.stop:
            product = x[rows] @ weight[group].to(x.dtype)
            y[rows] = product if bias is None else product + bias[group]
    return y


def grouped_outer_product(x1: Tensor, x2: Tensor, group_list: Tensor, *, are_counts: bool) -> Tensor:
    """Return x1^T x2 over the rows of each group, which is the gradient of a grouped product's weight."""
    y = x1.new_zeros((len(group_list), x1.shape[1], x2.shape[1]))
    for group, rows in enumerate(rows_of_each_group(group_list, len(x1), are_counts=are_counts)):
        y[group] = x1[rows].mT @ x2[rows]
    return y


def dynamic_quant(x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return x in int8, and the scale of each row."""
    smoothed = in_fp32_or_better(x)
    if smooth_scales is not None:
        if group_index is not None:
            row_count = x.numel() // x.shape[-1]
            groups = rows_of_each_group(group_index, row_count, are_counts=False, port="group_index")
            counts = [rows.stop - rows.start for rows in groups]
            require(sum(counts) == row_count, f"group_index must end at the {row_count} rows of x")
            repeats = torch.tensor(counts, dtype=torch.int64, device=x.device)
            smooth_scales = smooth_scales.repeat_interleave(repeats, 0).reshape(x.shape)
        smoothed = smoothed * smooth_scales.to(smoothed.dtype)
    scale = smoothed.abs().amax(-1, keepdim=True) / 127
    y = (smoothed / scale.masked_fill(scale == 0, 1)).round_().clamp_(-127, 127).nan_to_num_(0)
    return y.to(torch.int8), scale.squeeze(-1).float()


def finalize_routing(
    x: Tensor,
    w: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    group_list: Tensor | None = None,
    shared_input: Tensor | None = None,
    logit: Tensor | None = None,
    row_index: Tensor | None = None,
    are_counts: bool,
    shared_input_weight: float,
    shared_input_offset: int,
    row_count: int,
) -> Tensor:
    """Multiply int8 rows by their experts' matrices, and add the weighted products into the rows of their tokens."""
    y = x.new_zeros((row_count, w.shape[-1]), dtype=torch.float32)
    if shared_input is not None:
        y[shared_input_offset:][: len(shared_input)] = shared_input.float() * shared_input_weight
    groups = [slice(0, len(x))] if group_list is None else rows_of_each_group(group_list, len(x), are_counts=are_counts)
    output_rows = torch.arange(len(x), device=x.device) if row_index is None else row_index.long()
    for expert, rows in enumerate(groups):
        product = integer_product(x[rows], w[expert]).float()
        if scale is not None:
            product.mul_(scale[expert])
        if pertoken_scale is not None:
            product.mul_(pertoken_scale[rows, None])
        if bias is not None:
            product.add_(bias[expert])
        if logit is not None:
            product.mul_(logit[rows, None])
        for target in output_rows[rows].tolist():
            require(0 <= target < row_count, f"row_index holds {target}, outside the range 0 to {row_count - 1}")
        y.index_add_(0, output_rows[rows], product)
    return y
