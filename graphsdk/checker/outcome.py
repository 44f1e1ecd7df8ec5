"""The result of a check that may not have seen everything, as that of a script or of GE's dumps."""

from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.checker.findings import Finding


class CheckOutcome(NamedTuple):
    """The findings with the errors first, and sentences that say what was checked, assumed or left out."""

    world_size: int
    findings: Sequence[Finding]
    notes: Sequence[str] = ()

    @property
    def error_count(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)
