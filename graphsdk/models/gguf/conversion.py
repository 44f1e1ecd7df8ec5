"""Writing a model as a GGUF file of one type, a tensor at a time."""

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
    name: str
    old: TensorType
    new: DataType
    error: float  # the norm of the change, over that of the tensor
    remark: str


def _block_type(weight: Weight) -> str | None:
    """The name of the block format that a weight is stored in, if it is."""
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
    """Refuse to quantize a quantized model while it loads, unless some of its matrices would be held in fp32."""
    decoded_types = {_block_type(weight) for weight in tensors.values() if weight.dtype not in dtypes.BLOCKS}
    if not any(decoded_types):
        _refuse_quantized(model, tensors)
        return
    warnings.warn(
        f"{model} is already quantized. Its matrices in {', '.join(sorted(filter(None, decoded_types)))} are converted "
        "again, which saves memory and loses some more precision; those that graphsdk keeps packed stay as they are",
        stacklevel=2,
    )


class Conversion:
    """Making it checks the model; `write` does the work."""

    def __init__(self, checkpoint: Checkpoint, dtype: DataType, target: Path) -> None:
        architecture.check_family(checkpoint.name, checkpoint.config.get("model_type"))
        build_from(checkpoint, capacity=None if is_encoder(checkpoint) else 1)
        self._model, self._dtype, self._target = checkpoint.name, dtype, target
        if isinstance(checkpoint, GgufCheckpoint):
            self._fields, self._kinds, self.tensors, sources = checkpoint.file
            _refuse_quantized(checkpoint.name, self.tensors)
            _check_target(target, sources)
        else:
            weights = map(origin, checkpoint.used.values())
            sources = list({weight.stored.path for weight in weights if isinstance(weight, FileWeight)})
            settings = [path for pattern in _SETTINGS_FILES for path in checkpoint.path.glob(pattern)]
            _check_target(target, sources + settings)
            self._fields, self._kinds, self.tensors = _fields_of(checkpoint), {}, layout.tensors_of(checkpoint)
        self.old_bytes = sum(path.stat().st_size for path in sources)

    def _choose(self, name: str) -> tuple[DataType, str]:
        """A tensor's type, and the reason if a matrix does not get the one asked for."""
        shape = self.tensors[name].shape
        if len(shape) != 2 or self._dtype is dtypes.FP32:
            return dtypes.FP32, ""
        if name == layout.TOKEN_TYPES:
            return dtypes.FP32, "stays in floats: llama.cpp takes it no other way"
        if self._dtype in dtypes.BLOCKS and shape[1] % BLOCK_SIZE:
            return dtypes.FP32, f"stays in floats: rows of {shape[1]} are not a multiple of {BLOCK_SIZE}"
        return self._dtype, ""

    def write(self, report: Callable[[Converted], None], advance: Callable[[int], object]) -> None:
        """`advance` hears of elements as they are done."""
        gguf = optional_module("gguf")
        types = {name: TensorType(self._choose(name)[0], weight.shape) for name, weight in self.tensors.items()}
        kind = gguf.LlamaFileType[
            "ALL_F32" if self._dtype is dtypes.FP32 else f"MOSTLY_{blocks.ggml_type(self._dtype).name}"
        ]
        new_fields = {"general.file_type": int(kind), "general.quantization_version": gguf.GGML_QUANT_VERSION}
        kept_kinds = {key: self._kinds[key] for key in self._kinds if key not in new_fields}

        def contents(name: str) -> Array:
            weight, (dtype, remark) = self.tensors[name], self._choose(name)
            try:
                array, error = _converted(weight, dtype, advance)
            except RuleError as problem:
                raise ModelError(f"{self._model}: cannot convert the tensor {name}: {problem}") from None
            report(Converted(name, weight.type, dtype, error, remark))
            return array

        write_gguf(self._target, self._fields | new_fields, kept_kinds, types, contents)


def _check_target(target: Path, inputs: list[Path]) -> None:
    if target.is_dir():
        raise FileError(f"{target} is a folder; name the file to write, such as {target / 'model.gguf'}")
    if target.exists() and any(path.exists() and target.samefile(path) for path in inputs):
        raise FileError(f"{target} is the input, which is never overwritten; name another file")


def _fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    fields = architecture.fields_of(checkpoint)
    fields["general.name"] = Path(checkpoint.name).absolute().name.encode(errors="replace").decode()
    fields[extensions.VERSION_KEY] = extensions.VERSION
    if is_encoder(checkpoint):
        fields |= sentences.fields_of(checkpoint)
    else:
        fields |= token_rules.fields_of(checkpoint)
    return fields | vocabulary_writer.fields_of(checkpoint)


def _converted(weight: Weight, dtype: DataType, advance: Callable[[int], object]) -> tuple[Array, float]:
    result, change, size = np.empty(dtypes.packed_shape(dtype, weight.shape), dtype.numpy), 0.0, 0.0
    for start, stop in row_ranges(weight):
        rows = weight.part(0, start, stop).read()
        result[start:stop] = blocks.encode(rows, dtype)
        rows = rows.astype(np.float32, copy=False).ravel()
        kept = blocks.decode(result[start:stop], dtype) if dtype in dtypes.BLOCKS else result[start:stop]
        change += float(np.square(rows - kept.ravel()).sum(dtype=np.float64))
        size += float(np.square(rows).sum(dtype=np.float64))
        advance(rows.size)
    return result, math.sqrt(change / size) if change else 0.0
