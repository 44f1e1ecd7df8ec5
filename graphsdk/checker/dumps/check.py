"""`check_dumps`, which checks the graphs that a job's ranks have dumped, one after the other."""

from collections.abc import Container, Mapping, Sequence

from graphsdk.analysis.dumped_calls import UNNAMED_GROUP, DumpedCommunication, in_sequence
from graphsdk.checker.dumps import doubts
from graphsdk.checker.dumps.certainty import check_world, once_for_each_code
from graphsdk.checker.dumps.matching import match_graphs
from graphsdk.checker.dumps.notes import notes_on_contents, notes_on_groups
from graphsdk.checker.dumps.transfers import check_transfer_counts, with_peers
from graphsdk.checker.dumps.world import DumpedWorld, make_world, smallest_world
from graphsdk.checker.findings import Finding, finding
from graphsdk.checker.groups import size_faults
from graphsdk.checker.outcome import CheckOutcome
from graphsdk.errors import ConfigError, suggestion
from graphsdk.ir.node import WORLD_GROUP, RankSets
from graphsdk.support.text import name_some
from graphsdk.topology.table import MAX_RANKS


def check_dumps(
    graphs: Mapping[int, Sequence[tuple[int, DumpedCommunication]]],
    world_size: int | None,
    groups: Mapping[str, RankSets],
    *,
    ranks_are_assumed: bool = False,
) -> CheckOutcome:
    """Check each rank's graphs, which come with their ids in the order in which they were compiled.

    Without a `world_size` there is one rank, which is checked by itself.
    """
    every_dump = list({id(dump): dump for own in graphs.values() for _, dump in own}.values())
    notes = list(notes_on_contents(every_dump))
    if world_size is None:
        return _check_alone(every_dump, groups, notes)
    needed_size = smallest_world(call.event for dump in every_dump for call in dump.calls)
    size = world_size
    if ranks_are_assumed and size < needed_size <= MAX_RANKS:
        notes.append(f"the calls need {needed_size} ranks or more, and those without a dump are taken to fit")
        size = needed_size
    _check_given_groups(groups, every_dump, graphs, size)

    def check_together(by_rank: Mapping[int, Sequence[DumpedCommunication]]) -> tuple[DumpedWorld, list[Finding]]:
        dumps = {rank: own[0] if len(own) == 1 else in_sequence(own) for rank, own in by_rank.items()}
        world = make_world(with_peers(dumps, size), size, groups, ranks_are_assumed=ranks_are_assumed)
        has_streams = all(dump.has_streams for dump in dumps.values())
        open_order = doubts.OTHER_STREAMS if has_streams else doubts.NO_STREAMS
        return world, check_world(world, open_order) + check_transfer_counts(dumps, size)

    findings = []
    worlds = []
    for match in match_graphs(graphs, communicates=lambda dump: bool(dump.calls)):
        world, found = check_together(match.by_rank)
        worlds.append(world)
        findings += found if match.is_certain else _as_warnings(found, doubts.OTHER_GRAPHS)
    if len(worlds) > 1 and _has_errors(findings):
        _, across_graphs = check_together({rank: [dump for _, dump in own] for rank, own in graphs.items()})
        if not _has_errors(across_graphs):
            findings = _as_warnings(findings, doubts.PARTNER_IN_OTHER_GRAPH)
    findings.sort(key=lambda item: item.severity != "error")
    return CheckOutcome(len(graphs), findings, [*notes, *notes_on_groups(worlds)])


def _has_errors(findings: Sequence[Finding]) -> bool:
    return any(item.severity == "error" for item in findings)


def _as_warnings(findings: Sequence[Finding], doubt: doubts.Doubt) -> list[Finding]:
    return [doubts.as_uncertain(item, doubt) if item.severity == "error" else item for item in findings]


def _check_given_groups(
    groups: Mapping[str, RankSets], dumps: Sequence[DumpedCommunication], ranks: Container[int], world_size: int
) -> None:
    """Refuse a group that would have no effect, or that cannot be."""
    used = sorted({call.event.group for dump in dumps for call in dump.calls} - {WORLD_GROUP})
    for name, sets in groups.items():
        members = [rank for own in sets for rank in own]
        if max(members) >= world_size:
            raise ConfigError(f"--group {name} holds rank {max(members)}, but the world has {world_size} ranks")
        if any(dump.calls and dump.level > 1 for dump in dumps):
            raise ConfigError(
                f"--group {name} cannot be followed, because these dumps do not name their groups; "
                "leave it out, or dump with DUMP_GE_GRAPH=1"
            )
        if name not in used and any(rank in ranks for rank in members):
            raise ConfigError(
                f"--group {name}: no call uses this group{suggestion(name, used)}; "
                f"the dumps have {name_some(used) or 'none but the world'}"
            )


def _check_alone(
    dumps: Sequence[DumpedCommunication], groups: Mapping[str, RankSets], notes: list[str]
) -> CheckOutcome:
    """Check that the calls of a rank, whose number is not known, agree on the size of each group."""
    if groups:
        raise ConfigError("--group needs to know the ranks; pass --rank-table FILE or --nproc N too")
    events = [call.event for dump in dumps for call in dump.calls]
    if events:
        notes.append(
            "the dumps of one rank can only be checked for the sizes of their groups; pass those of the other ranks "
            "too, or --nproc N if all ranks run the same graph"
        )
    sizing = {event.group: event for event in reversed(events) if event.rank_size and event.group != UNNAMED_GROUP}
    findings = []
    for event in events:
        first = sizing.get(event.group, event)
        for code, problem in size_faults(event, first.rank_size) if first.rank_size else ():
            message = f"{event.name} {problem}, but {first.name} gives its group rank_size={first.rank_size}"
            item = finding(code, message, {0: event.label})
            findings.append(doubts.as_uncertain(item, doubts.CONDITIONAL) if event.branch else item)
    return CheckOutcome(1, once_for_each_code(findings), notes)
