"""HCCL's rank table dialects: 1.0, 1.2, 2.0, legacy cloud and legacy lab."""

import collections
import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

from graphsdk import log
from graphsdk.errors import ConfigError, FileError, name_ranks
from graphsdk.files import PathLike, read_bytes
from graphsdk.topology import document
from graphsdk.topology.document import Field, Problems
from graphsdk.topology.table import Card, RankTable

MAX_TABLE_BYTES = 32 << 20
_SHOWN_ERRORS = 30

_OTHER_KINDS = {
    "server_group_list": "a ClusterD global table",
    "prefill_device_list": "a vllm-ascend prefill/decode table",
    "decode_device_list": "a vllm-ascend prefill/decode table",
    "peer_list": "the driver's topology file",
}


@dataclasses.dataclass
class TableReport(Problems):
    table: RankTable | None = None


def inspect_table(path: PathLike) -> TableReport:
    """Everything that is wrong with a table, and the table itself if nothing is an error."""
    report = TableReport()
    try:
        root = document.parse(read_bytes(path, "rank table", MAX_TABLE_BYTES), report)
    except FileError as error:
        report.errors.append(str(error))
        return report
    if root is not None:
        reader = _Reader(root)
        reader.read()
        report.errors, report.warnings = (list(dict.fromkeys(notes)) for notes in (report.errors, report.warnings))
        if not report.errors:
            report.table = reader.table(Path(path).absolute())
            if Path(path).is_file() and Path(path).suffix != ".json":
                report.warnings.append("GE wants the file's name to end in .json; rename it")
    return report


def read_table(path: PathLike) -> RankTable:
    report = inspect_table(path)
    if report.table is None:
        shown = report.errors[:_SHOWN_ERRORS] + ["..."] * (len(report.errors) > _SHOWN_ERRORS)
        if len(shown) == 1 and str(path) in shown[0]:
            raise ConfigError(shown[0])
        raise ConfigError("\n  ".join([f"the rank table {path} cannot be used:", *shown]))
    for warning in report.warnings:
        log.logger.warning("%s: %s", path, warning)
    return report.table


def choose_table(path: PathLike | None, nproc: int | None) -> RankTable:
    """The world that a caller means: a table, a number of ranks, or else RANK_TABLE_FILE."""
    if path is not None and nproc is not None:
        raise ConfigError("pass a rank table or a number of ranks, not both")
    if nproc is not None:
        return RankTable.of_size(nproc)
    if path is None and not (path := os.environ.get("RANK_TABLE_FILE")):
        raise ConfigError(
            "say which ranks: pass --rank-table FILE or --nproc N (rank_table= or nproc=), or set RANK_TABLE_FILE"
        )
    return read_table(path)


class _Entry(NamedTuple):
    rank: int | None
    rank_field: Field
    server: str | None
    device: int | None


class _Reader:
    def __init__(self, root: Field) -> None:
        self.root = root
        self.entries: list[_Entry] = []
        self.host_ips: dict[str, str] = {}
        self.seen: dict[object, str] = {}
        self.families: dict[str, int] = {}

    def table(self, path: Path) -> RankTable:
        ordered = sorted(self.entries, key=lambda entry: entry.rank or 0)
        return RankTable(tuple(Card(e.server or "", e.device or 0) for e in ordered), self.host_ips, path)

    def read(self) -> None:
        root, status, version = self.root, self.root["status"], self.root["version"]
        if kind := next((kind for key, kind in _OTHER_KINDS.items() if root[key]), None):
            return root.error(f"this is {kind}, which HCCL does not read; use the job's HCCL rank table")
        if status.value != "completed" and str(status.value).strip().lower() == "completed":
            status.warn('write "completed"')
        elif status and status.value != "completed":
            later = (
                "the scheduler is still writing the table; try again when it says"
                if status.value == "initializing"
                else "write"
            )
            return status.error(f'{later} "completed"')
        if not any(root[key] for key in ("server_list", "rank_list", "group_list")):
            return root["server_list"].error(
                "a rank table has one (or a rank_list or group_list); is it the right file?"
            )
        name = str(float(version.value)) if version.value in (1, 2) else str(version.value)
        if not version and root["group_list"]:
            self.legacy()
        elif version and name not in ("1.0", "1.2", "2.0"):
            return version.error('graphsdk reads "1.0", "1.2", "2.0" and the legacy tables, which have no version')
        else:
            name = name if version else "2.0" if root["rank_list"] else "1.0"
            if version.value != name:
                version.warn(f'write "version": "{name}"')
            self.rank_list() if name == "2.0" else self.server_list()
        if not status and name != "2.0":
            status.warn('add "status": "completed"')
        return self.check_ranks()

    def server_list(self) -> None:
        servers = self.root["server_list"].items("server")
        self.check_count(self.root["server_count"], len(servers), "servers")
        cards = {}
        for server in servers:
            name = self.server_id(server["server_id"])
            if first := self.repeats(("server", name), server["server_id"]) if name else None:
                server["server_id"].error(f"{first} has the same; give each server its own")
            if (addresses := self.addresses(server["host_ip"], "host_ip")) and name:
                self.host_ips[name] = addresses[0]
            cards[name] = server["device"].items("card")
            for card in cards[name]:
                self.card(card, name, card["rank_id"].number(), card["rank_id"])
                if len(servers) > 1 and not (
                    card["device_ip"].value or server["host_ip"] or self.root["super_pod_list"]
                ):
                    card["device_ip"].warn("with several servers HCCL needs it, or the server's host_ip")
        if self.root["super_pod_list"].value:
            self.super_pods(cards)

    def super_pods(self, cards: dict[str | None, list[Field]]) -> None:
        pods = self.root["super_pod_list"]
        for pod in pods.items("super pod"):
            pod["super_pod_id"].label()
            for member in pod["server_list"].items("server"):
                name = member["server_id"].label()
                if name not in cards:
                    member["server_id"].error("server_list has no such server; add it there, or remove it here")
                elif first := self.repeats(("pod of", name), member["server_id"]):
                    member["server_id"].error(f"{first} has the same; a server is in one super pod")
                else:
                    for field in (card["super_device_id"] for card in cards[name]):
                        if not field:
                            field.warn("HCCL needs it on each card of a super pod")
                        elif first := self.repeats((pod.path, field.number()), field):
                            field.warn(f"{first} has the same; number the cards of a super pod apart")
        for name in cards:
            if ("pod of", name) not in self.seen:
                pods.warn(f"no super pod lists the server {name!r}; add it to one")

    def rank_list(self) -> None:
        ranks = self.root["rank_list"].items("rank")
        self.check_count(self.root["rank_count"], len(ranks), "ranks", quoted=False)
        for rank in ranks:
            levels = rank["level_list"].items("level")
            lowest = [level for level in levels if level["net_layer"].number(quoted=False) == 0]
            if levels and not lowest:
                rank["level_list"].error("give it a level with net_layer 0, which tells the rank's server")
            if rank["local_id"]:
                rank["local_id"].number(quoted=False)
            else:
                rank["local_id"].warn("HCCL needs it; give the card's number in its server")
            for level in levels:
                for address in level["rank_addr_list"].items("address") if level["rank_addr_list"].value else ():
                    if address["addr_type"].value in ("IPV4", "IPV6"):
                        address["addr"].addresses()
            server = lowest[0]["net_instance_id"].label() if lowest else None
            self.card(rank, server, rank["rank_id"].number(quoted=False), rank["rank_id"], quoted=False)

    def legacy(self) -> None:
        is_lab = bool(self.root["deploy_mode"])
        groups = self.root["group_list"].items("group")
        self.check_count(self.root["group_count"], len(groups), "groups")
        for group in groups:
            instances = group["instance_list"].items("instance")
            start = len(self.entries)
            for instance in instances:
                server, cards = self.server_id(instance["server_id"]), instance["devices"].items("card")
                if is_lab and len(cards) > 1:
                    instance["devices"].error("with deploy_mode, an instance is one rank; give each card its own")
                pod = instance["pod_name"]
                if pod and (first := self.repeats(("pod", pod.label()), pod)):
                    pod.warn(f"{first} has the same; give each instance its own")
                for card in cards[:1] if is_lab else cards:
                    self.card(card, server, instance["rank_id"].number() if is_lab else None, instance["rank_id"])
            self.check_count(group["instance_count"], len(instances), "instances")
            self.check_count(group["device_num" if is_lab else "device_count"], len(self.entries) - start, "cards")
            if is_lab:
                self.check_count(group["server_num"], len({e.server for e in self.entries[start:]}), "servers")
        if not is_lab:  # HCCL numbers the ranks server by server, in rising device_id.
            order = {server: at for at, server in enumerate(dict.fromkeys(e.server for e in self.entries))}
            self.entries.sort(key=lambda entry: (order[entry.server], entry.device or 0))
            self.entries = [entry._replace(rank=rank) for rank, entry in enumerate(self.entries)]

    def server_id(self, field: Field) -> str | None:
        name = field.label()
        if name and len(name) > 64:
            field.warn("HCCL takes at most 64 characters; shorten it")
        return name

    def card(self, card: Field, server: str | None, rank: int | None, rank_field: Field, quoted: bool = True) -> None:
        device = card["device_id"].number(quoted)
        if device is not None and server and (first := self.repeats((server, device), card["device_id"])):
            card["device_id"].error(
                f"device {device} stands twice in server {server!r}, also at {first}; list each card once"
            )
        for address in self.addresses(card["device_ip"], "device_ip"):
            if first := self.repeats(address, card["device_ip"]):
                card["device_ip"].warn(f"{first} has the same; give each card its own address")
        card["backup_device_ip"].addresses()
        for port in (card[key] for key in ("device_port", "host_port", "backup_device_port")):
            if port.value not in (None, "") and (number := port.number(quoted)) is not None and not 0 < number < 65536:
                port.warn("a port is from 1 to 65535")
        self.entries.append(_Entry(rank, rank_field, server, device))

    def addresses(self, field: Field, kind: str) -> list[str]:
        addresses = field.addresses()
        if addresses and self.families.setdefault(kind, addresses[0].version) != addresses[0].version:
            field.warn("the table mixes IPv4 and IPv6; use one of them")
        return list(map(str, addresses))

    def repeats(self, key: object, field: Field) -> str | None:
        """The path at which this key stood before, if it did."""
        first = self.seen.setdefault(key, field.path)
        return None if first == field.path else first

    def check_count(self, field: Field, actual: int, what: str, quoted: bool = True) -> None:
        if not field:
            field.warn(f"HCCL's manual demands it; give the number of {what}, {actual}")
        elif field.number(quoted) not in (None, actual) and actual:
            field.error(f"the table lists {actual} {what}; mend the count, or the list")

    def check_ranks(self) -> None:
        size = len(self.entries)
        counts = collections.Counter(entry.rank for entry in self.entries)
        missing = [rank for rank in range(size) if rank not in counts]
        remedy = f"number the {size} ranks 0 to {size - 1}, each once" + (
            f" (missing: {name_ranks(missing)})" if missing else ""
        )
        for rank, field, *_ in self.entries:
            if rank is not None and rank >= size:
                field.error(f"rank {rank} is out of range; {remedy}")
            elif rank is not None and counts[rank] > 1 and (first := self.repeats(("rank", rank), field)):
                field.error(f"rank {rank} stands twice, also at {first}; {remedy}")
