"""Assigning nodes to the steps of a pipeline, and carrying that over to the graphs that are made from them.

Only activations, what follows from them, and the update belong to a step. Any other node, such as a weight or a mask,
is repeated on each stage that reads it.
"""

import bisect
from collections.abc import Mapping, Sequence

from graphsdk.analysis.linearity import is_addition
from graphsdk.ir import Graph, Node
from graphsdk.transforms.shard.schemes.microbatches import Markers
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.schedule import Steps

StepsByName = dict[str, int]


def chunks_by_name(forward_nodes: Sequence[Node], cuts: Sequence[int]) -> dict[str, int]:
    return {node.name: bisect.bisect_right(cuts, position) for position, node in enumerate(forward_nodes)}


def assign_steps(
    graph: Graph, phases: Phases, chunks: Mapping[str, int], steps: Steps, has_microbatches: bool
) -> StepsByName:
    """Return the step of each node that has one. `chunks` has the chunk of each activation of the forward pass."""
    found: StepsByName = {}
    variable_shapes = {node.type.shape for node in phases.trained}
    for node in graph.nodes:
        earlier = [found[value.node.name] for value in node.operands if value.node.name in found]
        if node.is_variable or node.is_constant:
            continue
        if node.name in chunks:
            # An imported model assigns its running statistics at the end, but they belong to their layer's stage.
            own = 0 if node.is_assign else chunks[node.name]
        elif node.is_assign or (node in phases.update and node in phases.activations):
            own = steps.final
        elif node in phases.activations:
            chunk = chunks.get(node.provenance.gradient_of or "", steps.chunk_count - 1)
            own = steps.backward_of(chunk)
        else:
            continue
        # With micro-batches, such sums come after a total, which puts them in the final step anyway.
        if is_addition(node) and not has_microbatches:
            stages = {steps.stage_of(step) for step in earlier if step != steps.final}
            is_tied_gradient = node in phases.backward and node.type.shape in variable_shapes and len(stages) > 1
            if is_tied_gradient or _adds_penalty(node, phases):
                own = steps.final
        found[node.name] = max([own, *earlier])
    return found


def _adds_penalty(addition: Node, phases: Phases) -> bool:
    """Return whether a node adds a number that is computed from weights alone, which may lie on any stage."""
    terms = [value.node for value in addition.operands]
    return addition.type.shape == () and any(node.inputs and node not in phases.from_feeds for node in terms)


def carry_steps(
    graph: Graph, origins: Mapping[str, str], earlier_steps: StepsByName, markers: Markers, steps: Steps
) -> StepsByName:
    """Return the steps of a graph that a RankWriter wrote, given those of the graph that it split."""
    repeated = markers.repeated_nodes(graph)
    found: StepsByName = {}
    for node in graph.nodes:
        sources = [value.node for value in node.operands]
        after = [steps.final if markers.combines(own) else found[own.name] for own in sources if own.name in found]
        if markers.combines(node):
            found[node.name] = max(after, default=0)
        elif node.is_assign and markers.slices:
            found[node.name] = steps.final
        elif after or node.name in earlier_steps:
            step = max([earlier_steps.get(origins[node.name], 0), *after])
            found[node.name] = min(step, steps.final - 1) if node in repeated else step
    return found
