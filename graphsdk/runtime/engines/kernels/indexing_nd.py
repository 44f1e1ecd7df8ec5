"""The kernel that turns indices into several dimensions into indices into one. GatherNd and ScatterNdUpdate use it."""

import torch

from graphsdk.ir import Node
from graphsdk.ops.indexing_nd import RavelIndices
from graphsdk.runtime.engines.kernels.indexing import checked_indices
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.nodes import NEGATIVE_INDEX_REMEDY


@kernel(RavelIndices)
def ravel_indices(node: Node) -> Kernel:
    sizes = node.static_ints("sizes")
    allow_negative = node.attrs["allow_negative"]

    def run(indices: Tensor) -> Tensor:
        positions = torch.zeros((), dtype=torch.int64)
        for dim, size in enumerate(sizes):
            port = f"indices[..., {dim}]"
            own = checked_indices(
                indices[..., dim], size, port, allow_negative=allow_negative, remedy=NEGATIVE_INDEX_REMEDY
            )
            positions = torch.add(own, positions, alpha=size)
        return positions

    return run
