"""The table of the rules that turn ONNX's operators into graphsdk's.

A rule is a function. Its positional parameters get the node's inputs as tensors, or None for one that is left out.
Its keyword-only parameters get the attributes, with ONNX's defaults. So the signature says what the rule follows: an
attribute that it lacks is refused, and so is a value that is not in the attribute's `Literal`, or that the function
in `Annotated[type, function]` raises `RuleError` for. An attribute that later opsets made an input, such as `axes`,
arrives as that input. A rule that has the keyword `call` gets an `OnnxCall` there.

A rule returns a tensor, or a list for several outputs. It raises `RuleError` for what it does not support. It may
also return None, to have the node translated by the function that ONNX defines the operator with.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import onnx

from graphsdk.builder import value_of
from graphsdk.formats.onnx.importing.slice_bounds import SliceBounds
from graphsdk.formats.onnx.importing.values import Imported, OnnxOrigin, TargetGraph
from graphsdk.ops.define import Tensor

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])


class ImportRule:
    """A rule, with what its signature says.

    Attributes:
        inputs: The names of its positional parameters.
        attributes: For each attribute, the values that the rule follows, or None if it follows all.
        checks: For some attributes, a function that refuses the values that the rule does not follow.
        keeps_folded: Whether it takes its inputs as they are, and not as tensors.
        rounds_once: Whether a node in a half type that is left to ONNX's function is computed in fp32, as the rule's
            own operator does. All its outputs must be floats.
    """

    def __init__(self, function: Callable[..., Any], keeps_folded: bool, rounds_once: bool) -> None:
        self.function = function
        self.keeps_folded = keeps_folded
        self.rounds_once = rounds_once
        parameters = inspect.signature(function).parameters.values()
        self.inputs = [own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD]
        keywords = {own.name: own.annotation for own in parameters if own.kind is own.KEYWORD_ONLY}
        self.takes_call = keywords.pop("call", None) is not None
        self.attributes = {name: _choices(annotation) for name, annotation in keywords.items()}
        self.checks: dict[str, Callable[[Any], None]] = {
            name: typing.get_args(own)[1] for name, own in keywords.items() if typing.get_origin(own) is Annotated
        }


def _choices(annotation: Any) -> tuple[Any, ...] | None:
    return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else None


IMPORT_RULES: dict[str, ImportRule] = {}


def import_rule(
    *op_types: str, keeps_folded: bool = False, rounds_once: bool = False
) -> Callable[[RuleFunction], RuleFunction]:
    """Register a function as the rule for these operators of ONNX's own domain."""

    def register(function: RuleFunction) -> RuleFunction:
        for op_type in op_types:
            assert op_type not in IMPORT_RULES, op_type
            IMPORT_RULES[op_type] = ImportRule(function, keeps_folded, rounds_once)
        return function

    return register


@dataclasses.dataclass
class OnnxCall:
    """What a rule can ask about the node beyond its inputs and attributes.

    Attributes:
        version: The opset that gave the operator its meaning in this model.
        outputs: The names of the node's outputs. One that is left out is "".
        target: The graph that the node goes into.
        slice_bounds: The slices whose bounds are taken to lie within their tensor.
        translate_subgraph: Adds a subgraph's nodes to a graph, given its inputs, and returns its outputs.
    """

    op_type: str
    version: int
    outputs: Sequence[str]
    target: TargetGraph
    slice_bounds: SliceBounds
    translate_subgraph: Callable[[onnx.GraphProto, Sequence[Imported], TargetGraph], list[Imported]]

    def apply_rule(self, inputs: Sequence[Imported | None], attrs: Mapping[str, Any]) -> list[Imported]:
        """Run the operator's rule, and return its outputs. There are none if the rule leaves it to the function."""
        rule = IMPORT_RULES[self.op_type]
        if not rule.keeps_folded:
            inputs = [None if value is None else self.target.tensor(value) for value in inputs]
        results = rule.function(*inputs, **attrs, **({"call": self} if rule.takes_call else {}))
        if results is None:
            return []
        if isinstance(results, Tensor):
            self.target.origins.setdefault(value_of(results), OnnxOrigin(self.op_type, inputs, attrs))
        return list(results) if isinstance(results, list | tuple) else [results]

    def origin(self, x: Tensor, op_type: str) -> OnnxOrigin | None:
        """Return the node that gave an input, if it has this ONNX operator."""
        origin = self.target.origins.get(value_of(x))
        return origin if origin and origin.op_type == op_type else None
