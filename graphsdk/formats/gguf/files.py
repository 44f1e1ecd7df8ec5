"""Reading and writing the fields and tensors of a GGUF file, which may be split into parts, for any model."""

import itertools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphsdk.errors import FileError
from graphsdk.formats.gguf.header import ALIGNMENT, Header, TensorEntry, cut_short, damaged, read_header
from graphsdk.ir import FileWeight, StoredTensor, TensorType, Weight, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.weights import blocks
from graphsdk.ir.weights.derived import Decoded, Packed
from graphsdk.support.files import PathLike, as_path, staging
from graphsdk.support.optional import optional_module

ARCHITECTURE = "general.architecture"
_PART_INDEX = "split.no"
_PART_COUNT = "split.count"
_TENSOR_COUNT = "split.tensors.count"
_SPLIT_KEYS = (_PART_INDEX, _PART_COUNT, _TENSOR_COUNT)
# The ggml types that are DataTypes too. A tensor of any other type is decoded to fp32 when it is read.
_DATA_TYPES = {blocks.short_name(dtype).upper(): dtype for dtype in (*blocks.STORAGE.values(), dtypes.BF16)}


class GgufFile(NamedTuple):
    """The contents of a model's file or files, without the keys that only describe the split into parts."""

    fields: dict[str, Any]
    value_types: dict[str, list[int]]  # each field's GGUF type, followed for an array by the type of its items
    tensors: dict[str, Weight]  # Their data is read only when it is needed.
    paths: list[Path]  # the files of all parts


def read_gguf(path: PathLike) -> GgufFile:
    """Read the header of a file, or of every part if `path` is the first part that llama-gguf-split wrote."""
    # Links are not resolved, because parts are found by name, and Hugging Face's cache links to other names.
    first_path = as_path(path).absolute()
    first = read_header(first_path)
    paths = _part_paths(first_path, first)
    tensors = _tensors(first_path, first)
    for index, part_path in enumerate(paths[1:], 1):
        part = read_header(part_path)
        expected = first.fields | {_PART_INDEX: index}
        for key in (*_SPLIT_KEYS, *part.fields):
            if key != ALIGNMENT and part.fields.get(key) != expected.get(key):
                cause = f"its {key:.80} is {part.fields.get(key)!r:.40}, not {expected.get(key)!r:.40}"
                raise _mismatched_part(part_path, first_path, cause)
        for name, weight in _tensors(part_path, part).items():
            if name in tensors:
                raise _mismatched_part(part_path, first_path, f"an earlier part has its tensor {name:.80} too")
            tensors[name] = weight
    if first.fields.get(_TENSOR_COUNT, len(tensors)) != len(tensors):
        raise FileError(
            f"{first_path} is not a whole model: {_TENSOR_COUNT} is {first.fields[_TENSOR_COUNT]}, but {len(tensors)} "
            "tensors were found; get all its parts again, from one source"
        )
    fields = {key: value for key, value in first.fields.items() if key not in _SPLIT_KEYS}
    return GgufFile(fields, first.value_types, tensors, paths)


def _mismatched_part(path: Path, first_path: Path, cause: str) -> FileError:
    return FileError(
        f"{path} is not a part of the split model {first_path.name}: {cause}; get all parts again, from one source"
    )


def _part_paths(path: Path, header: Header) -> list[Path]:
    """Return the paths of all parts of the model whose first part, or only file, has this path and header."""
    for key in _SPLIT_KEYS:
        value = header.fields.get(key, 0)
        if type(value) is not int or value < 0:
            raise damaged(path, f"{key} must be a whole number from 0 up, and is {value!r:.40}")
    index = header.fields.get(_PART_INDEX, 0)
    count = max(1, header.fields.get(_PART_COUNT, 1))  # A merged file has the count 0.

    def ending(number: int) -> str:
        return f"-{number:05}-of-{count:05}.gguf"

    if index > 0:
        first_name = path.name.removesuffix(ending(index + 1)) + ending(1)
        raise FileError(f"{path} is part {index + 1} of {count} of a split model; name the first part, {first_name}")
    if count == 1:
        return [path]
    if not path.name.endswith(ending(1)):
        raise FileError(
            f"{path} is the first of {count} parts of a split model, and the others are found by its name; "
            f"give the parts their names back, from NAME{ending(1)} on"
        )
    paths = []
    for number in range(1, count + 1):
        part_path = path.with_name(path.name.removesuffix(ending(1)) + ending(number))
        if not part_path.is_file():
            raise FileError(
                f"{part_path} is missing: it is part {number} of {count} of a split model; put all parts in one folder"
            )
        paths.append(part_path)
    return paths


def _tensors(path: Path, header: Header) -> dict[str, Weight]:
    """Return one file's tensors by name, after checking that they lie within the file and do not overlap."""
    tensors: dict[str, Weight] = {}
    byte_ranges = []
    for entry in header.tensors:
        if entry.name in tensors:
            raise damaged(path, f"it has the tensor {entry.name:.80} twice")
        type_name = _type_name(path, entry)
        row_bytes = _row_bytes(path, entry, type_name)
        end = entry.offset + math.prod(entry.shape[:-1]) * row_bytes
        if end > header.file_size:
            raise cut_short(path)
        byte_ranges.append((entry.offset, end, entry.name))
        tensors[entry.name] = _weight(path, entry, type_name, row_bytes)
    for (_, end, name), (start, _, next_name) in itertools.pairwise(sorted(byte_ranges)):
        if start < end:
            raise damaged(path, f"the tensors {name:.80} and {next_name:.80} overlap")
    return tensors


def _type_name(path: Path, entry: TensorEntry) -> str:
    """Return the name of a tensor's ggml type, or raise a FileError if that type cannot be read."""
    try:
        name: str = optional_module("gguf").GGMLQuantizationType(entry.ggml_type).name
    except ValueError:
        name = f"number {entry.ggml_type}"
    else:
        if name in _DATA_TYPES or blocks.can_decode(name):
            return name
    raise FileError(
        f"in {path} the tensor {entry.name:.80} has the unsupported type {name}; graphsdk reads the types that the "
        "gguf package decodes, so use another file, or try pip install --upgrade gguf"
    )


def _row_bytes(path: Path, entry: TensorEntry, type_name: str) -> int:
    block_size, block_bytes = blocks.block_layout(type_name)
    if 0 in entry.shape or entry.shape[-1] % block_size:
        raise damaged(path, f"the {type_name} tensor {entry.name:.80} cannot have the shape {list(entry.shape)}")
    return entry.shape[-1] // block_size * block_bytes


def _weight(path: Path, entry: TensorEntry, type_name: str, row_bytes: int) -> Weight:
    dtype = _DATA_TYPES.get(type_name)
    if dtype is not None and dtype not in dtypes.BLOCKS:
        return FileWeight(StoredTensor(path, entry.offset, dtype, entry.shape))
    stored_bytes = FileWeight(StoredTensor(path, entry.offset, dtypes.UINT8, (*entry.shape[:-1], row_bytes)))
    if dtype is not None:
        return Packed(stored_bytes, dtype)
    return Decoded(stored_bytes, type_name, first=0, last=entry.shape[-1])


def _default_value_type(value: Any) -> list[Any]:
    """Return the GGUF type in which llama.cpp expects a value, followed for an array by the type of its items."""
    types = optional_module("gguf").GGUFValueType
    if isinstance(value, bytes):
        return [types.ARRAY, types.UINT8]
    if isinstance(value, list):
        return [types.ARRAY, types.get_type(value[0])]
    if type(value) is int:
        return [types.UINT32]
    return [types.get_type(value)]


def write_gguf(
    path: Path,
    fields: Mapping[str, Any],
    *,
    value_types: Mapping[str, list[int]],
    types: Mapping[str, TensorType],
    contents: Callable[[str], Array],
) -> None:
    """Write a whole file, or none. `contents` is called with each tensor's name, so only one is in memory at a time.

    A field that is None or an empty list is left out. One that is not in `value_types` gets llama.cpp's usual type.
    """
    with staging(path.parent, path) as stage:
        with stage.open() as file:
            writer = optional_module("gguf").GGUFWriter(file.name, fields[ARCHITECTURE])
            for key, value in fields.items():
                is_set_by_writer = key in (ARCHITECTURE, ALIGNMENT)
                if is_set_by_writer or value is None or value == []:
                    continue
                value_type = value_types.get(key) or _default_value_type(value)
                writer.add_key_value(key, value, *value_type)
            for name, tensor_type in types.items():
                dtype = tensor_type.dtype
                shape = dtypes.packed_shape(dtype, tensor_type.sizes)
                writer.add_tensor_info(name, shape, dtype.numpy, tensor_type.nbytes, raw_dtype=blocks.ggml_type(dtype))
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
                for name in types:
                    writer.write_tensor_data(contents(name))
            finally:
                writer.close()
        os.replace(file.name, path)
