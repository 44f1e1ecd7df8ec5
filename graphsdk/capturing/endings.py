"""The findings about how a rank ended, and those that it made by itself."""

from collections.abc import Mapping

from graphsdk.capturing.conductor import Conductor
from graphsdk.capturing.wording import OWN_REMEDIES, in_torch_terms
from graphsdk.checker.findings import Finding, finding
from graphsdk.errors import name_ranks
from graphsdk.formats.torch.distributed.messages import Report


def errors_of(conductor: Conductor) -> list[Finding]:
    """Return all errors of a recording. A misuse comes first, since false values may have caused the others."""
    reports = dict(sorted(conductor.reports.items()))
    found = [*_misuses(reports), *_failures(conductor, reports), *conductor.hangs]
    return list(map(in_torch_terms, found))


def _misuses(reports: Mapping[int, Report]) -> list[Finding]:
    places: dict[tuple[str, str], dict[int, str]] = {}
    messages: dict[tuple[str, str], str] = {}
    for rank, report in reports.items():
        for code, message, place in report.misuses:
            messages.setdefault((code, place), message)
            places.setdefault((code, place), {})[rank] = place
    return [finding(key[0], messages[key], places[key], remedy=OWN_REMEDIES[key[0]]) for key in places]


def _failures(conductor: Conductor, reports: Mapping[int, Report]) -> list[Finding]:
    ranks_by_failure: dict[tuple[str, str, str], list[int]] = {}
    for rank, report in reports.items():
        if report.ending in ("raised", "needs data"):
            ranks_by_failure.setdefault((report.ending, report.place, report.problem), []).append(rank)
    found = []
    for (ending, place, problem), ranks in ranks_by_failure.items():
        places = dict.fromkeys(ranks, f"at {place}" if place else "at an unknown line")
        if ending == "needs data":
            message = "the script needs a tensor's values, and --shapes-only has none; it is checked only up to there"
            found.append(finding("needs-data", message, places, remedy=OWN_REMEDIES["needs-data"]))
            continue
        for rank, started in sorted(conductor.left_waiting.items()):
            if not started.sides and not set(ranks).isdisjoint(conductor.exchange.awaited_ranks(started)):
                places[rank] = f"would wait for ever at {started.call.label}"
        message = f"{name_ranks(ranks)} failed: {problem}"
        found.append(finding("rank-raised", message, places, remedy=OWN_REMEDIES["rank-raised"]))
    return found
