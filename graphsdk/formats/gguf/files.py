"""GGUF files, whole or in parts: fields and tensors, whatever model they are of."""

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
_PART_INDEX, _PART_COUNT, _TENSOR_COUNT = "split.no", "split.count", "split.tensors.count"
_SPLIT_KEYS = (_PART_INDEX, _PART_COUNT, _TENSOR_COUNT)
# The ggml types that are DataTypes too. A tensor of any other type is decoded to fp32 when it is read.
_DATA_TYPES = {blocks.short_name(dtype).upper(): dtype for dtype in (*blocks.STORAGE.values(), dtypes.BF16)}


class GgufFile(NamedTuple):
    """A whole model. The keys that only describe its division into parts are left out."""

    fields: dict[str, Any]
    kinds: dict[str, list[int]]  # each field's GGUF type, and for an array that of its items
    tensors: dict[str, Weight]  # not read yet
    paths: list[Path]  # of all parts


def read_gguf(path: PathLike) -> GgufFile:
    """Read the header of a file, or of every part if `path` is the first part that llama-gguf-split wrote."""
    first_path = as_path(path).absolute()  # Links stay, since the hub's cache gives their targets other names.
    first = read_header(first_path)
    paths = _part_paths(first_path, first)
    tensors = _tensors(first_path, first)
    for index, part_path in enumerate(paths[1:], 1):
        part = read_header(part_path)
        expected = first.fields | {_PART_INDEX: index}
        for key in (*_SPLIT_KEYS, *part.fields):
            if key != ALIGNMENT and part.fields.get(key) != expected.get(key):
                cause = f"its {key:.80} is {part.fields.get(key)!r:.40}, not {expected.get(key)!r:.40}"
                raise _foreign_part(part_path, first_path, cause)
        for name, weight in _tensors(part_path, part).items():
            if name in tensors:
                raise _foreign_part(part_path, first_path, f"an earlier part has its tensor {name:.80} too")
            tensors[name] = weight
    if first.fields.get(_TENSOR_COUNT, len(tensors)) != len(tensors):
        raise FileError(
            f"{first_path} is not a whole model: {_TENSOR_COUNT} is {first.fields[_TENSOR_COUNT]}, but {len(tensors)} "
            "tensors were found; get all its parts again, from one source"
        )
    fields = {key: value for key, value in first.fields.items() if key not in _SPLIT_KEYS}
    return GgufFile(fields, first.kinds, tensors, paths)


def _foreign_part(path: Path, first_path: Path, cause: str) -> FileError:
    return FileError(
        f"{path} is not a part of the split model {first_path.name}: {cause}; get all parts again, from one source"
    )


def _part_paths(path: Path, header: Header) -> list[Path]:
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
        paths.append(path.with_name(path.name.removesuffix(ending(1)) + ending(number)))
        if not paths[-1].is_file():
            raise FileError(
                f"{paths[-1]} is missing: it is part {number} of {count} of a split model; put all parts in one folder"
            )
    return paths


def _tensors(path: Path, header: Header) -> dict[str, Weight]:
    tensors: dict[str, Weight] = {}
    spans = []
    for entry in header.tensors:
        if entry.name in tensors:
            raise damaged(path, f"it has the tensor {entry.name:.80} twice")
        type_name = _type_name(path, entry)
        row_bytes = _row_bytes(path, entry, type_name)
        end = entry.offset + math.prod(entry.shape[:-1]) * row_bytes
        if end > header.file_size:
            raise cut_short(path)
        spans.append((entry.offset, end, entry.name))
        tensors[entry.name] = _weight(path, entry, type_name, row_bytes)
    for (_, end, name), (start, _, next_name) in itertools.pairwise(sorted(spans)):
        if start < end:
            raise damaged(path, f"the tensors {name:.80} and {next_name:.80} overlap")
    return tensors


def _type_name(path: Path, entry: TensorEntry) -> str:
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
    return Decoded(stored_bytes, type_name, 0, entry.shape[-1])


def _kind_of(value: Any) -> list[Any]:
    kinds = optional_module("gguf").GGUFValueType
    if isinstance(value, list | bytes):
        return [kinds.ARRAY, kinds.UINT8 if isinstance(value, bytes) else kinds.get_type(value[0])]
    return [kinds.UINT32 if type(value) is int else kinds.get_type(value)]


def write_gguf(
    path: Path,
    fields: Mapping[str, Any],
    kinds: Mapping[str, list[int]],
    types: Mapping[str, TensorType],
    contents: Callable[[str], Array],
) -> None:
    """`contents` is asked for one tensor at a time. Fields that `kinds` lacks get the type that llama.cpp expects."""
    with staging(path.parent, path) as stage:
        with stage.open() as file:
            writer = optional_module("gguf").GGUFWriter(file.name, fields[ARCHITECTURE])
            for key, value in fields.items():
                if key not in (ARCHITECTURE, ALIGNMENT) and value is not None and value != []:
                    writer.add_key_value(key, value, *(kinds.get(key) or _kind_of(value))[:2])
            for name, type in types.items():
                shape = dtypes.packed_shape(type.dtype, type.sizes)
                writer.add_tensor_info(name, shape, type.dtype.numpy, type.nbytes, blocks.ggml_type(type.dtype))
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
                for name in types:
                    writer.write_tensor_data(contents(name))
            finally:
                writer.close()
        os.replace(file.name, path)
