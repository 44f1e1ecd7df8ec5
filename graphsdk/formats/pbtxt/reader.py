"""From an ONNX model that graphsdk wrote back to a graph."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from graphsdk.errors import FileError, GraphError, RuleError, SourceLocation, require
from graphsdk.formats import node_records, schema
from graphsdk.formats.assemble import Assembler
from graphsdk.formats.schema import Detail
from graphsdk.ir import ArrayWeight, FileWeight, StoredTensor, Weight, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.types import MAX_RANK, is_possible_shape
from graphsdk.ir.weights.derived import Packed
from graphsdk.support.files import PathLike


def properties(entries: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries}


def is_from_ge(model: onnx.ModelProto) -> bool:
    """GE's operators with no opset; graphsdk always writes one."""
    nodes = model.graph.node
    return not any(node.domain for node in nodes) and any(n.op_type.startswith(schema.OP_PREFIX) for n in nodes)


def format_version(model: onnx.ModelProto, path: PathLike) -> int:
    version = properties(model.metadata_props).get(schema.VERSION_KEY, "")
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        ours = any(node.domain == schema.DOMAIN for node in model.graph.node)
        why = "has no format version, so it is cut short or edited" if ours else "is an ONNX model from elsewhere"
        raise FileError(f"{path} {why}. graphsdk reads the files that save() and dump_to_file() write")
    if int(version) > schema.VERSION:
        raise FileError(
            f"{path} has format version {version}, and this graphsdk reads up to {schema.VERSION}; upgrade it"
        )
    return int(version)


def detail_of(model: onnx.ModelProto) -> str:
    return properties(model.metadata_props).get(schema.DETAIL_KEY, str(int(Detail.FULL)))


def to_graph(model: onnx.ModelProto, path: PathLike) -> Graph:
    if is_from_ge(model):
        raise FileError(
            f"{path} was written by GE itself and cannot run: such a dump is a picture of a graph, which leaves out "
            "weights, attributes and the outputs' edges. `graphsdk info` and `graphsdk view` read it; to run the "
            "graph, build it with graphsdk"
        )
    version = format_version(model, path)
    if detail_of(model) != str(int(Detail.FULL)):
        raise FileError(f"{path} was dumped with DUMP_GE_GRAPH={detail_of(model)} and lacks weights; dump it with 1")
    try:
        return _Reader(Path(path).resolve().parent, version).graph(model.graph, "")
    except (RuleError, GraphError) as error:
        raise FileError(f"cannot load {path}: {error}") from None


class _Reader:
    def __init__(self, folder: Path, version: int) -> None:
        self.folder = folder
        self.version = version

    def graph(self, proto: onnx.GraphProto, prefix: str) -> Graph:
        assembler = Assembler(proto.name, _json(properties(proto.metadata_props), schema.GROUPS_KEY, dict))
        for node in proto.node:
            metadata = properties(node.metadata_props)
            try:
                attrs = {a.name: self.attribute(a, f"{prefix}{node.name}/{a.name}/") for a in node.attribute}
                require(len(attrs) == len(node.attribute), "it has an attribute twice")
                annotated = _json(metadata, schema.ANNOTATIONS_KEY, list)
                require(all(isinstance(key, str) and key in attrs for key in annotated), "an annotation is missing")
                provenance = node_records.provenance_from_json(_json(metadata, schema.PROVENANCE_KEY, dict))
                placement = node_records.placement_from_json(_json(metadata, schema.PLACEMENT_KEY, list))
            except RuleError as error:
                raise RuleError(f"node {node.name!r}: {error}") from None
            annotations = {key: attrs.pop(key) for key in dict.fromkeys(annotated)}
            op = node.op_type.removeprefix(schema.OP_PREFIX)
            if op == "Data" and isinstance(attrs.get("shape"), list):  # Beside names, sizes are stored as text.
                attrs["shape"] = [_size(size) for size in attrs["shape"]]
            file, _, line = metadata.get(schema.SOURCE_KEY, "").rpartition(":")
            source = SourceLocation(file, int(line)) if line.isdecimal() and len(line) < 10 else None
            edges = [edge.removeprefix(prefix) for edge in node.input]
            added = assembler.add(
                op,
                node.name,
                edges,
                attrs,
                annotations=annotations,
                source=source,
                provenance=provenance,
                placement=placement,
            )
            if self.version < schema.RECORDS_VERSION:
                node_records.migrate_annotations(added)
        names = [properties(output.metadata_props).get(schema.OUTPUT_NAME_KEY) for output in proto.output]
        return assembler.finish([(o.name.removeprefix(prefix), n) for o, n in zip(proto.output, names, strict=True)])

    def attribute(self, proto: AttributeProto, prefix: str) -> Any:
        items: list[Any]
        match proto.type:
            case AttributeProto.GRAPH:
                return self.graph(proto.g, prefix)
            case AttributeProto.TENSOR:
                return self.weight(proto.t)
            case AttributeProto.INT | AttributeProto.INTS:
                items = [proto.i] if proto.type == AttributeProto.INT else list(proto.ints)
                items = list(map(bool, items)) if proto.doc_string == schema.BOOL_MARK else items
            case AttributeProto.FLOAT | AttributeProto.FLOATS:
                items = _exact(
                    [proto.f] if proto.type == AttributeProto.FLOAT else list(proto.floats), proto.doc_string
                )
            case AttributeProto.STRING | AttributeProto.STRINGS:
                raw = [proto.s] if proto.type == AttributeProto.STRING else proto.strings
                items = [text.decode(errors="surrogateescape") for text in raw]
            case _:
                raise RuleError(f"the attribute {proto.name!r} has a type that graphsdk does not write")
        return items[0] if proto.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING) else items

    def weight(self, proto: onnx.TensorProto) -> Weight:
        weight = self.stored(proto)
        if (name := properties(proto.metadata_props).get(schema.BLOCKS_KEY)) is None:
            return weight
        dtype = dtypes.BLOCKS_BY_NAME.get(name)
        if (
            dtype is None
            or weight.dtype is not dtypes.UINT8
            or not weight.shape
            or weight.shape[-1] % dtypes.BLOCKS[dtype].nbytes
        ):
            raise RuleError(f"its tensor, {weight.type}, is not whole blocks of a format {name!r:.40}")
        return Packed(weight, dtype)

    def stored(self, proto: onnx.TensorProto) -> Weight:
        require(proto.data_type in dtypes.BY_ONNX, f"its tensor has the unsupported ONNX type {proto.data_type}")
        dtype, shape = dtypes.BY_ONNX[proto.data_type], tuple(proto.dims)
        require(is_possible_shape(shape), f"its tensor has the impossible shape {list(shape[:MAX_RANK])}")
        size = math.prod(shape) * dtype.itemsize
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            require(len(proto.raw_data) == size, f"its tensor needs {size} bytes and has {len(proto.raw_data)}")
            return ArrayWeight(np.frombuffer(bytearray(proto.raw_data), dtype.numpy).reshape(shape))
        place = properties(proto.external_data) | properties(proto.metadata_props)
        numbers = [place.get(key, "") for key in ("offset", "length", schema.CHECKSUM_KEY)]
        require(all(n.isdecimal() and len(n) < 20 for n in numbers), "its weight lacks an offset, length or checksum")
        offset, length, checksum = map(int, numbers)
        require(length == size, f"its tensor needs {size} bytes and names {length}")
        path = self.weight_file(place.get("location", ""), offset + size)
        return FileWeight(StoredTensor(path, offset, dtype, shape, checksum))

    def weight_file(self, location: str, needed: int) -> Path:
        try:
            path = (self.folder / location).resolve()
            require(
                path.is_relative_to(self.folder) and not Path(location).is_absolute(),
                f"the weight file {location!r} lies outside the graph's folder; keep it beside the graph",
            )
            require(path.is_file(), f"the weight file {location!r} is missing; copy it into {self.folder}")
            require(path.stat().st_size >= needed, f"the weight file {location!r} is cut short; copy it again")
        except (OSError, ValueError, RuntimeError) as error:
            raise RuleError(f"cannot open the weight file {location!r:.80}: {error}") from None
        return path


def _json(metadata: dict[str, str], key: str, kind: type) -> Any:
    try:
        value = json.loads(metadata[key]) if key in metadata else kind()
    except (ValueError, RecursionError):
        value = None
    require(isinstance(value, kind), f"its {key} entry is damaged")
    return value


def _size(size: Any) -> Any:
    return int(size) if isinstance(size, str) and size.removeprefix("-").isdecimal() and len(size) < 20 else size


def _exact(rounded: list[float], note: str) -> list[float]:
    """The doubles in an attribute's note, unless somebody has since edited the floats that they explain."""
    try:
        exact = [float(word) for word in note.split()]
    except ValueError:
        return rounded
    with np.errstate(over="ignore"):
        return exact if np.array(exact, np.float32).tolist() == rounded else rounded
