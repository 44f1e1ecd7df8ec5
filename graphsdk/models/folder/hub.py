"""Downloading from Hugging Face's hub into its cache. This is all the network traffic that models cause."""

import os
from collections.abc import Sequence
from pathlib import Path

from graphsdk.errors import ModelError
from graphsdk.support.optional import optional_module


def download(name: str, revision: str | None, patterns: Sequence[str], *, from_cache: bool = False) -> Path:
    """Get the files that match, and return their folder in the cache, whose name is that of the commit."""
    hub = optional_module("huggingface_hub")
    _turn_telemetry_off()
    try:
        folder = hub.snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), local_files_only=from_cache
        )
    except Exception as error:  # The hub raises its HTTP library's errors too, and that library varies.
        wanted = name if revision is None else f"{name} at revision {revision}"
        raise ModelError(f"cannot get {wanted}: {_cause(error)}") from None
    return Path(folder)


def _turn_telemetry_off() -> None:
    """Unless the user has set the variable. The library reads it on import, which may have happened already."""
    if os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") == "1":
        vars(optional_module("huggingface_hub.constants"))["HF_HUB_DISABLE_TELEMETRY"] = True


def _cause(error: Exception) -> str:
    if isinstance(error, optional_module("huggingface_hub.errors").RevisionNotFoundError):
        return "the model has no such branch, tag or commit"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"no folder has that name, and Hugging Face answers {status}; check the name, or log in"
    detail = str(error).strip().partition("\n")[0][:200]
    return f"it is not in the cache, and the download failed; check the network, or name a folder ({detail})"
