"""Recognising the files that GE dumps, and reading their text."""

import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple

from graphsdk.errors import FileError
from graphsdk.formats import schema
from graphsdk.support.files import PathLike, as_path
from graphsdk.support.text import format_bytes

_FILE_NAME = re.compile(r"ge_onnx_(?P<number>\d+)_(?:graph_(?P<graph_id>\d+)_)?(?P<stage>.*)\.pbtxt")
# A node's domain follows its attributes, and graphsdk never puts this many bytes of weights into one node.
_HEAD_BYTES = 1 << 20
_GE_OPERATOR = re.compile(rb"""\bop_type\s*:\s*["']ge:""")
_DOMAIN = re.compile(rb"""\bdomain\s*:\s*["']\w""")
_WEIGHT_START = re.compile(rb'name: "value_data"\r?\n *s: "')
_MAX_WEIGHT_TEXT = 16 << 10  # The counts of an all-to-all are shorter, and no other constant matters.


class DumpFile(NamedTuple):
    """A dump, and what its name tells. A file that has been renamed has no stage."""

    path: Path
    number: int = 0  # Each process counts its dumps.
    graph_id: int = 0
    stage: str | None = None

    @classmethod
    def at(cls, path: PathLike) -> "DumpFile":
        path = as_path(path)
        if match := _FILE_NAME.fullmatch(path.name):
            return cls(path, int(match["number"]), int(match["graph_id"] or 0), match["stage"])
        return cls(path)


def is_dump(path: PathLike) -> bool:
    """Whether a file starts as GE's dumps do: with GE's operators, but without the domain that graphsdk gives them."""
    if not os.path.isfile(as_path(path)):  # What is read from a pipe would be gone.
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # This makes ASCII of UTF-16.
    except OSError:
        return False  # Whoever reads the file next says why that fails.
    return bool(_GE_OPERATOR.search(head)) and not _DOMAIN.search(head)


def read_without_weights(path: Path) -> bytes:
    """Return a dump's text with its large constants emptied. At level 1 those can take gigabytes."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:  # An empty file cannot be mapped.
                return b""
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                spans = _spans_between_weights(text)
                if sum(end - start for start, end in spans) <= schema.MAX_TEXT_BYTES:
                    return b"".join(text[start:end] for start, end in spans)
    except OSError as error:
        raise FileError(f"cannot read the dump {path}: {error.strerror}") from None
    limit = format_bytes(schema.MAX_TEXT_BYTES)
    raise FileError(f"{path} is over {limit} without its weights, the limit for a dump; is it the right file?")


def _spans_between_weights(text: mmap.mmap) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    start = position = 0
    while match := _WEIGHT_START.search(text, position):
        position = text.find(b"\n", match.end())
        if position < 0:  # The file is cut short inside this weight.
            return [*spans, (start, match.end())]
        closing_quote = text.rfind(b'"', match.end(), position)
        if closing_quote - match.end() > _MAX_WEIGHT_TEXT:
            spans.append((start, match.end()))
            start = closing_quote
    return [*spans, (start, len(text))]
