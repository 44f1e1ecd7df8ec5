import itertools

import torch

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node
from graphsdk.ops.reduce import is_long_sum
from graphsdk.runtime.engines.kernels.linalg import int8_product
from graphsdk.runtime.engines.kernels.nn import softmax_along
from graphsdk.runtime.engines.kernels.reduce import stable_top_k
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, checked_indices, kernel, working_dtype


def _runs(name: str, totals: list[int], rows: int) -> list[slice]:
    bounds = [0, *totals]
    require(
        bounds == sorted(bounds) and bounds[-1] <= rows,
        f"{name} gives the running totals {totals}; they must never fall, nor pass the {rows} rows of x",
    )
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


@kernel(ops.DynamicQuant)
def dynamic_quant(node: Node) -> Kernel:
    wide = working_dtype(node.operands[0].type.dtype)

    def run(x: Tensor, smooth: Tensor | None, group_index: Tensor | None) -> tuple[Tensor, Tensor]:
        t = x.to(wide)
        if smooth is not None and group_index is not None:
            rows = x.numel() // x.shape[-1]
            counts = [run.stop - run.start for run in _runs("group_index", group_index.tolist(), rows)]
            require(sum(counts) == rows, f"group_index must end at the {rows} rows of x")
            smooth = smooth.repeat_interleave(torch.tensor(counts, dtype=torch.int64), 0).reshape(x.shape)
        t = t if smooth is None else t * smooth.to(wide)
        scale = t.abs().amax(-1, keepdim=True) / 127
        y = (t / scale.masked_fill(scale == 0, 1)).round_().clamp_(-127, 127).nan_to_num_(0)
        return y.to(torch.int8), scale.squeeze(-1).float()

    return run


@kernel(ops.MoeGatingTopKSoftmax)
def gating(node: Node) -> Kernel:
    k, wide = node.attrs["k"], working_dtype(node.type.dtype)
    is_long = is_long_sum(node.operands[0].type.sizes, [-1])

    def run(x: Tensor, finished: Tensor | None) -> tuple[Tensor, ...]:
        weights, experts = stable_top_k(softmax_along(x, -1, wide, is_long), k, -1)
        if finished is not None:
            experts = experts.masked_fill(finished.unsqueeze(-1), x.shape[-1])
        rows = torch.arange(experts.numel(), dtype=torch.int32).reshape(k, experts.numel() // k).T
        return weights.to(x.dtype), experts.int(), rows.reshape(experts.shape)

    return run


@kernel(ops.GroupedMatmulFinalizeRouting)
def finalize_routing(node: Node) -> Kernel:
    attrs, sizes = node.attrs, node.type.sizes

    def run(x: Tensor, w: Tensor, *others: Tensor | None) -> Tensor:
        scale, bias, per_token, group_list, shared, logit, row_index, _ = others
        x, w = x.mT if attrs["transpose_x"] else x, w.mT if attrs["transpose_w"] else w
        y = torch.zeros(sizes, dtype=torch.float32)
        if shared is not None:
            y[attrs["shared_input_offset"] :][: len(shared)] = shared.float() * attrs["shared_input_weight"]
        totals = (
            [len(x)]
            if group_list is None
            else (group_list.cumsum(0) if attrs["group_list_type"] else group_list).tolist()
        )
        targets = torch.arange(len(x)) if row_index is None else row_index
        for expert, rows in enumerate(_runs("group_list", totals, len(x))):
            part = int8_product(x[rows], w[expert]).float()
            part = part if scale is None else part.mul_(scale[expert])
            part = part if per_token is None else part.mul_(per_token[rows, None])
            part = part if bias is None else part.add_(bias[expert])
            part = part if logit is None else part.mul_(logit[rows, None])
            y.index_add_(0, checked_indices(targets[rows], sizes[0], "row_index", negative=False), part)
        return y

    return run
