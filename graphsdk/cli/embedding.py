"""The embed command."""

import argparse
import json
import re
import sys

from graphsdk.cli.common import MODEL_HELP, Commands, add_backends, add_command, add_revision, add_world, names_world
from graphsdk.errors import ConfigError, FileError
from graphsdk.models.embedding import Embedding
from graphsdk.runtime.backend import fastest_backend
from graphsdk.runtime.executor import Executor
from graphsdk.support.files import decode_text, read_bytes
from graphsdk.support.optional import optional_module

_MAX_FILE_BYTES = 1 << 30


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "embed", embed)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("texts", metavar="TEXT", nargs="*")
    parser.add_argument("--file", metavar="FILE", help="take a text from each line of this file; - is standard input")
    parser.add_argument("--json", action="store_true", help="print JSON, with the key embeddings")
    add_revision(parser)
    add_backends(parser, *fastest_backend())
    add_world(parser)
    parser.set_defaults(refuse=parser.error)


def embed(arguments: argparse.Namespace) -> None:
    """print a sentence embedding for each text, from a BERT model split over the ranks (by default one)"""
    if bool(arguments.texts) == (arguments.file is not None):
        arguments.refuse("give either texts or --file")
    job = Embedding(arguments.model, arguments.texts or _lines(arguments.file), arguments.revision)
    world = {"rank_table": arguments.rank_table, "nproc": arguments.nproc if names_world(arguments) else 1}
    options = {key: getattr(arguments, key) for key in ("local", "server_id", "transport", "engine")}
    bar = optional_module("tqdm").tqdm(total=len(job.results), unit="text", leave=False, disable=None)
    with bar, Executor(**world, **options) as executor:
        for count in job.run(executor):
            bar.update(count)
    rows = ([str(number) for number in row] for row in job.results)  # the shortest text that gives each fp32 back
    if arguments.json:
        print(json.dumps({"embeddings": [list(map(float, row)) for row in rows]}))
    else:
        sys.stdout.writelines(" ".join(row) + "\n" for row in rows)


def _lines(path: str) -> list[str]:
    """Blank lines count, so that line n of the output is for line n of the file; those at the end do not."""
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
