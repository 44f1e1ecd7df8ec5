"""Downloading from Hugging Face's hub into its cache. This is all the network traffic that models cause."""

import os
from collections.abc import Sequence
from pathlib import Path

from graphsdk.errors import ModelError
from graphsdk.support.optional import optional_module


def download(name: str, revision: str | None, patterns: Sequence[str], *, from_cache: bool = False) -> Path:
    """Download the files that match the patterns, and return their folder in the cache, named after the commit."""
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
    """Turn the library's telemetry off, unless the user has set its variable to something else."""
    if os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") == "1":
        # The variable is the documented way, but the library reads it on import, which may have happened already.
        # Setting its undocumented copy covers that case, and does no harm in a release that has no such copy.
        vars(optional_module("huggingface_hub.constants"))["HF_HUB_DISABLE_TELEMETRY"] = True


def _cause(error: Exception) -> str:
    """Explain a failed download in words for the user."""
    if isinstance(error, optional_module("huggingface_hub.errors").RevisionNotFoundError):
        return "the model has no such branch, tag or commit"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"no folder has that name, and Hugging Face answers {status}; check the name, or log in"
    detail = str(error).strip().partition("\n")[0][:200]
    return f"it is not in the cache, and the download failed; check the network, or name a folder ({detail})"
