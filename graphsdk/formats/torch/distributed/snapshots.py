"""Taking the values of a tensor that no step has computed, and finding the name that the user knows it by."""

import itertools
import sys
import zlib

import torch

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.geometry import Geometry
from graphsdk.formats.torch.distributed.sites import Origin, Site, frames_from, origin_of
from graphsdk.formats.torch.distributed.steps import Source
from graphsdk.formats.torch.tensors import borrowed_array_of, data_type_of, is_known_dtype
from graphsdk.ir import ArrayWeight, MissingWeight, dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.weights.base import raw_bytes

# A check needs the values only of small tensors, such as indices. Of the others it needs to know which are equal.
_MAX_BYTES_KEPT = 1 << 16
_MAX_FRAMES_SEARCHED = 4


def type_in_graph(geometry: Geometry) -> tuple[DataType, tuple[int, ...]]:
    """Return a tensor's dtype and shape in a graph. A dtype that graphsdk lacks becomes float32 or int64."""
    dtype = geometry.dtype.to_real()
    shape = (*geometry.shape, 2) if geometry.dtype.is_complex else geometry.shape
    if is_known_dtype(dtype):
        return data_type_of(dtype), shape
    return dtypes.FP32 if dtype.is_floating_point else dtypes.INT64, shape


def values_of(tensor: torch.Tensor) -> Array | None:
    """Return an array that may share the tensor's memory, or None if it has no values that a graph can hold."""
    geometry = Geometry.of(tensor)
    is_freed = tensor.untyped_storage().nbytes() < geometry.span.stop  # FSDP does that between uses.
    if not internals.has_data(tensor) or is_freed or not is_known_dtype(geometry.dtype.to_real()):
        return None
    with internals.unrecorded():
        return borrowed_array_of(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def checksum_of(array: Array | None) -> str | None:
    return None if array is None else f"{zlib.crc32(raw_bytes(array)):08x}"


def snapshot(tensor: torch.Tensor, site: Site, *, keeps_values: bool) -> Source:
    dtype, shape = type_in_graph(Geometry.of(tensor))
    array = values_of(tensor)
    checksum = checksum_of(array)
    if array is None:
        return Source(MissingWeight(dtype, shape), None, is_uniform=False, site=site)
    is_uniform = array.size > 1 and bool(array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())
    if keeps_values or array.nbytes <= _MAX_BYTES_KEPT:
        return Source(ArrayWeight(array.copy()), checksum, is_uniform, site)
    # Identities with one stem and different brackets stand for different values.
    return Source(MissingWeight(dtype, shape, f"captured[{checksum}]"), checksum, is_uniform, site)


class Names:
    """Finds a tensor among the weights of the outermost module on the stack, or else among local variables."""

    def __init__(self) -> None:
        self._in_modules: dict[tuple[int, Geometry], str] = {}

    def of(self, tensor: torch.Tensor, *, is_parameter: bool) -> str | None:
        key = _key_of(tensor)
        frames = list(frames_from(sys._getframe(1)))
        if is_parameter and key not in self._in_modules:
            calls = (frame for frame in reversed(frames) if frame.f_code.co_name in ("_call_impl", "forward"))
            module = next((frame.f_locals.get("self") for frame in calls), None)
            if isinstance(module, torch.nn.Module):
                self.learn(module)
        if key in self._in_modules:
            return self._in_modules[key]
        in_script = (frame for frame in frames if origin_of(frame.f_code.co_filename) is Origin.SCRIPT)
        for frame in itertools.islice(in_script, _MAX_FRAMES_SEARCHED):
            for name, value in list(frame.f_locals.items()):
                if isinstance(value, torch.Tensor) and _key_of(value) == key:
                    return name
        return None

    def learn(self, module: torch.nn.Module) -> None:
        is_wrapper = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        named = module.get_submodule("module") if is_wrapper else module
        for name, tensor in itertools.chain(named.named_parameters(), named.named_buffers()):
            if key := _key_of(tensor):
                self._in_modules[key] = name


def _key_of(tensor: torch.Tensor) -> tuple[int, Geometry] | None:
    local = internals.local_part(tensor)
    return (internals.storage_key(local), Geometry.of(local)) if internals.is_plain(local) else None
