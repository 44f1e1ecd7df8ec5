"""The exception tree, and the place in the user's code that an error is about."""

import difflib
import sys
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple


class GraphSDKError(Exception):
    """The base of every error that a user can cause."""


class GraphError(GraphSDKError):
    """A graph, or a call that builds one, breaks a rule."""


class FileError(GraphSDKError):
    """A file cannot be read or written, or does not hold what it should."""


class ConfigError(GraphSDKError):
    """An option, an environment variable or the rank table is wrong."""


class FeedError(GraphSDKError):
    """The feeds do not fit the graph's inputs."""


class ModelError(GraphSDKError):
    """A pretrained model cannot be found, is not supported, or does not take the prompt."""


class CheckError(GraphSDKError):
    """The ranks' graphs would hang or mismatch, so they were not run."""


class RunError(GraphSDKError):
    """A rank failed, died or stalled."""


class PeerError(RunError):
    """This rank stopped because of what happened on another."""


class RuleError(Exception):
    """A type rule or a kernel refuses its operands. Whoever knows the node turns it into a full message."""


class SourceLocation(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller() -> SourceLocation | None:
    """The innermost line on the stack that is not the SDK's own. Its models count as users' code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("graphsdk.") or module.startswith("graphsdk.models."):
            return SourceLocation(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RuleError(rule)


def suggestion(word: object, choices: Iterable[str]) -> str:
    """A "did you mean" to append to a message, or nothing."""
    close = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" and "ranks 0, 2-7"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    if len(parts) > 8:
        parts[7:] = ["..."]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}"
