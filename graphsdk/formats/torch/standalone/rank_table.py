"""Reading from an HCCL rank table the little that a launch needs. `graphsdk rank-table check` checks the rest."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from graphsdk.errors import ConfigError

_MAX_BYTES = 32 << 20


class TableEntry(NamedTuple):
    """Where one rank runs."""

    server: str
    device_id: int


def read_entries(path: Path) -> list[TableEntry]:
    """Return the entry of each rank, from a table of version 1.0, 1.2 or 2.0."""
    try:
        with path.open("rb") as file:
            table = json.loads(file.read(_MAX_BYTES))
        pairs = _ranks_and_entries(table)
    except OSError as error:
        raise ConfigError(f"cannot read the rank table {path}: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not a rank table of version 1.0, 1.2 or 2.0 in plain JSON ({error!r:.100}); "
            "check it with `graphsdk rank-table check`, or start the ranks with torchrun"
        ) from None
    if not pairs or sorted(rank for rank, _ in pairs) != list(range(len(pairs))):
        raise ConfigError(f"the ranks in {path} must be numbered from 0, each once")
    if table.get("status", "completed") != "completed":
        raise ConfigError(f"the status of {path} is {table['status']!r:.40}; wait until it is 'completed'")
    return [entry for _, entry in sorted(pairs)]


def _ranks_and_entries(table: Any) -> list[tuple[int, TableEntry]]:
    if "rank_list" in table:
        return [
            (
                _number(rank["rank_id"]),
                TableEntry(str(rank["level_list"][0]["net_instance_id"]), _number(rank["device_id"])),
            )
            for rank in table["rank_list"]
        ]
    return [
        (_number(device["rank_id"]), TableEntry(str(server["server_id"]), _number(device["device_id"])))
        for server in table["server_list"]
        for device in server["device"]
    ]


def _number(value: object) -> int:
    if not str(value).isdecimal():
        raise ValueError(f"{value!r} is not a whole number")
    return int(str(value))
