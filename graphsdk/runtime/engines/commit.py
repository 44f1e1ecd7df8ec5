"""Optimiser steps that overwrite their variables, after the rest of a run. So a run that fails changes none."""

from collections.abc import Sequence

import torch

from graphsdk.errors import RuleError
from graphsdk.ir import Node, Value
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.kernels.optimizers import adam_numbers
from graphsdk.runtime.engines.kernels.registry import IN_PLACE_KERNELS
from graphsdk.runtime.engines.plan import NodeError, Plan, Step, is_resolved
from graphsdk.transforms.optimize.buffers import final_updates


class Commit:
    """Its plan takes the graph's variables, and then `needs`, which must share no memory with them."""

    def __init__(self, graph: Graph, variables: Sequence[Node]) -> None:
        updates = {node: assigns for node, assigns in final_updates(graph).items() if is_resolved(node)}
        self.nodes = {member for node, assigns in updates.items() for member in (node, *assigns)}
        self.overwritten = [value.node for node in updates for value in node.operands[:3]]
        self.needs: list[Value] = list(dict.fromkeys(value for node in updates for value in node.operands[3:]))
        own = {node: slot for slot, node in enumerate(variables)}
        given = {value: slot for slot, value in enumerate(self.needs, len(own))}
        steps = []
        for node in updates:
            state = tuple(own[value.node] for value in node.operands[:3])
            sources = (*state, *(given[value] for value in node.operands[3:]))
            steps.append(Step(IN_PLACE_KERNELS[node.op](node), sources, state, (), (node,)))
        count = len(own) + len(given)
        self.plan = Plan([None] * count, list(range(count)), steps, [])
        self._settings = {step.inputs[3:-1]: step.nodes[0] for step in steps}

    def check(self, tensors: Sequence[torch.Tensor]) -> None:
        """Raise what the steps would, while nothing is overwritten yet."""
        for slots, node in self._settings.items():
            try:
                adam_numbers(node, [float(tensors[slot]) for slot in slots])
            except RuleError as error:
                raise NodeError(node.explain(error)) from None
