"""`infer_layouts`, which shows users the layouts that the checker's findings rest on."""

from graphsdk.analysis.communication import trace_of
from graphsdk.analysis.layouts import infer_world
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.checker.check import graphs_to_check
from graphsdk.checker.deadlock import check_communication
from graphsdk.checker.findings import raise_errors
from graphsdk.checker.forms import with_composites_decomposed, with_products_unfused
from graphsdk.errors import ConfigError
from graphsdk.ir.graph import Graphs


def infer_layouts(graphs: Graphs, nproc: int | None = None, *, rank: int = 0) -> dict[str, dict[str, int | str]]:
    """Work out from the graphs alone how each value of one rank lies on the ranks of each of its groups.

    Args:
        graphs: One Graph that every rank runs, a Program, or a list with a Graph for each rank.
        nproc: The number of ranks. It is needed only with a single Graph.
        rank: The rank whose values and groups are described.

    Returns:
        For each value by name, a dict by group. It holds the dimension that is split, "replicated", "partial" or
        "unknown". A node's first output has the node's name, and any other is `<node>:<index>`. A group that smaller
        groups divide, as they do the world of a mesh, is left out.

    Raises:
        CheckError: The ranks' collectives do not fit together.
        ConfigError: `nproc` is missing for a single Graph, or `rank` is not one of the ranks.
    """
    per_rank = graphs_to_check(graphs, nproc)
    if type(rank) is not int or not 0 <= rank < len(per_rank):
        raise ConfigError(f"rank must be from 0 to {len(per_rank) - 1}; got {rank!r:.60}")
    traces = {graph: trace_of(graph) for graph in dict.fromkeys(per_rank)}
    raise_errors(check_communication({own: traces[graph] for own, graph in enumerate(per_rank)}, len(per_rank)))
    names = {
        value.name: value.name if value.index else node.name for node in per_rank[rank].nodes for value in node.outputs
    }
    result: dict[str, dict[str, int | str]] = {name: {} for name in names.values()}
    for inference, graph_numbers in infer_world(with_products_unfused(with_composites_decomposed(per_rank))):
        if rank in graph_numbers:
            joints = {joint.values[graph_numbers[rank]].name: joint for joint in reversed(inference.joints)}
            for full_name, name in names.items():
                layout = _in_users_terms(joints[full_name], inference.facts) if full_name in joints else "unknown"
                result[name][inference.facts.axis.name] = layout
    return result


def _in_users_terms(joint: JointValue, facts: Facts) -> int | str:
    if joint in facts.equal:
        return "replicated"
    terms = {layout.dim if layout.is_split else layout.kind for layout in facts.possible[joint]}
    return terms.pop() if len(terms) == 1 else "unknown"
