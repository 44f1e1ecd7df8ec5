"""Saying what the dumps lack, and what the check has assumed in its place."""

from collections.abc import Iterator, Sequence

from graphsdk.analysis.dumped_calls import DumpedCommunication
from graphsdk.checker.dumps.world import DumpedWorld
from graphsdk.errors import name_ranks
from graphsdk.support.text import name_some

_LACKS_OF_LEVEL = {
    2: "a dump of level 2 has no groups and no reductions, so reductions are not compared",
    3: "a dump of level 3, or from dump_to_file, has only operators and edges, so it does not tell types, groups, "
    "streams, or the peers of sends and receives",
}
_UNNAMED_GROUPS = (
    "Each call is taken to span all ranks unless its rank_size says otherwise, and no group to have only one rank. "
    "For a full check, dump with DUMP_GE_GRAPH=1"
)


def notes_on_contents(dumps: Sequence[DumpedCommunication]) -> Iterator[str]:
    with_calls = [dump for dump in dumps if dump.calls]
    if not with_calls:
        yield "the dumps hold no collectives, so there is nothing to compare"
    level = max((dump.level for dump in with_calls), default=1)
    if level in _LACKS_OF_LEVEL:
        yield f"{_LACKS_OF_LEVEL[level]}. {_UNNAMED_GROUPS}"
    with_attributes = [dump for dump in with_calls if dump.level < max(_LACKS_OF_LEVEL)]
    if not all(dump.has_inferred_types for dump in with_attributes):
        yield "shapes have not been inferred at this stage, so only the types that were declared are compared"
    if not all(dump.has_streams for dump in with_attributes):
        yield "the dumps do not tell the streams, so only edges fix the order of calls; the stage Build has them"
    if any(call.event.branch for dump in with_calls for call in dump.calls):
        yield "some calls are in branches or loops, which all ranks are taken to run alike"
    if unplaced := sorted({name for dump in dumps for name in dump.unplaced_subgraphs}):
        yield f"no name tells which node runs these subgraphs, so their calls may come anywhere: {name_some(unplaced)}"
    if unknown := sorted({name for dump in dumps for name in dump.unknown_operators}):
        yield f"these operators are not known, so their types and counts are not compared: {name_some(unknown)}"


def notes_on_groups(worlds: Sequence[DumpedWorld]) -> Iterator[str]:
    assumed = [
        f"{group!r} is {' or '.join(map(name_ranks, world.groups[group]))}"
        for world in worlds
        for group in world.assumed_groups
    ]
    if assumed:
        listed = name_some(list(dict.fromkeys(assumed)), separator="; ")
        yield f"a dump does not list a group's members, so those that --group does not give are assumed: {listed}"
