"""A rank table, whatever dialect it came in."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from graphsdk.errors import ConfigError

MAX_RANKS = 65536


class Card(NamedTuple):
    server_id: str
    device_id: int


@dataclasses.dataclass(frozen=True)
class RankTable:
    cards: tuple[Card, ...]  # by rank
    host_ips: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by server, where the table has one
    path: Path | None = None

    @classmethod
    def of_devices(cls, devices: Sequence[int], server_id: str = "localhost") -> "RankTable":
        return cls(tuple(Card(server_id, device) for device in devices))

    @classmethod
    def of_size(cls, nproc: int) -> "RankTable":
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
        """Equal for tables that say the same, however they are laid out."""
        return hashlib.sha256(json.dumps([self.cards, sorted(self.host_ips.items())]).encode()).hexdigest()

    def ranks_on(self, server_id: str) -> list[int]:
        return list(self._ranks_by_server.get(server_id, ()))

    def ranks_to_start(self, local: bool, server_id: str | None) -> list[int]:
        """The ranks that belong on this machine."""
        servers = ", ".join(self.servers[:8] + ["..."] * (len(self.servers) > 8))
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
        """The table in version 1.0."""
        servers = [
            {"server_id": server}
            | ({"host_ip": self.host_ips[server]} if server in self.host_ips else {})
            | {
                "device": [
                    {"device_id": str(self.cards[r].device_id), "rank_id": str(r)} for r in self.ranks_on(server)
                ]
            }
            for server in self.servers
        ]
        table = {"version": "1.0", "status": "completed", "server_count": str(len(servers)), "server_list": servers}
        return json.dumps(table, indent=2) + "\n"

    def __str__(self) -> str:
        return f"the rank table {self.path}" if self.path else f"a world of {self.world_size}"


def checked_nproc(nproc: int) -> int:
    if not hasattr(nproc, "__index__") or isinstance(nproc, bool) or not 1 <= nproc <= MAX_RANKS:
        raise ConfigError(f"nproc must be a whole number from 1 to {MAX_RANKS}; got {nproc!r}")
    return int(nproc)
