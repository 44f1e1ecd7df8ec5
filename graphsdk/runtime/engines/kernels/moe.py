"""The kernels of a mixture of experts: quantising tokens, choosing experts, and combining their products."""

from typing import Any

import torch

from graphsdk import ops
from graphsdk.formats.torch.standalone import experts
from graphsdk.ir import Node
from graphsdk.ops.reduce import is_long_sum
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.nn import softmax_along
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.kernels.search import stable_top_k


@kernel(ops.DynamicQuant)
def dynamic_quant(node: Node) -> Kernel:
    return experts.dynamic_quant


@kernel(ops.MoeGatingTopKSoftmax)
def gating(node: Node) -> Kernel:
    k = node.attrs["k"]
    compute_dtype = working_dtype(node.type.dtype)
    is_long = is_long_sum(node.input("x").type.sizes, [-1])

    def run(x: Tensor, finished: Tensor | None) -> tuple[Tensor, ...]:
        weights, chosen = stable_top_k(softmax_along(x, -1, compute_dtype, is_long), k, -1)
        if finished is not None:
            chosen = chosen.masked_fill(finished.unsqueeze(-1), x.shape[-1])
        rows = torch.arange(chosen.numel(), dtype=torch.int32).reshape(k, chosen.numel() // k).T
        return weights.to(x.dtype), chosen.int(), rows.reshape(chosen.shape)

    return run


@kernel(ops.GroupedMatmulFinalizeRouting)
def finalize_routing(node: Node) -> Kernel:
    attrs = node.attrs
    settings = {name: attrs[name] for name in ("shared_input_weight", "shared_input_offset")}
    settings |= {"are_counts": bool(attrs["group_list_type"]), "row_count": node.type.sizes[0]}
    optional_ports = [port.name for port in node.op.ports[2:]]

    def run(x: Tensor, w: Tensor, *optional_inputs: Tensor | None) -> Tensor:
        pairs = zip(optional_ports, optional_inputs, strict=True)
        given: dict[str, Any] = {port: own for port, own in pairs if own is not None}
        x = x.mT if attrs["transpose_x"] else x
        w = w.mT if attrs["transpose_w"] else w
        return experts.finalize_routing(x, w, **given, **settings)

    return run
