"""The reasons for which a finding in a dump may be false."""

import dataclasses
from typing import NamedTuple

from graphsdk.checker.findings import Finding


class Doubt(NamedTuple):
    reason: str
    advice: str  # how to find out


UNNAMED_GROUPS = Doubt("the dumps do not name the groups", "dump again with DUMP_GE_GRAPH=1")
OTHER_STREAMS = Doubt(
    "the calls are not on one stream, and no edge fixes their order", "order the calls with control edges"
)
NO_STREAMS = Doubt(
    "no edge fixes the order of the calls, and the dumps do not tell their streams",
    "check the stage Build, dumped with DUMP_GE_GRAPH=1",
)
CONDITIONAL = Doubt(
    "a call is in a branch or loop, which may run any number of times", "see on which ranks that subgraph runs"
)
ASSUMED_RANKS = Doubt("the ranks of the devices are assumed", "pass --rank-table")
OTHER_GRAPHS = Doubt(
    "the ranks have not dumped the same graphs", "name one file for each rank, of graphs that run together"
)
PARTNER_IN_OTHER_GRAPH = Doubt(
    "the calls may meet those of a graph with another id", "name one file for each rank, of graphs that run together"
)


def assumed_members(group: str) -> Doubt:
    return Doubt(f"the members of {group!r} are assumed", f"pass --group {group}=RANKS")


def as_uncertain(item: Finding, doubt: Doubt) -> Finding:
    """Return an error as a warning that says why it may be false."""
    return dataclasses.replace(
        item,
        severity="warning",
        message=f"{item.message}; this is not certain, because {doubt.reason}",
        remedy=f"to be sure, {doubt.advice}; if it holds, {item.remedy}",
    )
