"""Visiting the nodes of an ONNX graph, of its subgraphs, and of the functions that it calls."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

import graphsdk.formats.onnx.importing.rules  # noqa: F401  (It fills IMPORT_RULES.)
from graphsdk.builder import node_of
from graphsdk.errors import GraphError, RuleError, require
from graphsdk.formats.onnx.importing.folding import fold
from graphsdk.formats.onnx.importing.problems import InvalidModel, OnnxProblems, require_valid
from graphsdk.formats.onnx.importing.registry import IMPORT_RULES, ImportRule, OnnxCall
from graphsdk.formats.onnx.importing.schemas import Attributes, OnnxOperator, find_operator
from graphsdk.formats.onnx.importing.slice_bounds import SliceBounds
from graphsdk.formats.onnx.importing.tensors import read_tensor, to_dtype
from graphsdk.formats.onnx.importing.values import Folded, Imported, TargetGraph, type_of_imported
from graphsdk.ir import dtypes

_MAX_DEPTH = 32  # of functions and subgraphs within each other
_MAX_EXPANDED_NODES = 500_000  # A few functions that each call the next twice would never finish.
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


class Failed:
    """Stands for the output of a node that could not be translated."""


class _AlreadyReported(Exception):
    """The node cannot be translated because of a problem that is on the list already."""


@dataclasses.dataclass(frozen=True)
class OnnxFrame:
    """The surroundings of a list of nodes.

    Attributes:
        values: What each name stands for. A subgraph also sees the names around it.
        opsets: The version of each domain.
        attributes: Within a function, the attributes of its call.
        prefix: Within a function, the start of its nodes' names.
        defines: Within ONNX's own function for an operator, that operator and its node, which problems are put down to.
    """

    target: TargetGraph
    values: collections.ChainMap[str, Imported | Failed | None]
    opsets: Mapping[str, int]
    attributes: Attributes = dataclasses.field(default_factory=dict)
    prefix: str = ""
    defines: tuple[str, str] | None = None
    depth: int = 0

    def define(self, name: str, value: Imported | Failed) -> None:
        require_valid(name not in self.values.maps[0], f"two values have the name {name!r}")
        self.values[name] = value

    def look_up(self, name: str, reader: str) -> Imported | Failed | None:
        if name and name not in self.values:
            raise InvalidModel(f"{reader} reads {name!r}, which is no input, initializer or output of an earlier node")
        return self.values[name] if name else None


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class OnnxTranslator:
    """Translates the nodes of one model. It goes on after a problem, so that the user hears of all at once."""

    def __init__(self, model: onnx.ModelProto, path: Path | None, slice_bounds: SliceBounds) -> None:
        self.problems = OnnxProblems()
        self._path = path
        self._slice_bounds = slice_bounds
        self._functions = {(_domain(own.domain), own.name, own.overload): own for own in model.functions}
        self._expanded_nodes = 0

    def add_initializers(self, graph: onnx.GraphProto, frame: OnnxFrame, variables: Collection[str] = ()) -> None:
        """Define the graph's initializers as constants, but for those that are named in `variables`."""
        for tensor in graph.initializer:
            try:
                weight = read_tensor(tensor, self._path)
                if tensor.name in variables:
                    frame.define(tensor.name, frame.target.draft.variable(weight, name=tensor.name))
                else:
                    frame.define(tensor.name, frame.target.constant(weight, tensor.name))
            except RuleError as error:
                self.problems.add(str(error), f"the initializer {tensor.name!r}")
                frame.define(tensor.name, Failed())
        for sparse in graph.sparse_initializer:
            self.problems.add("sparse tensors are not supported", f"the initializer {sparse.values.name!r}")
            frame.define(sparse.values.name, Failed())

    def add_nodes(self, nodes: Sequence[onnx.NodeProto], frame: OnnxFrame) -> None:
        require(
            frame.depth <= _MAX_DEPTH, f"functions and subgraphs nest more than {_MAX_DEPTH} deep, or call themselves"
        )
        if frame.depth:
            self._expanded_nodes += len(nodes) + 1
            require(self._expanded_nodes <= _MAX_EXPANDED_NODES, f"it expands to over {_MAX_EXPANDED_NODES} nodes")
        for node in nodes:
            name = frame.prefix + (node.name or next(filter(None, node.output), node.op_type))
            outputs: Sequence[Imported | Failed | None] = [Failed()] * len(node.output)
            try:
                outputs = self._translate(node, name, frame)
            except _AlreadyReported:
                pass
            except (RuleError, GraphError) as error:
                self._report(_without_place(error, frame), node, name, frame)
            for output_name, value in zip(node.output, outputs, strict=False):
                if output_name and value is not None:
                    frame.define(output_name, value)

    def _report(self, problem: str, node: onnx.NodeProto, name: str, frame: OnnxFrame) -> None:
        op_type = f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type
        if frame.defines:
            defined, place = frame.defines
            self.problems.add(f"{defined}, which ONNX defines with {op_type}: {problem}", place)
        else:
            self.problems.add(f"{op_type}: {problem}", _place_of(node, name))

    def _translate(self, node: onnx.NodeProto, name: str, frame: OnnxFrame) -> Sequence[Imported | Failed | None]:
        label = f"the node {name!r}"
        inputs = [frame.look_up(own, label) for own in node.input]
        attributes = _resolve_attributes(node, frame, label)
        domain = _domain(node.domain)
        if function := self._functions.get((domain, node.op_type, node.overload)):
            return self._call_local_function(function, node, inputs, attributes, name, frame)
        if not domain:
            require_valid(domain in frame.opsets, "it names no version of ONNX's operators, so it may be cut short")
        operator = find_operator(domain, node.op_type, frame.opsets.get(domain, 0))
        rule = None if domain else IMPORT_RULES.get(node.op_type)
        require(rule or operator.has_function, "the operator is not supported")
        operator.check_node(node, attributes, label)
        problems = list(_attribute_problems(attributes, operator, rule))
        for problem in problems:
            self._report(problem, node, name, frame)
        if problems or any(isinstance(value, Failed) for value in inputs):
            self._look_into_subgraphs(attributes, frame)
            raise _AlreadyReported

        usable = [None if isinstance(value, Failed) else value for value in inputs]
        types = [None if value is None else type_of_imported(value) for value in usable]
        operator.check_dtypes(types)
        with_defaults = {**operator.defaults, **attributes}
        if rule and (outputs := self._apply_rule(rule, operator, node, usable, with_defaults, name, frame)):
            return outputs
        function = operator.function(node, attributes, types)
        inner = dataclasses.replace(frame, defines=frame.defines or (node.op_type, _place_of(node, name)))
        return self._call(function, node, inputs, with_defaults, name, inner)

    def _apply_rule(
        self,
        rule: ImportRule,
        operator: OnnxOperator,
        node: onnx.NodeProto,
        inputs: list[Imported | None],
        attributes: Attributes,
        name: str,
        frame: OnnxFrame,
    ) -> list[Imported]:
        def translate_subgraph(
            graph: onnx.GraphProto, given: Sequence[Imported], target: TargetGraph
        ) -> list[Imported]:
            return self._translate_subgraph(graph, given, dataclasses.replace(frame, target=target))

        attrs = {key: self._attribute_value(attribute) for key, attribute in attributes.items()}
        for position, key in enumerate(rule.inputs):
            if key in attrs:  # Later opsets have an input for it.
                inputs = [*inputs, *[None] * (position - len(inputs))]
                inputs.insert(position, Folded.of(dtypes.INT64, attrs.pop(key)))
        target = frame.target
        call = OnnxCall(node.op_type, operator.version, node.output, target, self._slice_bounds, translate_subgraph)
        if folded := fold(call, inputs, attrs):
            return [folded]

        first_new = len(target.draft.nodes)
        try:
            outputs = call.apply_rule(inputs, attrs)
        except _AlreadyReported:
            self._look_into_subgraphs(attributes, frame)  # The other branch of an If may have problems too.
            raise
        except (ValueError, IndexError, ArithmeticError) as error:
            raise RuleError(f"its attributes do not fit its inputs ({error})") from None
        if not outputs:
            return []
        for output_name, formal_name in list(zip(node.output, operator.output_names, strict=False))[len(outputs) :]:
            require(not output_name, f"the output {formal_name} is not supported")
        require(not any(node.output[len(outputs) :]), f"it gives {len(outputs)} outputs, not {len(node.output)}")
        result = outputs[0]
        if not isinstance(result, Folded) and node_of(result) in target.draft.nodes[first_new:]:
            is_passed_on = bool(inputs) and not node_of(result).inputs  # A weight keeps its own name.
            if not is_passed_on:
                target.named(result, name)
        return [_folded_if_empty(output) for output in outputs]

    def _attribute_value(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return read_tensor(attribute.t, self._path)
        return _plain_value(attribute)

    def _translate_subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Any], frame: OnnxFrame) -> list[Imported]:
        require(len(graph.input) == len(inputs), f"its subgraph has {len(graph.input)} inputs, not {len(inputs)}")
        frame = dataclasses.replace(frame, values=frame.values.new_child(), depth=frame.depth + 1)
        for info, value in zip(graph.input, inputs, strict=True):
            frame.define(info.name, value)
        self.add_initializers(graph, frame)
        self.add_nodes(graph.node, frame)
        outputs = []
        for info in graph.output:
            value = frame.look_up(info.name, f"the subgraph {graph.name!r}")
            if value is None:
                raise InvalidModel(f"an output of the subgraph {graph.name!r} has no name")
            if not isinstance(value, Failed):
                outputs.append(value)
        if len(outputs) < len(graph.output):
            raise _AlreadyReported
        return outputs

    def _look_into_subgraphs(self, attributes: Attributes, frame: OnnxFrame) -> None:
        """Find the problems in the subgraphs of a node that is not translated."""
        for attribute in attributes.values():
            if attribute.type == AttributeProto.GRAPH:
                try:
                    self._translate_subgraph(attribute.g, [Failed()] * len(attribute.g.input), frame)
                except _AlreadyReported:
                    continue

    def _call_local_function(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Imported | Failed | None],
        attributes: Attributes,
        name: str,
        frame: OnnxFrame,
    ) -> list[Imported | Failed | None]:
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        for key in attributes:
            require(key in defaults or key in function.attribute, f"the function has no attribute {key}")
        return self._call(function, node, inputs, {**defaults, **attributes}, name, frame)

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Imported | Failed | None],
        attributes: Attributes,
        name: str,
        frame: OnnxFrame,
    ) -> list[Imported | Failed | None]:
        fits = len(inputs) <= len(function.input) and len(node.output) <= len(function.output)
        require_valid(fits, f"the node {name!r} has more inputs or outputs than its function")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        inner = dataclasses.replace(
            frame,
            values=collections.ChainMap(values),
            opsets={**frame.opsets, **read_opsets(function.opset_import)},
            attributes=attributes,
            prefix=f"{name}/",
            depth=frame.depth + 1,
        )
        self.add_nodes(function.node, inner)
        pairs = zip(node.output, function.output, strict=False)
        return [inner.look_up(own, f"the function {function.name!r}") if wanted else None for wanted, own in pairs]


def _resolve_attributes(node: onnx.NodeProto, frame: OnnxFrame, label: str) -> dict[str, AttributeProto]:
    """Return a node's attributes. Within a function, one can refer to an attribute of the call, which may be absent."""
    resolved = {}
    for attribute in node.attribute:
        require_valid(attribute.name not in resolved, f"{label} has two attributes {attribute.name}")
        if not attribute.ref_attr_name:
            resolved[attribute.name] = attribute
        elif attribute.ref_attr_name in frame.attributes:
            resolved[attribute.name] = renamed = AttributeProto()
            renamed.CopyFrom(frame.attributes[attribute.ref_attr_name])
            renamed.name = attribute.name
    return resolved


def _attribute_problems(attributes: Attributes, operator: OnnxOperator, rule: ImportRule | None) -> Iterable[str]:
    """Say which attributes cannot be followed. This needs no input, so it works behind a node that has failed."""
    for key, attribute in attributes.items():
        is_followed = rule is None or key in rule.attributes or key in rule.inputs
        if not operator.has_attribute(key) or not is_followed:
            yield f"the attribute {key} is not supported"
        elif rule and (choices := rule.attributes.get(key)) and _plain_value(attribute) not in choices:
            yield f"{key} = {_plain_value(attribute)!r:.60} is not supported, only {', '.join(map(repr, choices))}"
        elif key in _DTYPE_ATTRIBUTES and attribute.i:
            try:
                to_dtype(attribute.i)
            except RuleError as error:
                yield str(error)


def _plain_value(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    return onnx.helper.get_attribute_value(attribute)


def _folded_if_empty(value: Imported) -> Imported:
    type = type_of_imported(value)
    is_empty_vector = type.shape == (0,) and not isinstance(value, Folded)
    return Folded.of(type.dtype, np.empty(0)) if is_empty_vector else value


def _place_of(node: onnx.NodeProto, name: str) -> str:
    """Name a node for a message, with the line of the model's code if torch's exporter has recorded it."""
    traces = [entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.stack_trace"]
    lines = re.findall(r'File "([^"\n]+)", line (\d+)', "\n".join(traces))
    return f"the node {name!r}" + (f" ({':'.join(lines[-1])})" if lines else "")


def _without_place(error: Exception, frame: OnnxFrame) -> str:
    """Return an operator's complaint without its node's name, which is none that the user knows."""
    return str(error).rpartition(f"({frame.target.draft.source}): ")[2].replace("\n  in ", ", in ")
