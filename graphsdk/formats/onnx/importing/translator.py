"""Visiting the nodes of an ONNX graph, of its subgraphs, and of the functions that it calls."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import graphsdk.formats.onnx.importing.rules  # noqa: F401  (It fills IMPORT_RULES.)
from graphsdk.builder import node_of
from graphsdk.errors import GraphError, RuleError, SourceLocation, require
from graphsdk.formats.onnx.importing.attributes import attribute_problems, plain_value
from graphsdk.formats.onnx.importing.folding import fold
from graphsdk.formats.onnx.importing.frames import Failed, MaybeImported, OnnxFrame, OnnxNode, domain_of, read_opsets
from graphsdk.formats.onnx.importing.problems import InvalidModel, OnnxProblems, require_valid
from graphsdk.formats.onnx.importing.registry import IMPORT_RULES, ImportRule, OnnxCall
from graphsdk.formats.onnx.importing.schemas import Attributes, OnnxOperator, find_operator
from graphsdk.formats.onnx.importing.slice_bounds import SliceBounds
from graphsdk.formats.onnx.importing.tensors import read_tensor
from graphsdk.formats.onnx.importing.values import Folded, Imported, TargetGraph, type_of_imported
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32

_MAX_DEPTH = 32  # of functions and subgraphs within each other
_MAX_EXPANDED_NODES = 200_000  # Thirty functions that each call the next twice would never finish.


class _AlreadyReported(Exception):
    """The node cannot be translated because of a problem that is on the list already."""


class OnnxTranslator:
    """Translates the nodes of one model. It goes on after a problem, so that the user hears of all at once.

    Attributes:
        file_name: What stands for the file in each node's source, where the node's number stands for the line.
    """

    def __init__(self, model: onnx.ModelProto, path: Path | None, slice_bounds: SliceBounds) -> None:
        self.problems = OnnxProblems()
        self.file_name = path.name if path else "<onnx>"
        self._path = path
        self._slice_bounds = slice_bounds
        self._functions = {(domain_of(own.domain), own.name, own.overload): own for own in model.functions}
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
            except (RuleError, GraphError) as error:
                self.problems.add(str(error), f"the initializer {tensor.name!r}")
                frame.define(tensor.name, Failed())
        for sparse in graph.sparse_initializer:
            self.problems.add("sparse tensors are not supported", f"the initializer {sparse.values.name!r}")
            frame.define(sparse.values.name, Failed())

    def add_nodes(self, protos: Sequence[onnx.NodeProto], frame: OnnxFrame) -> None:
        if frame.depth:
            self._expanded_nodes += len(protos) + 1
            require(frame.depth <= _MAX_DEPTH, f"functions and subgraphs nest more than {_MAX_DEPTH} deep")
            require(
                self._expanded_nodes <= _MAX_EXPANDED_NODES, f"the model expands to over {_MAX_EXPANDED_NODES} nodes"
            )
        for number, proto in enumerate(protos, start=1):
            node = OnnxNode(proto, frame)
            if not frame.depth:
                frame.target.draft.source = node.recorded_line or SourceLocation(self.file_name, number)
            outputs: Sequence[MaybeImported] = [Failed()] * len(proto.output)
            try:
                outputs = self._translate(node)
            except _AlreadyReported:
                self._look_into_subgraphs(node)
            except (RuleError, GraphError) as error:
                self._report(_without_place(error, frame.target), node)
                self._look_into_subgraphs(node)
            for name, value in zip(proto.output, outputs, strict=False):
                if name and value is not None:
                    frame.define(name, value)

    def _report(self, problem: str, node: OnnxNode) -> None:
        """List a problem. One in ONNX's own function for an operator is put down to the node that the user has."""
        for call in node.frame.calls:
            if call.function_key not in self._functions:
                self.problems.add(
                    f"{call.operator_name}, which ONNX defines with {node.operator_name}: {problem}", call.place
                )
                return
        self.problems.add(f"{node.operator_name}: {problem}", node.place)

    def _translate(self, node: OnnxNode) -> Sequence[MaybeImported]:
        if node.function_key in self._functions:
            return self._call_local_function(node)
        opset = node.frame.opsets.get(node.domain)
        require_valid(
            opset is not None or node.domain, "it names no opset for ONNX's operators, so it may be cut short"
        )
        operator = find_operator(node.domain, node.proto.op_type, opset or 0)
        rule = None if node.domain else IMPORT_RULES.get(node.proto.op_type)
        require(rule or operator.has_function, "the operator is not supported")
        operator.check_node(node.proto, node.attributes, node.label)
        problems = list(attribute_problems(node.attributes, operator, rule))
        for problem in problems:
            self._report(problem, node)
        inputs = [value for value in node.inputs if not isinstance(value, Failed)]
        if problems or len(inputs) < len(node.inputs):
            raise _AlreadyReported

        types = [None if value is None else type_of_imported(value) for value in inputs]
        operator.check_inputs(types)
        if rule and (outputs := self._apply_rule(node, inputs, rule, operator)):
            return outputs
        float_dtypes = {type.dtype for type in types if type and type.dtype in dtypes.FLOATS}
        if rule and rule.rounds_once and len(float_dtypes) == 1 and float_dtypes <= dtypes.HALVES:
            return self._call_definition_in_fp32(node, inputs, operator, *float_dtypes)
        return self._call_definition(node, inputs, operator)

    def _apply_rule(
        self, node: OnnxNode, inputs: list[Imported | None], rule: ImportRule, operator: OnnxOperator
    ) -> list[Imported]:
        """Return the node's outputs, or none if the rule leaves the node to the operator's function."""
        attrs = {key: self._value_of(own) for key, own in {**operator.defaults, **node.attributes}.items()}
        for position, key in enumerate(rule.inputs):
            if key in attrs:  # Later opsets have an input for it.
                inputs = [*inputs, *[None] * (position - len(inputs)), Folded.of(dtypes.INT64, attrs.pop(key))]
        proto, target = node.proto, node.frame.target
        in_subgraph = functools.partial(self._translate_subgraph, node.frame)
        call = OnnxCall(proto.op_type, operator.version, proto.output, target, self._slice_bounds, in_subgraph)
        if folded := fold(call, inputs, attrs):
            return [folded]

        first_new = len(target.draft.nodes)
        try:
            outputs = call.apply_rule(inputs, attrs)
        except (ValueError, IndexError, ArithmeticError) as error:
            raise RuleError(f"its attributes do not fit its inputs ({error})") from None
        if not outputs:
            return []
        for position in range(len(outputs), len(proto.output)):
            require(not proto.output[position], f"its output {proto.output[position]!r} is not supported")
        if not isinstance(outputs[0], Folded):
            result = node_of(outputs[0])
            is_passed_on = bool(inputs) and not result.inputs  # A weight keeps its own name.
            if result in target.draft.nodes[first_new:] and not is_passed_on:
                target.named(outputs[0], node.name)
        return list(map(_folded_if_known, outputs))

    def _value_of(self, attribute: onnx.AttributeProto) -> Any:
        is_tensor = attribute.type == onnx.AttributeProto.TENSOR
        return read_tensor(attribute.t, self._path) if is_tensor else plain_value(attribute)

    def _translate_subgraph(
        self, outer: OnnxFrame, graph: onnx.GraphProto, inputs: Sequence[Imported | Failed], target: TargetGraph
    ) -> list[Imported]:
        require(len(graph.input) == len(inputs), f"its subgraph has {len(graph.input)} inputs, not {len(inputs)}")
        frame = dataclasses.replace(outer, target=target, values=outer.values.new_child(), depth=outer.depth + 1)
        for info, given in zip(graph.input, inputs, strict=True):
            frame.define(info.name, given)
        self.add_initializers(graph, frame)
        self.add_nodes(graph.node, frame)
        outputs = []
        for info in graph.output:
            value = frame.look_up(info.name, f"the subgraph {graph.name!r}")
            if value is None:
                raise InvalidModel(f"an output of the subgraph {graph.name!r} has no name")
            if isinstance(value, Failed):
                raise _AlreadyReported
            outputs.append(value)
        return outputs

    def _look_into_subgraphs(self, node: OnnxNode) -> None:
        """List the problems in the subgraphs of a node that has failed, perhaps before it came to them."""
        for attribute in node.attributes.values():
            if attribute.type == onnx.AttributeProto.GRAPH:
                inputs = [Failed()] * len(attribute.g.input)
                with contextlib.suppress(_AlreadyReported, RuleError):
                    self._translate_subgraph(node.frame, attribute.g, inputs, node.frame.target)

    def _call_definition(
        self, node: OnnxNode, inputs: Sequence[Imported | None], operator: OnnxOperator
    ) -> list[MaybeImported]:
        """Translate a node through the function that ONNX defines its operator with."""
        types = [None if value is None else type_of_imported(value) for value in inputs]
        function = operator.function(node.proto, node.attributes, types)
        return self._call(node, inputs, function, operator.defaults)

    def _call_definition_in_fp32(
        self, node: OnnxNode, inputs: Sequence[Imported | None], operator: OnnxOperator, half: DataType
    ) -> list[MaybeImported]:
        widened = [None if value is None else at_least_fp32(node.frame.target.tensor(value)) for value in inputs]
        outputs = self._call_definition(node, widened, operator)
        return [
            value if value is None or isinstance(value, Failed) else as_dtype(node.frame.target.tensor(value), half)
            for value in outputs
        ]

    def _call_local_function(self, node: OnnxNode) -> list[MaybeImported]:
        function = self._functions[node.function_key]
        require(all(call.function_key != node.function_key for call in node.frame.calls), "the function calls itself")
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        for key in node.attributes:
            require(key in defaults or key in function.attribute, f"the function has no attribute {key}")
        return self._call(node, node.inputs, function, defaults)

    def _call(
        self, node: OnnxNode, inputs: Sequence[MaybeImported], function: onnx.FunctionProto, defaults: Attributes
    ) -> list[MaybeImported]:
        fits = len(inputs) <= len(function.input) and len(node.proto.output) <= len(function.output)
        require_valid(fits, f"{node.label} has more inputs or outputs than its function")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        outer = node.frame
        frame = OnnxFrame(
            outer.target,
            collections.ChainMap(values),
            opsets={**outer.opsets, **read_opsets(function.opset_import)},
            attributes={**defaults, **node.attributes},
            calls=(*outer.calls, node),
            depth=outer.depth + 1,
        )
        self.add_nodes(function.node, frame)
        pairs = zip(node.proto.output, function.output, strict=False)
        return [frame.look_up(own, f"the function {function.name!r}") if wanted else None for wanted, own in pairs]


def _folded_if_known(value: Imported) -> Imported:
    """Return a rule's result as folded if its type tells all its elements, which are none in an empty vector."""
    type = type_of_imported(value)
    elements = () if type.shape == (0,) else type.known
    if isinstance(value, Folded) or elements is None or None in elements:
        return value
    return Folded.of(type.dtype, np.array(elements, dtype=object).reshape(type.sizes))


def _without_place(error: Exception, target: TargetGraph) -> str:
    """Return an operator's complaint without its node's name, which is none that the user knows."""
    return str(error).rpartition(f"({target.draft.source}): ")[2].replace("\n  in ", ", in ")
