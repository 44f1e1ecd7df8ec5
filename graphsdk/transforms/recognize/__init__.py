"""Finding the operators that an imported model spells out, so that its graph reads well, splits and runs fused.

A formula is replaced only if the operator computes the same function of all inputs. Results can differ by rounding.
"""

from collections.abc import Callable, Sequence

from graphsdk.builder import Replay, remove_dead_nodes, rewrite
from graphsdk.ir import Graph, Node, Value
from graphsdk.transforms.recognize import activations, attention, merged_heads, norms, slices
from graphsdk.transforms.recognize.attention import fused_attention
from graphsdk.transforms.recognize.matching import Replacement

__all__ = ["fused_attention", "recognize"]

_FINDERS_OF_HEADS = (merged_heads.find_merged_heads, merged_heads.find_merged_heads_after_tokens)
_FINDERS = (
    norms.find_norm,
    activations.find_activation,
    slices.find_rotary_positions,
    slices.find_part_of_concatenation,
    attention.find_attention,
)


def recognize(graph: Graph) -> Graph:
    """Return the graph with one node for each norm, activation, rotation and attention that it spells out."""
    graph = _replace_matches(remove_dead_nodes(graph), _FINDERS_OF_HEADS)
    return _replace_matches(graph, _FINDERS)


def _replace_matches(graph: Graph, finders: Sequence[Callable[[Graph, Value], Replacement | None]]) -> Graph:
    replacements: dict[Node, Replacement] = {}
    for node in graph.nodes:
        if len(node.types) == 1 and node.inputs and node.type.shape is not None:
            result = node.outputs[0]
            if found := next(filter(None, (find(graph, result) for find in finders)), None):
                replacements[node] = found

    def replace(replay: Replay, node: Node) -> None:
        result = replacements[node](replay.tensor_for)
        if result is None:
            replay.copy(node)
        else:
            replay.replace(node, [result])

    return rewrite(graph, replacements, replace)
