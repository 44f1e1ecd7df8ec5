"""The flags, argument types and printing that several commands share."""

import argparse
import os
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from graphsdk.errors import ConfigError
from graphsdk.ir.weights.blocks import STORAGE, short_name, storage_type
from graphsdk.runtime.backend import ENGINES, TRANSPORTS
from graphsdk.support.text import format_table

T = TypeVar("T")
MODEL_HELP = "a model's name on Hugging Face, its folder, or a GGUF file"
GRAPH_HELP = "a graph file (.pbtxt), as Graph.save writes it, or an ONNX model (.onnx)"
GRAPHS_HELP = (
    "the graph files (.pbtxt or .onnx): one that all ranks run, or one for each rank, in the order of the ranks"
)
TYPES = ", ".join(STORAGE)
Commands = Any  # the result of add_subparsers, whose class is private in argparse
Command = Callable[[argparse.Namespace], int | None]  # It returns the exit status, and None stands for 0.

_HELP_WIDTH = 78


def add_parser(
    commands: Commands, name: str, *, summary: str, description: str, examples: Sequence[str]
) -> argparse.ArgumentParser:
    """Add a command's parser. The list of commands shows `summary`, and the command's own help shows the rest."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=description)
    if examples:
        # This formatter keeps each example on its own line, but does not wrap the description.
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        parser.description = textwrap.fill(description, _HELP_WIDTH, break_on_hyphens=False)
        parser.epilog = "\n  ".join(["examples:", *examples])
    return parser


def add_command(
    commands: Commands, name: str, function: Command, *, details: str = "", examples: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Add a command that calls `function`. Its help is the function's docstring, then `details` and `examples`."""
    sentence = (function.__doc__ or "").partition("\n")[0]
    summary = sentence[:1].lower() + sentence[1:].removesuffix(".")
    description = f"{sentence} {details}".strip()
    parser = add_parser(commands, name, summary=summary, description=description, examples=examples)
    parser.set_defaults(command=function)
    return parser


def add_world(parser: argparse.ArgumentParser, *, without_table: str = "", starts_ranks: bool = True) -> None:
    """Add the flags that say which ranks there are, and which of them run on this machine.

    `without_table` tells the user what the command does if it is given neither a table nor a number of ranks.
    """
    default_table = "the file that $RANK_TABLE_FILE names"
    if without_table:
        default_table += f", or else {without_table}"
    if starts_ranks:
        local_help = (
            "run all ranks on this machine, even if the rank table spreads them over several servers "
            "(default: such a table is refused, unless --server-id is given)"
        )
        server_help = (
            "run only the ranks of the rank table's server that has this server_id, and connect to the other "
            "servers, on each of which you run the same command (default: run all ranks here)"
        )
    else:
        local_help = "has no effect, as no rank is started; `graphsdk run` takes the same flag"
        server_help = (
            "the server_id of the server that GE's dumps are from; it has no effect on graph files (default: the "
            "server that a dump's folder or device tells)"
        )

    world = parser.add_argument_group("which ranks", "A rank is one process, and stands for one NPU.")
    size = world.add_mutually_exclusive_group()
    size.add_argument(
        "--rank-table",
        metavar="FILE",
        help=f"an HCCL rank table: the JSON file that lists each rank's server and device (default: {default_table})",
    )
    size.add_argument(
        "--nproc",
        metavar="N",
        type=positive,
        help="use N ranks on this machine, which needs no rank table (default: the ranks of the rank table)",
    )
    where = world.add_mutually_exclusive_group()
    where.add_argument("--local", action="store_true", help=local_help)
    where.add_argument("--server-id", metavar="ID", help=server_help)


def names_world(arguments: argparse.Namespace) -> bool:
    """Return whether the user has given a rank table or a number of ranks, by a flag or in the environment."""
    return bool(arguments.rank_table or arguments.nproc or os.environ.get("RANK_TABLE_FILE"))


def add_backends(parser: argparse.ArgumentParser, transport: str, engine: str) -> None:
    """Add --transport and --engine, with these defaults."""
    parser.add_argument(
        "--transport",
        choices=TRANSPORTS,
        default=transport,
        help="how ranks exchange tensors: gloo uses TCP, and shm uses shared memory within a machine, which is "
        "faster and needs Linux (default: %(default)s)",
    )
    parser.add_argument(
        "--engine",
        choices=ENGINES,
        default=engine,
        help="what computes the operators; native is the fastest for inference, and needs a C compiler when graphsdk "
        "is installed; onnxruntime needs graphsdk's extra `fast` (default: %(default)s)",
    )


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision",
        metavar="REV",
        help="the branch, tag or commit to download, for a model that is named on Hugging Face (default: main)",
    )


def positive(text: str) -> int:
    """Parse an argument that must be a whole number above 0."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def storage_name(text: str) -> str:
    """Parse an argument that names a type for weights, such as q8_0, and return its usual spelling."""
    try:
        return short_name(storage_type(text))
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def one_for_each(paths: Sequence[str], read: Callable[[str], T], world_size: int, what: str) -> list[T]:
    """Return one item for each rank, read from a single file for all ranks or from one file for each."""
    if len(paths) not in (1, world_size):
        raise ConfigError(f"got {len(paths)} {what} for {world_size} ranks; pass one for all ranks, or one for each")
    if len(paths) == 1:
        return [read(paths[0])] * world_size
    contents = {path: read(path) for path in dict.fromkeys(paths)}  # A file that is named twice is read once.
    return [contents[path] for path in paths]


def printable(text: object) -> str:
    """Return the text with control characters escaped, so that names from a file cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", str(text))


def print_table(title: str, rows: Sequence[Sequence[object]]) -> None:
    print(printable(format_table(title, rows)))
