"""Writing an ONNX model so that netron draws the texts that a picture needs.

netron shows a node's operator, and not its name. Below that it lists the inputs that are initializers, each under the
name of its port, and it takes those names from the node's metadata `input_names`. So each row of text in a box is an
initializer at a port of that name. On an edge it prints the shape, so an edge's label is a shape with one named size.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from graphsdk.formats.pbtxt.ge.nodes import Descriptor
from graphsdk.ir import dims, dtypes

_DOMAIN = "graphsdk.picture"  # In ONNX's own domain, netron would name the ports itself.
_MAX_DETAIL_LENGTH = 500


class BoxRow(NamedTuple):
    """A line in a box: a label, followed by a short value or else by a type's shape."""

    label: str
    type: Descriptor = Descriptor()
    value: object = None


class Canvas:
    """A picture that is being drawn. Boxes are joined by the names of their edges."""

    def __init__(self, title: str) -> None:
        self.model = onnx.ModelProto(ir_version=10, producer_name="graphsdk")
        self.model.opset_import.add(domain=_DOMAIN, version=1)
        self._graph = self.model.graph
        self._graph.name = _encodable(title)

    def add_box(
        self,
        title: str,
        name: str,
        *,
        rows: Sequence[BoxRow],
        inputs: Sequence[str],
        outputs: Sequence[str],
        details: Mapping[str, object],
    ) -> None:
        """Add a node. `name` shows when the mouse rests on it, and `details` after a click."""
        node = self._graph.node.add(op_type=title, name=name, domain=_DOMAIN)
        node.input.extend([*inputs, *map(self._add_initializer, rows)])
        node.output.extend(outputs)
        ports = [*map(str, range(len(inputs))), *(_as_port(row.label) for row in rows)]
        if ports:
            node.metadata_props.add(key="input_names", value="[" + ", ".join(f"'{port}'" for port in ports) + "]")
        for key, value in details.items():
            node.attribute.append(helper.make_attribute(key, _encodable(str(value)[:_MAX_DETAIL_LENGTH])))

    def _add_initializer(self, row: BoxRow) -> str:
        tensor = self._graph.initializer.add(name=f"{row.label} (row {len(self._graph.initializer)})")
        if isinstance(row.value, int):
            tensor.data_type = TensorProto.INT64
            tensor.int64_data.append(row.value)
        elif isinstance(row.value, float):
            tensor.data_type = TensorProto.DOUBLE
            tensor.double_data.append(row.value)
        elif row.value is not None:
            tensor.data_type = TensorProto.STRING
            tensor.string_data.append(_encodable(str(row.value)).encode())
        else:
            tensor.data_type = _onnx_number(row.type)
            tensor.dims.extend(size if isinstance(size, int) else dims.UNKNOWN for size in row.type.shape or ())
        return str(tensor.name)

    def add_input(self, edge: str, type: Descriptor) -> None:
        self._graph.input.append(_value_info(edge, type))

    def add_output(self, edge: str, type: Descriptor) -> None:
        self._graph.output.append(_value_info(edge, type))

    def set_type(self, edge: str, type: Descriptor) -> None:
        self._graph.value_info.append(_value_info(edge, type))

    def set_label(self, edge: str, label: str) -> None:
        self.set_type(edge, Descriptor(shape=(label,)))


def terminal_name(name: str, type: Descriptor) -> str:
    """Return the name for an edge that enters or leaves the picture, which netron prints in a box of its own."""
    shown = name if type == Descriptor() else f"{name}: {type}"
    return shown.replace("/", "\N{DIVISION SLASH}")  # netron would show only what follows the last slash.


def _as_port(label: str) -> str:
    """Return a label with nothing that would upset netron's reading of the list: a line break, or its separator."""
    return " ".join(label.split()).replace(", ", ",\N{NO-BREAK SPACE}")


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _onnx_number(type: Descriptor) -> int:
    dtype = dtypes.BY_NAME.get(type.dtype)
    return TensorProto.UNDEFINED if dtype is None else dtypes.onnx_number(dtype)


def _value_info(edge: str, type: Descriptor) -> onnx.ValueInfoProto:
    shape = None if type.shape is None else [None if size == dims.UNKNOWN else size for size in type.shape]
    return helper.make_tensor_value_info(edge, _onnx_number(type), shape)
