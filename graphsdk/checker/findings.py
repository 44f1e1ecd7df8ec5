"""What the checker reports. docs/checks.md has an example of each code."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from graphsdk.errors import CheckError, name_ranks
from graphsdk.ir import Node
from graphsdk.support import notebook

Severity = Literal["error", "warning"]

# Users match on these codes, so they never change.
REMEDIES = {
    "operator-mismatch": "call the same collectives in the same order on every rank of the group",
    "shape-mismatch": "give both sides the same shape; for blocks of different sizes use HcomAllToAllV",
    "dtype-mismatch": "Cast to one dtype on both sides",
    "reduction-mismatch": "use one reduction on every rank",
    "root-mismatch": "name the same root_rank on every rank",
    "tag-mismatch": "give the send and its receive the same sr_tag, and keep pairs in the same order",
    "gradient-mismatch": (
        "call grad for the same micro-batches in the same order on every stage, or name each call's sends and "
        "receives with through="
    ),
    "count-mismatch": "make each rank's recv_counts[i] equal what rank i sends to it",
    "missing-collective": "add the collective to the ranks that lack it, or use a group without them",
    "unmatched-send": "add an HcomReceive on the destination, or remove the send",
    "unmatched-receive": "add an HcomSend on the source, or remove the receive",
    "wait-cycle": "enter groups in one order on every rank, and let one side of an exchange receive first",
    "unknown-group": "declare it with builder.create_group, or use hccl_world_group",
    "group-mismatch": "declare the group with the same ranks, in the same order, in every graph",
    "outside-group": "correct the group or the rank; root_rank, dest_rank and src_rank count within the group",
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
    "already-reduced": "remove the second all-reduce",
    "select-alignment": "use SelectV2, which broadcasts as numpy does on a card too",
    "card-dtype": "Cast to one of those dtypes, or build the graph in float16 or bfloat16",
    "card-reduction": "Cast to int32 or float32 for a product, and write a maximum or a minimum with other operators",
    "layout-contradicted": "correct the layout=, or else the graph",
    "split-mismatch": "split both along the same dimension, or gather one of them first",
}
# These warnings have a remedy of their own each time, which names the nodes to change.
_WITH_OWN_REMEDY = {
    "partial-nonlinear",
    "partial-plus-whole",
    "partial-sliced",
    "partial-output",
    "split-dimension",
    "split-summed",
    "wrong-dimension",
    "wrong-group",
    "dropout-differs",
    "dropout-repeats",
}
# These two are about the values that the ranks hold or are fed, so only a run finds them.
_REMEDIES_IN_A_RUN = {
    "replicas-differ": (
        "give it the same initial value on all ranks, for example from one seed; if each rank holds a part of it, "
        "leave replicated= out"
    ),
    "feeds-differ": "feed all ranks the same value, or leave replicated= out; a Program from shard takes whole feeds",
}
IGNORABLE = {"counted-n-times", "already-reduced", "unsummed-gradient", "select-alignment", "split-mismatch"}
IGNORABLE |= _WITH_OWN_REMEDY | {"card-dtype", "card-reduction"}
_WARNINGS = IGNORABLE | {"feeds-differ"}
_MAX_PLACES_SHOWN = 12


class CheckWarning(UserWarning):
    """The warning that a run issues for each finding of severity "warning". The run then goes on.

    Its text is that of the `Finding`. To make such findings stop a run, call
    `warnings.simplefilter("error", gs.CheckWarning)`.
    """


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem that the checker found. Printing it shows the message, the places, the evidence and the remedy.

    Args:
        severity: "error" if the ranks would hang or fail, and "warning" if they would run but probably give wrong
            numbers.
        code: The kind of problem, such as "shape-mismatch". Codes never change, and docs/checks.md lists them.
        ranks: The ranks concerned, in ascending order.
        message: What is wrong.
        places: A line for each node concerned, with its ranks and the file and line that made it.
        remedy: What to change.
        evidence: For a finding that rests on inferred layouts, the steps that lead to it.
    """

    severity: Severity
    code: str
    ranks: list[int]
    message: str
    places: list[str]
    remedy: str
    evidence: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        title = f"{self.severity} [{self.code}]: {self.message}"
        return "\n  ".join([title, *self.places, *evidence_lines(self.evidence), f"fix: {self.remedy}"])

    def _repr_html_(self) -> str:
        title = notebook.heading(f"{self.severity} [{self.code}]: {self.message}")
        return title + notebook.paragraph(_where_and_why(self)) + notebook.paragraph(f"Fix: {self.remedy}")


def evidence_lines(evidence: Sequence[str]) -> list[str]:
    """Return the steps as they are printed, one below the other."""
    return [("why: " if number == 0 else "     ") + step for number, step in enumerate(evidence)]


def _where_and_why(item: Finding) -> str:
    return "\n".join([*item.places, *evidence_lines(item.evidence)])


class LocatedFinding(NamedTuple):
    """A finding with the nodes at which it can be silenced. The first is the one that it blames."""

    finding: Finding
    nodes: tuple[Node, ...] = ()


class Findings(list[Finding]):
    """A list of findings that shows itself as a table in a notebook."""

    def _repr_html_(self) -> str:
        if not self:
            return notebook.heading("The check found no problems.")
        error_count = sum(item.severity == "error" for item in self)
        title = notebook.heading(f"Errors: {error_count}, warnings: {len(self) - error_count}")
        rows = [(item.severity, item.code, item.message, _where_and_why(item), item.remedy) for item in self]
        return title + notebook.table(["Severity", "Code", "Problem", "Where", "Fix"], rows)


def finding(
    code: str,
    message: str,
    places: Mapping[int, str],
    others: Iterable[int] = (),
    *,
    evidence: Sequence[str] = (),
    remedy: str | None = None,
) -> Finding:
    """Make a finding, with the severity that belongs to its code, and by default the remedy too.

    `places` says what each rank is doing. The ranks in `others` are concerned too, but have no node to show.
    """
    lines = [f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_by_value(places).items()]
    if len(lines) > _MAX_PLACES_SHOWN:
        kept = lines[: _MAX_PLACES_SHOWN - 1]
        lines = [*kept, f"and {len(lines) - len(kept)} more"]
    return Finding(
        severity="warning" if code in _WARNINGS else "error",
        code=code,
        ranks=sorted({*places, *others}),
        message=message,
        places=lines,
        remedy=remedy or REMEDIES.get(code) or _REMEDIES_IN_A_RUN[code],
        evidence=list(evidence),
    )


def ranks_by_value(values: Mapping[int, str]) -> dict[str, list[int]]:
    """Return the ranks that have each text, given each rank's text."""
    grouped: dict[str, list[int]] = {}
    for rank, value in values.items():
        grouped.setdefault(value, []).append(rank)
    return grouped


def raise_errors(findings: Sequence[Finding]) -> None:
    """Raise one CheckError with all the findings that are errors, if there are any."""
    errors = [str(item) for item in findings if item.severity == "error"]
    if errors:
        raise CheckError("\n".join(["the ranks' graphs do not fit together:", *errors]))
