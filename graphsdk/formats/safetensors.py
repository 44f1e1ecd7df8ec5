"""Opening a safetensors file as weights, of which each rank reads only the parts that it needs."""

import json
import math
from pathlib import Path
from typing import Any

from graphsdk.errors import FileError
from graphsdk.formats.torch.standalone.tensor_files import DTYPE_CODES, LENGTH_BYTES, METADATA_KEY
from graphsdk.ir import FileWeight, StoredTensor, Weight, dtypes
from graphsdk.ir.types import MAX_RANK, is_possible_shape
from graphsdk.support.files import FileVersion, PathLike, as_path, settled_version

_MAX_HEADER_BYTES = 100 << 20
_DTYPES = {code: dtypes.BY_NAME[name] for name, (code, _) in DTYPE_CODES.items()}


def load_safetensors(path: PathLike) -> dict[str, Weight]:
    """Open a safetensors file, so that its tensors can be given to `create_const` and `create_variable`.

    Only the header is read now. A tensor's data is read when a graph is run or saved, and a rank of a sharded graph
    reads only its own part. The file must therefore stay unchanged until then.

    Args:
        path: The safetensors file.

    Returns:
        The file's tensors by name. Each has a `dtype` and a `shape`, and its `read()` returns a numpy array.

    Raises:
        FileError: The file cannot be read, is damaged, or has a tensor of a type that graphsdk does not support.
    """
    tensors, _ = read_header(path)
    return dict(tensors)


def read_header(path: PathLike) -> tuple[dict[str, FileWeight], dict[str, Any]]:
    """Return a file's tensors by name, and its metadata."""
    file = as_path(path).absolute()
    try:
        with file.open("rb") as stream:
            version = settled_version(stream.fileno())
            header_bytes = int.from_bytes(stream.read(LENGTH_BYTES), "little")
            if not 0 < header_bytes <= min(version.size - LENGTH_BYTES, _MAX_HEADER_BYTES):
                raise ValueError("it has no header")
            header = json.loads(stream.read(header_bytes))
        metadata = dict(header.pop(METADATA_KEY, None) or {})
        tensors = {}
        for name, entry in header.items():
            stored = _stored_tensor(name, entry, file=file, version=version, data_start=LENGTH_BYTES + header_bytes)
            tensors[name] = FileWeight(stored)
        return tensors, metadata
    except OSError as error:
        raise FileError(f"cannot read the weight file {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FileError(
            f"{path} is not a whole safetensors file that graphsdk can read: {error}; get it again"
        ) from None


def _stored_tensor(name: str, entry: Any, *, file: Path, version: FileVersion, data_start: int) -> StoredTensor:
    """Check one entry of the header, and return where its tensor is."""
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"the tensor {name!r} has the unsupported type {entry['dtype']}")
    dtype = _DTYPES[entry["dtype"]]
    shape = tuple(entry["shape"])
    start, stop = entry["data_offsets"]
    has_valid_numbers = all(type(number) is int and number >= 0 for number in (*shape, start, stop))
    if not has_valid_numbers or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the shape and size of {name!r} do not fit")
    if not is_possible_shape(shape):
        raise ValueError(f"{name!r} has the impossible shape {list(shape[:MAX_RANK])!r:.80}")
    if data_start + stop > version.size:
        raise ValueError(f"it is cut short, within {name!r}")
    return StoredTensor(file, data_start + start, dtype, shape, version=version)
