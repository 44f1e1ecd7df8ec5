"""The contents of a rank table, independent of the dialect that its file is in."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from graphsdk.errors import ConfigError

MAX_RANKS = 65536
_MAX_LISTED_SERVERS = 8


class Card(NamedTuple):
    """One NPU: the server that it is in, and its number there."""

    server_id: str
    device_id: int


@dataclasses.dataclass(frozen=True)
class RankTable:
    """The card of each rank of a job."""

    cards: tuple[Card, ...]  # by rank
    host_ips: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by server, where the table has one
    path: Path | None = None

    @classmethod
    def of_devices(cls, devices: Sequence[int], server_id: str = "localhost") -> "RankTable":
        """Return a table of one server, with one rank on each of these devices."""
        return cls(tuple(Card(server_id, device) for device in devices))

    @classmethod
    def of_size(cls, nproc: int) -> "RankTable":
        """Return a table of one server, with `nproc` ranks."""
        return cls.of_devices(range(checked_nproc(nproc)))

    @property
    def world_size(self) -> int:
        return len(self.cards)

    @functools.cached_property
    def _ranks_by_server(self) -> dict[str, list[int]]:
        ranks: dict[str, list[int]] = {}
        for rank, card in enumerate(self.cards):
            ranks.setdefault(card.server_id, []).append(rank)
        return ranks

    @property
    def servers(self) -> list[str]:
        return list(self._ranks_by_server)

    @functools.cached_property
    def digest(self) -> str:
        """A hash that is equal for tables with the same ranks and addresses, however their files are laid out."""
        return hashlib.sha256(json.dumps([self.cards, sorted(self.host_ips.items())]).encode()).hexdigest()

    def ranks_on(self, server_id: str) -> list[int]:
        return list(self._ranks_by_server.get(server_id, ()))

    def ranks_to_start(self, local: bool, server_id: str | None) -> list[int]:
        """Return the ranks that this machine runs, or raise a ConfigError if the options do not settle that."""
        servers = ", ".join(self.servers[:_MAX_LISTED_SERVERS])
        if len(self.servers) > _MAX_LISTED_SERVERS:
            servers += ", ..."
        if server_id is not None:
            if local:
                raise ConfigError("--local (local=True) and --server-id (server_id=) exclude each other; pass one")
            if server_id not in self.servers:
                raise ConfigError(f"there is no server {server_id!r} in {self}; it has {servers}")
            return self.ranks_on(server_id)
        if len(self.servers) > 1 and not local:
            raise ConfigError(
                f"{self} has {len(self.servers)} servers ({servers}). Pass --local (local=True) to run every rank "
                "on this machine, or --server-id ID (server_id=) on each server to start that server's ranks"
            )
        return list(range(self.world_size))

    def to_json(self) -> str:
        """Return the table as the text of a version 1.0 file."""
        servers = []
        for server_id in self.servers:
            server: dict[str, object] = {"server_id": server_id}
            if server_id in self.host_ips:
                server["host_ip"] = self.host_ips[server_id]
            server["device"] = [
                {"device_id": str(self.cards[rank].device_id), "rank_id": str(rank)}
                for rank in self.ranks_on(server_id)
            ]
            servers.append(server)
        table = {"version": "1.0", "status": "completed", "server_count": str(len(servers)), "server_list": servers}
        return json.dumps(table, indent=2) + "\n"

    def __str__(self) -> str:
        return f"the rank table {self.path}" if self.path else f"a world of {self.world_size}"


def checked_nproc(nproc: int) -> int:
    """Return a user's number of ranks as an int, or raise a ConfigError."""
    is_integer = hasattr(nproc, "__index__") and not isinstance(nproc, bool)
    if not is_integer or not 1 <= nproc <= MAX_RANKS:
        raise ConfigError(f"nproc must be a whole number from 1 to {MAX_RANKS}; got {nproc!r}")
    return int(nproc)
