"""The kernels of a mixture of experts: quantising tokens, choosing experts, and combining their products."""

import torch

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node
from graphsdk.ops.reduce import is_long_sum
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.grouped_matmul import rows_of_each_group
from graphsdk.runtime.engines.kernels.indexing import checked_indices
from graphsdk.runtime.engines.kernels.linalg import int8_product
from graphsdk.runtime.engines.kernels.nn import softmax_along
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.kernels.search import stable_top_k


@kernel(ops.DynamicQuant)
def dynamic_quant(node: Node) -> Kernel:
    compute_dtype = working_dtype(node.input("x").type.dtype)

    def run(x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None) -> tuple[Tensor, Tensor]:
        smoothed = x.to(compute_dtype)
        if smooth_scales is not None:
            if group_index is not None:
                row_count = x.numel() // x.shape[-1]
                groups = rows_of_each_group("group_index", group_index.tolist(), row_count)
                counts = [rows.stop - rows.start for rows in groups]
                require(sum(counts) == row_count, f"group_index must end at the {row_count} rows of x")
                repeats = torch.tensor(counts, dtype=torch.int64)
                smooth_scales = smooth_scales.repeat_interleave(repeats, 0).reshape(x.shape)
            smoothed = smoothed * smooth_scales.to(compute_dtype)
        scale = smoothed.abs().amax(-1, keepdim=True) / 127
        y = (smoothed / scale.masked_fill(scale == 0, 1)).round_().clamp_(-127, 127).nan_to_num_(0)
        return y.to(torch.int8), scale.squeeze(-1).float()

    return run


@kernel(ops.MoeGatingTopKSoftmax)
def gating(node: Node) -> Kernel:
    k = node.attrs["k"]
    compute_dtype = working_dtype(node.type.dtype)
    is_long = is_long_sum(node.input("x").type.sizes, [-1])

    def run(x: Tensor, finished: Tensor | None) -> tuple[Tensor, ...]:
        weights, experts = stable_top_k(softmax_along(x, -1, compute_dtype, is_long), k, -1)
        if finished is not None:
            experts = experts.masked_fill(finished.unsqueeze(-1), x.shape[-1])
        rows = torch.arange(experts.numel(), dtype=torch.int32).reshape(k, experts.numel() // k).T
        return weights.to(x.dtype), experts.int(), rows.reshape(experts.shape)

    return run


@kernel(ops.GroupedMatmulFinalizeRouting)
def finalize_routing(node: Node) -> Kernel:
    attrs = node.attrs
    sizes = node.type.sizes
    lists_counts = bool(attrs["group_list_type"])  # Otherwise group_list holds running totals.

    def run(x: Tensor, w: Tensor, *optional_inputs: Tensor | None) -> Tensor:
        scale, bias, pertoken_scale, group_list, shared_input, logit, row_index, _ = optional_inputs
        if attrs["transpose_x"]:
            x = x.mT
        if attrs["transpose_w"]:
            w = w.mT
        y = torch.zeros(sizes, dtype=torch.float32)
        if shared_input is not None:
            shared_rows = y[attrs["shared_input_offset"] :]
            shared_rows[: len(shared_input)] = shared_input.float() * attrs["shared_input_weight"]
        if group_list is None:
            running_totals = [len(x)]
        elif lists_counts:
            running_totals = group_list.cumsum(0).tolist()
        else:
            running_totals = group_list.tolist()
        output_rows = torch.arange(len(x)) if row_index is None else row_index
        for expert, rows in enumerate(rows_of_each_group("group_list", running_totals, len(x))):
            product = int8_product(x[rows], w[expert]).float()
            if scale is not None:
                product.mul_(scale[expert])
            if pertoken_scale is not None:
                product.mul_(pertoken_scale[rows, None])
            if bias is not None:
                product.add_(bias[expert])
            if logit is not None:
                product.mul_(logit[rows, None])
            y.index_add_(0, checked_indices(output_rows[rows], sizes[0], "row_index", allow_negative=False), product)
        return y

    return run
