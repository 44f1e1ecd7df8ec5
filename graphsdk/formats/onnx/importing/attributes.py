"""Reading a node's attributes, and finding those that its rule cannot follow."""

from collections.abc import Iterator
from typing import Any

import onnx

from graphsdk.errors import RuleError
from graphsdk.formats.onnx.importing.registry import ImportRule
from graphsdk.formats.onnx.importing.schemas import Attributes, OnnxOperator
from graphsdk.formats.onnx.importing.tensors import to_dtype

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def plain_value(attribute: onnx.AttributeProto) -> Any:
    """Return an attribute as Python's number, text or list. A tensor or a graph stays a message."""
    if attribute.type == onnx.AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    return onnx.helper.get_attribute_value(attribute)


def attribute_problems(attributes: Attributes, operator: OnnxOperator, rule: ImportRule | None) -> Iterator[str]:
    """Say which attributes cannot be followed. This needs no input, so it also works behind a node that has failed."""
    for key, attribute in attributes.items():
        is_followed = rule is None or key in rule.attributes or key in rule.inputs
        if not operator.has_attribute(key) or not is_followed:
            yield f"the attribute {key} is not supported"
            continue
        value = plain_value(attribute)
        if rule and (choices := rule.attributes.get(key)) and value not in choices:
            yield f"{key} = {value!r:.60} is not supported, only {', '.join(map(repr, choices))}"
        try:
            if key in _DTYPE_ATTRIBUTES and value:
                to_dtype(value)
            if rule and key in rule.checks:
                rule.checks[key](value)
        except RuleError as error:
            yield str(error)
