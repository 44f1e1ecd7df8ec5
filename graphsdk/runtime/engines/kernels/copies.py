"""The kernels that pass their input on, perhaps in another dtype."""

from graphsdk import ops
from graphsdk.ir import Node, dtypes
from graphsdk.runtime.engines.kernels.packed import unpacked
from graphsdk.runtime.engines.kernels.registry import Kernel, identity, kernel
from graphsdk.runtime.engines.tensors import TORCH


@kernel(ops.Cast)
def cast(node: Node) -> Kernel:
    source_dtype = node.input("x").type.dtype
    result_dtype = TORCH[node.type.dtype]
    if source_dtype in dtypes.BLOCKS:
        return lambda x: unpacked(x, source_dtype).to(result_dtype)
    return lambda x: x.to(result_dtype)


@kernel(ops.Identity, ops.StopGradient)
def pass_on(node: Node) -> Kernel:
    return identity
