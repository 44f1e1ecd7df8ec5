"""The rank-table commands."""

import argparse
import ipaddress
import json
import re

from graphsdk.cli.common import Commands, add_command, printable
from graphsdk.topology import CHIPS, RankTable, inspect_table
from graphsdk.topology.dialects import TableReport
from graphsdk.topology.table import MAX_RANKS, Card


def add_commands(commands: Commands) -> None:
    group = commands.add_parser("rank-table", help="check or write an HCCL rank table")
    actions = group.add_subparsers(metavar="ACTION", required=True)

    parser = add_command(actions, "check", check)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--strict", action="store_true", help="also fail on what works here but HCCL would refuse")
    parser.add_argument("--chip", choices=CHIPS, help="check for this chip (default: any that takes the version)")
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
    report = inspect_table(arguments.file, arguments.chip)
    if arguments.json:
        _print_json(report)
    else:
        _print_text(report, arguments.file)
    return int(bool(report.errors or (arguments.strict and report.warnings)))


def _print_json(report: TableReport) -> None:
    table = report.table
    facts = {
        "world_size": table.world_size if table else None,
        "servers": len(table.servers) if table else None,
        "devices": [card.device_id for card in table.cards] if table else None,
        "errors": report.errors,
        "warnings": report.warnings,
        "notes": report.notes,
        "version": report.version,
        "chips": report.chips,
    }
    print(json.dumps(facts, indent=2))


def _print_text(report: TableReport, file: str) -> None:
    for kind, messages in (("error", report.errors), ("warning", report.warnings), ("note", report.notes)):
        for message in messages:
            print(printable(f"{kind}: {message}"))
    if (table := report.table) is not None:
        for server in table.servers:
            cards = ", ".join(f"rank {rank} on device {table.cards[rank].device_id}" for rank in table.ranks_on(server))
            print(printable(f"server {server}: {cards}"))
    if report.version is not None:
        print(f"version {report.version}; chips that take it: {', '.join(report.chips) or 'none'}")
    if table is None:
        print(printable(f"{file} cannot be used"))
    else:
        verdict = "works here, but HCCL would refuse it" if report.warnings else "is valid"
        print(printable(f"{file} {verdict}: world size {table.world_size}"))


def new(arguments: argparse.Namespace) -> None:
    """print a version 1.0 table"""
    cards = tuple(Card(host, device) for host in arguments.hosts or ["localhost"] for device in arguments.devices)
    print(RankTable(cards, {host: host for host in arguments.hosts or ()}).to_json(), end="")
