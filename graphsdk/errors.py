"""The exceptions of graphsdk, and helpers for writing their messages."""

import difflib
import functools
import sys
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

_MAX_LISTED_RANGES = 8


class GraphSDKError(Exception):
    """The base class of every error that bad input or a failed run can cause.

    Catch it to handle them all. The message names the cause and, where there is one, the remedy.
    """


class GraphError(GraphSDKError):
    """A graph, or a call that builds or transforms one, is invalid.

    For example, the shapes of two operands do not fit, or an attribute has a value that is not supported.
    """


class FileError(GraphSDKError):
    """A file cannot be read or written, or its contents are damaged or of the wrong kind."""


class ConfigError(GraphSDKError):
    """An option, an environment variable or the rank table is wrong, or a package that is needed is missing."""


class FeedError(GraphSDKError):
    """The arrays given for a run do not fit the graph's inputs: one is missing, or has a wrong name, dtype or shape."""


class ModelError(GraphSDKError):
    """A pretrained model cannot be found, is not supported, or cannot take the given prompt or text."""


class CheckError(GraphSDKError):
    """The ranks' graphs were not run, because their collectives do not match or would wait for each other for ever."""


class RunError(GraphSDKError):
    """A run failed: a rank met an error, died, or waited too long for the others."""


class PeerError(RunError):
    """This rank stopped because another rank failed or ended. The cause is on that other rank."""


class RuleError(Exception):
    """A type rule or a kernel refuses its operands.

    This is internal. The caller, which knows the node, turns it into a GraphSDKError with the node's name and line.
    """


class SourceLocation(NamedTuple):
    """The line of a program that created a node."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def caller() -> SourceLocation | None:
    """Return the innermost line on the stack that is the user's code. The graphs that graphsdk builds count as such."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_users_module(frame.f_globals.get("__name__", "")):
            return SourceLocation(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=1024)  # It is asked about several frames for each node that is built.
def _is_users_module(name: str) -> bool:
    return not name.startswith("graphsdk.") or name.startswith(("graphsdk.models.", "graphsdk.planning.jobs"))


def require(condition: object, rule: str) -> None:
    """Raise a RuleError with the message `rule` unless the condition holds."""
    if not condition:
        raise RuleError(rule)


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Return a "did you mean" that names the choice closest to `word`, or an empty string if none is close."""
    close = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks for a message, as in "rank 3" or "ranks 0, 2-7"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    if len(parts) > _MAX_LISTED_RANGES:
        parts = [*parts[: _MAX_LISTED_RANGES - 1], "..."]
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {', '.join(parts)}"
