"""A node of a dump: its edges, and the attributes and types that GE stores on it."""

import functools
import json
import math
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto

from graphsdk.analysis.communication import UNKNOWN_DTYPE
from graphsdk.formats import schema
from graphsdk.ir import dims, dtypes

Side = Literal["input", "output"]
_UNKNOWN_RANK = [-2]
_UNDEFINED_DTYPE = "DT_UNDEFINED"


class Descriptor(NamedTuple):
    """The type of a port, as far as the dump tells it."""

    dtype: str = UNKNOWN_DTYPE  # A dtype that graphsdk does not have keeps GE's name.
    shape: dims.Shape | None = None

    def __str__(self) -> str:
        return UNKNOWN_DTYPE if self == Descriptor() else f"{self.dtype}{dims.show(self.shape)}"


class DumpEdge(NamedTuple):
    producer: str
    port: str

    def __str__(self) -> str:
        return f"{self.producer}:{self.port}"


class DumpNode:
    """An operator of any kind. Its attributes are read on demand, as most nodes have dozens that nobody asks for."""

    def __init__(self, proto: onnx.NodeProto) -> None:
        self._proto = proto
        self.name = proto.name
        self.op_type = proto.op_type.removeprefix(schema.OP_PREFIX)
        self.has_attributes = bool(proto.attribute)
        edges = [DumpEdge(*text.rpartition(":")[::2]) for text in proto.input]
        self.inputs = [edge for edge in edges if edge.port != schema.CONTROL_PORT]  # by port, connected or not
        self.predecessors = [edge.producer for edge in edges if edge.producer]  # by data or control edges

    @functools.cached_property
    def _attributes(self) -> dict[str, AttributeProto]:
        # Of a repeated name the first counts: GE adds its own bookkeeping after the operator's attributes.
        return {attribute.name: attribute for attribute in reversed(self._proto.attribute)}

    def has(self, name: str) -> bool:
        return name in self._attributes

    def _attribute(self, name: str, kind: int) -> AttributeProto | None:
        attribute = self._attributes.get(name)
        return attribute if attribute is not None and attribute.type == kind else None

    def integer(self, name: str) -> int | None:
        """Return an integer attribute. GE prints no value for 0, which is also what protobuf then gives."""
        attribute = self._attribute(name, AttributeProto.INT)
        return None if attribute is None else attribute.i

    def integers(self, name: str) -> list[int] | None:
        attribute = self._attribute(name, AttributeProto.INTS)
        return None if attribute is None else list(attribute.ints)

    def text(self, name: str) -> str | None:
        attribute = self._attribute(name, AttributeProto.STRING)
        return None if attribute is None else attribute.s.decode(errors="replace")

    @property
    def stream(self) -> int | None:
        stream = self.integer("stream_id")
        return None if stream is None or stream < 0 else stream

    def descriptor(self, side: Side, port: int | str) -> Descriptor:
        """Return a port's type as it is written. With 20 or more ports on a side, each has one attribute in JSON."""
        packed = self.text(f"{side}_desc_{port}")
        if packed is None:
            return make_descriptor(self.text(f"{side}_desc_dtype:{port}"), self.integers(f"{side}_desc_shape:{port}"))
        try:
            fields = dict(json.loads(packed))
        except (ValueError, TypeError, RecursionError):
            return Descriptor()
        return make_descriptor(fields.get("dtype"), fields.get("shape"))

    @property
    def _value_dtype(self) -> dtypes.DataType | None:
        return dtypes.DataType.__members__.get(self.text("value_desc_dtype") or "")

    @property
    def weight_bytes(self) -> int:
        dtype = self._value_dtype
        return 0 if dtype is None else math.prod(self.integers("value_desc_shape") or ()) * dtype.itemsize

    def constant_integers(self) -> tuple[int, ...] | None:
        """Return the elements of a constant of integers, which only a dump of level 1 holds."""
        dtype = self._value_dtype
        data = self._attribute("value_data", AttributeProto.STRING)
        if dtype not in dtypes.INDICES or data is None or not data.s or len(data.s) != self.weight_bytes:
            return None
        return tuple(np.frombuffer(data.s, dtype.numpy).tolist())


def make_descriptor(dtype: Any, shape: Any) -> Descriptor:
    """Return the type with GE's name for a dtype and this list of sizes. Anything else stands for "unknown"."""
    has_dtype = isinstance(dtype, str) and dtype not in ("", _UNDEFINED_DTYPE)
    has_shape = isinstance(shape, list) and shape != _UNKNOWN_RANK and all(isinstance(size, int) for size in shape)
    return Descriptor(
        dtype=str(dtypes.DataType.__members__.get(dtype, dtype)) if has_dtype else UNKNOWN_DTYPE,
        shape=tuple(max(size, dims.UNKNOWN) for size in shape) if has_shape else None,
    )
