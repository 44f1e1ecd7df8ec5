"""Finding out which rank wrote which dumps."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from graphsdk.errors import ConfigError, name_ranks
from graphsdk.formats.pbtxt.ge.folders import ProcessDumps, find_processes
from graphsdk.support.text import name_some
from graphsdk.topology import RankTable
from graphsdk.topology.table import Card

_NAME_EACH = "name one folder or file for each rank, in the order of the ranks"


@dataclasses.dataclass
class RankedDumps:
    """The dumps of each rank that has some."""

    processes: dict[int, ProcessDumps]
    world_size: int | None  # None for the dumps of one process, about whose world nothing was said
    ranks_are_assumed: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)


def assign_ranks(paths: Sequence[str], table: RankTable | None, server_id: str | None) -> RankedDumps:
    """Match the dumps at these paths to ranks: by their devices where the folders tell those, and else by order."""
    if server_id is not None and (table is None or table.path is None):
        raise ConfigError("--server-id names a server of a rank table; pass --rank-table too")
    found = find_processes([Path(path) for path in paths])
    if table is None:
        ranked = _without_table(found)
    else:
        ranked = _with_table(found, table, server_id)
        if absent := [rank for rank in range(table.world_size) if rank not in ranked.processes]:
            ranked.notes.append(f"there is no dump of {name_ranks(absent)}, whose calls are taken to fit")
    ranked.processes = dict(sorted(ranked.processes.items()))
    return ranked


def _without_table(found: Sequence[Sequence[ProcessDumps]]) -> RankedDumps:
    notes: list[str] = []
    if len(found) == 1 and len(found[0]) > 1:
        by_device = _newest([(Card("", _device(process)), process) for process in found[0]], notes)
        processes = [by_device[card] for card in sorted(by_device)]
        ranks_are_assumed = True
        order = "in the order of their devices"
    else:
        processes = [_only_process(own, notes) for own in found]
        ranks_are_assumed = _may_be_in_another_order(processes)
        order = "in the order given"
    if len(processes) == 1:
        return RankedDumps({0: processes[0]}, world_size=None, notes=notes)
    notes.append(f"with no rank table, the dumps are taken to be of {name_ranks(range(len(processes)))}, {order}")
    return RankedDumps(dict(enumerate(processes)), len(processes), ranks_are_assumed, notes)


def _with_table(found: Sequence[Sequence[ProcessDumps]], table: RankTable, server_id: str | None) -> RankedDumps:
    ranks = table.ranks_to_start(local=server_id is None, server_id=server_id)
    processes = [process for own in found for process in own]
    first = processes[0]
    if len(processes) == 1 and (first.device is None or first.path.is_file()):
        notes = [f"{name_ranks(ranks)} are all taken to run the graph in {first.path}"] if len(ranks) > 1 else []
        return RankedDumps(dict.fromkeys(ranks, first), table.world_size, notes=notes)

    devices = {process.device for process in processes}
    has_a_device_for_each = len(devices) == len(ranks)
    has_the_tables_devices = has_a_device_for_each and devices == {table.cards[rank].device_id for rank in ranks}
    if has_the_tables_devices or _named_servers(processes, table):
        return _by_cards(found, table, server_id)
    if len(found) == len(ranks) and all(len({process.device for process in own}) == 1 for own in found):
        return _by_order(found, table, ranks)
    if len(found) > 1 and None in devices:
        raise ConfigError(f"got {len(found)} dumps for {len(ranks)} ranks; pass one for all ranks, or one for each")
    if table.path is None and has_a_device_for_each:  # --nproc tells the number of ranks, but not their devices.
        return _without_table([processes])
    return _by_cards(found, table, server_id)


def _by_order(found: Sequence[Sequence[ProcessDumps]], table: RankTable, ranks: Sequence[int]) -> RankedDumps:
    notes: list[str] = []
    processes = {rank: _only_process(own, notes) for rank, own in zip(ranks, found, strict=True)}
    on_their_cards = all(own.device in (None, table.cards[rank].device_id) for rank, own in processes.items())
    if not on_their_cards:
        notes.append(f"the devices do not tell the ranks, so the dumps are taken to be of {name_ranks(ranks)} in turn")
    ranks_are_assumed = not on_their_cards and _may_be_in_another_order(list(processes.values()))
    return RankedDumps(processes, table.world_size, ranks_are_assumed, notes)


def _may_be_in_another_order(processes: Sequence[ProcessDumps]) -> bool:
    """A shell's pattern sorts the folders by their process ids, which need not be the order of the ranks."""
    devices = [process.device for process in processes if process.device is not None]
    return devices != sorted(devices)


def _by_cards(found: Sequence[Sequence[ProcessDumps]], table: RankTable, server_id: str | None) -> RankedDumps:
    notes: list[str] = []
    servers_of_paths: Sequence[str | None] = [server_id] * len(found)
    is_named = _named_servers([process for own in found for process in own], table)
    if is_named:
        notes.append("each dump is taken to be from the server whose server_id is in its path")
    elif server_id is None and _is_one_tree_for_each_server(found, table):
        servers_of_paths = table.servers
        notes.append(f"the folders are taken to be those of the servers {name_some(table.servers)}, in this order")
    placed = [
        (_card(process, table, server), process)
        for own, server in zip(found, servers_of_paths, strict=True)
        for process in own
    ]
    placed = [(card, process) for card, process in placed if server_id in (None, card.server_id)]
    if not placed:
        raise ConfigError(f"--server-id {server_id}: the folders are named after other servers; leave the flag out")
    rank_of = {card: rank for rank, card in enumerate(table.cards)}
    processes = {rank_of[card]: process for card, process in _newest(placed, notes).items()}
    return RankedDumps(processes, table.world_size, notes=notes)


def _is_one_tree_for_each_server(found: Sequence[Sequence[ProcessDumps]], table: RankTable) -> bool:
    shares_device_ids = len({card.device_id for card in table.cards}) < table.world_size
    return shares_device_ids and len(found) == len(table.servers) and all(len(own) > 1 for own in found)


def _card(process: ProcessDumps, table: RankTable, default_server: str | None) -> Card:
    device = _device(process)
    server = _server_in_path(process, table) or default_server
    cards = [card for card in table.cards if card.device_id == device and server in (None, card.server_id)]
    if not cards:
        where = f"the server {server!r} of {table}" if server else table
        raise ConfigError(
            f"{process.path} is from device {device}, which {where} does not have; pass the job's --rank-table, "
            f"or {_NAME_EACH}"
        )
    if len(cards) > 1:
        raise ConfigError(
            f"{process.path} is from device {device}, which the servers "
            f"{name_some([card.server_id for card in cards])} all have. Pass --server-id if the dumps are from one "
            f"server; else put each server's dumps into a folder with its server_id as the name, or {_NAME_EACH}"
        )
    return cards[0]


def _named_servers(processes: Sequence[ProcessDumps], table: RankTable) -> bool:
    return all(process.device is not None and _server_in_path(process, table) for process in processes)


def _server_in_path(process: ProcessDumps, table: RankTable) -> str | None:
    if len(table.servers) == 1:
        return None
    return next((name for name in reversed(process.path.parts) if table.ranks_on(name)), None)


def _device(process: ProcessDumps) -> int:
    if process.device is None:
        raise ConfigError(f"the name {process.path} tells no device, as pid_1_deviceid_0 does; {_NAME_EACH}")
    return process.device


def _only_process(processes: Sequence[ProcessDumps], notes: list[str]) -> ProcessDumps:
    """Return the process of the one rank that a path stands for."""
    if len(processes) == 1:
        return processes[0]
    newest, *others = _newest([(Card("", _device(process)), process) for process in processes], notes).values()
    if others:
        raise ConfigError(
            f"{newest.path.parent} holds the dumps of several devices; pass it alone, pass --rank-table, "
            f"or {_NAME_EACH}"
        )
    return newest


def _newest(placed: Sequence[tuple[Card, ProcessDumps]], notes: list[str]) -> dict[Card, ProcessDumps]:
    """Return one process for each card. A second one is left out only if it is plainly from an earlier run."""
    by_age = sorted(placed, key=lambda pair: pair[1].last_written)
    newest = dict(by_age)
    older = [(card, process) for card, process in by_age if newest[card].path != process.path]
    if not older:
        return newest
    card, latest_older = older[-1]
    if latest_older.last_written >= min(process.last_written for process in newest.values()):
        raise ConfigError(
            f"{latest_older.path} and {newest[card].path} are both from device {card.device_id}, and the files' times "
            f"do not set an earlier run apart; remove what is not from this run, or {_NAME_EACH}"
        )
    names = name_some([str(process.path) for _, process in older])
    notes.append(f"older dumps of the same devices are taken to be from earlier runs, and left out: {names}")
    return newest
