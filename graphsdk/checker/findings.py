"""What the checker reports. docs/checks.md has an example of each code."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from graphsdk.errors import CheckError, name_ranks

Severity = Literal["error", "warning"]

# Users match on these codes, so they never change.
REMEDIES = {
    "operator-mismatch": "call the same collectives in the same order on every rank of the group",
    "shape-mismatch": "give both sides the same shape; for blocks of different sizes use HcomAllToAllV",
    "dtype-mismatch": "Cast to one dtype on both sides",
    "reduction-mismatch": "use one reduction on every rank",
    "root-mismatch": "name the same root_rank on every rank",
    "tag-mismatch": "give the send and its receive the same sr_tag, and keep pairs in the same order",
    "count-mismatch": "make each rank's recv_counts[i] equal what rank i sends to it",
    "missing-collective": "add the collective to the ranks that lack it, or use a group without them",
    "unmatched-send": "add an HcomReceive on the destination, or remove the send",
    "unmatched-receive": "add an HcomSend on the source, or remove the receive",
    "wait-cycle": "enter groups in one order on every rank, and let one side of an exchange receive first",
    "unknown-group": "declare it with builder.create_group, or use hccl_world_group",
    "group-mismatch": "declare the group with the same ranks, in the same order, in every graph",
    "outside-group": "mend the group or the rank; root_rank, dest_rank and src_rank count within the group",
    "wrong-rank-size": "build the graph for the size of its group",
    "divergent-condition": (
        "all-reduce the condition first, or create the inputs that it depends on with replicated=True"
    ),
    "tied-mismatch": (
        "name the groups whose ranks hold the variable, as in replicated=['dp', 'ends'], and take its gradient on all "
        "of them; a variable of one stage alone needs a name of its own"
    ),
    "unsummed-gradient": (
        "pass replicated= to create_variable, with True or the groups that share it; if the copies are meant to "
        "differ, give them different names"
    ),
    "counted-n-times": "add it after the all-reduce, or on one rank only, or divide it by the group's size",
    "already-reduced": "remove one of the all-reduces",
    "select-alignment": "use SelectV2, which broadcasts as numpy does on a card too",
}
# These are about values, so only a run finds them.
_REMEDIES_IN_A_RUN = {
    "replicas-differ": (
        "give it one first value on all ranks, as from one seed; if each rank has a part, leave replicated= out"
    ),
    "feeds-differ": "feed all ranks the same value, or leave replicated= out; a Program from shard takes whole feeds",
}
_WARNINGS = {"counted-n-times", "already-reduced", "feeds-differ", "unsummed-gradient", "select-alignment"}


class CheckWarning(UserWarning):
    """A graph that is about to run has a finding of severity "warning"."""


@dataclasses.dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    ranks: list[int]
    message: str
    places: list[str]  # the nodes concerned, each with its ranks, file and line
    remedy: str

    def __str__(self) -> str:
        return "\n  ".join([f"{self.severity} [{self.code}]: {self.message}", *self.places, f"fix: {self.remedy}"])


def finding(code: str, message: str, places: Mapping[int, str], others: Iterable[int] = ()) -> Finding:
    """`places` maps ranks to what each is doing; `others` are concerned too, but have no node to show."""
    lines = [f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_by_value(places).items()]
    if len(lines) > 12:
        lines[11:] = [f"and {len(lines) - 11} more"]
    severity: Severity = "warning" if code in _WARNINGS else "error"
    remedy = REMEDIES.get(code) or _REMEDIES_IN_A_RUN[code]
    return Finding(severity, code, sorted({*places, *others}), message, lines, remedy)


def ranks_by_value(values: Mapping[int, str]) -> dict[str, list[int]]:
    grouped: dict[str, list[int]] = {}
    for rank, value in values.items():
        grouped.setdefault(value, []).append(rank)
    return grouped


def raise_errors(findings: Sequence[Finding]) -> None:
    if errors := [str(item) for item in findings if item.severity == "error"]:
        raise CheckError("\n".join(["the ranks' graphs do not fit together:", *errors]))
