"""Writing a model as a GGUF file with its matrices in one type, converting one tensor at a time."""

import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphsdk.errors import FileError, ModelError, RuleError
from graphsdk.formats.gguf.files import write_gguf
from graphsdk.ir import FileWeight, TensorType, Weight, dtypes
from graphsdk.ir.dtypes import BLOCK_SIZE, Array, DataType
from graphsdk.ir.weights import blocks
from graphsdk.ir.weights.derived import Decoded, Derived, origin, row_ranges
from graphsdk.models.catalog import build_from, is_encoder
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.gguf import architecture, extensions, layout, sentences, token_rules, vocabulary_writer
from graphsdk.models.gguf.checkpoint import GgufCheckpoint
from graphsdk.support.optional import optional_module

_SETTINGS_FILES = ("*.json", "*.jinja", "*/*.json", "*/*.jinja")


class Converted(NamedTuple):
    """The report on one converted tensor."""

    name: str
    old: TensorType
    new: DataType
    error: float  # the norm of the change, divided by the norm of the tensor
    remark: str  # why the tensor did not get the type that was asked for, or ""


def _block_type(weight: Weight) -> str | None:
    """Return the name of the block format in which a weight is stored, or None if it is stored as floats."""
    if weight.dtype in dtypes.BLOCKS:
        return str(weight.dtype)
    if isinstance(weight, Decoded):
        return weight.type_name.lower()
    return _block_type(weight.source) if isinstance(weight, Derived) else None


def _refuse_quantized(model: str, tensors: Mapping[str, Weight]) -> None:
    for name, weight in tensors.items():
        if block_type := _block_type(weight):
            raise ModelError(
                f"{model} is already quantized: {name} is {block_type}. Quantizing twice loses more; "
                "start from the original model, or from an f32 or f16 file"
            )


def check_can_quantize(model: str, tensors: Mapping[str, Weight]) -> None:
    """Check that a model can be quantized while it loads.

    A quantized model is refused, unless it has matrices that would be decoded to fp32. In that case this only warns.
    """
    if any(".experts." in name for name in tensors):
        raise ModelError(
            f"{model} is a mixture of experts, and graphsdk cannot quantize the experts' matrices, which are most of "
            "its weights; run it without quantize"
        )
    block_types = [_block_type(weight) for weight in tensors.values() if weight.dtype not in dtypes.BLOCKS]
    decoded_types = {block_type for block_type in block_types if block_type is not None}
    if not decoded_types:
        _refuse_quantized(model, tensors)
        return
    warnings.warn(
        f"{model} is already quantized. Its matrices in {', '.join(sorted(decoded_types))} are converted "
        "again, which saves memory and loses some more precision; those that graphsdk keeps packed stay as they are",
        stacklevel=2,
    )


class Conversion:
    """The conversion of one model. The constructor checks the model and the target, and `write` writes the file."""

    def __init__(self, checkpoint: Checkpoint, dtype: DataType, target: Path) -> None:
        architecture.check_family(checkpoint.name, checkpoint.config.get("model_type"))
        # Building the graph checks the settings, and records which tensors the model uses.
        build_from(checkpoint, capacity=None if is_encoder(checkpoint) else 1)
        self._model = checkpoint.name
        self._dtype = dtype
        self._target = target
        if isinstance(checkpoint, GgufCheckpoint):
            self._fields = checkpoint.file.fields
            self._value_types = checkpoint.file.value_types
            self.tensors = checkpoint.file.tensors
            sources = checkpoint.file.paths
            _refuse_quantized(checkpoint.name, self.tensors)
            _check_target(target, sources)
        else:
            weights = map(origin, checkpoint.used.values())
            sources = list({weight.stored.path for weight in weights if isinstance(weight, FileWeight)})
            settings = [path for pattern in _SETTINGS_FILES for path in checkpoint.path.glob(pattern)]
            _check_target(target, sources + settings)
            self._fields = _fields_of(checkpoint)
            self._value_types = {}
            self.tensors = layout.tensors_of(checkpoint)
        self.old_bytes = sum(path.stat().st_size for path in sources)

    def _choose_type(self, name: str) -> tuple[DataType, str]:
        """Return the type that a tensor gets, and the reason if it is a matrix that does not get the requested type."""
        shape = self.tensors[name].shape
        if len(shape) != 2 or self._dtype is dtypes.FP32:
            return dtypes.FP32, ""
        if name == layout.TOKEN_TYPES:
            return dtypes.FP32, "stays in floats: llama.cpp needs this tensor in f32"
        if self._dtype in dtypes.BLOCKS and shape[1] % BLOCK_SIZE:
            return dtypes.FP32, f"stays in floats: rows of {shape[1]} are not a multiple of {BLOCK_SIZE}"
        return self._dtype, ""

    def write(self, report: Callable[[Converted], None], advance: Callable[[int], object]) -> None:
        """Write the file. `report` is called after each tensor, and `advance` with each count of finished elements."""
        gguf = optional_module("gguf")
        types = {}
        for name, weight in self.tensors.items():
            dtype, _ = self._choose_type(name)
            types[name] = TensorType(dtype, weight.shape)
        file_type = "ALL_F32" if self._dtype is dtypes.FP32 else f"MOSTLY_{blocks.ggml_type(self._dtype).name}"
        new_fields = {
            "general.file_type": int(gguf.LlamaFileType[file_type]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        value_types = {key: value_type for key, value_type in self._value_types.items() if key not in new_fields}

        def contents(name: str) -> Array:
            weight = self.tensors[name]
            dtype, remark = self._choose_type(name)
            try:
                array, error = _convert(weight, dtype, advance)
            except RuleError as problem:
                raise ModelError(f"{self._model}: cannot convert the tensor {name}: {problem}") from None
            report(Converted(name, old=weight.type, new=dtype, error=error, remark=remark))
            return array

        write_gguf(self._target, self._fields | new_fields, value_types=value_types, types=types, contents=contents)


def _check_target(target: Path, inputs: list[Path]) -> None:
    if target.is_dir():
        raise FileError(f"{target} is a folder; name the file to write, such as {target / 'model.gguf'}")
    if target.exists() and any(path.exists() and target.samefile(path) for path in inputs):
        raise FileError(f"{target} is the input, which is never overwritten; name another file")


def _fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return all the keys to write for a model from a folder."""
    fields = architecture.fields_of(checkpoint)
    fields["general.name"] = Path(checkpoint.name).absolute().name.encode(errors="replace").decode()
    fields[extensions.VERSION_KEY] = extensions.VERSION
    if is_encoder(checkpoint):
        fields |= sentences.fields_of(checkpoint)
    else:
        fields |= token_rules.fields_of(checkpoint)
    return fields | vocabulary_writer.fields_of(checkpoint)


def _convert(weight: Weight, dtype: DataType, advance: Callable[[int], object]) -> tuple[Array, float]:
    """Return a weight's data in another type, and the relative error that this causes."""
    result = np.empty(dtypes.packed_shape(dtype, weight.shape), dtype.numpy)
    squared_error = 0.0
    squared_norm = 0.0
    for start, stop in row_ranges(weight):
        rows = weight.part(0, start, stop).read()
        result[start:stop] = blocks.encode(rows, dtype)
        original = rows.astype(np.float32, copy=False).ravel()
        rounded = blocks.decode(result[start:stop], dtype) if dtype in dtypes.BLOCKS else result[start:stop]
        squared_error += float(np.square(original - rounded.ravel()).sum(dtype=np.float64))
        squared_norm += float(np.square(original).sum(dtype=np.float64))
        advance(original.size)
    relative_error = math.sqrt(squared_error / squared_norm) if squared_error else 0.0
    return result, relative_error
