"""Reading ONNX's types and tensors. A tensor in a file of its own becomes a weight that is read when it is needed."""

import math
import re
from pathlib import Path

import numpy as np
import onnx

from graphsdk.errors import FileError, RuleError, require
from graphsdk.formats import schema
from graphsdk.formats.onnx.importing.problems import InvalidModel, require_valid
from graphsdk.ir import ArrayWeight, FileWeight, StoredTensor, TensorType, Weight, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.types import MAX_RANK, is_possible_shape

_MAX_NAME_LENGTH = 48  # so that a product of several names is still a size


def to_dtype(number: int) -> DataType:
    """Return the dtype that has this number in ONNX."""
    if number not in dtypes.BY_ONNX:
        is_defined = number in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(number) if is_defined else f"number {number}"
        raise RuleError(f"the dtype {name} is not supported")
    return dtypes.BY_ONNX[number]


class DimensionNames:
    """Gives each of a model's names for a size an identifier of its own.

    ONNX's names are only labels. So "past + 1" becomes "past_1", and is not taken for a sum.
    """

    def __init__(self, inputs: list[onnx.ValueInfoProto]) -> None:
        labels = [dim.dim_param for info in inputs for dim in info.type.tensor_type.shape.dim]
        self._identifiers = {label: label for label in labels if label.isidentifier() and re.fullmatch(r"\w+", label)}
        for label in labels:
            if label not in self._identifiers and label not in ("", "?", "-1"):  # Exporters write these for unknown.
                self._identifiers[label] = self._new_identifier(label)

    def _new_identifier(self, label: str) -> str:
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", label))[:_MAX_NAME_LENGTH]
        if not stem.isidentifier():
            stem = f"size_{stem}"
        while stem in self._identifiers.values():
            stem += "_"
        return stem

    def size_of(self, dim: onnx.TensorShapeProto.Dimension) -> dims.Dim:
        if dim.HasField("dim_value"):
            return max(dim.dim_value, dims.UNKNOWN)
        return self._identifiers.get(dim.dim_param, dims.UNKNOWN)

    def read_type(self, proto: onnx.TypeProto) -> TensorType:
        """Return a declared type. A size with a name that no input has is unknown."""
        kind = proto.WhichOneof("value") or "no type"
        require(kind == "tensor_type", f"only tensors are supported, and this has {kind}")
        tensor = proto.tensor_type
        shape = tuple(map(self.size_of, tensor.shape.dim)) if tensor.HasField("shape") else None
        return TensorType(to_dtype(tensor.elem_type), shape)


def write_type(type: TensorType) -> onnx.TypeProto:
    shape = None if type.shape is None else [dims.to_element(size) for size in type.shape]
    return onnx.helper.make_tensor_type_proto(dtypes.onnx_number(type.dtype), shape)


def read_tensor(proto: onnx.TensorProto, model_path: Path | None) -> Weight:
    """Return a tensor of the model in the file `model_path`, or of a model in memory if that is None."""
    dtype = to_dtype(proto.data_type)
    shape = tuple(proto.dims)
    what = f"the tensor {proto.name!r}" if proto.name else "a tensor"
    require_valid(is_possible_shape(shape), f"{what} has the impossible shape {list(shape[:MAX_RANK])}")
    require(not proto.HasField("segment"), "a tensor that is stored in segments is not supported")
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        if model_path is None:
            raise FileError(f"{what} is in a file of its own, which only the model's path leads to; pass the path")
        return _external_weight(proto, TensorType(dtype, shape), model_path)
    try:
        array = onnx.numpy_helper.to_array(proto)
    except ValueError:
        raise InvalidModel(f"{what} does not hold the {math.prod(shape)} elements of its shape {list(shape)}") from None
    # The array is made writable here, since the engine would otherwise keep a copy beside it.
    return ArrayWeight(np.require(array, dtype.numpy, ["WRITEABLE", "ALIGNED"]))


def _external_weight(proto: onnx.TensorProto, type: TensorType, model_path: Path) -> Weight:
    entries = {entry.key: entry.value for entry in (*proto.external_data, *proto.metadata_props)}

    def number(key: str, default: int) -> int:
        text = entries.get(key, str(default))
        require_valid(re.fullmatch(r"[0-9]{1,19}", text), f"the tensor {proto.name!r} has the {key} {text!r:.40}")
        return int(text)

    offset, length = number("offset", 0), number("length", type.nbytes)
    require_valid(
        length == type.nbytes, f"the tensor {proto.name!r} needs {type.nbytes} bytes, not the length {length}"
    )
    crc32 = number(schema.CHECKSUM_KEY, 0) if schema.CHECKSUM_KEY in entries else None  # `export_onnx` records it.
    try:
        path = _find_data_file(entries.get("location", ""), model_path, min_size=offset + length)
    except (RuleError, OSError, RuntimeError) as error:
        raise FileError(f"cannot read the tensor {proto.name!r} of {model_path}: {error}") from None
    return FileWeight(StoredTensor(path, offset, type.dtype, type.sizes, crc32))


def _find_data_file(location: str, model_path: Path, min_size: int) -> Path:
    """Return the path of a file of external data. A model cannot make graphsdk read outside its own folder."""
    folder = model_path.parent.resolve()
    what = f"its data file {location!r:.80}"
    outside = f"{what} lies outside the model's folder; keep it beside the model"
    require(not Path(location).is_absolute() and ".." not in Path(location).parts, outside)
    path = (folder / location).resolve()
    # In Hugging Face's cache, the model and its data are both links into one other folder.
    is_beside_linked_model = path.parent == model_path.resolve().parent
    require(path.is_relative_to(folder) or is_beside_linked_model, outside)
    require(path.is_file(), f"{what} is missing; copy it into {folder}")
    size = path.stat().st_size
    require(
        size >= min_size, f"{what} has {size} bytes and needs {min_size}, so it is cut short or the offset is wrong"
    )
    return path
