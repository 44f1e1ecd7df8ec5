"""Where in the user's model an operator was called, and the report of those that cannot be imported."""

import functools
import os
import re
import traceback
from typing import NamedTuple

import torch

from graphsdk.errors import GraphError, SourceLocation

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_IMPORTER_FOLDER = os.path.dirname(__file__) + os.sep
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_GENERATED_CODE = "<string>"  # torch wraps the call in such code
_MAX_PLACES_SHOWN = 3


class CallSite(NamedTuple):
    module: str  # the path from the model to the submodule, which is empty for the model itself
    line: SourceLocation | None

    def __str__(self) -> str:
        return (self.module or "the model") + (f" ({self.line})" if self.line else "")


def site_of(node: torch.fx.Node, outer: CallSite) -> CallSite:
    """Return the place of a traced node. What it does not record is taken from the place around it."""
    modules = node.meta.get("nn_module_stack")
    module = list(modules.values())[-1][0] if modules else outer.module
    lines = users_lines(node.meta.get("stack_trace") or "")
    return CallSite(module, lines[-1] if lines else outer.line)


@functools.lru_cache(maxsize=1024)
def users_lines(stack_trace: str) -> tuple[SourceLocation, ...]:
    """Return the lines outside torch, with the innermost last. A Linear thus has the line that called it."""
    frames = [SourceLocation(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    return tuple(frame for frame in frames if _is_users(frame.file))


def line_of_failure(error: BaseException) -> SourceLocation | None:
    """Return the line of the model's code at which tracing failed, if it failed in that code."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != _GENERATED_CODE]
    lines = [SourceLocation(frame.filename, frame.lineno or 0) for frame in frames if _is_users(frame.filename)]
    return lines[-1] if lines else None


def _is_users(file: str) -> bool:
    return not file.startswith((_TORCH_FOLDER, _IMPORTER_FOLDER, "<eval_with_key>", "<frozen"))


class UnsupportedParts:
    """Collects what cannot be imported, so that one error can list it all."""

    def __init__(self) -> None:
        self._places: dict[str, dict[CallSite, None]] = {}

    def add(self, what: str, why: object, place: CallSite) -> None:
        self._places.setdefault(f"{what}: {why}", {})[place] = None

    def raise_if_any(self, model_name: str) -> None:
        if not self._places:
            return
        lines = [f"{model_name} cannot be imported, because it uses what graphsdk does not support:"]
        for problem, places in self._places.items():
            lines.append(f"- {problem}")
            lines += [f"    in {place}" for place in list(places)[:_MAX_PLACES_SHOWN]]
            if len(places) > _MAX_PLACES_SHOWN:
                lines.append(f"    and in {len(places) - _MAX_PLACES_SHOWN} more places")
        lines.append("Write these parts with other operators, or import the submodules around them one by one.")
        raise GraphError("\n".join(lines))
