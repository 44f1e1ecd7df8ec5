"""What one rank is asked to do in a run, and what it gives back. Every runner uses these same types."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from graphsdk.checker.findings import Finding
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.runtime.overflow import Overflow
from graphsdk.runtime.profile import TimedSpan


@dataclasses.dataclass(frozen=True, slots=True)
class RunOptions:
    """The checked options of a run. They are the same for all ranks."""

    fetch: tuple[str, ...] = ()
    check_finite: bool = False
    profile: bool = False  # whether to time each step
    prepare_only: bool = False  # whether to stop after compiling and loading the weights

    def to_message(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "RunOptions":
        fields: dict[str, Any] = message | {"fetch": tuple(message["fetch"])}
        return cls(**fields)


@dataclasses.dataclass(slots=True)
class RunRequest:
    """One rank's part of a run."""

    graph: Graph
    arrays: Sequence[Array]  # the bound feeds, in the order of the graph's inputs
    options: RunOptions


@dataclasses.dataclass(slots=True)
class Diagnostics:
    """What a rank observed during a run, apart from the outputs."""

    spans: list[TimedSpan]
    overflows: list[Overflow]
    findings: list[Finding]  # warnings about replicated variables

    def to_message(self) -> dict[str, Any]:
        findings = [dataclasses.asdict(finding) for finding in self.findings]
        return {"spans": self.spans, "overflows": self.overflows, "findings": findings}

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "Diagnostics":
        return cls(
            spans=[TimedSpan(*fields) for fields in message["spans"]],
            overflows=[Overflow(*fields) for fields in message["overflows"]],
            findings=[Finding(**fields) for fields in message["findings"]],
        )


@dataclasses.dataclass(slots=True)
class RunResult:
    """What one rank gives back from a run."""

    outputs: list[Array]  # the graph's outputs, and then the fetched values
    diagnostics: Diagnostics | None = None  # None in the usual run, which has nothing to report

    def to_message(self) -> dict[str, Any]:
        diagnostics = None if self.diagnostics is None else self.diagnostics.to_message()
        return {"outputs": self.outputs, "diagnostics": diagnostics}

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "RunResult":
        if message["diagnostics"] is None:
            return cls(message["outputs"])
        return cls(message["outputs"], Diagnostics.from_message(message["diagnostics"]))
