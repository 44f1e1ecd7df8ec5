"""The table of the rules, each of which writes the instructions of one node.

A rule gets only nodes whose shapes and static inputs are known, whose tensors are not empty, and that its `when`
accepts. It reads the inputs through the assembler, and returns a View or an Expression for each output. A result in
fp32 is then rounded to the output's dtype. For an output that nothing reads, it may return None.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphsdk.ir import Node, OpDef, OpTable
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.expressions import FLOAT_TYPES, Expression
from graphsdk.runtime.engines.native.views import View
from graphsdk.runtime.engines.nodes import kernel_inputs

Result = View | Expression
Results = Result | Sequence[Result | None]
Writer = Callable[[Assembler, Node], Results]


class NativeRule(NamedTuple):
    write: Writer
    when: Callable[[Node], bool]
    is_view: bool  # whether it only looks at its input in another way, which costs torch nothing either


RULES: OpTable[NativeRule] = OpTable("rule for the native engine")


def rule(
    *operators: OpDef, when: Callable[[Node], bool] = lambda node: True, is_view: bool = False
) -> Callable[[Writer], Writer]:
    """Return a decorator that makes its function the rule of these operators."""

    def register(write: Writer) -> Writer:
        RULES.register(*operators)(NativeRule(write, when, is_view))
        return write

    return register


def has_only_floats(node: Node) -> bool:
    """Whether every tensor that the node computes with is fp32, fp16 or bf16."""
    return all(value.type.dtype in FLOAT_TYPES for value in kernel_inputs(node, node.inputs) if value)
