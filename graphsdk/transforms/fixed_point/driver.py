"""`fixed_point`, which walks a graph and applies each node's rule."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from graphsdk import ops
from graphsdk.analysis.incomplete import refuse_incomplete
from graphsdk.builder import node_of, remove_dead_nodes, value_of
from graphsdk.errors import ConfigError, GraphError, RuleError
from graphsdk.ir import Node, dtypes
from graphsdk.ir.graph import Graph, GraphsT, graph_per_rank, map_graphs
from graphsdk.ops import fixed
from graphsdk.ops.control import branches
from graphsdk.transforms.decompose import decompose
from graphsdk.transforms.fixed_point.converter import Arithmetic, Converter, Tensor, is_float, touches_floats
from graphsdk.transforms.fixed_point.rules import RULES
from graphsdk.transforms.fixed_point.separate_sums import with_separate_sums

_WHERE_LISTED = "docs/operator-support.md shows which operators have one"


def fixed_point(
    graph: GraphsT, frac_bits: int = 24, *, rounding: fixed.Rounding = "stochastic", exact_functions: bool = False
) -> GraphsT:
    """Convert every float operation, gradients and optimiser included, to saturating int32 fixed point.

    The result is still fed floats, and gives its float outputs as doubles. Nodes without floats stay as they are.
    docs/fixed-point.md describes the arithmetic.

    Args:
        graph: A Graph, a list with one for each rank, or a Program. To split a model too, call `shard` first.
        frac_bits: How many of the 32 bits hold the fraction. It is an even number from 2 to 30.
        rounding: How products are rounded. "stochastic" is pseudo-stochastic, and gives the same bits in every run.
            "nearest" rounds to the nearest value, with ties to even.
        exact_functions: Whether Sigmoid, Tanh and Rsqrt give the nearest fixed value, as a full table would. By
            default they use polynomials.

    Returns:
        A new Graph, list or Program, whichever was given.

    Raises:
        ConfigError: `frac_bits` or `rounding` has a value that is not allowed.
        GraphError: A node has no fixed-point form, a variable's initial value does not fit, or the graph is in fixed
            point already. The message names the node.
    """
    if not isinstance(frac_bits, int | np.integer) or frac_bits not in fixed.FRAC_BITS:
        raise ConfigError(f"frac_bits must be even, from 2 to 30; got {frac_bits!r:.40}")
    if rounding not in get_args(fixed.Rounding):
        raise ConfigError(f"rounding must be 'stochastic' or 'nearest'; got {rounding!r:.40}")
    refuse_incomplete(graph_per_rank(graph, None), "compute in fixed point with")
    arithmetic = Arithmetic(int(frac_bits), rounding, bool(exact_functions))
    return map_graphs(lambda own: _convert_graph(own, arithmetic, is_branch=False), graph)


def _convert_graph(graph: Graph, arithmetic: Arithmetic, *, is_branch: bool) -> Graph:
    """Convert one graph. A branch of an If takes and gives fixed values, where any other graph has doubles."""
    graph = _decompose_unruled(with_separate_sums(remove_dead_nodes(graph)))
    converter = Converter(graph, arithmetic)
    replay = converter.replay
    for node in graph.nodes:
        with replay.at(node):
            try:
                _convert_node(converter, node, is_branch=is_branch)
            except RuleError as error:
                raise _refusal(node, error) from None
    if not is_branch:
        for value in filter(is_float, dict.fromkeys(graph.outputs)):
            with replay.at(value.node):
                doubles = fixed.FromFixed(converter.tensor(value), frac_bits=converter.frac_bits)
            replay.values[value] = value_of(doubles)
    return remove_dead_nodes(replay.finish())


def _refusal(node: Node, problem: object) -> GraphError:
    return GraphError(f"fixed_point: {node.explain(problem)}")


def _lacks_rule(node: Node) -> bool:
    return node.op not in RULES and touches_floats(node)


def _decompose_unruled(graph: Graph) -> Graph:
    """Replace each operator that has no rule by its decomposition, or say which step of that has no rule either."""
    decomposed = decompose(graph, _lacks_rule)
    if decomposed is graph:
        return graph
    for node in graph.nodes:
        if node.op.rules.decomposition is None or not _lacks_rule(node):
            continue
        for step in decomposed.nodes:
            is_part_of_node = node.name in (step.name, step.name.rpartition("/")[0])
            if is_part_of_node and _lacks_rule(step):
                problem = f"{node.op.name} has no fixed-point form, because it is computed with {step.op.name}"
                raise _refusal(node, f"{problem}; {_WHERE_LISTED}")
    return decomposed


def _convert_node(converter: Converter, node: Node, *, is_branch: bool) -> None:
    if node.traits.saturates:  # Only the fixed-point operators do.
        raise RuleError("the graph is in fixed point already")
    if not node.is_if and not touches_floats(node):
        converter.replay.copy(node)
    elif node.is_input and is_branch:
        converter.replay.copy(node, attrs={**node.attrs, "dtype": dtypes.INT32})
    elif node.op in RULES:
        _apply_rule(converter, node)
    else:
        raise RuleError(f"{node.op.name} has no fixed-point form; {_WHERE_LISTED}")


def _apply_rule(converter: Converter, node: Node) -> None:
    """Apply the node's rule, and name what it adds after the node, so that reports and fetches use the user's names."""
    draft = converter.draft
    node_count = len(draft.nodes)
    results = RULES[node.op](converter, node)
    if results is None:
        return
    outputs: Sequence[Tensor] = [results] if isinstance(results, Tensor) else results
    converter.replay.replace(node, outputs)
    for added in draft.nodes[node_count:]:
        if added is node_of(outputs[0]) and not node.is_input:  # An input keeps its name, which feeds go by.
            draft.rename(added, node.name)
        elif added.traits.saturates or added.effect:
            draft.rename(added, draft.fresh_name(f"{node.name}/{added.op.name}"))


@RULES.register(ops.If)
def _if(converter: Converter, node: Node) -> None:
    arithmetic = Arithmetic(converter.frac_bits, converter.rounding, converter.exact_functions)
    attrs = {name: _convert_graph(branch, arithmetic, is_branch=True) for name, branch in branches(node).items()}
    converter.replay.copy(node, attrs=attrs)
