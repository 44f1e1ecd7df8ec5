"""The commands `rank-table check` and `rank-table new`."""

import argparse
import ipaddress
import json
import re

from graphsdk.cli.common import Commands, add_command, add_parser, printable
from graphsdk.topology import CHIPS, RankTable, inspect_table
from graphsdk.topology.dialects import TableReport
from graphsdk.topology.table import MAX_RANKS, Card


def add_commands(commands: Commands) -> None:
    check_example = "graphsdk rank-table check table.json"
    new_example = "graphsdk rank-table new --devices 0-7 > table.json"
    group = add_parser(
        commands,
        "rank-table",
        summary="check or write an HCCL rank table",
        description="Check or write a rank table. That is the JSON file that tells HCCL, the collective library of "
        "Ascend NPUs, on which server and device each rank runs.",
        examples=[new_example, check_example],
    )
    actions = group.add_subparsers(title="actions", metavar="ACTION", required=True)

    parser = add_command(
        actions,
        "check",
        check,
        details="An error means that graphsdk cannot use the table, and gives the exit status 1. A warning means "
        "that graphsdk can use it, but HCCL on real NPUs would refuse it.",
        examples=[check_example, f"{check_example} --strict --chip A2"],
    )
    parser.add_argument("file", metavar="FILE", help="the rank table to check, a JSON file")
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also give the exit status 1 for a table that works here, but that HCCL would refuse",
    )
    parser.add_argument(
        "--chip",
        choices=CHIPS,
        help="apply the rules of this Ascend chip (default: the table must suit any one of the chips that take its "
        "version)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as a JSON object instead of text")

    parser = add_command(
        actions,
        "new",
        new,
        details="Every server gets the same devices, and the ranks are numbered server by server.",
        examples=[new_example, "graphsdk rank-table new --devices 4,5 --hosts 127.0.0.1,127.0.0.2"],
    )
    parser.add_argument(
        "--devices",
        metavar="IDS",
        type=_parse_devices,
        required=True,
        help="the device ids of each server's NPUs, as a list or a range, such as 4,5 or 0-7",
    )
    parser.add_argument(
        "--hosts",
        metavar="ADDRESSES",
        type=_parse_hosts,
        help="the servers' IP addresses, separated by commas (default: one server, named localhost)",
    )


def _parse_devices(text: str) -> list[int]:
    devices: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(?P<first>[0-9]{1,4})(?:-(?P<last>[0-9]{1,4}))?\s*", part)
        numbers = range(0)
        if match:
            numbers = range(int(match["first"]), int(match["last"] or match["first"]) + 1)
        if not numbers:
            raise argparse.ArgumentTypeError(f"{part!r} is neither a card's number nor a range such as 0-7")
        devices += numbers
    if len(set(devices)) < len(devices) or len(devices) > MAX_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} names a card twice")
    return devices


def _parse_hosts(text: str) -> list[str]:
    try:
        hosts = [ipaddress.ip_address(part.strip()) for part in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if len(set(hosts)) < len(hosts) or len({host.version for host in hosts}) > 1:
        raise argparse.ArgumentTypeError("the addresses must differ, and be all IPv4 or all IPv6")
    return list(map(str, hosts))


def check(arguments: argparse.Namespace) -> int:
    """List everything that is wrong with a rank table."""
    report = inspect_table(arguments.file, arguments.chip)
    if arguments.json:
        _print_json(report)
    else:
        _print_text(report, arguments.file)
    has_failed = report.errors or (arguments.strict and report.warnings)
    return 1 if has_failed else 0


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
    table = report.table
    if table is not None:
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
    """Print a new rank table of version 1.0."""
    hosts = arguments.hosts or []
    cards = tuple(Card(server, device) for server in hosts or ["localhost"] for device in arguments.devices)
    table = RankTable(cards, host_ips={host: host for host in hosts})
    print(table.to_json(), end="")
