"""The nodes that their operator's rule does not cover.

An export writes such a node as its decomposition, and the onnxruntime engine leaves it to torch.
"""

from collections.abc import Callable

from graphsdk.formats.onnx.emitter import RULES
from graphsdk.ir import Node, OpTable

_LIMITS: OpTable[Callable[[Node], bool]] = OpTable("limit of its rule for ONNX")
# Registers a function that tells whether the operator's rule covers a node.
rule_covers = _LIMITS.register


def is_beyond_rule(node: Node) -> bool:
    """Whether the operator has a rule, but not for this node."""
    return node.op in _LIMITS and not _LIMITS[node.op](node)


def lacks_onnx_rule(node: Node) -> bool:
    return node.op not in RULES or is_beyond_rule(node)
