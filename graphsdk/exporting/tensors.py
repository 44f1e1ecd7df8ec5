"""Describing a rank's constants and variables, and writing their values one at a time."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Literal

from graphsdk.errors import ConfigError, GraphError
from graphsdk.exporting.folder import ExportFolder
from graphsdk.exporting.ranks import ExportedWorld
from graphsdk.formats.torch.standalone.manifest import TensorSpec
from graphsdk.formats.torch.standalone.tensor_files import in_aligned_order, write_safetensors
from graphsdk.formats.torch.writer import ModuleSource
from graphsdk.ir import FileWeight, Node, dtypes
from graphsdk.ir.placement import WHOLE
from graphsdk.ir.weights import blocks
from graphsdk.ir.weights.base import Weight, raw_bytes
from graphsdk.training.locations import VariableLocation, locate_parts
from graphsdk.training.manual_splits import ManualSplits
from graphsdk.training.master_weights import MASTER_SLOT, master_name
from graphsdk.training.optimizers import SLOTS
from graphsdk.transforms.fixed_point.numbers import parse_state_name

Variables = Mapping[str, VariableLocation]


def find_variables(world: ExportedWorld, split: ManualSplits | None) -> tuple[Variables, str | None]:
    """Return where each variable lies, or else why the graphs can have no checkpoint, which they can run without."""
    if split and not world.is_fixed:
        raise ConfigError("split= cuts variables for a certain number of ranks; pass nproc= too")
    try:
        variables = locate_parts(world.graphs, split)
    except (ConfigError, GraphError) as error:
        if split:
            raise
        return {}, str(error)
    return variables, None if variables else "the graph has no variables"


def write_weights(folder: ExportFolder, rank: int, module: ModuleSource, variables: Variables) -> dict[str, TensorSpec]:
    """Write rank<r>.safetensors, and return what describes each of the rank's tensors."""
    nodes = module.tensors
    specs = {name: _describe(node, rank, variables, is_cache=node in module.caches) for name, node in nodes.items()}
    stored = in_aligned_order(
        {name: (spec.dtype, spec.shape) for name, spec in specs.items() if spec.source == "stored"}
    )

    def contents() -> Iterator[memoryview]:
        for name in stored:
            yield _with_checksum(specs[name], _bytes_of(nodes[name].attrs["value"]))

    if stored:
        with folder.open(f"rank{rank}.safetensors") as file:
            write_safetensors(file, stored, contents())
    return specs


def _with_checksum(spec: TensorSpec, data: memoryview) -> memoryview:
    spec.checksum = zlib.crc32(data)
    return data


def _bytes_of(weight: Weight) -> memoryview:
    array = weight.read()
    return raw_bytes(blocks.decode(array, weight.dtype) if weight.dtype in dtypes.BLOCKS else array)


def _describe(node: Node, rank: int, variables: Variables, *, is_cache: bool) -> TensorSpec:
    name, frac_bits = parse_state_name(node.attrs.get("shared_name", ""))
    location = variables.get(name)
    placement = location.parts[rank].placement if location else node.placement or WHOLE
    sizes = node.type.sizes
    splits = map(placement.split_of, range(len(sizes)))
    segments = [split.segments if split else [(0, size)] for split, size in zip(splits, sizes, strict=True)]
    return TensorSpec(
        dtype=str(dtypes.unpacked(node.type.dtype)),
        shape=list(sizes),
        whole_shape=list(placement.whole_shape(sizes)),
        segments=[list(map(list, own)) for own in segments],
        source=_source(node, is_cache=is_cache),
        variable=name if location else None,
        frac_bits=frac_bits,
        master_of=_variable_of_master(name, variables),
    )


def _variable_of_master(name: str, variables: Variables) -> str | None:
    variable = name.rpartition("/")[0]
    is_master = name == master_name(variable) and variable in variables and variables[name].is_optimizer_state
    return variable if is_master and variables[variable].dtype in dtypes.HALVES else None


def _source(node: Node, *, is_cache: bool) -> Literal["stored", "zeros", "supplied"]:
    weight = node.attrs["value"]
    if weight.is_missing:
        slot = node.name.rpartition("/")[2]
        is_moment = node.provenance.update_of is not None and slot in SLOTS and slot != MASTER_SLOT
        return "zeros" if is_moment or is_cache else "supplied"
    may_be_zeros = node.is_variable and not isinstance(weight, FileWeight)  # as a KV cache and a moment start
    return "zeros" if may_be_zeros and not weight.read().reshape(-1).view("u1").any() else "stored"
