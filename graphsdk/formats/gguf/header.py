"""Parsing the header of a GGUF file: its fields, and where its tensors are.

The gguf package's reader trusts every count, flattens nested arrays and makes a numpy array of each item, which takes
seconds for a vocabulary. This parser checks each count before it allocates anything.
"""

import contextlib
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from graphsdk.errors import FileError

ALIGNMENT = "general.alignment"
_DEFAULT_ALIGNMENT = 32
_VERSIONS = (2, 3)

# GGUF's numbers for the types of values, and struct's letters for those of a fixed size.
_STRING = 8
_ARRAY = 9
_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_MAX_ENTRIES = 1 << 16  # for the number of keys, and for the number of tensors
_MAX_ARRAY_ITEMS = 1 << 23  # in all arrays together; the largest vocabularies need about a million
_MAX_NAME_BYTES = 1 << 16
_MAX_TEXT_BYTES = 256 << 20
_MAX_DIMENSIONS = 4
_PIECE_BYTES = 1 << 16
_LENGTH = struct.Struct("<Q")


class TensorEntry(NamedTuple):
    """What the header says about one tensor."""

    name: str
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    ggml_type: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    """Everything in one file but the tensors' data."""

    fields: dict[str, Any]
    value_types: dict[str, list[int]]  # each field's GGUF type, followed for an array by the type of its items
    tensors: list[TensorEntry]
    file_size: int


def cut_short(path: Path) -> FileError:
    """Return the error for a file that ends too early."""
    return FileError(f"{path} is cut short, or is damaged; get it again")


def damaged(path: Path, cause: str) -> FileError:
    """Return the error for a file that breaks the format."""
    return FileError(f"{path} is a damaged GGUF file: {cause}; get it again")


def read_header(path: Path) -> Header:
    """Read and check a file's header, or raise a FileError."""
    try:
        with path.open("rb") as file:
            return _Parser(path, file).header()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


class _Parser:
    """Reads a header from front to back. The parameters `what` and `key` only name things in error messages."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._position = 0
        self._array_items = 0

    def header(self) -> Header:
        self._check_signature()
        tensor_count = self._count("the number of tensors", _MAX_ENTRIES)
        key_count = self._count("the number of keys", _MAX_ENTRIES)
        fields: dict[str, Any] = {}
        value_types: dict[str, list[int]] = {}
        for _ in range(key_count):
            key = self._text("a key's name", _MAX_NAME_BYTES)
            if key in fields:
                raise damaged(self._path, f"it has the key {key:.80} twice")
            value_types[key], fields[key] = self._value(f"{key:.80}")
        entries = [self._tensor_entry() for _ in range(tensor_count)]

        alignment = fields.get(ALIGNMENT, _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, f"{ALIGNMENT} is {alignment!r:.40}, which is not a power of two")
        for entry in entries:
            if entry.offset % alignment:
                raise damaged(self._path, f"the tensor {entry.name:.80} does not start at a multiple of {alignment}")
        padding = -self._position % alignment
        data_start = self._position + padding
        tensors = [entry._replace(offset=data_start + entry.offset) for entry in entries]
        return Header(fields, value_types, tensors, self._size)

    def _check_signature(self) -> None:
        if self._size < 4 or self._bytes(4) != b"GGUF":
            raise FileError(
                f"{self._path} is not a GGUF file; name a GGUF file, a model's folder or a Hugging Face model"
            )
        version = self._bytes(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise FileError(f"{self._path} is a big-endian GGUF file; graphsdk reads only little-endian ones")
        number = int.from_bytes(version, "little")
        if number not in _VERSIONS:
            raise FileError(f"{self._path} is a GGUF file of version {number}; graphsdk reads versions 2 and 3")

    def _value(self, key: str) -> tuple[list[int], Any]:
        """Read a field's value, and return its type and the value."""
        value_type = self._integer(4)
        if value_type != _ARRAY:
            return [value_type], self._items(key, value_type, 1)[0]
        item_type = self._integer(4)
        if item_type == _ARRAY:
            raise FileError(f"in {self._path}, {key} is an array of arrays, which neither llama.cpp nor graphsdk reads")
        count = self._count(f"the length of {key}", _MAX_ARRAY_ITEMS - self._array_items)
        self._array_items += count
        return [value_type, item_type], self._items(key, item_type, count)

    def _items(self, key: str, value_type: int, count: int) -> list[Any]:
        if value_type == _STRING:
            return self._texts(f"a text in {key}", count)
        if value_type not in _STRUCT_CODES:
            raise damaged(self._path, f"{key} has the unknown type {value_type}")
        layout = f"<{count}{_STRUCT_CODES[value_type]}"
        return list(struct.unpack(layout, self._bytes(struct.calcsize(layout))))

    def _texts(self, what: str, count: int) -> list[str]:
        """Read texts. A vocabulary has 100,000 short ones, so those are taken from larger pieces of the file."""
        texts: list[str] = []
        while len(texts) < count:
            texts.append(self._text(what, _MAX_TEXT_BYTES))  # This takes any that the loop below stops at.
            piece = self._file.read(min(_PIECE_BYTES, (count - len(texts)) * 32))
            used = 0
            with contextlib.suppress(struct.error, UnicodeDecodeError):
                for _ in range(count - len(texts)):
                    end = used + _LENGTH.size + _LENGTH.unpack_from(piece, used)[0]
                    if end > len(piece):
                        break
                    texts.append(piece[used + _LENGTH.size : end].decode())
                    used = end
            self._position += used
            self._file.seek(self._position)
        return texts

    def _tensor_entry(self) -> TensorEntry:
        name = self._text("a tensor's name", _MAX_NAME_BYTES)
        dimensions = self._integer(4)
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise damaged(self._path, f"the tensor {name:.80} has {dimensions} dimensions")
        sizes = [self._integer(8) for _ in range(dimensions)]
        ggml_type = self._integer(4)
        return TensorEntry(name, tuple(reversed(sizes)), ggml_type, offset=self._integer(8))

    def _text(self, what: str, max_bytes: int) -> str:
        try:
            return self._bytes(self._count(f"the length of {what}", max_bytes)).decode()
        except UnicodeDecodeError:
            raise damaged(self._path, f"{what} is not UTF-8") from None

    def _count(self, what: str, limit: int) -> int:
        """Read a count, and check it against its limit."""
        count = self._integer(8)
        if count > limit:
            raise damaged(self._path, f"{what} is {count}, and the limit is {limit}")
        return count

    def _integer(self, nbytes: int) -> int:
        return int.from_bytes(self._bytes(nbytes), "little")

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > self._size:
            raise cut_short(self._path)
        return self._file.read(count)
