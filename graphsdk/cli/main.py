"""Parsing the command line, and turning errors into one message and an exit status."""

import argparse
import atexit
import gc
import sys
import warnings
from collections.abc import Sequence

from graphsdk.cli import (
    checking,
    embedding,
    exporting,
    generating,
    hardware,
    inspecting,
    planning,
    quantizing,
    rank_table,
    running,
    scripts,
    sharding,
)
from graphsdk.cli.common import printable
from graphsdk.cli.streams import OutputClosed, print_error, standard_streams
from graphsdk.errors import GraphSDKError
from graphsdk.support import log
from graphsdk.version import __version__

# In the order in which the help lists their commands.
_COMMAND_MODULES = (
    running,
    checking,
    inspecting,
    sharding,
    exporting,
    planning,
    hardware,
    generating,
    embedding,
    quantizing,
    rank_table,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or with those of the process, and return its exit status."""
    atexit.register(gc.freeze)  # Otherwise Python searches all objects for cycles as it exits, for a tenth of a second.
    with standard_streams():
        try:
            return _run(argv)
        except KeyboardInterrupt:
            print_error("graphsdk: interrupted")
            return 130
        except (OutputClosed, BrokenPipeError):
            pass  # The reader of the output has quit, as `head` does, so nobody would see a message.
        except (GraphSDKError, OSError, MemoryError) as error:
            print_error(f"graphsdk: error: {printable(error) or 'out of memory'}")
        return 1


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = parse(argv)
    except OSError:  # Early releases of Python 3.11 raise it if they cannot print the usage to standard error.
        return 2
    finally:
        sys.stdout.flush()  # --help and --version end in SystemExit.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_error(printable(message))
        log.configure()
        status: int = arguments.command(arguments) or 0
    sys.stdout.flush()
    return status


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line."""
    parser = argparse.ArgumentParser(
        prog="graphsdk",
        description="Build, view, check and run tensor-parallel graphs with NPU collectives, on CPUs.",
        epilog="Run `graphsdk COMMAND --help` for a command's flags and examples, or try `graphsdk sample`. The exit "
        "status is 0 on success, 1 for bad input or a failed run, and 2 for a wrong command line.",
    )
    parser.add_argument("--version", action="version", version=f"graphsdk {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMAND_MODULES:
        module.add_commands(commands)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line, or that of the process."""
    parser = build_parser()
    words, script_arguments = scripts.split_off_arguments(sys.argv[1:] if argv is None else list(argv))
    arguments, leftover = parser.parse_known_args(words, argparse.Namespace(script_arguments=script_arguments))
    # argparse ends a list of positional arguments at the first flag, so later texts of `embed` are left over.
    # After "--", even a word that looks like a flag is a text.
    separator = leftover.index("--") if "--" in leftover else len(leftover)
    before_separator = leftover[:separator]
    after_separator = leftover[separator + 1 :]
    has_unknown_flag = any(word.startswith("--") for word in before_separator)
    if hasattr(arguments, "texts") and not has_unknown_flag:
        arguments.texts += before_separator + after_separator
    elif leftover:
        parser.error(f"unrecognized arguments: {' '.join(leftover)}")
    return arguments
