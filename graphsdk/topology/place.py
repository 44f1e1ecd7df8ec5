"""One process's place in its world, from options and the environment."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphsdk.errors import ConfigError, suggestion
from graphsdk.topology.dialects import read_table
from graphsdk.topology.table import RankTable

# The launcher sets these three for its ranks.
JOB_ID, LOCAL, SERVER_ID = "GRAPHSDK_JOB_ID", "GRAPHSDK_LOCAL", "GRAPHSDK_SERVER_ID"

_VARIABLE_OF = {
    "ge.exec.rankTableFile": "RANK_TABLE_FILE",
    "ge.exec.rankId": "RANK_ID",
    "ge.exec.deviceId": "DEVICE_ID",
    "ge.graphRunMode": "",
}


class Timeouts(NamedTuple):
    """Seconds to wait for the other ranks: to start, and inside a collective."""

    connect: float
    execute: float

    @classmethod
    def choose(cls, timeout: float | None) -> "Timeouts":
        if timeout is None:
            return cls(_seconds("HCCL_CONNECT_TIMEOUT", 120), _seconds("HCCL_EXEC_TIMEOUT", 180))
        if not isinstance(timeout, numbers.Real) or not timeout > 0:
            raise ConfigError(f"timeout must be a number of seconds above 0; got {timeout!r}")
        return cls(float(timeout), float(timeout))


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = -1
    if not seconds >= 0:
        raise ConfigError(f"{variable} is {text!r}; give a number of seconds, or 0 to wait for ever")
    return seconds or math.inf


@dataclasses.dataclass(frozen=True)
class Place:
    table: RankTable
    rank: int
    one_machine: bool

    @property
    def device_id(self) -> int:
        return self.table.cards[self.rank].device_id

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this machine, this one included."""
        if self.one_machine:
            return list(range(self.table.world_size))
        return self.table.ranks_on(self.table.cards[self.rank].server_id)


def find_place(options: Mapping[str, Any] | None, local: bool) -> Place:
    if options is not None and not isinstance(options, Mapping):
        raise ConfigError(f"options must be a dict, such as {{'ge.exec.rankTableFile': path}}; got {options!r:.60}")
    given = options or {}
    for key in given:
        if key not in _VARIABLE_OF:
            raise ConfigError(
                f"the option {key!r} is unknown{suggestion(key, _VARIABLE_OF)}; use {', '.join(_VARIABLE_OF)}"
            )
    if str(given.get("ge.graphRunMode", 0)) not in ("0", "1"):
        raise ConfigError(f"ge.graphRunMode is {given['ge.graphRunMode']!r}; use 0 or 1, which do the same here")

    def setting(option: str) -> tuple[str, str]:
        name = option if option in given else _VARIABLE_OF[option]
        return name, str(given.get(option, os.environ.get(name, "")))

    def number(option: str) -> tuple[str, int | None]:
        name, text = setting(option)
        if text.strip() and not (text.strip().isdecimal() and len(text) < 20):
            raise ConfigError(f"{name} is {text!r}; give a whole number from 0 up")
        return name, int(text) if text.strip() else None

    (rank_name, rank), (device_name, device) = number("ge.exec.rankId"), number("ge.exec.deviceId")
    if not (path := setting("ge.exec.rankTableFile")[1]):
        if rank:
            raise ConfigError(
                f"{rank_name} is {rank}, but there is no rank table; set RANK_TABLE_FILE, or use `graphsdk launch`"
            )
        return Place(RankTable.of_devices([device or 0]), 0, True)
    table = read_table(path)
    if rank is None and table.world_size > 1:
        raise ConfigError(
            f"{table} has {table.world_size} ranks, but RANK_ID is not set; set it, or use `graphsdk launch`"
        )
    rank = rank or 0
    if rank >= table.world_size:
        raise ConfigError(f"{rank_name} is {rank}, but {table} has ranks 0 to {table.world_size - 1}")
    card = table.cards[rank]
    if device not in (None, card.device_id):
        raise ConfigError(
            f"{device_name} is {device}, but {table} gives rank {rank} device {card.device_id}; "
            f"set it to {card.device_id}, or leave it unset"
        )
    local = local or os.environ.get(LOCAL) == "1"
    server = os.environ.get(SERVER_ID) or (card.server_id if os.environ.get("MASTER_ADDR") else None)
    if len(table.servers) > 1 and not local and server is None:
        raise ConfigError(
            f"{table} has {len(table.servers)} servers. To run every rank on this machine, pass local=True. To join "
            f"the other servers, set {SERVER_ID} to {card.server_id!r}, or set MASTER_ADDR. `graphsdk launch` has "
            "--local and --server-id for these"
        )
    if rank not in table.ranks_to_start(local, None if local else server):
        raise ConfigError(f"{SERVER_ID} is {server!r}, but {table} puts rank {rank} on {card.server_id!r}")
    return Place(table, rank, local or len(table.servers) == 1)


def threads_per_rank(ranks: int) -> int:
    return max(1, core_count() // ranks)


def core_count() -> int:
    """The cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # A container's quota does not show in the affinity mask.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass
    return cores
