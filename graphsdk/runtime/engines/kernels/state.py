"""The kernel of Assign. Inputs, constants and variables need none, because the plan provides their values."""

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.registry import Kernel, kernel


@kernel(ops.Assign)
def assign(node: Node) -> Kernel:
    """The kernel only passes the value on. The rank stores it in the variable once the run has succeeded."""
    return lambda ref, value: value
