"""The base class of the dialects' readers, with the rules that all of HCCL's dialects share."""

import collections
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from graphsdk.errors import name_ranks
from graphsdk.topology.fields import Field, IPAddress, as_json
from graphsdk.topology.table import Card

CHIPS = ("910", "300I Duo", "A2", "A3", "A5")
_PORTS = range(1, 65536)
_MAX_SERVER_ID_CHARACTERS = 64
_MAX_DEVICE_ID_ON_910 = 7


class Entry(NamedTuple):
    """One card of the table, with the fields at which its problems are reported. A faulty value is None."""

    rank: int | None
    server: str | None
    device: int | None
    rank_field: Field
    server_field: Field


class Reader:
    """Reads the cards of a table, and records every rule that the table breaks."""

    def __init__(self, root: Field, chips: Sequence[str]) -> None:
        """Prepare to check the table for these chips. It has to suit only one of them."""
        self.root = root
        self.chips = list(chips)  # `rule_out` removes chips, but never the last one.
        self._suits_no_chip = False
        self.entries: list[Entry] = []
        self.host_ips: dict[str, str] = {}
        self._first_paths: dict[Hashable, str] = {}
        self._ip_versions: dict[Hashable, tuple[int, str]] = {}

    def read(self) -> None:
        """Fill `entries` and `host_ips`, and record each fault at its field."""
        raise NotImplementedError

    def cards_by_rank(self) -> tuple[Card, ...]:
        ordered = sorted(self.entries, key=lambda entry: entry.rank or 0)
        return tuple(Card(entry.server or "", entry.device or 0) for entry in ordered)

    def chips_that_take_it(self) -> list[str]:
        """Return the chips whose own rules the table follows."""
        return [] if self._suits_no_chip else self.chips

    def entries_by_server(self) -> dict[str | None, list[Entry]]:
        servers = collections.defaultdict(list)
        for entry in self.entries:
            servers[entry.server].append(entry)
        return servers

    def rule_out(self, chips: Collection[str], field: Field, reason: str, remedy: str) -> None:
        """Record that the field breaks a rule that only these chips have.

        This is a note while some other chip would still take the table, and a warning when no chip is left.
        """
        refusing = [chip for chip in self.chips if chip in chips]
        if not refusing:
            return
        message = f"on {' and '.join(refusing)}, {reason}"
        if refusing == self.chips:
            field.warn(f"{message}; {remedy}")
            self._suits_no_chip = True
        else:
            field.note(message)
            self.chips = [chip for chip in self.chips if chip not in chips]

    def earlier_path(self, key: Hashable, field: Field) -> str | None:
        """Find duplicates: return the path of the first field that was passed with `key`, or None if this is it."""
        if key in self._first_paths:
            return self._first_paths[key]
        self._first_paths[key] = field.path
        return None

    def read_server_id(self, field: Field) -> str | None:
        name = field.label()
        if name and len(name) > _MAX_SERVER_ID_CHARACTERS:
            field.warn(f"HCCL takes at most {_MAX_SERVER_ID_CHARACTERS} characters; shorten it")
        return name

    def read_port(self, card: Field, key: str, *, quoted: bool) -> int | None:
        field = card.optional(key)
        if field.value == "":
            field.warn("give a port, or leave the field out")
            return None
        return field.number(quoted=quoted, within=_PORTS) if field else None

    def check_device_is_new(self, field: Field, server: str | None, device: int | None) -> None:
        if device is None or not server:
            return
        first = self.earlier_path(("device_id", server, device), field)
        if first:
            field.error(
                f"device {device} appears twice in server {as_json(server)}, also at {first}; list each card once"
            )

    def check_device_fits_910(self, field: Field, device: int | None) -> None:
        if device is not None and device > _MAX_DEVICE_ID_ON_910:
            reason = f"a device_id is at most {_MAX_DEVICE_ID_ON_910}"
            self.rule_out(["910"], field, reason, "give the card's number in its server")

    def check_device_ip(self, field: Field, alternative: str | None) -> list[IPAddress]:
        """Check a device_ip that is not empty, and return its addresses. `alternative` is as in `Field.addresses`."""
        addresses = field.addresses(alternative, may_be_several=True)
        self.check_ip_version("device_ip", field, addresses)
        earlier = [self.earlier_path(("device_ip", address), field) for address in addresses]
        earlier = [path for path in earlier if path]
        if field.path in earlier:
            field.warn("an address appears twice in it; list each once")
        elif earlier:
            field.warn(f"{earlier[0]} has the same value; give each card its own address")
        return addresses

    def check_ip_version(self, network: Hashable, field: Field, addresses: Sequence[IPAddress]) -> None:
        """Check that the addresses of one network, such as the hosts' or the cards', are all IPv4 or all IPv6."""
        for address in addresses:
            version, first = self._ip_versions.setdefault(network, (address.version, field.path))
            if address.version != version:
                field.warn(f"the table mixes IPv4 and IPv6; use IPv{version}, as {first} does")
                return

    def check_count(self, field: Field, actual: int, what: str, *, quoted: bool = True) -> None:
        """Check that a field such as server_count agrees with the `actual` length of its list."""
        if actual == 0:  # The empty list has been reported already.
            return
        remedy = field.set_to(str(actual) if quoted else actual)
        if not field:
            field.warn(f"HCCL's manual demands the number of {what}; {remedy}")
        elif field.as_number() != actual:
            field.error(f"the table lists {actual} {what}; {remedy}, or correct the list")
        else:
            field.number(quoted=quoted)

    def check_rank_ids(self) -> None:
        """Check that the ranks are numbered from 0, with no gap and no duplicate."""
        size = len(self.entries)
        present = {entry.rank for entry in self.entries}
        remedy = f"number the {size} ranks 0 to {size - 1}, each once"
        if missing := [rank for rank in range(size) if rank not in present]:
            remedy += f" (missing: {name_ranks(missing)})"
        for entry in self.entries:
            if entry.rank is None:
                continue
            if entry.rank >= size:
                entry.rank_field.error(f"rank {entry.rank} is out of range; {remedy}")
                continue
            first = self.earlier_path(("rank_id", entry.rank), entry.rank_field)
            if first:
                entry.rank_field.error(f"rank {entry.rank} appears twice, also at {first}; {remedy}")

    def check_layout(self) -> None:
        """Check how the ranks are spread over the servers. Call this only for a table that has no errors."""
        servers = list(self.entries_by_server().values())
        first = servers[0]
        for entries in servers:
            field = entries[0].server_field
            self.check_consecutive(field, entries, "server")
            if len(entries) != len(first):
                reason = (
                    f"all servers have the same number of cards, but this one has {len(entries)} "
                    f"and {as_json(first[0].server)} has {len(first)}"
                )
                self.rule_out(["910", "300I Duo", "A5"], field, reason, "list as many for each")

    def check_consecutive(self, field: Field, entries: Sequence[Entry], what: str) -> None:
        ranks = [entry.rank or 0 for entry in entries]
        if max(ranks) - min(ranks) + 1 != len(ranks):
            field.warn(
                f"this {what} has {name_ranks(ranks)}, but HCCL's manual wants them consecutive; "
                f"number the ranks one {what} after another"
            )
