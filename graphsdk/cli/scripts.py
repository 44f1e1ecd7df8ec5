"""The part of the command `check` that takes a torch.distributed script."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from graphsdk.capturing.scripts import MAX_COLLECTIVES, MAX_SECONDS, check_script
from graphsdk.checker.outcome import CheckOutcome
from graphsdk.cli.common import positive
from graphsdk.errors import ConfigError
from graphsdk.ir.graph import Program
from graphsdk.topology import choose_table

_FLAGS = ("shapes_only", "dump", "max_collectives", "max_seconds")


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group(
        "for a script",
        "It runs unedited on each rank, as under torchrun, but on the CPU and with no network.\n"
        "What it prints goes to standard error.",
    )
    flags.add_argument(
        "--shapes-only", action="store_true", help="run it on fake tensors, which have no values and take no memory"
    )
    flags.add_argument("--dump", metavar="DIR", help="write each rank's graph to DIR/rank<r>.pbtxt (default: none)")
    flags.add_argument(
        "--max-collectives",
        metavar="N",
        type=positive,
        help=f"stop it when a rank has called N collectives (default: {MAX_COLLECTIVES})",
    )
    flags.add_argument(
        "--max-seconds", metavar="N", type=positive, help=f"stop it after N seconds (default: {MAX_SECONDS})"
    )


def is_script(paths: Sequence[str]) -> bool:
    return any(path.lower().endswith(".py") for path in paths)


def split_off_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the words of a command line that are graphsdk's, and those after "--" that a checked script gets."""
    separator = words.index("--") if "--" in words else len(words)
    if words[:1] == ["check"] and is_script(words[:separator]):
        return words[:separator], words[separator + 1 :]
    return words, []


def refuse_flags(arguments: argparse.Namespace) -> None:
    for name in _FLAGS:
        if getattr(arguments, name):
            raise ConfigError(f"--{name.replace('_', '-')} is for a script (.py), and {arguments.graphs[0]} is none")


def check(arguments: argparse.Namespace) -> CheckOutcome:
    script, *others = arguments.graphs
    if others:
        raise ConfigError(f"a script is checked by itself, but {others[0]} follows it; put its own arguments after --")
    if arguments.server_id:
        raise ConfigError("a check runs all ranks of a script on this machine; leave --server-id out")
    table = choose_table(arguments.rank_table, arguments.nproc)
    folder = None if arguments.dump is None else Path(arguments.dump)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)  # A folder that cannot be made is an error before the script runs.
    outcome, graphs = check_script(
        table,
        Path(script),
        arguments.script_arguments,
        shapes_only=arguments.shapes_only,
        wants_graphs=folder is not None,
        max_collectives=arguments.max_collectives or MAX_COLLECTIVES,
        max_seconds=arguments.max_seconds or MAX_SECONDS,
    )
    if folder is None:
        return outcome
    if graphs:
        Program(graphs).save(folder)
    note = f"each rank's graph is in {folder}" if graphs else "no graph was written, because a rank ended abruptly"
    return outcome._replace(notes=[*outcome.notes, note])
