"""GGUF files, through the gguf package: fields and tensors, whatever model they are of."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphsdk import blocks, dtypes
from graphsdk.dtypes import Array
from graphsdk.errors import FileError
from graphsdk.files import PathLike, as_path, staging
from graphsdk.ir import FileWeight, StoredTensor, TensorType, Weight
from graphsdk.ir.derived import Packed
from graphsdk.optional import optional_module

ARCHITECTURE = "general.architecture"
_READABLE = {blocks.short_name(dtype).upper(): dtype for dtype in (*blocks.STORAGE.values(), dtypes.BF16)}


class GgufFile(NamedTuple):
    fields: dict[str, Any]
    kinds: dict[str, list[Any]]  # each field's GGUF type, and for an array that of its items
    tensors: dict[str, Weight]  # not read yet


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _open(path: Path) -> Any:
    reader: Any = optional_module("gguf").GGUFReader

    class Reader(reader):  # type: ignore[misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
            """The package's own reads on past the end, and takes seconds over a vocabulary."""
            if offset + int(count) * np.dtype(dtype).itemsize > self.data.size:
                raise EOFError
            return np.frombuffer(self.data.base, dtype, int(count), offset)

    return Reader(path)


def read_gguf(path: PathLike) -> GgufFile:
    file = as_path(path).absolute()
    if not is_gguf(file):
        raise FileError(f"{path} is not a GGUF file; name a GGUF file, a model's folder or a Hugging Face model")
    try:
        reader = _open(file)
        own = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        fields: dict[str, Any] = {key: field.contents() if field.data else [] for key, field in own.items()}
    except EOFError:
        raise FileError(f"{path} is cut short, or is not a little-endian GGUF file; get it again") from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise FileError(f"{path} is a damaged GGUF file, or one of a newer kind: {error}") from None
    tensors: dict[str, Weight] = {}
    for tensor in reader.tensors:
        if (dtype := _READABLE.get(tensor.tensor_type.name)) is None:
            raise FileError(
                f"in {path} the tensor {tensor.name} has the unsupported type {tensor.tensor_type.name}; "
                f"graphsdk reads {', '.join(_READABLE)}"
            )
        shape = dtypes.packed_shape(dtype, tuple(tensor.shape.tolist()[::-1]))
        stored = FileWeight(StoredTensor(file, int(tensor.data_offset), dtypes.from_numpy(dtype.numpy), shape))
        tensors[tensor.name] = Packed(stored, dtype) if dtype in dtypes.BLOCKS else stored
    return GgufFile(fields, {key: field.types for key, field in own.items()}, tensors)


def _kind_of(value: Any) -> list[Any]:
    kinds = optional_module("gguf").GGUFValueType
    if isinstance(value, list | bytes):
        return [kinds.ARRAY, kinds.UINT8 if isinstance(value, bytes) else kinds.get_type(value[0])]
    return [kinds.UINT32 if type(value) is int else kinds.get_type(value)]


def write_gguf(
    path: Path,
    fields: Mapping[str, Any],
    kinds: Mapping[str, list[Any]],
    types: Mapping[str, TensorType],
    contents: Callable[[str], Array],
) -> None:
    """`contents` is asked for one tensor at a time. Fields that `kinds` lacks get the type that llama.cpp expects."""
    with staging(path.parent, path) as stage:
        with stage.open() as file:
            writer = optional_module("gguf").GGUFWriter(file.name, fields[ARCHITECTURE])
            for key, value in fields.items():
                if key not in (ARCHITECTURE, "general.alignment") and value is not None and value != []:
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
