"""The embed command."""

import argparse
import json
import re
import sys

from graphsdk.cli.common import MODEL_HELP, Commands, add_backends, add_command, add_revision, add_world, names_world
from graphsdk.errors import ConfigError, FileError
from graphsdk.models.embedding import EmbeddingTask
from graphsdk.runtime.backend import fastest_backend
from graphsdk.runtime.executor import Executor
from graphsdk.support.files import decode_text, read_bytes
from graphsdk.support.optional import optional_module

_MAX_FILE_BYTES = 1 << 30


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "embed",
        embed,
        details="The model is a BERT encoder, which is split over the ranks.",
        examples=[
            'graphsdk embed sentence-transformers/all-MiniLM-L6-v2 "A sentence." "Another one."',
            "graphsdk embed minilm.gguf --file sentences.txt --json --nproc 2",
        ],
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("texts", metavar="TEXT", nargs="*", help="a text to embed; give one or more, or else --file")
    parser.add_argument(
        "--file",
        metavar="FILE",
        help="embed each line of FILE as one text; - reads standard input (default: embed the TEXT arguments)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a JSON object whose key embeddings holds a list of numbers for each text, not a line for each",
    )
    add_revision(parser)
    add_backends(parser, *fastest_backend())
    add_world(parser, without_table="one rank")
    parser.set_defaults(refuse=parser.error)


def embed(arguments: argparse.Namespace) -> None:
    """Print a sentence embedding for each text."""
    if bool(arguments.texts) == (arguments.file is not None):
        arguments.refuse("give either texts or --file")
    task = EmbeddingTask(arguments.model, arguments.texts or _read_lines(arguments.file), arguments.revision)
    nproc = arguments.nproc if names_world(arguments) else 1
    options = {name: getattr(arguments, name) for name in ("rank_table", "local", "server_id", "transport", "engine")}
    bar = optional_module("tqdm").tqdm(total=len(task.results), unit="text", leave=False, disable=None)
    with bar, Executor(nproc=nproc, **options) as executor:
        for count in task.run(executor):
            bar.update(count)
    # str gives the shortest text that reads back as the same fp32 number.
    rows = ([str(number) for number in row] for row in task.results)
    if arguments.json:
        print(json.dumps({"embeddings": [list(map(float, row)) for row in rows]}))
    else:
        sys.stdout.writelines(" ".join(row) + "\n" for row in rows)


def _read_lines(path: str) -> list[str]:
    """Return the lines of a file, or of standard input for "-".

    Blank lines are kept, so that line n of the output belongs to line n of the file. Those at the end are dropped.
    """
    data = sys.stdin.buffer.read() if path == "-" else read_bytes(path, "text file", _MAX_FILE_BYTES)
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"line {line} of {path} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise FileError(f"{path} is not text, or is UTF-16 with no byte order mark; save it as UTF-8")
    if not text.strip():
        raise ConfigError(f"{path} holds no text")
    return re.split(r"\r\n|\r|\n", text.rstrip())
