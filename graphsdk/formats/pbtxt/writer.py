"""Writing a graph as an ONNX model in text form, and its large weights as ONNX external data."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf import text_format
from onnx import AttributeProto

from graphsdk.errors import FileError
from graphsdk.formats import node_records, schema
from graphsdk.formats.assemble import control_edge, input_edges
from graphsdk.formats.pbtxt import migration
from graphsdk.formats.schema import Detail
from graphsdk.ir import Graph, MissingWeight, Node, TensorType, Weight, dims, dtypes
from graphsdk.ir.weights.base import raw_bytes
from graphsdk.support.files import Staging
from graphsdk.support.text import format_bytes

_IR_VERSION = 10  # It is the first with metadata on nodes.
_STANDARD_OPSET = 21


class WeightFile:
    """The file with the large weights of one graph. Making this writes it under a temporary name, if it is needed.

    Its final name comes from its contents, so no save can change the weights that another graph file refers to.
    """

    def __init__(self, weights: Iterable[Weight], stage: Staging) -> None:
        self._offsets: dict[Weight, int] = {}
        # `Weight.checksum` would read the data again, or be out of date if they are those of a torch parameter.
        self._checksums: dict[Weight, int] = {}
        large = [weight for weight in weights if weight.nbytes > schema.MAX_INLINE_BYTES and not weight.is_missing]
        if sum(weight.nbytes for weight in large) <= schema.MAX_SINGLE_FILE_BYTES:
            return
        offset_of_digest: dict[bytes, int] = {}  # Equal weights, such as tied embeddings, are stored once.
        with stage.open() as file:
            for weight in large:
                data = raw_bytes(weight.read())
                digest = hashlib.sha256(data).digest()
                if digest not in offset_of_digest:
                    padding = bytes(-file.tell() % schema.WEIGHT_ALIGNMENT)
                    file.write(padding)
                    offset_of_digest[digest] = file.tell()
                    file.write(data)
                self._offsets[weight] = offset_of_digest[digest]
                self._checksums[weight] = zlib.crc32(data)
        file_digest = hashlib.sha256(b"".join(offset_of_digest)).hexdigest()
        self._temporary = file.name
        self._target = stage.directory / f"weights_{file_digest[:16]}.bin"

    def write_tensor(self, proto: onnx.TensorProto, weight: Weight, with_data: bool = True) -> None:
        """Fill in a tensor with the weight's type, and with either its data or their place in this file."""
        proto.dims.extend(dtypes.packed_shape(weight.dtype, weight.shape))
        proto.data_type = dtypes.onnx_number(dtypes.from_numpy(weight.dtype.numpy))
        if weight.dtype in dtypes.BLOCKS:
            proto.metadata_props.add(key=schema.BLOCKS_KEY, value=str(weight.dtype))
        if weight in self._offsets:
            proto.data_location = onnx.TensorProto.EXTERNAL
            proto.external_data.add(key="location", value=self._target.name)
            proto.external_data.add(key="offset", value=str(self._offsets[weight]))
            proto.external_data.add(key="length", value=str(weight.nbytes))
            proto.metadata_props.add(key=schema.CHECKSUM_KEY, value=str(self._checksums[weight]))
        elif with_data and weight.nbytes:
            proto.raw_data = bytes(raw_bytes(weight.read()))

    @contextlib.contextmanager
    def published(self) -> Iterator[None]:
        """Give the file its final name, and remove it again if the `with` block fails to publish the graph's text."""
        if not self._offsets:
            yield
            return
        is_new = not self._target.exists()
        os.replace(self._temporary, self._target)
        try:
            yield
        except BaseException:
            if is_new:
                self._target.unlink(missing_ok=True)
            raise


def to_text(graph: Graph, detail: Detail, weight_file: WeightFile, stand_ins: Mapping[Node, MissingWeight]) -> bytes:
    """Return the contents of the graph's file. `stand_ins` are written in place of those nodes' weights."""
    model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="graphsdk")
    model.opset_import.add(domain="", version=_STANDARD_OPSET)
    model.opset_import.add(domain=schema.DOMAIN, version=1)
    version = max(map(_lowest_version, graph.walk()), default=schema.PLAIN_VERSION)
    if stand_ins:
        version = max(version, schema.RECORDS_VERSION)
    model.metadata_props.add(key=schema.VERSION_KEY, value=str(version))
    model.metadata_props.add(key=schema.DETAIL_KEY, value=str(detail.value))
    _GraphWriter(detail, weight_file, stand_ins).write_graph(model.graph, graph, edge_prefix="")
    text = text_format.MessageToString(model, as_utf8=False).encode()
    if len(text) > schema.MAX_TEXT_BYTES:
        raise FileError(f"the graph's text would be over {format_bytes(schema.MAX_TEXT_BYTES)}; split the graph")
    return text


def _lowest_version(node: Node) -> int:
    """Return the lowest version of the format that can hold the node."""
    if node.placement is not None or node_records.storable_provenance(node) or migration.would_be_misread(node):
        return schema.RECORDS_VERSION
    if node.has_missing_weight:
        return schema.RECORDS_VERSION
    if any(type.dtype in dtypes.BLOCKS for type in node.types):
        return schema.BLOCKS_VERSION
    return schema.PLAIN_VERSION


class _GraphWriter:
    """Writes the graphs of one file."""

    def __init__(self, detail: Detail, weight_file: WeightFile, stand_ins: Mapping[Node, MissingWeight]) -> None:
        self._detail = detail
        self._stand_ins = stand_ins
        self._weight_file = weight_file

    def write_graph(self, proto: onnx.GraphProto, graph: Graph, edge_prefix: str) -> None:
        """Write the main graph or a branch. The prefix keeps a branch's edges apart from others, as ONNX demands."""
        proto.name = graph.name
        awaited = {control for node in graph.nodes for control in node.controls}
        for node in graph.nodes:
            self._write_node(proto.node.add(), node, edge_prefix, is_awaited=node in awaited)
            for value in node.outputs:
                write_value_info(proto.value_info.add(), edge_prefix + value.name, value.type)
        for name, value in zip(graph.output_names, graph.outputs, strict=True):
            output = proto.output.add()
            write_value_info(output, edge_prefix + value.name, value.type)
            output.metadata_props.add(key=schema.OUTPUT_NAME_KEY, value=name)
            if value.type.shape is None:  # onnx.checker wants a shape on every output.
                output.type.tensor_type.shape.SetInParent()
                output.doc_string = "unknown rank"
        if graph.groups:
            proto.metadata_props.add(key=schema.GROUPS_KEY, value=json.dumps(dict(graph.groups), sort_keys=True))

    def _write_node(self, proto: onnx.NodeProto, node: Node, edge_prefix: str, *, is_awaited: bool) -> None:
        proto.name = node.name
        proto.op_type = schema.OP_PREFIX + node.op.name
        proto.domain = schema.DOMAIN
        proto.input.extend(edge_prefix + edge if edge else "" for edge in input_edges(node))
        proto.output.extend(edge_prefix + value.name for value in node.outputs)
        if is_awaited:
            proto.output.append(edge_prefix + control_edge(node))

        with_attributes = self._detail is not Detail.STRUCTURE
        attributes = {**node.attrs, **node.annotations}
        if node in self._stand_ins:
            attributes["value"] = self._stand_ins[node]
        for name, value in attributes.items():
            if isinstance(value, Graph):
                attribute = proto.attribute.add(name=name, type=AttributeProto.GRAPH)
                self.write_graph(attribute.g, value, f"{edge_prefix}{node.name}/{name}/")
            elif value is not None and with_attributes:
                self._write_attribute(proto.attribute.add(name=name), value)

        if node.annotations and with_attributes:
            proto.metadata_props.add(key=schema.ANNOTATIONS_KEY, value=json.dumps(list(node.annotations)))
        if provenance := node_records.storable_provenance(node):
            proto.metadata_props.add(key=schema.PROVENANCE_KEY, value=json.dumps(provenance, ensure_ascii=False))
        if placement := node_records.placement_to_json(node.placement):
            proto.metadata_props.add(key=schema.PLACEMENT_KEY, value=json.dumps(placement))
        if node.source:
            # The folder is left out, so that the bytes do not depend on where the user's project lies.
            file = os.path.basename(node.source.file).encode(errors="replace").decode()
            proto.metadata_props.add(key=schema.SOURCE_KEY, value=f"{file}:{node.source.line}")

    def _write_attribute(self, proto: AttributeProto, value: Any) -> None:
        if isinstance(value, MissingWeight):  # ONNX allows no tensor without data, so only its type is written.
            proto.type = AttributeProto.TYPE_PROTO
            proto.doc_string = value.identity
            _write_type(proto.tp, value.type)
            if value.dtype in dtypes.BLOCKS:
                proto.tp.denotation = str(value.dtype)
                # A release that knows no missing blocks then refuses the weight, and does not take it for floats.
                proto.tp.tensor_type.elem_type = onnx.TensorProto.UNDEFINED
            return
        if isinstance(value, Weight):
            proto.type = AttributeProto.TENSOR
            self._weight_file.write_tensor(proto.t, value, with_data=self._detail is Detail.FULL)
            return
        is_list = isinstance(value, tuple)
        items = value if is_list else (value,)
        if any(isinstance(item, str) for item in items):  # That includes a shape with both names and numbers.
            _write_strings(proto, items, is_list)
        elif any(isinstance(item, float) for item in items):
            _write_floats(proto, items, is_list)
        else:
            _write_ints(proto, items, is_list)


def _write_strings(proto: AttributeProto, items: Sequence[Any], is_list: bool) -> None:
    encoded = [str(item).encode() for item in items]
    if is_list:
        proto.type = AttributeProto.STRINGS
        proto.strings.extend(encoded)
    else:
        proto.type = AttributeProto.STRING
        proto.s = encoded[0]


def _write_floats(proto: AttributeProto, items: Sequence[float], is_list: bool) -> None:
    if any(float(np.float32(item)) != item for item in items):  # ONNX holds only 32 bits, so the doubles go beside.
        proto.doc_string = " ".join(map(repr, items))
    if is_list:
        proto.type = AttributeProto.FLOATS
        proto.floats.extend(items)
    else:
        proto.type = AttributeProto.FLOAT
        proto.f = items[0]


def _write_ints(proto: AttributeProto, items: Sequence[int], is_list: bool) -> None:
    """Write integers, bools or dtypes. The doc_string tells which of those they are."""
    if items and isinstance(items[0], bool):
        proto.doc_string = schema.BOOL_NOTE
    elif items and isinstance(items[0], dtypes.DataType):
        proto.doc_string = items[0].name
    if is_list:
        proto.type = AttributeProto.INTS
        proto.ints.extend(map(int, items))
    else:
        proto.type = AttributeProto.INT
        proto.i = int(items[0])


def write_value_info(proto: onnx.ValueInfoProto, name: str, type: TensorType) -> None:
    """Fill in the name and the type of an edge."""
    proto.name = name
    if type.dtype in dtypes.BLOCKS:
        proto.doc_string = str(type.dtype)
    _write_type(proto.type, type)


def _write_type(proto: onnx.TypeProto, type: TensorType) -> None:
    tensor = proto.tensor_type
    tensor.elem_type = dtypes.onnx_number(type.dtype)
    if type.shape is None:
        return
    tensor.shape.SetInParent()
    for size in type.shape:
        dim = tensor.shape.dim.add()
        if isinstance(size, str):
            dim.dim_param = size
        elif size != dims.UNKNOWN:
            dim.dim_value = size
