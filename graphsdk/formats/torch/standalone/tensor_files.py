"""Writing a file whole or not at all, and writing safetensors one tensor at a time."""

import contextlib
import json
import math
import os
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from graphsdk.errors import FileError

# The format's code and the bytes of an element, for each dtype by its name in torch.
DTYPE_CODES = {
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "int8": ("I8", 1),
    "int16": ("I16", 2),
    "int32": ("I32", 4),
    "int64": ("I64", 8),
    "uint8": ("U8", 1),
    "uint16": ("U16", 2),
    "uint32": ("U32", 4),
    "uint64": ("U64", 8),
    "bool": ("BOOL", 1),
}
METADATA_KEY = "__metadata__"
LENGTH_BYTES = 8  # A file starts with the length of its JSON header.

_LONGEST_CHECKSUM = 2**32 - 1
_SPARE_HEADER_BYTES = 16  # for a checksum in the metadata itself, whose number of digits is not known in advance

TensorTypes = Mapping[str, tuple[str, Sequence[int]]]  # the dtype and the shape of each tensor, by name
Metadata = Callable[[Mapping[str, int]], Mapping[str, str]]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the `with` block has succeeded."""
    temporary = path.parent / f".{secrets.token_hex(6)}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_safetensors(
    file: BinaryIO, types: TensorTypes, contents: Iterable[memoryview], metadata: Metadata | None = None
) -> None:
    """Write a safetensors file. The library's own writer needs all tensors in memory at once, and this needs one.

    Args:
        file: A new file.
        types: The tensors. The largest elements should come first, so that each tensor is aligned.
        contents: The bytes of each tensor, in that order.
        metadata: Gives the file's metadata, given the CRC-32 of each tensor.
    """
    entries: dict[str, object] = {}
    offset = 0
    for name, (dtype, shape) in types.items():
        code, element_bytes = DTYPE_CODES[dtype]
        end = offset + math.prod(shape) * element_bytes
        entries[name] = {"dtype": code, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end

    def header(checksums: Mapping[str, int]) -> bytes:
        return json.dumps(entries | {METADATA_KEY: metadata(checksums)} if metadata else entries).encode()

    # The header is written last, into room that is enough for any checksums.
    room = len(header(dict.fromkeys(types, _LONGEST_CHECKSUM))) + _SPARE_HEADER_BYTES
    room += -room % LENGTH_BYTES
    file.seek(LENGTH_BYTES + room)
    checksums = {}
    remaining = iter(contents)
    for name in types:
        data = next(remaining)
        checksums[name] = zlib.crc32(data)
        file.write(data)
        del data  # Otherwise two tensors would be in memory while the next is read.
    file.seek(0)
    file.write(room.to_bytes(LENGTH_BYTES, "little") + header(checksums).ljust(room))


def in_aligned_order(types: TensorTypes) -> TensorTypes:
    """Return the tensors with the largest elements first."""
    return {name: types[name] for name in sorted(types, key=lambda name: -DTYPE_CODES[types[name][0]][1])}
