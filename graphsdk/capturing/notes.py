"""The sentences that say how much of a script was checked."""

from collections.abc import Sequence

from graphsdk.capturing.conductor import Conductor, RankGraph
from graphsdk.checker.findings import ranks_by_value
from graphsdk.errors import SourceLocation, name_ranks
from graphsdk.ir.graph import Graph
from graphsdk.support.text import name_some

WHAT_A_PASS_COVERS = (
    "this covers the branches that these arguments and data took on this number of ranks, and no others"
)
_MAX_LISTED = 3


def on_progress(conductor: Conductor, max_collectives: int, max_seconds: float) -> list[str]:
    counts = sorted(map(len, conductor.exchange.calls))
    calls = f"{counts[0]:,}" if counts[0] == counts[-1] else f"{counts[0]:,} to {counts[-1]:,}"
    calls += " collective" if counts[0] == counts[-1] == 1 else " collectives"
    reports = dict(sorted(conductor.reports.items()))
    endings = {report.ending for report in reports.values()}
    if endings == {"finished"}:
        if not any(conductor.exchange.groups):
            return ["the script never called init_process_group, so its ranks had nothing to agree on"]
        return [f"the script ran to its end, with {calls} on each rank"]
    is_timed_out = "time limit" in endings or (not conductor.hangs and endings <= {"finished", "stopped"})
    if "collective limit" in endings:
        limit = f"--max-collectives {max_collectives}"
    elif is_timed_out:
        limit = f"--max-seconds {max_seconds:g}"
    else:
        return [f"the check ended there, after {calls} on each rank"]
    places = {
        rank: "had ended" if report.ending == "finished" else f"at {report.place}" for rank, report in reports.items()
    }
    places |= {rank: f"waiting at {own.call.label}" for rank, own in conductor.left_waiting.items()}
    where = _listed([f"{name_ranks(ranks)} {text}" for text, ranks in ranks_by_value(places).items()])
    return [f"{limit} stopped the script after {calls} on each rank, and the rest is not checked: {where}"]


def on_graphs(ranks: Sequence[RankGraph], *, shapes_only: bool) -> list[str]:
    remarks = []
    if shapes_only:
        remarks.append("without values, nothing shows which weights differ by rank, so few wrong numbers can be found")
    if not all(rank.is_whole for rank in ranks):
        count = sum(node.traits.collective is not None for node in ranks[0].graph.nodes)
        remarks.append(f"wrong numbers were looked for up to rank 0's collective {count:,}, and hangs after that too")
    if opaque := opaque_operators([rank.graph for rank in ranks]):
        remarks.append(
            f"no layout is followed through these operators, which graphsdk does not know: {_listed(opaque)}"
        )
    if places := list(dict.fromkeys(place for rank in ranks for place in rank.baked_in)):
        remarks.append(f"values reached Python, where other values may lead elsewhere: {_listed(places)}")
    return remarks


def opaque_operators(graphs: Sequence[Graph]) -> list[str]:
    """Return each operator that graphsdk does not know, with the first line that uses it."""
    lines: dict[str, SourceLocation | None] = {}
    for graph in graphs:
        for node in graph.opaque_nodes:
            lines.setdefault(node.attrs["op_type"], node.source)
    return [f"{name} at {line}" if line else name for name, line in lines.items()]


def _listed(items: Sequence[str]) -> str:
    return name_some(items, "; ", at_most=_MAX_LISTED)
