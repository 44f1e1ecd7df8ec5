"""Reading a rank's tensors from safetensors files, one at a time."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from graphsdk.errors import ConfigError, FileError, suggestion
from graphsdk.formats.torch.standalone.manifest import TensorSpec

Block = tuple[slice, ...]

_MAX_NAMES_SHOWN = 5


class TensorFile:
    """An open safetensors file.

    Attributes:
        path: Where it is.
        names: The names of its tensors.
        metadata: The text that it holds beside them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: Any
        try:
            self._file = safetensors.safe_open(path, framework="pt", device="cpu")
        except OSError as error:
            raise FileError(f"cannot read {path}: {error.strerror or error}") from None
        except safetensors.SafetensorError as error:
            raise FileError(f"{path} is not a whole safetensors file ({error}); copy it again") from None
        self.names = set(self._file.keys())
        self.metadata = self._file.metadata() or {}

    def read(self, name: str) -> Tensor:
        """Return a tensor on the CPU. It may share memory with what another call returns."""
        tensor: Tensor = self._file.get_tensor(name)
        return tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the bytes of a tensor on the CPU."""
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data  # One element may have any stride.


def type_text(dtype: torch.dtype | str, shape: Sequence[object]) -> str:
    """Return a type as messages show it, such as "float32[2, 8]"."""
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


def blocks_of(spec: TensorSpec) -> Iterator[tuple[Block, Block]]:
    """Yield each rectangular block of a rank's part: where it lies in the whole tensor, and where in the part."""
    in_whole = [[slice(start, stop) for start, stop in segments] for segments in spec.segments]
    in_part = []
    for segments in spec.segments:
        bounds = itertools.accumulate((stop - start for start, stop in segments), initial=0)
        in_part.append([slice(start, stop) for start, stop in itertools.pairwise(bounds)])
    return zip(itertools.product(*in_whole), itertools.product(*in_part), strict=True)


def part_of(whole: Tensor, spec: TensorSpec) -> Tensor:
    """Return a copy of the rank's part of a whole tensor."""
    part = whole.new_empty(spec.shape)
    for in_whole, in_part in blocks_of(spec):
        part[in_part] = whole[in_whole]
    return part


def load_tensors(
    specs: Mapping[str, TensorSpec], own_file: Path, supplied: Sequence[Path], device: torch.device
) -> dict[str, nn.Parameter]:
    """Return a rank's constants and variables on its device. The files in `supplied` hold what the export lacks."""
    # A master weight starts as its variable.
    wanted = {name: spec.master_of or name for name, spec in specs.items() if spec.source == "supplied"}
    files = _files_with(list(dict.fromkeys(wanted.values())), [TensorFile(path) for path in supplied])
    stored = TensorFile(own_file) if any(spec.source == "stored" for spec in specs.values()) else None
    tensors = {}
    for name, spec in specs.items():
        if spec.source == "zeros":
            tensor = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
        elif stored is not None and spec.source == "stored":
            tensor = _stored_tensor(stored, name, spec)
        else:
            tensor = _supplied_tensor(files[wanted[name]], wanted[name], spec)
        tensors[name] = nn.Parameter(tensor.to(device), requires_grad=False)
    return tensors


def _stored_tensor(file: TensorFile, name: str, spec: TensorSpec) -> Tensor:
    tensor = file.read(name) if name in file.names else None
    is_intact = (
        tensor is not None
        and type_text(tensor.dtype, tensor.shape) == type_text(spec.dtype, spec.shape)
        and zlib.crc32(bytes_of(tensor)) == spec.checksum
    )
    if tensor is None or not is_intact:
        raise FileError(f"{file.path} does not hold the {name!r} that was exported for this rank; copy the file again")
    return tensor.clone()  # The file is mapped into memory, and may be replaced while the model runs.


def _files_with(names: Sequence[str], files: Sequence[TensorFile]) -> dict[str, TensorFile]:
    """Return the one file that holds each of these tensors."""
    found = {}
    for name in names:
        holders = [file for file in files if name in file.names]
        if len(holders) > 1:
            raise FileError(f"both {holders[0].path} and {holders[1].path} hold {name!r}; pass only one of them")
        if holders:
            found[name] = holders[0]
    missing = [name for name in names if name not in found]
    if missing:
        shown = ", ".join(map(repr, missing[:_MAX_NAMES_SHOWN])) + ", ..." * (len(missing) > _MAX_NAMES_SHOWN)
        hint = suggestion(missing[0], {name for file in files for name in file.names} - set(names))
        raise ConfigError(
            f"the graph was exported without {len(missing)} of its tensors, and no file supplies them: {shown}{hint}. "
            "Pass safetensors files with --weights; the README.md of the export lists what they must hold"
        )
    return found


def _supplied_tensor(file: TensorFile, name: str, spec: TensorSpec) -> Tensor:
    """Return the rank's part of a tensor that a file holds either whole or as just that part."""
    tensor = file.read(name)
    dtype = getattr(torch, spec.dtype)
    has_right_dtype = tensor.dtype is dtype or (tensor.is_floating_point() and dtype.is_floating_point)
    if not has_right_dtype or list(tensor.shape) not in (spec.whole_shape, spec.shape):
        part = "" if spec.shape == spec.whole_shape else f", or this rank's part {spec.shape} of that"
        raise FileError(
            f"{name!r} is {type_text(tensor.dtype, tensor.shape)} in {file.path}, but the model needs "
            f"{type_text(spec.dtype, spec.whole_shape)}{part}"
        )
    own = part_of(tensor, spec) if list(tensor.shape) == spec.whole_shape else tensor.clone()
    converted = own.to(dtype)
    if own.dtype is not dtype and (converted.isinf() & own.isfinite()).any():
        raise FileError(f"{name!r} in {file.path} holds numbers that are too large for {spec.dtype}")
    return converted
