"""What several commands share."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from graphsdk.errors import ConfigError
from graphsdk.ir.weights.blocks import STORAGE, short_name, storage_type
from graphsdk.runtime.backend import ENGINES, TRANSPORTS
from graphsdk.support.text import format_table

T = TypeVar("T")
MODEL_HELP = "a Hugging Face name, a folder or a GGUF file"
TYPES = ", ".join(STORAGE)
Commands = Any  # what add_subparsers returns, which argparse does not name
Command = Callable[[argparse.Namespace], int | None]


def add_command(commands: Commands, name: str, function: Command) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
    parser.set_defaults(command=function)
    return parser


def add_world(parser: argparse.ArgumentParser) -> None:
    world = parser.add_argument_group("which ranks")
    size, where = world.add_mutually_exclusive_group(), world.add_mutually_exclusive_group()
    size.add_argument("--rank-table", metavar="FILE", help="an HCCL rank table (default: $RANK_TABLE_FILE)")
    size.add_argument("--nproc", metavar="N", type=positive, help="N ranks on this machine, with no table")
    where.add_argument("--local", action="store_true", help="run every server's ranks on this machine")
    where.add_argument("--server-id", metavar="ID", help="run only this server's ranks")


def names_world(arguments: argparse.Namespace) -> bool:
    """Whether the flags of `add_world`, or the environment, say which ranks."""
    return bool(arguments.rank_table or arguments.nproc or os.environ.get("RANK_TABLE_FILE"))


def add_backends(parser: argparse.ArgumentParser, transport: str, engine: str) -> None:
    parser.add_argument("--transport", choices=TRANSPORTS, default=transport, help="default: %(default)s")
    parser.add_argument("--engine", choices=ENGINES, default=engine, help="default: %(default)s")


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision", metavar="REV", help="a branch, tag or commit of a model on Hugging Face (default: main)"
    )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def storage_name(text: str) -> str:
    try:
        return short_name(storage_type(text))
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def one_for_each(paths: Sequence[str], read: Callable[[str], T], world_size: int, what: str) -> list[T]:
    """Read one file for all ranks, or one for each."""
    if len(paths) not in (1, world_size):
        raise ConfigError(f"got {len(paths)} {what} for {world_size} ranks; pass one for all ranks, or one for each")
    contents = {path: read(path) for path in dict.fromkeys(paths)}
    return [contents[path] for path in paths] * (world_size // len(paths))


def printable(text: object) -> str:
    """Names come from files, and must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", str(text))


def print_table(title: str, rows: Sequence[Sequence[object]]) -> None:
    print(printable(format_table(title, rows)))
