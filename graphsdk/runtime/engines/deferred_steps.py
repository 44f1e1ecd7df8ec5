"""Optimiser steps that overwrite their variables only after the rest of a run, so that a failed run changes none."""

from collections.abc import Sequence

import torch

from graphsdk.errors import RuleError
from graphsdk.ir import Node, Value
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of
from graphsdk.ops.optimizers import STATE_PORTS, scalar_ports
from graphsdk.runtime.engines.kernels.optimizers import COEFFICIENTS
from graphsdk.runtime.engines.kernels.registry import IN_PLACE_KERNELS
from graphsdk.runtime.engines.nodes import NodeError, is_resolved
from graphsdk.runtime.engines.plan import KernelCall, Plan
from graphsdk.transforms.optimize.buffers import deferrable_optimizer_steps


class DeferredSteps:
    """The optimiser steps of a graph that run last and in place, with a plan of their own.

    Attributes:
        nodes: The steps, their Assigns and the Casts of master weights, which the graph's main plan leaves out.
        overwritten: The variables that the steps write to.
        other_inputs: The steps' other inputs, which the main plan computes. They must not share a variable's memory.
        plan: It takes the values of all the graph's variables, and then those of `other_inputs`.
    """

    def __init__(self, graph: Graph, variables: Sequence[Node]) -> None:
        steps = {node: results for node, results in deferrable_optimizer_steps(graph).items() if is_resolved(node)}
        self.nodes = {member for node, results in steps.items() for member in (node, *results.assigns)}
        self.overwritten = [node.input(port).node for node in steps for port in STATE_PORTS]
        connected = [value for node in steps for value in _inputs_beside_state(node) if value is not None]
        self.other_inputs = list(dict.fromkeys(connected))

        slot_of_variable = {node: slot for slot, node in enumerate(variables)}
        # The last slot stays None, for absent inputs.
        slot_of = {value: slot for slot, value in enumerate([*self.other_inputs, None], start=len(variables))}
        calls = []
        # Steps that have the same scalars are checked only once.
        self._step_by_scalar_slots: dict[tuple[int, ...], Node] = {}
        for node, results in steps.items():
            state_slots = tuple(slot_of_variable[node.input(port).node] for port in STATE_PORTS)
            input_slots = (*state_slots, *(slot_of[value] for value in _inputs_beside_state(node)))
            kernel = IN_PLACE_KERNELS[node.op](node)
            calls.append(KernelCall(kernel, inputs=input_slots, output=state_slots, last_uses=(), nodes=(node,)))
            if (assign := results.rounded_assign) is not None:
                cast, variable = assign.input("value").node, variable_of(assign)
                self.nodes.update((cast, assign))
                self.overwritten.append(variable)
                slots = slot_of_variable[variable], slot_of_variable[node.input("var").node]
                calls.append(KernelCall(torch.Tensor.copy_, inputs=slots, output=slots[0], last_uses=(), nodes=(cast,)))
            if node.op in COEFFICIENTS:
                self._step_by_scalar_slots[tuple(slot_of[node.input(port)] for port in scalar_ports(node))] = node
        input_count = len(variables) + len(self.other_inputs)
        self.plan = Plan(slots=[None] * (input_count + 1), inputs=list(range(input_count)), steps=calls, outputs=[])

    def check(self, inputs: Sequence[torch.Tensor]) -> None:
        """Raise the error that the plan would raise for these inputs, while no variable is overwritten yet."""
        for slots, node in self._step_by_scalar_slots.items():
            try:
                COEFFICIENTS[node.op](*[float(inputs[slot]) for slot in slots])
            except RuleError as error:
                raise NodeError(node.explain(error)) from None


def _inputs_beside_state(step: Node) -> list[Value | None]:
    """Return the inputs of an optimiser step that are not its state, with None for an absent one."""
    return [step.optional_input(port.name) for port in step.op.ports if port.name not in STATE_PORTS]
