"""The metadata of a checkpoint, which is a safetensors file that holds every variable whole."""

import json
import os
import zlib
from collections.abc import Mapping, Set
from typing import Any

from graphsdk.errors import ConfigError, FileError

PathLike = str | os.PathLike[str]

VERSION = 1
_KEY = "graphsdk.checkpoint"
_DETAILS_CHECKSUM = "metadata_crc32"  # Older files of version 1 lack it.


def as_json(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the user's `extra` as it will be read back."""
    try:
        return dict(json.loads(json.dumps(dict(extra or {}))))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"extra must be a dict that JSON can hold: {error}") from None


def metadata_of(checksums: Mapping[str, int], extra: Mapping[str, Any]) -> dict[str, str]:
    """Return the metadata of a checkpoint, given the CRC-32 of each tensor."""
    details = {"version": VERSION, "crc32": checksums, "extra": extra}
    return {_KEY: json.dumps(details | {_DETAILS_CHECKSUM: _checksum_of(details)})}


def _checksum_of(details: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(details, sort_keys=True).encode())


def read_metadata(path: PathLike, metadata: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, Any]]:
    """Return the tensors' checksums and the user's `extra`, after checking the metadata that holds them."""
    if _KEY not in metadata:
        if any(_DETAILS_CHECKSUM in str(text) for text in metadata.values()):
            raise damaged(path, f"its metadata is not under the key {_KEY}")
        return {}, {}  # plain weights, from another tool
    try:
        details = dict(json.loads(metadata[_KEY]))
        if details["version"] > VERSION:
            raise FileError(f"{path} is a checkpoint of version {details['version']}; upgrade graphsdk to load it")
        checksum = _checksum_of({key: details[key] for key in ("version", "crc32", "extra")})
        checksums = dict(details["crc32"])
        extra = dict(details["extra"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, f"its metadata cannot be read ({error!r:.100})") from None
    if unknown := details.keys() - {"version", "crc32", "extra", _DETAILS_CHECKSUM}:
        raise damaged(path, f"its metadata has the unknown entry {min(map(str, unknown))!r:.60}")
    if details.get(_DETAILS_CHECKSUM, checksum) != checksum:
        raise damaged(path, "its metadata, which holds `extra`, is not what was saved")
    return checksums, extra


def check_names(path: PathLike, present: Set[str], saved: Set[str]) -> None:
    """Refuse a file in which a tensor was renamed, since it would be skipped unnoticed.

    Only dropping tensors, or only adding some, is allowed.
    """
    if present - saved and saved - present:
        raise damaged(path, f"it was saved with {min(saved - present)!r}, and holds {min(present - saved)!r} instead")


def damaged(path: PathLike, problem: str) -> FileError:
    return FileError(f"the checkpoint {path} is damaged: {problem}; copy it again, or load an earlier one")
