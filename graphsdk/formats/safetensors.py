"""Tensors of a safetensors file, as weights that are read only when, and as far as, a rank needs them."""

import json
import math
from typing import Any

from graphsdk.errors import FileError
from graphsdk.ir import FileWeight, StoredTensor, Weight, dtypes
from graphsdk.ir.types import MAX_RANK, is_possible_shape
from graphsdk.support.files import PathLike, as_path, settled_version

_MAX_HEADER_BYTES = 100 << 20
_DTYPES = {"F16": dtypes.FP16, "BF16": dtypes.BF16, "F32": dtypes.FP32, "F64": dtypes.FP64, "BOOL": dtypes.BOOL}
_DTYPES |= {f"{str(dtype)[0].upper()}{8 * dtype.itemsize}": dtype for dtype in dtypes.INTEGERS}


def load_safetensors(path: PathLike) -> dict[str, Weight]:
    """The file's tensors by name, for `create_const` and `create_variable`. Only the header is read now."""
    return dict(read_header(path)[0])


def read_header(path: PathLike) -> tuple[dict[str, FileWeight], dict[str, Any]]:
    """The tensors, and the metadata."""
    file = as_path(path).absolute()
    try:
        with file.open("rb") as stream:
            version = settled_version(stream.fileno())
            size, length = version.size, int.from_bytes(stream.read(8), "little")
            if not 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
                raise ValueError("it has no header")
            header = json.loads(stream.read(length))
        metadata = dict(header.pop("__metadata__", None) or {})
        places = {name: _place(name, entry, 8 + length, size) for name, entry in header.items()}
        tensors = {name: FileWeight(StoredTensor(file, *place, version=version)) for name, place in places.items()}
        return tensors, metadata
    except OSError as error:
        raise FileError(f"cannot read the weight file {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FileError(
            f"{path} is not a whole safetensors file that graphsdk can read: {error}; get it again"
        ) from None


def _place(name: str, entry: Any, base: int, file_size: int) -> tuple[int, dtypes.DataType, tuple[int, ...]]:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"the tensor {name!r} has the unsupported type {entry['dtype']}")
    dtype, shape, (start, stop) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
    if (
        not all(type(n) is int and n >= 0 for n in (*shape, start, stop))
        or stop - start != math.prod(shape) * dtype.itemsize
    ):
        raise ValueError(f"the shape and size of {name!r} do not fit")
    if not is_possible_shape(shape):
        raise ValueError(f"{name!r} has the impossible shape {list(shape[:MAX_RANK])!r:.80}")
    if base + stop > file_size:
        raise ValueError(f"it is cut short, within {name!r}")
    return base + start, dtype, shape
