"""Turning an ONNX model that graphsdk wrote back into a graph."""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from graphsdk.errors import FileError, GraphError, RuleError, SourceLocation, require
from graphsdk.formats import node_records, schema
from graphsdk.formats.assemble import GraphAssembler
from graphsdk.formats.pbtxt import migration
from graphsdk.formats.schema import Detail
from graphsdk.ir import REGISTRY, ArrayWeight, FileWeight, MissingWeight, StoredTensor, Weight, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.traits import Role
from graphsdk.ir.types import MAX_RANK, is_possible_shape
from graphsdk.ir.weights.derived import Packed
from graphsdk.support.files import PathLike

_MAX_INT32_DIGITS = 9
_MAX_INT64_DIGITS = 19


def properties(entries: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    """Return a list of keys and values, such as metadata_props, as a dict."""
    return {entry.key: entry.value for entry in entries}


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type.removeprefix(schema.OP_PREFIX)


def is_input(node: onnx.NodeProto) -> bool:
    op = REGISTRY.get(operator_name(node))
    return op is not None and op.traits.role is Role.INPUT


def is_from_ge(model: onnx.ModelProto) -> bool:
    """Whether GE itself wrote the model. It has GE's operators without a domain, where graphsdk always gives one."""
    nodes = model.graph.node
    has_ge_operators = any(node.op_type.startswith(schema.OP_PREFIX) for node in nodes)
    return has_ge_operators and not any(node.domain for node in nodes)


def format_version(model: onnx.ModelProto, path: PathLike) -> int:
    """Return the version of the file's format, or raise FileError if this release cannot read it."""
    version = _parse_number(properties(model.metadata_props).get(schema.VERSION_KEY, ""), _MAX_INT32_DIGITS)
    if not version:
        if any(node.domain == schema.DOMAIN for node in model.graph.node):
            problem = "has no format version, so it is cut short or edited"
        else:
            problem = "is an ONNX model from elsewhere"
        raise FileError(f"{path} {problem}. graphsdk reads the files that save() and dump_to_file() write")
    if version > schema.NEWEST_VERSION:
        raise FileError(
            f"{path} has format version {version}, and this graphsdk reads up to {schema.NEWEST_VERSION}; upgrade it"
        )
    return version


def _detail_of(model: onnx.ModelProto) -> str:
    return properties(model.metadata_props).get(schema.DETAIL_KEY, str(Detail.FULL.value))


def has_weights(model: onnx.ModelProto) -> bool:
    """Whether the model was written in full, and not as a dump with less detail."""
    return _detail_of(model) == str(Detail.FULL.value)


def to_graph(model: onnx.ModelProto, path: PathLike) -> Graph:
    """Return the graph in a model that was read from this path, or raise FileError."""
    if is_from_ge(model):
        raise FileError(
            f"{path} was written by GE itself and cannot run: such a dump is a picture of a graph, which leaves out "
            "weights, attributes and the outputs' edges. `graphsdk check`, `info` and `view` read it; to run the "
            "graph, build it with graphsdk"
        )
    version = format_version(model, path)
    if not has_weights(model):
        raise FileError(f"{path} was dumped with DUMP_GE_GRAPH={_detail_of(model)} and lacks weights; dump it with 1")
    try:
        return _GraphReader(Path(path).resolve().parent, version).read_graph(model.graph, edge_prefix="")
    except (RuleError, GraphError) as error:
        raise FileError(f"cannot load {path}: {error}") from None


class _GraphReader:
    """Reads the graphs of one file. It raises RuleError for whatever is damaged."""

    def __init__(self, folder: Path, version: int) -> None:
        self._folder = folder
        self._has_records = version >= schema.RECORDS_VERSION

    def read_graph(self, proto: onnx.GraphProto, edge_prefix: str) -> Graph:
        """Read the main graph or a branch. The edges of a branch have a prefix."""
        assembler = GraphAssembler(proto.name, _json_entry(properties(proto.metadata_props), schema.GROUPS_KEY, dict))
        for node in proto.node:
            self._read_node(node, assembler, edge_prefix)
        edges = [output.name.removeprefix(edge_prefix) for output in proto.output]
        names = [properties(output.metadata_props).get(schema.OUTPUT_NAME_KEY) for output in proto.output]
        return assembler.finish(edges, names)

    def _read_node(self, proto: onnx.NodeProto, assembler: GraphAssembler, edge_prefix: str) -> None:
        metadata = properties(proto.metadata_props)
        try:
            attrs = self._read_attributes(proto, edge_prefix)
            annotations = _take_annotations(attrs, _json_entry(metadata, schema.ANNOTATIONS_KEY, list))
            provenance = node_records.provenance_from_json(_json_entry(metadata, schema.PROVENANCE_KEY, dict))
            placement = node_records.placement_from_json(_json_entry(metadata, schema.PLACEMENT_KEY, list))
            if not self._has_records and (schema.PROVENANCE_KEY in metadata or schema.PLACEMENT_KEY in metadata):
                raise RuleError(
                    f"it has a provenance or a placement, which need format version {schema.RECORDS_VERSION}"
                )
        except RuleError as error:
            raise RuleError(f"node {proto.name!r}: {error}") from None
        if is_input(proto) and isinstance(attrs.get("shape"), list):
            attrs["shape"] = [_restore_size(size) for size in attrs["shape"]]

        node = assembler.add(
            operator_name(proto),
            proto.name,
            [edge.removeprefix(edge_prefix) for edge in proto.input],
            attrs,
            annotations=annotations,
            source=_parse_source(metadata.get(schema.SOURCE_KEY, "")),
            provenance=provenance,
            placement=placement,
        )
        if not self._has_records:
            migration.migrate(node)
        elif problem := node_records.find_misfit(node):
            raise RuleError(f"node {proto.name!r}: {problem}")

    def _read_attributes(self, node: onnx.NodeProto, edge_prefix: str) -> dict[str, Any]:
        """Return the operator's attributes and the user's annotations, which are stored in one list."""
        attrs = {
            attribute.name: self._read_attribute(attribute, f"{edge_prefix}{node.name}/{attribute.name}/")
            for attribute in node.attribute
        }
        require(len(attrs) == len(node.attribute), "it has an attribute twice")
        return attrs

    def _read_attribute(self, proto: AttributeProto, branch_prefix: str) -> Any:
        match proto.type:
            case AttributeProto.GRAPH:
                return self.read_graph(proto.g, branch_prefix)
            case AttributeProto.TENSOR:
                return self._read_weight(proto.t)
            case AttributeProto.TYPE_PROTO:
                return self._read_missing_weight(proto.tp, identity=proto.doc_string)
            case AttributeProto.INT:
                return _restore_bools([proto.i], proto.doc_string)[0]
            case AttributeProto.INTS:
                return _restore_bools(proto.ints, proto.doc_string)
            case AttributeProto.FLOAT:
                return _restore_doubles([proto.f], proto.doc_string)[0]
            case AttributeProto.FLOATS:
                return _restore_doubles(list(proto.floats), proto.doc_string)
            case AttributeProto.STRING:
                return proto.s.decode(errors="surrogateescape")
            case AttributeProto.STRINGS:
                return [text.decode(errors="surrogateescape") for text in proto.strings]
        raise RuleError(f"the attribute {proto.name!r} has a type that graphsdk does not write")

    def _read_weight(self, proto: onnx.TensorProto) -> Weight:
        """Read a tensor, which may hold the bytes of a block format."""
        weight = self._read_tensor(proto)
        format_name = properties(proto.metadata_props).get(schema.BLOCKS_KEY)
        if format_name is None:
            return weight
        dtype = dtypes.BLOCKS_BY_NAME.get(format_name)
        has_rows_of_bytes = weight.dtype is dtypes.UINT8 and len(weight.shape) > 0
        if dtype is None or not has_rows_of_bytes or weight.shape[-1] % dtypes.BLOCKS[dtype].nbytes:
            raise RuleError(f"its tensor, {weight.type}, is not whole blocks of a format {format_name!r:.40}")
        return Packed(weight, dtype)

    def _read_missing_weight(self, type_proto: onnx.TypeProto, identity: str) -> Weight:
        proto, format_name = type_proto.tensor_type, type_proto.denotation
        require(self._has_records, f"its weight is missing, which needs format version {schema.RECORDS_VERSION}")
        has_sizes = proto.HasField("shape") and all(dim.HasField("dim_value") for dim in proto.shape.dim)
        require(has_sizes and identity, "its missing weight lacks a size or its identity")
        shape = _checked_shape(dim.dim_value for dim in proto.shape.dim)
        if not format_name:
            return MissingWeight(_checked_dtype(proto.elem_type), shape, identity)
        dtype = dtypes.BLOCKS_BY_NAME.get(format_name)
        if dtype is None or not shape or shape[-1] % dtypes.BLOCK_SIZE:
            raise RuleError(f"its missing weight, {list(shape)}, is not whole blocks of a format {format_name!r:.40}")
        return MissingWeight(dtype, shape, identity)

    def _read_tensor(self, proto: onnx.TensorProto) -> Weight:
        dtype = _checked_dtype(proto.data_type)
        shape = _checked_shape(proto.dims)
        nbytes = math.prod(shape) * dtype.itemsize
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            require(len(proto.raw_data) == nbytes, f"its tensor needs {nbytes} bytes and has {len(proto.raw_data)}")
            return ArrayWeight(np.frombuffer(bytearray(proto.raw_data), dtype.numpy).reshape(shape))

        entries = properties(proto.external_data) | properties(proto.metadata_props)
        offset, length, checksum = (
            _parse_number(entries.get(key, ""), _MAX_INT64_DIGITS) for key in ("offset", "length", schema.CHECKSUM_KEY)
        )
        if offset is None or length is None or checksum is None:
            raise RuleError("its weight lacks an offset, length or checksum")
        require(length == nbytes, f"its tensor needs {nbytes} bytes and names {length}")
        path = self._find_weight_file(entries.get("location", ""), min_size=offset + nbytes)
        return FileWeight(StoredTensor(path, offset, dtype, shape, checksum))

    def _find_weight_file(self, location: str, min_size: int) -> Path:
        """Return the path of a weight file. A graph cannot make graphsdk read any file outside its own folder."""
        try:
            path = (self._folder / location).resolve()
            require(
                path.is_relative_to(self._folder) and not Path(location).is_absolute(),
                f"the weight file {location!r} lies outside the graph's folder; keep it beside the graph",
            )
            require(path.is_file(), f"the weight file {location!r} is missing; copy it into {self._folder}")
            require(path.stat().st_size >= min_size, f"the weight file {location!r} is cut short; copy it again")
        except (OSError, ValueError, RuntimeError) as error:
            raise RuleError(f"cannot open the weight file {location!r:.80}: {error}") from None
        return path


def _checked_dtype(onnx_number: int) -> dtypes.DataType:
    require(onnx_number in dtypes.BY_ONNX, f"its tensor has the unsupported ONNX type {onnx_number}")
    return dtypes.BY_ONNX[onnx_number]


def _checked_shape(sizes: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(sizes)
    require(is_possible_shape(shape), f"its tensor has the impossible shape {list(shape[:MAX_RANK])}")
    return shape


def _json_entry(metadata: Mapping[str, str], key: str, kind: type) -> Any:
    """Return an entry that holds a JSON dict or list, as `kind` says. A missing entry counts as an empty one."""
    if key not in metadata:
        return kind()
    try:
        value = json.loads(metadata[key])
    except (ValueError, RecursionError):
        value = None
    require(isinstance(value, kind), f"its {key} entry is damaged")
    return value


def _take_annotations(attrs: dict[str, Any], names: Sequence[Any]) -> dict[str, Any]:
    """Remove the attributes with these names, and return them."""
    if not names:
        return {}
    require(all(isinstance(name, str) and name in attrs for name in names), "an annotation is missing")
    return {name: attrs.pop(name) for name in dict.fromkeys(names)}


def _parse_number(text: str, max_digits: int) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= max_digits else None


@functools.lru_cache(maxsize=1024)  # Every layer of a model repeats the same lines.
def _parse_source(text: str) -> SourceLocation | None:
    file, _, line_text = text.rpartition(":")
    line = _parse_number(line_text, _MAX_INT32_DIGITS)
    return None if line is None else SourceLocation(file, line)


def _restore_size(size: Any) -> Any:
    """Turn text back into a number. In a shape that has a name, every size is stored as text."""
    is_number = isinstance(size, str) and size.removeprefix("-").isdecimal() and len(size) <= _MAX_INT64_DIGITS
    return int(size) if is_number else size


def _restore_bools(integers: Iterable[int], note: str) -> list[int]:
    return list(map(bool, integers)) if note == schema.BOOL_NOTE else list(integers)


def _restore_doubles(floats: list[float], note: str) -> list[float]:
    """Return the exact doubles in an attribute's note, unless somebody has since edited its 32-bit floats."""
    try:
        doubles = [float(word) for word in note.split()]
    except ValueError:
        return floats
    with np.errstate(over="ignore"):
        return doubles if np.array(doubles, np.float32).tolist() == floats else floats
