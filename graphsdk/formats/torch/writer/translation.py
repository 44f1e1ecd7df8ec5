"""Turning a graph into the statements of its module's `forward`."""

import dataclasses
from collections.abc import Sequence, Set

from graphsdk.builder import remove_dead_nodes
from graphsdk.errors import GraphError, RuleError
from graphsdk.formats.torch.standalone.tensor_files import METADATA_KEY
from graphsdk.formats.torch.writer import hints, names
from graphsdk.formats.torch.writer.classes import with_comments
from graphsdk.formats.torch.writer.code import Code, call, dtype_text, number_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules import RULES
from graphsdk.formats.torch.writer.simplification import simplified
from graphsdk.formats.torch.writer.sizes import SizeTracker
from graphsdk.formats.torch.writer.state import StatePlan, updated_ports
from graphsdk.formats.torch.writer.statements import Fragment, Local, Member, Phase, Statement, Stored, indented, joined
from graphsdk.ir import Graph, Node, Value, dtypes
from graphsdk.ir.node import variable_of
from graphsdk.ops.control import branches

_INLINED_DTYPES = dtypes.FLOATS | dtypes.SIGNED | {dtypes.UINT8, dtypes.BOOL}


class ForwardWriter:
    """Translates one graph that `prepare` has returned.

    Attributes:
        parameters: The variables of the inputs.
        statements: The body of `forward`, with its `return`.
        tensors: The node of each constant and variable, by its name in the weight file.
    """

    def __init__(self, graph: Graph, lines: names.SourceLines) -> None:
        self._code = code = Code()
        self._lines = lines
        self._sizes = SizeTracker(code)
        self._state = StatePlan(graph)
        self._tensors: dict[Value, str] = {}  # the expression of each value
        self._final_copies: list[tuple[Node, str]] = []
        self._hints = hints.NameHints(lines)
        self.tensors: dict[str, Node] = {}

        self.parameters = [Local(names.identifier(node.name, "input"), node.name) for node in graph.inputs]
        inputs = list(map(code.marker, self.parameters))
        if inputs:
            code.device = code.let("device", f"{inputs[0]}.device")
        else:
            code.device = code.marker(Member("device", "world.device"))
        for node, tensor in zip(graph.inputs, inputs, strict=True):
            self._sizes.read_input(tensor, node.type)
        code.end_of_inputs()
        self._write_nodes(graph, inputs, prefix="")
        self._write_return(graph)
        self.statements = simplified([*code.preamble, *code.statements])

    def _write_nodes(self, graph: Graph, inputs: Sequence[str], prefix: str) -> None:
        """Write a graph or a branch. `prefix` starts the names of its constants."""
        self._hints.read(graph, with_output_names=not prefix)
        for node in graph.nodes:
            self._code.source = node.source if node.source and node.source.line else None
            self._code.phase = _phase_of(node)
            gives_integers = all(type.dtype in dtypes.INDICES for type in node.types)
            self._code.may_hoist = gives_integers and not (prefix or node.effect or updated_ports(node))
            try:
                if node.is_input:
                    self._tensors[node.output(0)] = inputs[node.attrs["index"]]
                elif node.is_constant or node.is_variable:
                    self._tensors[node.output(0)] = self._weight(node, prefix)
                elif node.is_assign:
                    self._write_assign(node)
                elif node.is_if:
                    self._write_if(node, prefix)
                else:
                    self._write_operator(node)
            except RuleError as error:
                raise GraphError(f"cannot export {node.explain(error)}") from None

    def _write_return(self, graph: Graph) -> None:
        code = self._code
        code.source = None
        code.may_hoist = False
        results = [self._unshared(value) for value in graph.outputs]
        for assign, tensor in self._final_copies:
            code.source = assign.source
            code.do(f"{self._tensors[variable_of(assign).output(0)]}.copy_({tensor})")
        code.source = None
        if results:
            code.do(f"return {', '.join(results)}")

    def _unshared(self, value: Value) -> str:
        """Return the value's tensor, or a copy if the update of a variable could change it."""
        tensor = self._tensors[value]
        return self._code.let("copy", f"{tensor}.clone()") if self._state.may_be_overwritten(value) else tensor

    def _weight(self, node: Node, prefix: str) -> str:
        if _is_plain_number(node):
            return self._code.full("()", _number_of(node), node.type.dtype)
        name = stored_name(prefix + node.name, self.tensors.keys())
        self.tensors[name] = node
        return self._code.marker(Stored(name))

    def _argument(self, value: Value) -> Argument:
        type = value.type
        argument = Argument(self._code, self._tensors[value], dtypes.unpacked(type.dtype), type.shape)
        elements = self._sizes.elements(value)
        if elements is not None:
            argument.numbers = list(map(self._sizes.text, elements))
            if all(isinstance(element, int) for element in elements):
                argument.constants = tuple(map(int, elements))
        elif _is_plain_number(value.node):
            argument.numbers = [_number_of(value.node)]
            argument.constants = (value.node.attrs["value"].read().item(),)
        return argument

    def _write_operator(self, node: Node) -> None:
        code = self._code
        first_input = next((self._tensors[value] for value in node.operands), "")
        if self._sizes.follow(node, first_input):
            self._tensors[node.output(0)] = self._tensor_of_sizes(node.output(0))
            if node.traits.internal:  # It checks a size, which its rule must still do.
                self._apply_rule(node, [value and self._argument(value) for value in node.inputs])
            return

        arguments = [value and self._argument(value) for value in node.inputs]
        for index, port in updated_ports(node).items():  # The rule overwrites these inputs.
            if node.output(index) not in self._state.in_place:
                (position,) = node.input_indexes(port)
                old = self._argument(node.input(port))
                arguments[position] = dataclasses.replace(old, tensor=code.let(f"new_{port}", f"{old}.clone()"))
        results = self._apply_rule(node, arguments)

        targets = self._new_variables(node)
        has_effect = node.traits.collective is not None and not node.traits.collective.tells
        if isinstance(results, str) and len(targets) != 1:
            tensors = code.assign(targets, results, has_effect=has_effect)
        else:
            pairs = zip(targets, [results] if isinstance(results, str) else results, strict=True)
            tensors = [self._bound(target, expression, has_effect) for target, expression in pairs]
        self._tensors.update(zip(node.outputs, tensors, strict=True))

    def _apply_rule(self, node: Node, arguments: Sequence[Argument | None]) -> str | list[str]:
        first_type = node.type if node.types else None
        by_port = node.op.by_port(arguments)
        results: str | list[str] = RULES[node.op](by_port, node.attrs, node=node, y=first_type, code=self._code)
        return results

    def _bound(self, target: Local, expression: str, has_effect: bool) -> str:
        """Return a variable that holds the expression, which may be one already."""
        atom = self._code.atom_of(expression)
        if atom is None:
            return self._code.assign([target], expression, has_effect=has_effect)[0]
        if isinstance(atom, Local) and atom.given_name is None and target.given_name is not None:
            atom.hint, atom.given_name = target.hint, target.given_name
        return expression

    def _tensor_of_sizes(self, value: Value) -> str:
        numbers = [self._sizes.text(element) for element in self._sizes.elements(value) or ()]
        if value.type.shape == ():
            return self._code.full("()", numbers[0], value.type.dtype)
        dtype = dtype_text(value.type.dtype)
        return call("torch.tensor", f"[{', '.join(numbers)}]", dtype=dtype, device=self._code.device)

    def _new_variables(self, node: Node) -> list[Local]:
        atoms = [self._code.atom_of(self._tensors[value]) for value in node.operands]
        return self._hints.variables_for(node, atoms)

    def _write_assign(self, node: Node) -> None:
        value = node.input("value")
        variable = self._tensors[variable_of(node).output(0)]
        self._tensors[node.output(0)] = tensor = self._tensors[value]
        if not value.type.is_static:  # copy_ would broadcast.
            self._code.require(
                f"{tensor}.shape == {variable}.shape", "an assigned value must have its variable's shape"
            )
        if node in self._state.at_once:
            self._code.do(f"{variable}.copy_({tensor})")
        elif node in self._state.at_the_end:
            self._final_copies.append((node, self._unshared(value)))

    def _write_if(self, node: Node, prefix: str) -> None:
        code = self._code
        source, phase, outer = code.source, code.phase, code.statements
        condition = code.fragment(f"if {_holds(self._argument(node.input('cond')))}:")
        inputs = [self._tensors[value] for value in node.input_list("input")]
        results = self._new_variables(node)

        bodies = []
        for name, branch in branches(node).items():
            code.statements = []
            self._write_nodes(remove_dead_nodes(branch), inputs, f"{prefix}{node.name}/{name}/")
            code.may_hoist = False
            for result, value in zip(results, branch.outputs, strict=True):
                code.assign([result], self._tensors[value])
            bodies.append(simplified(code.statements, results))
        code.statements = outer

        then_block, else_block = (indented(with_comments(body, self._lines) or Fragment("pass")) for body in bodies)
        inner = [statement for body in bodies for statement in body]
        targets = dict.fromkeys(target for statement in inner for target in statement.targets)
        outer.append(
            Statement(
                joined([condition, then_block, "else:", else_block], "\n"),
                tuple(targets),
                has_effect=any(statement.has_effect for statement in inner),
                is_block=True,
                unread=frozenset(targets).difference(*(statement.reads for statement in inner)),
                source=source,
                phase=phase,
            )
        )
        self._tensors.update(zip(node.outputs, map(code.marker, results), strict=True))


def stored_name(name: str, taken: Set[str]) -> str:
    """Return the name under which a tensor is stored. That is its own, unless safetensors keeps that for itself."""
    return names.free_name(name, {METADATA_KEY}, taken)


def _phase_of(node: Node) -> Phase:
    if node.provenance.update_of:
        return "update"
    return "backward" if node.provenance.gradient_of else "forward"


def _is_plain_number(node: Node) -> bool:
    """Whether a node is a constant that stands in the code, because it is one number that the user has not named."""
    if not node.is_constant or node.type.shape != () or node.has_missing_weight:
        return False
    return node.type.dtype in _INLINED_DTYPES and hints.given_name(node) is None


def _number_of(node: Node) -> str:
    return number_text(node.attrs["value"].read().item(), node.type.dtype)


def _holds(condition: Argument) -> str:
    """Return the test of an If: a scalar holds if it is not zero, and any other tensor if it is not empty."""
    if condition.shape is None:
        return f"{condition}.item() if {condition}.dim() == 0 else {condition}.numel() > 0"
    return f"{condition}.numel() > 0" if condition.shape else condition.scalar_or_tensor
