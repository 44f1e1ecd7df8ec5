"""Putting the nodes of a finished graph into a graph under construction, for `GraphBuilder.inline`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphsdk.builder import scopes
from graphsdk.builder.constants import as_weight
from graphsdk.builder.draft import GraphDraft, Replicated, after_assignments
from graphsdk.builder.streams import with_new_streams
from graphsdk.builder.tensor import TensorHolder, apply_operator, type_of, value_of
from graphsdk.builder.trainable import choose_trainable
from graphsdk.errors import GraphError, RuleError, suggestion
from graphsdk.ir import REGISTRY, Graph, Node, OpDef, Provenance, TensorType, Value, Weight, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.node import variable_of
from graphsdk.ir.provenance import FROM_USER

Inputs = Sequence[Any] | Mapping[str, Any]
Replacement = TensorHolder | Callable[[TensorHolder], TensorHolder]


class Inliner:
    """Adds one graph to a draft, once. The arguments are those of `GraphBuilder.inline`."""

    def __init__(
        self,
        draft: GraphDraft,
        graph: Graph,
        *,
        trainable: bool | Sequence[str],
        replace: Mapping[str, Replacement],
        prefix: str,
        replicated: Replicated,
    ) -> None:
        self._draft = draft
        self._given_graph = graph
        (self._graph,) = with_new_streams([graph], draft)
        self._prefix = prefix
        self._replication = draft.replication(replicated)
        self._assigned = {variable_of(node) for node in self._graph.nodes if node.is_assign}
        self._trainable = choose_trainable(self._graph, trainable)
        self._replacements = self._checked_replacements(replace)
        _check_not_replaced(trainable, replace)
        self._scope = scopes.current.get()
        self._scope_controls = draft.controls_in_scope()
        self._variables = draft.variables()
        self._latest_assigns = {variable_of(node): node for node in draft.nodes if node.is_assign}
        # What stands in the draft for each value, node and name of the graph.
        self._values: dict[Value, Value] = {}
        self._nodes: dict[Node, Node] = {}
        self._names: dict[str, str] = {}

    def run(self, inputs: Inputs) -> list[TensorHolder]:
        """Add the graph's nodes on these inputs, and return its outputs."""
        for name, rank_sets in self._graph.groups.items():
            try:
                self._draft.declare_group(name, rank_sets)
            except RuleError as error:
                raise RuleError(f"the graph has the group {name!r} with other ranks: {error}") from None
        self._connect_inputs(inputs)
        for node in self._graph.nodes:
            if node.is_constant or node.is_variable:
                self._record(node, [self._weight_or_replacement(node)])
            elif not node.is_input:
                self._add_computation(node)
        outputs = after_assignments(tuple(self._values[value] for value in self._graph.outputs), self._scope_controls)
        return [self._draft.tensor(value) for value in outputs if value]

    def _record(self, node: Node, values: Sequence[Value]) -> None:
        self._values.update(zip(node.outputs, values, strict=True))
        self._nodes[node] = values[0].node

    def _connect_inputs(self, inputs: Inputs) -> None:
        named_sizes: dict[str, tuple[dims.Dim, str]] = {}  # each name's size, and the input that gave it
        for node, given in zip(self._graph.inputs, _in_order(self._graph, inputs), strict=True):
            try:
                is_tensor = isinstance(given, TensorHolder)
                tensor = self._draft.check_own(given) if is_tensor else self._draft.constant(given, node.type.dtype)
            except RuleError as error:
                raise RuleError(f"the input {node.name!r}: {error}") from None
            _check_type(f"the input {node.name!r}", type_of(tensor), node.type)
            for declared, size in zip(node.type.shape or (), tensor.shape or (), strict=False):
                if isinstance(declared, str) and size != dims.UNKNOWN:
                    known, first_input = named_sizes.setdefault(declared, (size, node.name))
                    if dims.differ(known, size):
                        raise RuleError(
                            f"the graph's dimension {declared!r} is {known} in the input {first_input!r}, but {size} "
                            f"in {node.name!r}; they must be equal"
                        )
            self._record(node, [value_of(tensor)])

    def _checked_replacements(self, replace: Mapping[str, Replacement]) -> dict[Node, Replacement]:
        if not isinstance(replace, Mapping):
            raise RuleError(f"replace must be a dict by the names of constants; got {replace!r:.60}")
        weights = {node.name: node for node in self._graph.nodes if node.is_constant or node.is_variable}
        for name, replacement in replace.items():
            if name not in weights:
                hint = suggestion(str(name), weights)
                raise RuleError(f"replace names {name!r}, but {self._graph.name!r} has no such constant{hint}")
            if weights[name] in self._assigned:
                raise RuleError(f"replace names the variable {name!r}, which cannot be replaced: the graph assigns it")
            if not isinstance(replacement, TensorHolder) and not callable(replacement):
                raise RuleError(
                    f"replace gives {replacement!r:.40} for {name!r}; give a tensor of this builder, or a function "
                    "that makes one from the weight"
                )
        return {weights[name]: replacement for name, replacement in replace.items()}

    def _weight_or_replacement(self, node: Node) -> Value:
        """Return the value that the readers of a constant or a variable get."""
        replacement = self._replacements.get(node)
        if replacement is None:
            return self._weight(node)
        wanted = TensorType(dtypes.unpacked(node.type.dtype), node.type.shape)
        if not isinstance(replacement, TensorHolder):
            replacement = replacement(self._draft.tensor(self._cast(self._weight(node), wanted.dtype)))
        what = f"the replacement of {node.name!r}"
        try:
            tensor = self._draft.check_own(replacement)
        except RuleError as error:
            raise RuleError(f"{what}: {error}") from None
        _check_type(what, type_of(tensor), wanted)
        return value_of(tensor)

    def _weight(self, node: Node) -> Value:
        if node in self._trainable:
            return self._trainable_variable(node)
        if node.is_variable and node.attrs["shared_name"]:
            return self._named_variable(node)
        if node in self._assigned or node.controls:  # State with no name, such as a KV cache, belongs to one call.
            return self._add_like(node).outputs[0]
        # All calls with one graph share its other weights, so that they stay tied.
        key = (self._given_graph, self._prefix, node.name)
        if key not in self._draft.inlined_weights:
            self._draft.inlined_weights[key] = self._add_like(node)
        return self._draft.inlined_weights[key].outputs[0]

    def _named_variable(self, node: Node) -> Value:
        """Return the draft's variable of this name, which is added if there is none yet."""
        name = self._prefix + node.attrs["shared_name"]
        if name not in self._variables or not self._variables[name].attrs["shared_name"]:
            self._variables[name] = self._add_like(node, attrs={**node.attrs, "shared_name": name})
        variable = self._variables[name]
        if variable.type != node.type or variable.placement != node.placement:
            raise RuleError(
                f"the graph's variable {name!r} is {_described(node)}, but this builder's is {_described(variable)}; "
                "pass prefix= to keep them apart"
            )
        if node in self._assigned:  # The graph goes on from the last update, as a second run of it would.
            return self._latest_assigns.get(variable, variable).outputs[0]
        return variable.outputs[0]

    def _trainable_variable(self, constant: Node) -> Value:
        """Return a variable that starts as the constant. Small updates would vanish in anything less than fp32."""
        name = self._prefix + constant.name
        read_dtype = dtypes.unpacked(constant.type.dtype)
        weight = as_weight(constant.attrs["value"], dtypes.promote(read_dtype, dtypes.FP32))
        variable = self._variables.get(name)
        if variable is None or not variable.attrs["shared_name"]:
            op = REGISTRY["Variable"]
            replication = self._replication if constant.placement is None else {}  # Ranks hold different parts.
            attrs = op.convert_attributes({"value": weight, "shared_name": name, **replication})
            variable = self._variables[name] = self._add_like(constant, op=op, attrs=attrs)
        elif not _are_equal(variable.attrs["value"], weight):
            raise RuleError(
                f"the weight {constant.name!r} would become the variable {name!r}, but this builder has one of that "
                "name with another first value; pass prefix= to keep them apart, or replace= to use the existing one"
            )
        return self._cast(variable.outputs[0], read_dtype)

    def _add_computation(self, node: Node) -> None:
        new = self._add_like(node)
        # A product with a block-format weight has the dtype of its other operand, but one with its floats may not.
        for old_value, new_value in zip(node.outputs, new.outputs, strict=True):
            self._values[old_value] = self._cast(new_value, old_value.type.dtype)
        self._nodes[node] = new

    def _add_like(self, node: Node, *, op: OpDef | None = None, attrs: Mapping[str, Any] | None = None) -> Node:
        """Add a copy of a node under the caller's scopes. It keeps its source line, and its name if that is free."""
        op = op or node.op
        name = self._prefix + node.name
        if self._draft.is_taken(name):
            name = self._draft.fresh_name(name)
        self._names[node.name] = name
        inputs = tuple(value and self._values[value] for value in node.inputs)
        own_controls = (self._nodes[control] for control in node.controls)
        try:
            new = Node(
                op,
                name,
                after_assignments(inputs, self._scope_controls) if self._scope_controls else inputs,
                node.attrs if attrs is None else attrs,
                controls=tuple(dict.fromkeys((*own_controls, *self._scope_controls))),
                annotations=scopes.without_clashes({**self._scope.annotations, **node.annotations}, op.attributes),
                source=node.source,
                provenance=self._provenance(node.provenance),
                placement=node.placement,
                original=node,
            )
        except GraphError as error:
            raise RuleError(f"the graph {self._graph.name!r} does not work on these inputs: {error}") from None
        return self._draft.append(new)

    def _provenance(self, provenance: Provenance) -> Provenance:
        """Return a node's provenance with the names that it mentions brought up to date."""
        if provenance == FROM_USER:
            return self._scope.provenance
        forward_name = provenance.gradient_of
        ignored = {*provenance.ignored_findings, *self._scope.provenance.ignored_findings}
        return provenance._replace(
            ignored_findings=tuple(sorted(ignored)),
            gradient_of=forward_name and self._names.get(forward_name, forward_name),
            update_of=provenance.update_of and self._prefix + provenance.update_of,
            tied_variable=provenance.tied_variable and self._prefix + provenance.tied_variable,
        )

    def _cast(self, value: Value, dtype: DataType) -> Value:
        if value.type.dtype is dtype:
            return value
        return value_of(apply_operator(self._draft, "Cast", self._draft.tensor(value), dst_type=dtype))


def _in_order(graph: Graph, inputs: Inputs) -> list[Any]:
    """Return what the user gave for each input of the graph."""
    names = graph.input_names
    takes = f"the graph {graph.name!r} takes {list(names)}"
    if isinstance(inputs, Mapping):
        for name in inputs:
            if name not in names:
                raise RuleError(f"there is no input {name!r}{suggestion(str(name), names)}; {takes}")
        for name in names:
            if name not in inputs:
                raise RuleError(f"the input {name!r} is missing; {takes}")
        return [inputs[name] for name in names]
    if not isinstance(inputs, list | tuple):
        raise RuleError(f"inputs must be a list, or a dict by name; got {inputs!r:.60}")
    if len(inputs) != len(names):
        raise RuleError(f"the list of inputs has the length {len(inputs)}, but {takes}")
    return list(inputs)


def _check_not_replaced(trainable: bool | Sequence[str], replace: Mapping[str, Replacement]) -> None:
    """Refuse a constant that is named for training, although a tensor takes its place."""
    for name in trainable if isinstance(trainable, Iterable) else ():
        if isinstance(replace.get(name), TensorHolder):
            raise RuleError(f"{name!r} is replaced by a tensor, so it cannot be trained; remove it from trainable")


def _check_type(what: str, given: TensorType, wanted: TensorType) -> None:
    if given.dtype is not wanted.dtype:
        raise RuleError(f"{what} must be {wanted}, but it is {given}; convert it with ops.Cast")
    if dims.shapes_differ(given.shape, _without_names(wanted.shape)):
        raise RuleError(f"{what} must be {wanted}, but it is {given}")


def _without_names(shape: dims.Shape | None) -> dims.Shape | None:
    """Forget the graph's names for its sizes, because the caller may use the same names for other sizes."""
    return shape and tuple(dims.UNKNOWN if isinstance(size, str) else size for size in shape)


def _described(variable: Node) -> str:
    return f"{variable.type} ({variable.placement})" if variable.placement else str(variable.type)


def _are_equal(first: Weight, second: Weight) -> bool:
    if first is second or first.fingerprint == second.fingerprint:
        return True
    if first.is_missing or second.is_missing:
        return False
    return (first.dtype, first.shape, first.checksum) == (second.dtype, second.shape, second.checksum)
