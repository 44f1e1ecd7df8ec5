"""Parsing the command line, and turning errors into one message and an exit status."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from graphsdk.cli import embedding, generating, inspecting, quantizing, rank_table, running, transforming
from graphsdk.cli.common import printable
from graphsdk.cli.streams import ReaderLeft, print_error, standard_streams
from graphsdk.errors import GraphSDKError
from graphsdk.support import log
from graphsdk.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    with standard_streams():
        try:
            return _run(argv)
        except KeyboardInterrupt:
            print_error("graphsdk: interrupted")
            return 130
        except (ReaderLeft, BrokenPipeError):
            pass
        except (GraphSDKError, OSError, MemoryError) as error:
            print_error(f"graphsdk: error: {printable(error) or 'out of memory'}")
        return 1


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = _parse(argv)
    finally:
        sys.stdout.flush()  # --help and --version end in SystemExit.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_error(printable(message))
        log.configure()
        status: int = arguments.command(arguments) or 0
    sys.stdout.flush()
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="graphsdk",
        description="Build, view, check and run tensor-parallel graphs with NPU collectives, on CPUs.",
        epilog="Exit status: 0 done, 1 a fault in the input or a failed run, 2 wrong usage.",
    )
    parser.add_argument("--version", action="version", version=f"graphsdk {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (running, inspecting, transforming, generating, embedding, quantizing, rank_table):
        module.add_commands(commands)
    arguments, rest = parser.parse_known_args(argv)
    flags, literal = (rest[: rest.index("--")], rest[rest.index("--") + 1 :]) if "--" in rest else (rest, [])
    if hasattr(arguments, "texts") and not any(word.startswith("--") for word in flags):
        arguments.texts += flags + literal  # argparse ends a list at the first flag.
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments
