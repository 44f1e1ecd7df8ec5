"""A graph as an ONNX model in text form, and its big weights as ONNX external data."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf import text_format
from onnx import AttributeProto

from graphsdk.errors import FileError
from graphsdk.formats import node_records, schema
from graphsdk.formats.schema import Detail
from graphsdk.ir import Graph, Node, TensorType, Weight, dims, dtypes
from graphsdk.ir.weights.base import raw_bytes
from graphsdk.support.files import Staging
from graphsdk.support.text import format_bytes

_IR_VERSION = 10  # the first with metadata on nodes
_STANDARD_OPSET = 21


class WeightFile:
    """The big weights of one graph. The file is named after its contents, so no save can spoil another."""

    def __init__(self, weights: Iterable[Weight], stage: Staging) -> None:
        self.offsets: dict[Weight, int] = {}
        big = [weight for weight in weights if weight.nbytes > schema.MAX_INLINE_BYTES]
        if sum(weight.nbytes for weight in big) <= schema.MAX_SINGLE_FILE_BYTES:
            return
        stored: dict[bytes, int] = {}  # Equal weights, such as tied embeddings, are stored once.
        with stage.open() as file:
            for weight in big:
                data = raw_bytes(weight.read())
                if (digest := hashlib.sha256(data).digest()) not in stored:
                    file.write(bytes(-file.tell() % schema.WEIGHT_ALIGNMENT))
                    stored[digest] = file.tell()
                    file.write(data)
                self.offsets[weight] = stored[digest]
        self.name = f"weights_{hashlib.sha256(b''.join(stored)).hexdigest()[:16]}.bin"
        self._temporary, self._target = file.name, stage.directory / self.name

    def write_tensor(self, proto: onnx.TensorProto, weight: Weight, with_data: bool = True) -> None:
        proto.dims.extend(dtypes.packed_shape(weight.dtype, weight.shape))
        proto.data_type = dtypes.onnx_number(dtypes.from_numpy(weight.dtype.numpy))
        if weight.dtype in dtypes.BLOCKS:
            proto.metadata_props.add(key=schema.BLOCKS_KEY, value=str(weight.dtype))
        if weight in self.offsets:
            proto.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": self.name, "offset": self.offsets[weight], "length": weight.nbytes}
            for key, value in place.items():
                proto.external_data.add(key=key, value=str(value))
            proto.metadata_props.add(key=schema.CHECKSUM_KEY, value=str(weight.checksum))
        elif with_data and weight.nbytes:
            proto.raw_data = bytes(raw_bytes(weight.read()))

    @contextlib.contextmanager
    def published(self) -> Iterator[None]:
        """Put the file in place, and take it back if the text that refers to it cannot follow."""
        is_new = bool(self.offsets) and not self._target.exists()
        if self.offsets:
            os.replace(self._temporary, self._target)
        try:
            yield
        except BaseException:
            if is_new:
                self._target.unlink(missing_ok=True)
            raise


def _lowest_version(graph: Graph) -> int:
    if any(map(node_records.needs_records, graph.walk())):
        return schema.RECORDS_VERSION
    has_blocks = any(type.dtype in dtypes.BLOCKS for node in graph.walk() for type in node.types)
    return schema.BLOCKS_VERSION if has_blocks else schema.PLAIN_VERSION


def to_text(graph: Graph, detail: Detail, weights: WeightFile) -> bytes:
    model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="graphsdk")
    model.opset_import.add(domain="", version=_STANDARD_OPSET)
    model.opset_import.add(domain=schema.DOMAIN, version=1)
    model.metadata_props.add(key=schema.VERSION_KEY, value=str(_lowest_version(graph)))
    model.metadata_props.add(key=schema.DETAIL_KEY, value=str(int(detail)))
    _Writer(detail, weights).graph(model.graph, graph, "")
    text = text_format.MessageToString(model, as_utf8=False).encode()
    if len(text) > schema.MAX_TEXT_BYTES:
        raise FileError(f"the graph's text would be over {format_bytes(schema.MAX_TEXT_BYTES)}; split the graph")
    return text


class _Writer:
    def __init__(self, detail: Detail, weights: WeightFile) -> None:
        self.detail = detail
        self.weights = weights

    def graph(self, proto: onnx.GraphProto, graph: Graph, prefix: str) -> None:
        """`prefix` keeps a subgraph's edges apart from those around it, as ONNX demands."""
        proto.name = graph.name
        controlling = {control for node in graph.nodes for control in node.controls}
        for node in graph.nodes:
            self.node(proto.node.add(), node, node in controlling, prefix)
            for value in node.outputs:
                write_value_info(proto.value_info.add(), prefix + value.name, value.type)
        for name, value in zip(graph.output_names, graph.outputs, strict=True):
            output = proto.output.add()
            write_value_info(output, prefix + value.name, value.type)
            output.metadata_props.add(key=schema.OUTPUT_NAME_KEY, value=name)
            if value.type.shape is None:  # onnx.checker wants a shape on every output.
                output.type.tensor_type.shape.SetInParent()
                output.doc_string = "unknown rank"
        if graph.groups:
            proto.metadata_props.add(key=schema.GROUPS_KEY, value=json.dumps(dict(graph.groups), sort_keys=True))

    def node(self, proto: onnx.NodeProto, node: Node, is_controlling: bool, prefix: str) -> None:
        proto.name, proto.op_type, proto.domain = node.name, schema.OP_PREFIX + node.op.name, schema.DOMAIN
        proto.input.extend(prefix + value.name if value else "" for value in node.inputs)
        proto.input.extend(f"{prefix}{control.name}:{schema.CONTROL_PORT}" for control in node.controls)
        proto.output.extend(prefix + value.name for value in node.outputs)
        if is_controlling:
            proto.output.append(f"{prefix}{node.name}:{schema.CONTROL_PORT}")
        for name, value in {**node.attrs, **node.annotations}.items():
            if isinstance(value, Graph):
                attribute = proto.attribute.add(name=name, type=AttributeProto.GRAPH)
                self.graph(attribute.g, value, f"{prefix}{node.name}/{name}/")
            elif value is not None and self.detail is not Detail.STRUCTURE:
                self.attribute(proto.attribute.add(name=name), value)
        if node.annotations and self.detail is not Detail.STRUCTURE:
            proto.metadata_props.add(key=schema.ANNOTATIONS_KEY, value=json.dumps(list(node.annotations)))
        if provenance := node_records.provenance_to_json(node.provenance):
            proto.metadata_props.add(key=schema.PROVENANCE_KEY, value=json.dumps(provenance))
        if placement := node_records.placement_to_json(node.placement):
            proto.metadata_props.add(key=schema.PLACEMENT_KEY, value=json.dumps(placement))
        if node.source:
            # Without its folder, so that the bytes do not depend on where the project lies.
            file = os.path.basename(node.source.file).encode(errors="replace").decode()
            proto.metadata_props.add(key=schema.SOURCE_KEY, value=f"{file}:{node.source.line}")

    def attribute(self, proto: AttributeProto, value: Any) -> None:
        if isinstance(value, Weight):
            proto.type = AttributeProto.TENSOR
            self.weights.write_tensor(proto.t, value, with_data=self.detail is Detail.FULL)
            return
        is_list = isinstance(value, tuple)
        items = value if is_list else (value,)
        if any(isinstance(item, str) for item in items):
            field, encoded = "s", [str(item).encode() for item in items]
        elif any(isinstance(item, float) for item in items):
            field, encoded = "f", list(items)
            if any(float(np.float32(item)) != item for item in items):  # ONNX holds only 32 bits.
                proto.doc_string = " ".join(map(repr, items))
        else:
            field, encoded = "i", [int(item) for item in items]  # type: ignore[misc]
            if items and isinstance(items[0], bool | dtypes.DataType):
                proto.doc_string = schema.BOOL_MARK if isinstance(items[0], bool) else items[0].name
        kind = {"s": "STRING", "f": "FLOAT", "i": "INT"}[field] + "S" * is_list
        proto.type = getattr(AttributeProto, kind)
        if is_list:
            getattr(proto, kind.lower()).extend(encoded)
        else:
            setattr(proto, field, encoded[0])


def write_value_info(proto: onnx.ValueInfoProto, name: str, type: TensorType) -> None:
    proto.name = name
    tensor = proto.type.tensor_type
    tensor.elem_type = dtypes.onnx_number(type.dtype)
    if type.dtype in dtypes.BLOCKS:
        proto.doc_string = str(type.dtype)
    if type.shape is not None:
        tensor.shape.SetInParent()
        for size in type.shape:
            dim = tensor.shape.dim.add()
            if isinstance(size, str):
                dim.dim_param = size
            elif size != dims.UNKNOWN:
                dim.dim_value = size
