"""Standard streams that are closed, full, or no longer read."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from graphsdk.errors import FileError


class ReaderLeft(Exception):
    """Whoever reads standard output has seen enough, as `head` does."""


@contextlib.contextmanager
def standard_streams() -> Iterator[None]:
    """Inside, all three streams exist, and a failed write to standard output raises FileError or ReaderLeft."""
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with contextlib.redirect_stdout(_Output(sys.stdout)):
            yield
    finally:
        _flush_or_discard(sys.stdout)
        _flush_or_discard(sys.stderr)


def print_error(text: str) -> None:
    """If standard error cannot be written either, the exit status is all that is left to say."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr)


def _open_closed_streams() -> None:
    """A closed stream becomes the null device. Otherwise a file or socket would get its number, and what is printed."""
    for descriptor, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # It takes the lowest free number: this one.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))  # noqa: SIM115


def _flush_or_discard(stream: TextIO) -> None:
    """Python flushes once more as it exits, and would report the same failure in its own words, with status 120."""
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), stream.fileno())


class _Output:
    """Standard output with errors of its own, so that they are not blamed on a file that is being written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with _naming_failures():
            return self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with _naming_failures():
            self._stream.flush()


@contextlib.contextmanager
def _naming_failures() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise ReaderLeft from None
    except OSError as error:
        raise FileError(f"cannot write to standard output: {error.strerror or error}") from None
