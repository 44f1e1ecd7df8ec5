"""The table of the rules that write torch code.

A rule's parameters name what it needs: a port, which gives an Argument, an attribute, `node`, `code`, or `y` for the
type of the first output. It returns the expression of the result, or a list with one for each output. Outputs that
nothing reads are dropped with their statements.

A rule must give new memory wherever `state` expects it, and it overwrites the ports that its operator updates.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from graphsdk.ir import Node, OpDef, OpTable
from graphsdk.ir.rule import Rule

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: OpTable[Rule] = OpTable("rule that writes torch code")
_LIMITS: OpTable[Callable[[Node], bool]] = OpTable("limit of its rule")


def rule(*ops: OpDef, when: Callable[[Node], bool] | None = None) -> Callable[[Function], Function]:
    """Make a function the rule of these operators. With `when`, the nodes that it refuses are decomposed."""

    def register(function: Function) -> Function:
        for op in ops:
            ports = [port.name for port in op.ports]
            RULES.register(op)(
                Rule(f"the torch rule of {op.name}", function, ports, op.attributes, ("node", "y", "code"))
            )
            if when is not None:
                _LIMITS.register(op)(when)
        return function

    return register


def has_rule(node: Node) -> bool:
    return node.op in RULES and (node.op not in _LIMITS or _LIMITS[node.op](node))
