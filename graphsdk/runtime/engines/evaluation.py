"""Making the kernel of a node that does not communicate, and computing a single node with it."""

from collections.abc import Sequence
from typing import Any

import torch

from graphsdk.errors import RuleError
from graphsdk.ir import Node, Value
from graphsdk.ir.dtypes import Array
from graphsdk.runtime.engines.kernels import KERNELS, Kernel
from graphsdk.runtime.engines.kernels.registry import KERNEL_LIMITS
from graphsdk.runtime.engines.nodes import NodeError, kernel_inputs
from graphsdk.runtime.engines.plan import outputs_of, resolved
from graphsdk.runtime.engines.tensors import to_array, to_tensor
from graphsdk.transforms.decompose import decomposition_as_graph


def lacks_kernel(node: Node) -> bool:
    """Whether no ordinary kernel takes the node. If its operator has a decomposition, it then runs as that."""
    return node.op not in KERNELS or (node.op in KERNEL_LIMITS and not KERNEL_LIMITS[node.op](node))


def make_kernel(node: Node) -> Kernel:
    """Return the kernel of a node whose shapes and static inputs are known."""
    return _interpret_decomposition(node) if lacks_kernel(node) else KERNELS[node.op](node)


def evaluate(node: Node, inputs: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor]:
    """Compute a node's outputs from all of its inputs, the static ones too."""
    kernel = make_kernel(resolved(node, inputs))
    return outputs_of(kernel(*kernel_inputs(node, inputs)))


def evaluate_on_arrays(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    """Compute one node for constant folding."""
    tensors = [None if array is None else to_tensor(array) for array in arrays]
    try:
        results = evaluate(node, tensors)
    except RuleError as error:
        raise NodeError(node.explain(error)) from None
    return [to_array(tensor.contiguous()) for tensor in results]


def _interpret_decomposition(node: Node) -> Kernel:
    """Return a slow kernel that computes the decomposition node by node.

    The compiler replaces such nodes beforehand. This serves where it cannot: in a run that keeps the graph as it was
    written, and for a decomposition that needs to know the feeds' shapes.
    """
    graph = decomposition_as_graph(node)

    def run(*inputs: torch.Tensor | None) -> Any:
        connected = [tensor for tensor in inputs if tensor is not None]
        tensors: dict[Value, torch.Tensor] = {}
        for inner in graph.nodes:
            if inner.is_input:
                results: Sequence[torch.Tensor] = [connected[inner.attrs["index"]]]
            elif inner.is_constant:
                results = [to_tensor(inner.attrs["value"].read().copy())]
            else:
                results = evaluate(inner, [None if value is None else tensors[value] for value in inner.inputs])
            tensors.update(zip(inner.outputs, results, strict=True))
        outputs = [tensors[value] for value in graph.outputs]
        return outputs[0] if len(outputs) == 1 else outputs

    return run
