"""Finding the nodes that may write into one of their inputs, which saves memory and copies."""

import collections
from typing import NamedTuple

from graphsdk.builder import Replay, rewrite
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of
from graphsdk.ops.optimizers import STATE_PORTS


def reusable_inputs(graph: Graph) -> dict[Node, int]:
    """Return the nodes that may write their result over an input, each with the position of that input."""
    reusable = {}
    for node in graph.nodes:
        if not (node.traits.can_overwrite_input and node.type.is_static and node.type.dtype in dtypes.FLOATS):
            continue
        if any(value.type.dtype is not node.type.dtype for value in node.operands):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value.type == node.type and _is_unused_after(graph, value, node):
                reusable[node] = index
                break
    return reusable


def _is_unused_after(graph: Graph, value: Value, node: Node) -> bool:
    """Whether nothing can see the value's memory once this node has read it."""
    is_own_memory = value.node.traits.fresh_output and value.index == 0
    users = graph.users[value]
    return is_own_memory and users[-1] is node and all(map(_keeps_no_view, users))


def _keeps_no_view(user: Node | None) -> bool:
    """Whether a user is done with its inputs' memory once it has run. None stands for an output of the graph."""
    if user is None:
        return False
    if user.traits.fresh_output:
        return not user.effect
    if user.traits.sums_elements:  # A sum over no axes returns its input itself.
        summed = user.input(user.op.ports[0].name)
        return user.type.is_static and user.type.shape != summed.type.shape
    return False


def mark_reuse(graph: Graph) -> Graph:
    """Return the graph with `reusable_inputs` recorded in its nodes' provenance. Only dumps use this."""
    reusable = reusable_inputs(graph)

    def mark(replay: Replay, node: Node) -> None:
        replay.copy(node, provenance=node.provenance._replace(reuses_input=reusable[node]))

    return rewrite(graph, reusable, mark)


def _count_assigns(graph: Graph) -> collections.Counter[Node]:
    """Return how many times each variable is assigned."""
    return collections.Counter(variable_of(node) for node in graph.nodes if node.is_assign)


def state_updated_in_place(graph: Graph) -> dict[Node, Node]:
    """Return the variables that may be overwritten during a run, such as a KV cache, each with the node that does so.

    That node gives the variable's next value, and only it and the Assign of that value may read the variable.
    """
    assign_counts = _count_assigns(graph)
    variables_of: dict[Node, list[Node]] = {}
    for assign in graph.nodes:
        if not assign.is_assign:
            continue
        ref, new_value = assign.input("ref"), assign.input("value")
        updater = new_value.node
        state_port = updater.traits.updated_ports.get(new_value.index)
        if state_port is None or updater.input(state_port) != ref:
            continue
        has_other_readers = len(graph.users[ref]) != 2
        if assign_counts[ref.node] == 1 and not has_other_readers:
            variables_of.setdefault(updater, []).append(ref.node)

    in_place = {}
    for updater, variables in variables_of.items():
        if len(variables) == len(updater.traits.updated_ports):  # Its in-place kernel overwrites all of its state.
            in_place.update(dict.fromkeys(variables, updater))
    return in_place


class StepResults(NamedTuple):
    """The nodes that store the results of an optimiser step.

    Attributes:
        assigns: The Assigns of its weight and its moments.
        rounded_assign: If that weight is a master, the Assign that gives a Cast of it to a variable in half precision.
    """

    assigns: list[Node]
    rounded_assign: Node | None


def deferrable_optimizer_steps(graph: Graph) -> dict[Node, StepResults]:
    """Return the optimiser steps whose results go only into variables, each with the nodes that store them.

    Such a step can wait until the rest of the run has succeeded, and then overwrite the variables.
    """
    assign_counts = _count_assigns(graph)

    def only_user_of(value: Value) -> Node | None:
        users = graph.users[value]
        return users[0] if len(users) == 1 else None

    def only_assign_of(new_value: Value) -> Node | None:
        """Return the Assign of a new value, if nothing else uses that value or assigns the variable."""
        assign = only_user_of(new_value)
        if assign is None or not assign.is_assign or assign.input("value") != new_value:
            return None
        return assign if assign_counts[variable_of(assign)] == 1 else None

    def rounded_assign_of(master: Value) -> Node | None:
        cast = only_user_of(master)
        if cast is None or not (cast.traits.copies_input and cast.traits.elementwise):
            return None
        return only_assign_of(cast.outputs[0]) if cast.type.dtype in dtypes.HALVES else None

    def results_of(step: Node) -> StepResults | None:
        assigns = []
        for port, new_value in zip(STATE_PORTS, step.outputs, strict=True):
            assign = only_assign_of(new_value)
            if assign is None or assign.input("ref") != step.input(port):
                return None
            assigns.append(assign)
        weight_assign, *moment_assigns = assigns
        rounded_assign = rounded_assign_of(weight_assign.outputs[0])
        last_assigns = [rounded_assign or weight_assign, *moment_assigns]
        is_read = any(graph.users[assign.outputs[0]] for assign in last_assigns)
        return None if is_read else StepResults(assigns, rounded_assign)

    found = {node: results_of(node) for node in graph.nodes if node.traits.optimizer_step}
    return {node: results for node, results in found.items() if results is not None}


def steps_that_own_their_moments(graph: Graph) -> set[Node]:
    """Return the optimiser steps whose old moments nothing else reads, and whose new moments replace them.

    Under ZeRO, such a step cannot be deferred, because it updates a slice of a weight that is then gathered.
    """

    def is_replaced_by(ref: Value, new_value: Value) -> bool:
        users = graph.users[ref]
        if not ref.node.is_variable or len(users) != 2:
            return False
        assign = users[1]
        return assign is not None and assign.is_assign and assign.inputs == (ref, new_value)

    steps = set()
    for node in graph.nodes:
        if node.traits.optimizer_step:
            _, new_m, new_v = node.outputs
            if is_replaced_by(node.input("m"), new_m) and is_replaced_by(node.input("v"), new_v):
                steps.add(node)
    return steps
