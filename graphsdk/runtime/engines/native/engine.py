"""The state that all of a rank's native programs share, and which nodes the engine has kernels for."""

from graphsdk.ir import Node, TensorType
from graphsdk.ir.dtypes import BLOCKS
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.native.arena import Arena
from graphsdk.runtime.engines.native.encoding import MAX_DIMS
from graphsdk.runtime.engines.native.processor import Processor
from graphsdk.runtime.engines.native.rules import RULES
from graphsdk.runtime.engines.native.weights import WeightStore
from graphsdk.runtime.engines.nodes import is_resolved, kernel_inputs
from graphsdk.runtime.engines.schedule import needs_no_call

# The core reads weights in half types as they are, shares one rounded input among products, and reads a cache where a
# Scatter has left it. These passes would only cost time, and copies of weights.
NEEDLESS_PASSES = ("WidenMatmuls", "MergeMatmuls", "FuseCachedAttention")


class NativeEngine:
    """One rank's threads, arena and weights."""

    def __init__(self, thread_count: int | None) -> None:
        self.processor = Processor(thread_count)
        self.arena = Arena()
        self.weights = WeightStore(self.processor, self.arena)

    def return_free_memory(self) -> None:
        self.arena.release()
        self.weights.release_unused_memory()


def knows_operator_of(node: Node) -> bool:
    """Whether the engine has a kernel for at least some nodes of this operator."""
    return node.op in RULES


def knows_operators_of(graph: Graph) -> bool:
    """Whether the graph is likely to run natively throughout. Only the shapes of a run can tell for sure."""

    def is_given(node: Node) -> bool:
        is_size = len(node.types) == 1 and node.type.known is not None
        return is_size or node.is_input or node.is_constant or node.is_variable

    return all(is_given(node) or knows_operator_of(node) for node in graph.nodes)


def has_kernel_for(node: Node) -> bool:
    """Whether the engine can compute this node, whose graph has the shapes of a run."""
    rule = RULES.get(node.op)
    if rule is None or not is_resolved(node):
        return False
    types = (*node.types, *(value.type for value in kernel_inputs(node, node.inputs) if value))
    return all(map(_is_held_by_views, types)) and rule.when(node)


def has_kernels_for(graph: Graph) -> bool:
    """Whether the engine can compute every node that has work to do."""
    has_plain_outputs = all(_is_held_by_views(value.type) and value.type.dtype not in BLOCKS for value in graph.outputs)
    return has_plain_outputs and all(needs_no_call(graph, node, ()) or has_kernel_for(node) for node in graph.nodes)


def _is_held_by_views(type: TensorType) -> bool:
    return type.is_static and 0 not in type.sizes and len(type.sizes) <= MAX_DIMS
