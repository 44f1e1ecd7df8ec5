"""A graph under construction. GraphBuilder is the users' way to add to one, and this is the way of rules."""

import collections
import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from graphsdk.builder import scopes
from graphsdk.builder.attributes import to_ints, to_name, to_names
from graphsdk.builder.constants import as_weight
from graphsdk.builder.literals import connect
from graphsdk.builder.tensor import TensorHolder, node_of
from graphsdk.errors import GraphError, RuleError, SourceLocation, caller, suggestion
from graphsdk.ir import REGISTRY, Graph, Node, OpDef, Placement, Value, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.node import WORLD_GROUP, RankSets, variable_of

MAX_GROUP_NAME = 128
Replicated = bool | str | Sequence[str]


class Unfinished(Protocol):
    """Work of a transform that can be done only when the draft has all its other nodes."""

    def finish(self) -> None: ...


class GraphDraft:
    """The nodes of a graph so far, with their names and the declared groups.

    Attributes:
        nodes: The nodes in order. A transform may remove those that it has just added.
        inputs: The Data nodes, by index.
        groups: The ranks of each declared group.
        inlined_weights: The constants and unnamed variables that `inline` has added, so that it can share them.
        source: While a transform adds nodes, the user's line that they get in place of the caller's.
        unfinished: What `to_graph` must finish first.
    """

    def __init__(self, name: str, reserved_names: frozenset[str] = frozenset()) -> None:
        """`fresh_name` gives none of the `reserved_names`, which nodes will get later."""
        self.name = name
        self.nodes: list[Node] = []
        self.inputs: dict[int, Node] = {}
        self.groups: dict[str, RankSets] = {}
        self.inlined_weights: dict[Hashable, Node] = {}
        self.source: SourceLocation | None = None
        self.unfinished: Unfinished | None = None
        self.is_closed = False
        self._reserved_names = reserved_names
        self._names: set[str] = set()
        self._next_numbers: dict[str, int] = {}
        self._stream_count = 0

    def add(
        self,
        op: OpDef,
        arguments: Sequence[Any],
        attrs: Mapping[str, Any],
        *,
        name: str | None = None,
        placement: Placement | None = None,
    ) -> list[TensorHolder]:
        """Add a node as a user would write it, under the current scopes, and return its outputs.

        `arguments` has one entry for each port. Numbers, lists and arrays become constants. A node with no output
        gives one handle, which serves for control edges.
        """
        scope = scopes.current.get()
        node_count = len(self.nodes)
        try:
            converted = op.convert_attributes(attrs)
            inputs = connect(self, op, arguments)
            controls: tuple[Node, ...] = ()
            if scope.controls:
                controls = self.controls_in_scope()
                inputs = after_assignments(inputs, controls)
            node = Node(
                op,
                self.fresh_name(op.name) if name is None else self.check_unused(name),
                inputs,
                converted,
                controls=controls,
                annotations=self._annotations_for(op, scope.annotations),
                source=self.source or caller(),
                provenance=scope.provenance,
                placement=placement,
            )
            self.append(node)
        except (RuleError, GraphError) as error:
            del self.nodes[node_count:]  # These are the constants that were made for this call.
            if isinstance(error, GraphError):
                raise error.with_traceback(None) from None
            raise refusal(op.name, error) from None
        return [TensorHolder(self, node, index) for index in range(len(node.types) or 1)]

    def controls_in_scope(self) -> tuple[Node, ...]:
        """Return the nodes that new nodes must wait for, because of `control_dependency_scope`."""
        return tuple(dict.fromkeys(node_of(self.check_own(tensor)) for tensor in scopes.current.get().controls))

    def _annotations_for(self, op: OpDef, annotations: Mapping[str, Any]) -> Mapping[str, Any]:
        if not annotations:
            return annotations
        clashes = annotations.keys() & op.attributes.keys()
        is_users_call = self.source is None
        if clashes and is_users_call:
            raise RuleError(f"attr_scope cannot set the operator's own attribute {min(clashes)!r}")
        return scopes.without_clashes(annotations, clashes)

    def constant(
        self, value: Any, dtype: DataType | None = None, *, name: str | None = None, placement: Placement | None = None
    ) -> TensorHolder:
        """Add a Const with a copy of the value, or with a Weight as it is."""
        return self.add(REGISTRY["Const"], (), {"value": as_weight(value, dtype)}, name=name, placement=placement)[0]

    def variable(
        self,
        value: Any,
        dtype: DataType | None = None,
        *,
        name: str | None = None,
        replicated: Replicated = False,
        placement: Placement | None = None,
    ) -> TensorHolder:
        """Add a Variable, as `GraphBuilder.create_variable` does."""
        attrs = {"value": as_weight(value, dtype), "shared_name": name or "", **self.replication(replicated)}
        return self.add(REGISTRY["Variable"], (), attrs, name=name, placement=placement)[0]

    def variables(self) -> dict[str, Node]:
        """Return the variables by the name that graphs share them under, or by the node's name if they have none."""
        variables = [node for node in self.nodes if node.is_variable]
        unnamed = {node.name: node for node in variables if not node.attrs["shared_name"]}
        return unnamed | {node.attrs["shared_name"]: node for node in variables if node.attrs["shared_name"]}

    def replication(self, replicated: Replicated) -> dict[str, Any]:
        """Return the attributes of a Data or a Variable that hold the user's `replicated=`."""
        if not isinstance(replicated, str | list | tuple):
            return {"replicated": replicated}
        groups = self.check_groups(replicated)
        return {"replicated": True} if WORLD_GROUP in groups else {"replicated_in": groups}

    def append(self, node: Node) -> Node:
        """Add a finished node, whose inputs are values of this draft. No scope applies to it."""
        if node.op.is_input:
            index = node.attrs["index"]
            if self.inputs.setdefault(index, node) is not node:
                raise RuleError(f"input {index} is already {self.inputs[index].label}; use another index")
        if node.op.is_assign and not variable_of(node).is_variable:
            raise RuleError(f"ref must come from create_variable, not from {variable_of(node).label}")
        self._names.add(node.name)
        self.nodes.append(node)
        return node

    def tensor(self, value: Value) -> TensorHolder:
        """Return the handle of one of this draft's values."""
        return TensorHolder(self, value.node, value.index)

    def check_own(self, tensor: Any) -> TensorHolder:
        """Return the tensor, after checking that it is one, and belongs to this draft."""
        if not isinstance(tensor, TensorHolder):
            raise RuleError(f"expected a tensor; got {tensor!r:.60}")
        owner = tensor._draft
        if owner.is_closed:
            raise RuleError(f"{node_of(tensor).label} belongs to a graph that is already built; make it again")
        if owner is not self:
            raise RuleError(f"{node_of(tensor).label} belongs to another builder, {owner.name!r}")
        return tensor

    @contextlib.contextmanager
    def located_at(self, source: SourceLocation | None) -> Iterator[None]:
        """Give this line of the user's code to the nodes made inside the `with` block."""
        outer_source, self.source = self.source, source
        try:
            yield
        finally:
            self.source = outer_source

    @contextlib.contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """Take back all that the `with` block has added, if it raises."""
        node_count = len(self.nodes)
        stream_count = self._stream_count
        containers: list[Any] = [self.inputs, self.groups, self.inlined_weights, self._names, self._next_numbers]
        copies = [container.copy() for container in containers]
        try:
            yield
        except BaseException:
            del self.nodes[node_count:]
            self._stream_count = stream_count
            for container, contents in zip(containers, copies, strict=True):
                container.clear()
                container.update(contents)
            raise

    def fresh_name(self, stem: str) -> str:
        """Return a name such as "MatMul_3" that no node has."""
        number = self._next_numbers.get(stem, 0)
        while self.is_taken(name := f"{stem}_{number}"):
            number += 1
        self._next_numbers[stem] = number
        return name

    def is_taken(self, name: str) -> bool:
        """Return whether a node has this name, or will get it."""
        return name in self._names or name in self._reserved_names

    def check_unused(self, name: str) -> str:
        """Return the name, after checking that it is valid and that no node has it."""
        if self.is_taken(to_name(name)):
            raise RuleError(f"the name {name!r} is taken; every node needs its own")
        return name

    def rename(self, node: Node, name: str) -> None:
        """Give one of this draft's nodes a name that no other node has now. It may be a reserved one."""
        node.name = name
        self._names.add(name)

    def next_stream(self) -> int:
        """Return the number of a stream of random numbers that this draft has not used."""
        self._stream_count += 1
        return self._stream_count - 1

    def declare_group(self, name: str, ranks: Sequence[int] | Sequence[Sequence[int]]) -> None:
        """Declare a group for collectives, from a list of ranks or from several disjoint lists."""
        if len(to_name(name)) > MAX_GROUP_NAME or name == WORLD_GROUP:
            raise RuleError(f"a group's name has at most {MAX_GROUP_NAME} characters and is not {WORLD_GROUP}")
        is_nested = isinstance(ranks, list | tuple | np.ndarray) and len(ranks) > 0 and np.ndim(ranks[0]) > 0
        try:
            sets = tuple(map(to_ints, ranks if is_nested else [ranks]))
        except RuleError as error:
            raise RuleError(f"each rank {error}") from None
        members = [rank for own in sets for rank in own]
        if not all(sets) or min(members) < 0 or len(set(members)) != len(members):
            raise RuleError(f"it needs at least one rank, none negative and none twice; got {ranks!r:.80}")
        if self.groups.setdefault(name, sets) != sets:
            raise RuleError(f"it is already declared as {[list(own) for own in self.groups[name]]}")

    def check_groups(self, names: str | Sequence[str]) -> tuple[str, ...]:
        """Return one name or several as a tuple, after checking that each group is declared."""
        groups = to_names(names) or ()
        for name in groups:
            if name != WORLD_GROUP and name not in self.groups:
                hint = suggestion(name, [WORLD_GROUP, *self.groups])
                raise RuleError(f"there is no group {name!r}{hint}; declare it first, with create_group")
        return groups

    def to_graph(self, outputs: Sequence[Value], names: Sequence[str | None] | None = None) -> Graph:
        """Return the graph with these outputs. One that has no name is called `output_<index>`."""
        check_no_gap("input", self.inputs)
        for value in outputs:
            if value.type.dtype in dtypes.BLOCKS:
                raise RuleError(f"an output cannot be {value.type.dtype}; Cast {value.node.name} to a float type first")
        given = names or [None] * len(outputs)
        output_names = [name or f"output_{index}" for index, name in enumerate(given)]
        for name, count in collections.Counter(output_names).items():
            if count > 1:
                raise RuleError(f"two outputs are named {name!r}; give each its own name")
        if self.unfinished is not None:
            self.unfinished.finish()
        return Graph(self.name, self.nodes, outputs, output_names, self.groups)

    def close(self) -> None:
        """Refuse this draft's tensors from now on, and let go of its nodes, which a stale tensor would keep alive."""
        self.is_closed = True
        self.nodes = []
        self.inputs = {}
        self.inlined_weights = {}
        self.unfinished = None


def check_no_gap(what: str, by_index: Mapping[int, Any]) -> None:
    if missing := set(range(len(by_index))) - set(by_index):
        raise RuleError(f"{what} {min(missing)} is missing; {what}s are numbered from 0 with no gap")


def refusal(what: str, problem: object) -> GraphError:
    """Return the error for a call that breaks a rule, with the user's line."""
    source = caller()
    return GraphError(f"{what} ({source}): {problem}" if source else f"{what}: {problem}")


class refusing:
    """Turns a rule that is broken inside the `with` block into an error about the call `what`.

    It is a class, because with `contextlib.contextmanager` a line of that module would be taken for the user's.
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuleError):
            raise refusal(self._what, error) from None


def after_assignments(inputs: tuple[Value | None, ...], controls: Sequence[Node]) -> tuple[Value | None, ...]:
    """Return the inputs with the new value of each variable whose Assign is among the controls, as in GE."""
    assigns = [node for node in controls if node.is_assign]
    # The Assign of an optimiser's weight waits for those of its moments, so they count too.
    weight_updates = [node for node in assigns if node.input("value").node.traits.optimizer_step]
    moment_updates = [control for node in weight_updates for control in node.controls if control.is_assign]
    new_values = {variable_of(node): node.outputs[0] for node in moment_updates + assigns}
    return tuple(value and new_values.get(value.node, value) for value in inputs)
