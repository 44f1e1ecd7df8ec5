"""What ONNX itself says about an operator: its inputs and attributes, and the function that defines it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto

from graphsdk.errors import RuleError, require
from graphsdk.formats.onnx.importing.problems import InvalidModel, require_valid
from graphsdk.formats.onnx.importing.tensors import write_type
from graphsdk.ir import TensorType
from graphsdk.ir.dtypes import DataType

OLDEST_OPSET = 11
NEWEST_OPSET = 29  # The rules were checked against the operators' meanings up to this one.
Attributes = Mapping[str, AttributeProto]


class OnnxOperator:
    """One version of an operator.

    Attributes:
        version: The opset that introduced this version.
        defaults: The attributes that have a default.
        has_function: Whether ONNX defines the operator in terms of others.
    """

    def __init__(self, schema: Any, opset: int) -> None:
        self._schema = schema
        self._opset = opset
        self._attributes = dict(schema.attributes)
        self._inputs = list(schema.inputs)
        self.version: int = schema.since_version
        self.defaults = {name: own.default_value for name, own in self._attributes.items() if own.default_value.name}
        self.has_function: bool = schema.has_function or schema.has_context_dependent_function

    def has_attribute(self, name: str) -> bool:
        return name in self._attributes

    def check_node(self, node: onnx.NodeProto, attributes: Attributes, label: str) -> None:
        """Raise InvalidModel if the node's inputs, outputs or attributes are not those of the operator."""
        schema = self._schema
        what = f"{label}, a {node.op_type},"
        require_valid(schema.min_input <= len(node.input) <= schema.max_input, f"{what} has {len(node.input)} inputs")
        has_right_outputs = schema.min_output <= len(node.output) <= schema.max_output
        require_valid(has_right_outputs, f"{what} has {len(node.output)} outputs")
        for name, declared in self._attributes.items():
            if name not in attributes:
                require_valid(not declared.required, f"{what} lacks its attribute {name}")
            elif attributes[name].type != int(declared.type):
                raise InvalidModel(f"{what} has an attribute {name} that is not of the type {declared.type.name}")

    def check_inputs(self, types: Sequence[TensorType | None]) -> None:
        """Refuse an absent input that is needed, and several dtypes where ONNX demands one, which graphsdk promotes."""
        first_dtypes: dict[str, DataType] = {}
        for index, type in enumerate(types):
            formal = self._formal_input(index)
            if type is None:
                require(formal.option.name == "Optional", f"it lacks its input {formal.name}")
            elif formal.is_homogeneous:
                first = first_dtypes.setdefault(formal.type_str, type.dtype)
                require(first is type.dtype, f"ONNX needs its inputs to have one dtype, not {first} and {type.dtype}")

    def _formal_input(self, index: int) -> Any:
        return self._inputs[min(index, len(self._inputs) - 1)]  # The last one may stand for several.

    def function(
        self, node: onnx.NodeProto, attributes: Attributes, types: Sequence[TensorType | None]
    ) -> onnx.FunctionProto:
        """Return the function that defines the node. It can depend on the attributes and on the inputs' types."""
        schema = self._schema
        if schema.has_function:
            body = schema.get_function_with_opset_version(self._closest(schema.function_opset_versions))
        else:
            resolved = onnx.helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
            resolved.attribute.extend(attributes.values())
            protos = [onnx.TypeProto() if type is None else write_type(type) for type in types]
            try:
                body = schema.get_context_dependent_function_with_opset_version(
                    self._closest(schema.context_dependent_function_opset_versions),
                    resolved.SerializeToString(),
                    [proto.SerializeToString() for proto in protos],
                )
            except (RuntimeError, onnx.shape_inference.InferenceError) as error:
                raise RuleError(f"ONNX refuses its inputs or attributes: {error}") from None
        function = onnx.FunctionProto.FromString(body)
        require(function.node, "ONNX does not define it for these inputs and attributes")
        return function

    def _closest(self, opsets: Sequence[int]) -> int:
        """Return the opset of the function to use. Each version of a function has the same meaning."""
        return max((own for own in opsets if own <= self._opset), default=min(opsets))


@functools.lru_cache(maxsize=1024)
def find_operator(domain: str, op_type: str, opset: int) -> OnnxOperator:
    """Return the version of an operator that a model of this opset uses."""
    if not domain:
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        remedy = "convert the model with onnx.version_converter"
        require(opset >= OLDEST_OPSET, f"opset {opset} is older than {OLDEST_OPSET}, the oldest supported; {remedy}")
        require(
            opset <= newest, f"opset {opset} is newer than {newest}, the newest supported; upgrade onnx and graphsdk"
        )
    try:
        return OnnxOperator(onnx.defs.get_schema(op_type, opset, domain), opset)
    except (onnx.defs.SchemaError, TypeError):
        raise RuleError("the operator is not supported" if domain else f"opset {opset} has no such operator") from None
