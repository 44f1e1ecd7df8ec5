"""Why the ranks leave the reference. docs/comparing.md lists the codes."""

from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.checker.findings import evidence_lines
from graphsdk.ir import Node


class RootCause(NamedTuple):
    """The node that is to blame, and what is wrong with it."""

    code: str
    node: Node
    message: str
    remedy: str | None = None
    evidence: Sequence[str] = ()

    def __str__(self) -> str:
        fix = [f"fix: {self.remedy}"] if self.remedy else []
        return "\n  ".join([self.message, *evidence_lines(self.evidence), *fix])
