"""Reading files with a size limit, noticing that a file has changed, and writing a whole file or none."""

import codecs
import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from graphsdk.errors import FileError
from graphsdk.support.text import format_bytes

PathLike = str | os.PathLike[str]

_FILE_CLOCK_TICK_NS = 11_000_000  # Linux stamps files from a clock that ticks at least every 10 ms.


def as_path(path: PathLike) -> Path:
    """Return a user's argument as a Path, or raise a FileError if it cannot be one."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise FileError(f"expected the path of a file, got {path!r}")
    return Path(path)


def read_bytes(path: PathLike, what: str, limit: int) -> bytes:
    """Return a file's contents, refusing more than `limit` bytes. `what` names the kind of file in messages."""
    try:
        with as_path(path).open("rb") as file:
            too_big = os.fstat(file.fileno()).st_size > limit
            data = b"" if too_big else file.read(limit + 1)
    except OSError as error:
        raise FileError(f"cannot read the {what} {path}: {error.strerror}") from None
    if too_big or len(data) > limit:
        raise FileError(f"{path} is over {format_bytes(limit)}, the limit for a {what}; is it the right file?")
    return data


class FileVersion(NamedTuple):
    """The metadata that shows whether a file has been changed or replaced, without reading it."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path | int) -> "FileVersion":
        """Return the current version of the file with this path or descriptor."""
        status = os.stat(file)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


def settled_version(file: Path | int) -> FileVersion:
    """Return the file's version, first waiting if it is so new that another write could get the same time stamp."""
    version = FileVersion.of(file)
    age_ns = time.time_ns() - version.modified_ns
    if 0 <= age_ns < _FILE_CLOCK_TICK_NS:
        time.sleep((_FILE_CLOCK_TICK_NS - age_ns) / 1e9)
    return version


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 if the data starts with its byte order mark, as files saved on Windows can."""
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


class Staging:
    """A set of files that are written under temporary names, so that they can be renamed when all are complete."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.temporaries: list[Path] = []

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open a new temporary file. The caller renames `file.name` when everything is written."""
        path = self.directory / f".graphsdk-{secrets.token_hex(6)}.tmp"
        with path.open("xb") as file:
            self.temporaries.append(path)
            yield file
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def staging(directory: Path, what: object) -> Iterator[Staging]:
    """Provide a Staging in `directory`, and afterwards remove the temporary files that were not renamed.

    An OSError inside becomes a FileError that says that `what` cannot be written.
    """
    stage = Staging(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield stage
    except OSError as error:
        raise FileError(f"cannot write {what}: {error.strerror or error}") from None
    finally:
        for path in stage.temporaries:
            path.unlink(missing_ok=True)


def write_atomically(path: PathLike, data: bytes) -> Path:
    """Write a file so that a failure leaves the previous file, or no file, and never a part of the new one."""
    target = as_path(path)
    with staging(target.parent, target) as stage:
        with stage.open() as file:
            file.write(data)
        os.replace(file.name, target)
    return target
