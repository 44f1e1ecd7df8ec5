"""The rank-table commands."""

import argparse
import ipaddress
import json
import re

from graphsdk.cli.common import Commands, add_command, printable
from graphsdk.topology import RankTable, inspect_table
from graphsdk.topology.table import MAX_RANKS, Card


def add_commands(commands: Commands) -> None:
    group = commands.add_parser("rank-table", help="check or write an HCCL rank table")
    actions = group.add_subparsers(metavar="ACTION", required=True)

    parser = add_command(actions, "check", check)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--strict", action="store_true", help="also fail on what works here but HCCL would refuse")
    parser.add_argument("--json", action="store_true")

    parser = add_command(actions, "new", new)
    parser.add_argument("--devices", type=_devices, required=True, help="each server's cards, such as 4,5 or 0-7")
    parser.add_argument("--hosts", type=_hosts, help="the servers' addresses, with commas (default: one server)")


def _devices(text: str) -> list[int]:
    devices: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise argparse.ArgumentTypeError(f"{part!r} is neither a card's number nor a range such as 0-7")
        devices += numbers
    if len(set(devices)) < len(devices) or len(devices) > MAX_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} names a card twice")
    return devices


def _hosts(text: str) -> list[str]:
    try:
        hosts = [ipaddress.ip_address(part.strip()) for part in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if len(set(hosts)) < len(hosts) or len({host.version for host in hosts}) > 1:
        raise argparse.ArgumentTypeError("the addresses must differ, and be all IPv4 or all IPv6")
    return list(map(str, hosts))


def check(arguments: argparse.Namespace) -> int:
    """list everything that is wrong with a table"""
    report = inspect_table(arguments.file)
    table, fails = report.table, bool(report.errors or (arguments.strict and report.warnings))
    if arguments.json:
        facts = {
            "world_size": table.world_size if table else None,
            "servers": len(table.servers) if table else None,
            "devices": [card.device_id for card in table.cards] if table else None,
        }
        print(json.dumps(facts | {"errors": report.errors, "warnings": report.warnings}, indent=2))
        return int(fails)
    for kind, notes in (("error", report.errors), ("warning", report.warnings)):
        for note in notes:
            print(printable(f"{kind}: {note}"))
    for server in table.servers if table else ():
        assert table is not None
        cards = ", ".join(f"rank {rank} on device {table.cards[rank].device_id}" for rank in table.ranks_on(server))
        print(printable(f"server {server}: {cards}"))
    if table is None:
        print(f"{arguments.file} cannot be used")
    else:
        verdict = "works here, but HCCL would refuse it" if report.warnings else "is valid"
        print(f"{arguments.file} {verdict}: world size {table.world_size}")
    return int(fails)


def new(arguments: argparse.Namespace) -> None:
    """print a version 1.0 table"""
    cards = tuple(Card(host, device) for host in arguments.hosts or ["localhost"] for device in arguments.devices)
    print(RankTable(cards, {host: host for host in arguments.hosts or ()}).to_json(), end="")
