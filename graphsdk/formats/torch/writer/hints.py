"""Choosing what to call each value: as the user did wherever that is known, and else after how it is computed."""

import itertools
import re
from collections.abc import Sequence

from graphsdk.analysis.optimizers import weight_updates
from graphsdk.formats.torch.writer.names import SourceLines, identifier
from graphsdk.formats.torch.writer.statements import Atom, Local, Stored
from graphsdk.ir import REGISTRY, Graph, Node, Value, dtypes
from graphsdk.ir.node import variable_of
from graphsdk.ir.plan import MICROBATCH_MARK
from graphsdk.support.text import snake_case

_AUTOMATIC_NAME = re.compile(r"(?:.*/)?(\w+?)_\d+")
_AUTOMATIC_OUTPUT_NAME = re.compile(r"output_?\d+")


class NameHints:
    """Knows the names that values have in the user's program and as outputs."""

    def __init__(self, lines: SourceLines) -> None:
        self._lines = lines
        self._known: dict[Value, str] = {}

    def read(self, graph: Graph, *, with_output_names: bool) -> None:
        """Match the variables that each of the user's lines assigns with the values that leave the line."""
        forward = (node for node in graph.nodes if node.inputs and node.provenance.is_forward)
        for source, group in itertools.groupby(forward, key=lambda node: node.source):
            nodes = dict.fromkeys(group)
            values = (value for node in nodes for value in node.outputs)
            leaving = [value for value in values if any(_is_outside(user, nodes) for user in graph.users[value])]
            assigned = self._lines.assigned_names(source)
            if len(assigned) in (1, len(leaving)):
                self._known.update(zip(reversed(leaving), reversed(assigned), strict=False))
        for assign in weight_updates(graph):
            self._name_gradient(assign)
        if with_output_names:
            pairs = zip(graph.outputs, graph.output_names, strict=True)
            self._known.update((value, name) for value, name in pairs if not _AUTOMATIC_OUTPUT_NAME.fullmatch(name))

    def _name_gradient(self, assign: Node) -> None:
        """Name the values of the backward pass that are added up, exchanged and scaled into a weight's gradient."""
        name = variable_of(assign).name
        hint = f"{_weight_hint(name) or identifier(name, 'weight')}_grad"
        waiting, seen = [assign.input("value")], set()
        while waiting:
            value = waiting.pop()
            node, traits = value.node, value.node.traits
            if value in seen or node.provenance.is_forward or value.type.shape != assign.type.shape:
                continue
            seen.add(value)
            if node.provenance.gradient_of:
                self._known[value] = hint
            if traits.elementwise or traits.collective or traits.optimizer_step:
                waiting += node.operands

    def variables_for(self, node: Node, inputs: Sequence[Atom | None]) -> list[Local]:
        """Return a new variable for each output of a node, given the atom of each input that is just one."""
        given = given_name(node)
        if given is not None:
            return [Local(identifier(given), given) for _ in node.types]
        default = _hint(node, inputs) if node.types else ""
        return [Local(identifier(self._known.get(value, ""), default)) for value in node.outputs]


def _is_outside(user: Node | None, nodes: dict[Node, None]) -> bool:
    return user is None or (user not in nodes and user.provenance.is_forward)


def _hint(node: Node, inputs: Sequence[Atom | None]) -> str:
    traits = node.traits
    if node.type.dtype is dtypes.BOOL:
        return "mask"
    numbers = (atom for atom, value in zip(inputs, node.operands, strict=True) if value.type.dtype is not dtypes.BOOL)
    first = next((atom for atom in numbers if isinstance(atom, Local)), None)
    if node.provenance.gradient_of:
        return first.hint if first and first.hint.endswith("_grad") and traits.elementwise else "grad"
    if traits.attention:
        return "attended"
    weights = [atom.name for atom in inputs if isinstance(atom, Stored)]
    if weights and traits.copies_input:
        return _weight_hint(weights[0]) or identifier(weights[0])
    if weights and not traits.elementwise:
        return _weight_hint(weights[0]) or _operator_hint(node)
    keeps_shape = node.inputs and node.inputs[0] and node.inputs[0].type.shape == node.type.shape and not traits.matmul
    continues_its_input = traits.elementwise or traits.copies_input or traits.collective or traits.joins_along
    return first.hint if first and (continues_its_input or keeps_shape) else _operator_hint(node)


def given_name(node: Node) -> str | None:
    """Return the name that the user gave a node, or None if it has one such as "MatMul_3"."""
    name = node.name.partition(MICROBATCH_MARK)[0]
    automatic = _AUTOMATIC_NAME.fullmatch(name)
    return None if automatic and automatic[1] in REGISTRY else name


def _operator_hint(node: Node) -> str:
    """Return a variable's name for the result of a node, such as "softmax" for a SoftmaxV2."""
    name = re.sub(r"^Hcom|V\d$", "", node.op.name)
    return snake_case(name).replace("mat_mul", "matmul").removeprefix("batch_")


def _weight_hint(name: str) -> str | None:
    """Return the part of a weight's name that tells what it computes: "up" of "mlp.up.weight"."""
    words = [word for word in re.split(r"[./]", name) if word != "weight" and not word.isdecimal()]
    return identifier(words[-1]) if words and "." in name else None
