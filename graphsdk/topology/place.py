"""Finding out which rank this process is, and its time-outs and cores, from options and the environment."""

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

# The environment variables that the launcher sets for its ranks, besides those of Ascend.
JOB_ID = "GRAPHSDK_JOB_ID"
LOCAL = "GRAPHSDK_LOCAL"
SERVER_ID = "GRAPHSDK_SERVER_ID"

# GE's session options, each with the environment variable that is read if the option is not given.
_VARIABLE_OF = {
    "ge.exec.rankTableFile": "RANK_TABLE_FILE",
    "ge.exec.rankId": "RANK_ID",
    "ge.exec.deviceId": "DEVICE_ID",
    "ge.graphRunMode": "",
}


class Timeouts(NamedTuple):
    """How many seconds a rank waits for the others: to connect at the start, and inside a collective."""

    connect: float
    execute: float

    @classmethod
    def choose(cls, timeout: float | None) -> "Timeouts":
        """Use `timeout` for both, or HCCL's environment variables if it is None."""
        if timeout is None:
            return cls(_seconds("HCCL_CONNECT_TIMEOUT", 120), _seconds("HCCL_EXEC_TIMEOUT", 180))
        if not isinstance(timeout, numbers.Real) or not timeout > 0:
            raise ConfigError(f"timeout must be a number of seconds above 0; got {timeout!r}")
        return cls(float(timeout), float(timeout))


def _seconds(variable: str, default: float) -> float:
    """Read a time-out from an environment variable, in which 0 means no limit."""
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
    """A process's place in a job: the rank table, and its own rank in it."""

    table: RankTable
    rank: int
    one_machine: bool  # whether all ranks run on this machine, whatever servers the table lists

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
    """Return this process's place, from GE's session options or else from the environment.

    With `local`, all ranks run on this machine, even if the table lists several servers.
    """
    options = _checked_options(options)
    rank_name, rank = _number_setting(options, "ge.exec.rankId")
    device_name, device = _number_setting(options, "ge.exec.deviceId")
    _, path = _setting(options, "ge.exec.rankTableFile")
    if not path:
        if rank:
            raise ConfigError(
                f"{rank_name} is {rank}, but there is no rank table; set RANK_TABLE_FILE, or use `graphsdk launch`"
            )
        return Place(RankTable.of_devices([device or 0]), rank=0, one_machine=True)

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
    if not local:
        _check_server(table, rank)
    return Place(table, rank, one_machine=local or len(table.servers) == 1)


def _checked_options(options: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise ConfigError(f"options must be a dict, such as {{'ge.exec.rankTableFile': path}}; got {options!r:.60}")
    for key in options:
        if key not in _VARIABLE_OF:
            raise ConfigError(
                f"the option {key!r} is unknown{suggestion(key, _VARIABLE_OF)}; use {', '.join(_VARIABLE_OF)}"
            )
    if str(options.get("ge.graphRunMode", 0)) not in ("0", "1"):
        raise ConfigError(f"ge.graphRunMode is {options['ge.graphRunMode']!r}; use 0 or 1, which do the same here")
    return options


def _setting(options: Mapping[str, Any], option: str) -> tuple[str, str]:
    """Return the name of the option or variable that gives a setting, for messages, and the setting's text."""
    if option in options:
        return option, str(options[option])
    variable = _VARIABLE_OF[option]
    return variable, os.environ.get(variable, "")


def _number_setting(options: Mapping[str, Any], option: str) -> tuple[str, int | None]:
    """Return the name that gives a setting, and the setting as a whole number, or None if it is not set."""
    name, text = _setting(options, option)
    if not text.strip():
        return name, None
    if not text.strip().isdecimal() or len(text) >= 20:
        raise ConfigError(f"{name} is {text!r}; give a whole number from 0 up")
    return name, int(text)


def _check_server(table: RankTable, rank: int) -> None:
    """Check that the user has asked to join other servers if the table has any, and has named the right server."""
    own_server = table.cards[rank].server_id
    server = os.environ.get(SERVER_ID) or None
    if server is None and os.environ.get("MASTER_ADDR"):
        server = own_server
    if server is None and len(table.servers) > 1:
        raise ConfigError(
            f"{table} has {len(table.servers)} servers. To run every rank on this machine, pass local=True. To join "
            f"the other servers, set {SERVER_ID} to {own_server!r}, or set MASTER_ADDR. `graphsdk launch` has "
            "--local and --server-id for these"
        )
    if rank not in table.ranks_to_start(local=False, server_id=server):
        raise ConfigError(f"{SERVER_ID} is {server!r}, but {table} puts rank {rank} on {own_server!r}")


def threads_per_rank(ranks: int) -> int:
    """Return how many threads each rank gets, if this many ranks share the machine."""
    return max(1, core_count() // ranks)


def core_count() -> int:
    """Return the number of cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # A container's quota does not show in the affinity mask.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass
    return cores
