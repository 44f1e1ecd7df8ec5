"""Warnings that point at the user's own line, however deep in graphsdk they arise."""

import sys
import warnings
from types import FrameType


def warn_user(message: str, category: type[Warning]) -> None:
    """Issue a warning, attributed to the innermost caller that is outside graphsdk."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("graphsdk."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
