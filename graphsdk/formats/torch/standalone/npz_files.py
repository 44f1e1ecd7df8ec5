"""Reading inputs from .npz files, and writing results as .npz files."""

import io
import lzma
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphsdk.errors import FileError

Array = np.ndarray[Any, Any]

_MAX_HEADER_BYTES = 10_240  # numpy refuses a longer header too, but only after it has read all of it.
_CHUNK_BYTES = 16 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, RuntimeError, OverflowError)
SAVED_BFLOAT16 = np.dtype("V2")  # np.savez keeps the bytes of bfloat16, but not its name
_RESULT_NAME = re.compile(r"rank(0|[1-9][0-9]*)\.npz")


def read_npz(path: str) -> dict[str, Array]:
    """Return the arrays of an .npz file by name, or raise a FileError that says what is wrong with it."""
    arrays = {}
    where = ""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                where = f"its member {member.filename[:80]!r}: "
                name = member.filename.removesuffix(".npy")
                if name in arrays:
                    raise ValueError("another member has the same name")
                with archive.open(member) as file:
                    arrays[name] = _read_array(file, member.file_size)
    except OSError as error:
        raise FileError(f"cannot read the input {path}: {where}{error.strerror or error}") from None
    except (ValueError, *_ZIP_ERRORS) as error:
        raise FileError(
            f"{path} is not a whole .npz file of numbers ({where}{str(error)[:200] or 'it is cut short'}); "
            "write it with np.savez(path, x=array), with one keyword for each input"
        ) from None
    return arrays


def _read_array(file: IO[bytes], file_size: int) -> Array:
    """Read an .npy file. Unlike numpy's reader, this allocates only for bytes that are really there."""
    start = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    shape, is_fortran_order, dtype = _read_header(start)
    size = math.prod(shape) * dtype.itemsize
    available = file_size - start.tell()
    if size > available:
        raise ValueError(f"the shape {list(shape)} of {dtype} needs more than the {available} bytes that it holds")
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ValueError(f"its {size:,} bytes are more than this machine's memory")

    data = bytearray(start.read(size))
    while len(data) < size:
        chunk = file.read(min(_CHUNK_BYTES, size - len(data)))
        if not chunk:
            raise ValueError("it is cut short")
        data += chunk
    array = np.frombuffer(data, dtype)
    return array.reshape(shape, order="F" if is_fortran_order else "C")


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read the header of an .npy file, and return the shape, whether the order is Fortran's, and the dtype."""
    # Version 3 differs from 2 only in the encoding of field names, and arrays with fields are refused below.
    readers = {
        (1, 0): np.lib.format.read_array_header_1_0,
        (2, 0): np.lib.format.read_array_header_2_0,
        (3, 0): np.lib.format.read_array_header_2_0,
    }
    try:
        read_header = readers[np.lib.format.read_magic(file)]
        shape, is_fortran_order, dtype = read_header(file)
    except Exception:  # The header is Python source, and evaluating it can raise nearly anything.
        raise ValueError("it does not start with a valid .npy header") from None
    if dtype.kind not in "biuf" and dtype != SAVED_BFLOAT16:
        raise ValueError(f"its dtype is {dtype!s:.80}, not a bool, an integer or a float")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError("its shape has a size that is negative, or too large for any array")
    return shape, is_fortran_order, dtype


def write_npz(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Write an .npz file. np.savez cannot be used, since it would take an output named "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            is_bfloat16 = array.dtype.kind == "V"  # The .npy format has no such type.
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(np.float32) if is_bfloat16 else array)


def remove_stale_results(folder: Path, world_size: int, inputs: Sequence[str]) -> None:
    """Remove the result files that an earlier run with more ranks left behind, unless they are among `inputs`.

    The files of this run's other ranks stay, since other servers may write to the same folder.
    """
    keep = {Path(path).resolve() for path in inputs}
    for path in list(folder.iterdir()):
        match = _RESULT_NAME.fullmatch(path.name)
        is_stale = match is not None and int(match[1]) >= world_size
        if is_stale and path.is_file() and path.resolve() not in keep:
            try:
                path.unlink(missing_ok=True)  # Another server may have been quicker.
            except OSError as error:
                raise FileError(
                    f"the results are written, but {path} of an earlier run cannot be removed: {error.strerror}"
                ) from None
