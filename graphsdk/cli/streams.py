"""Handling standard streams that are closed, that lead to a full disk, or that nobody reads any more."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from graphsdk.errors import FileError


class OutputClosed(Exception):
    """The program that reads standard output has closed it, as `head` does."""


@contextlib.contextmanager
def standard_streams() -> Iterator[None]:
    """Make sure that all three streams exist, and make a failed write to stdout raise FileError or OutputClosed."""
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with contextlib.redirect_stdout(_StandardOutput(sys.stdout)):
            yield
    finally:
        _flush_or_discard(sys.stdout)
        _flush_or_discard(sys.stderr)


def print_error(text: str) -> None:
    """Print to standard error. If that fails too, there is nowhere to report it, so the failure is ignored."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr)


def _open_closed_streams() -> None:
    """Open the null device for each closed stream.

    Otherwise the next file or socket would get the stream's descriptor, and would receive whatever is printed.
    """
    for descriptor, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
        try:
            os.fstat(descriptor)
        except OSError:
            null = os.open(os.devnull, os.O_RDWR)  # This takes the lowest free descriptor, which is the closed one.
            os.set_inheritable(null, True)
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))  # noqa: SIM115


def _flush_or_discard(stream: TextIO) -> None:
    """Flush a stream, or send what it holds to the null device if that fails.

    Python flushes once more when it exits. It would report the same failure again, and change the exit status to 120.
    """
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), stream.fileno())


class _StandardOutput:
    """Wraps standard output and converts its errors, so that they are not blamed on a file that is being written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with _converted_errors():
            return self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with _converted_errors():
            self._stream.flush()


@contextlib.contextmanager
def _converted_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise OutputClosed from None
    except OSError as error:
        raise FileError(f"cannot write to standard output: {error.strerror or error}") from None
