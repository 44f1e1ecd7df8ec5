"""GraphBuilder: the list of nodes so far, and their names."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphsdk.builder import scopes
from graphsdk.builder.attributes import to_int, to_ints, to_names, to_text
from graphsdk.builder.constants import to_array
from graphsdk.builder.tensor import TensorHolder
from graphsdk.errors import GraphError, RuleError, SourceLocation, caller, suggestion
from graphsdk.ir import REGISTRY, ArrayWeight, FileWeight, Node, OpDef, Port, PortKind, Value, Weight, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.ir.marks import without_clashes
from graphsdk.ir.node import WORLD_GROUP, RankSets
from graphsdk.ir.weights.derived import Dequantized, Interleaved, Quantized, in_memory
from graphsdk.support import log

MAX_GROUP_NAME = 128
Replicated = bool | str | Sequence[str]
_SIZE_PORT = Port("size", PortKind.STATIC, optional=False, dynamic=False)


class GraphBuilder:
    """Collects nodes into a Graph. The functions of `graphsdk.ops` add to the builder of their operands."""

    def __init__(self, name: str = "graph") -> None:
        with self._refusing("GraphBuilder"):
            self.name = _checked_name(name)
        self._source: SourceLocation | None = None  # set by a replay, to stand for the caller's line
        self._reset()

    def _reset(self) -> None:
        self._epoch = object()
        self._nodes: list[Node] = []
        self._names: set[str] = set()
        self._counters: collections.Counter[str] = collections.Counter()
        self._inputs: dict[int, Node] = {}
        self._outputs: dict[int, tuple[Value, str | None]] = {}
        self._groups: dict[str, RankSets] = {}
        self._streams = itertools.count()  # of random numbers

    def create_input(
        self,
        index: int,
        *,
        name: str | None = None,
        data_type: DataType = DataType.DT_FLOAT,
        shape: Sequence[dims.Dim] | None = None,
        replicated: Replicated = False,
    ) -> TensorHolder:
        """A Data node, fed by name.

        `replicated` promises the checker and `grad` that all ranks, or those of the named groups, feed one value.
        """
        with self._refusing("create_input"):
            attrs = {"index": index, "dtype": data_type, "shape": shape, **self._promise(replicated)}
            return self._call(REGISTRY["Data"], (), attrs, f"input_{index}" if name is None else name)[0]

    def create_const(self, value: Any, *, name: str | None = None, data_type: DataType | None = None) -> TensorHolder:
        """A Const node with a copy of the value. Python floats become fp32, and ints int64."""
        with self._refusing("create_const"):
            return self._call(REGISTRY["Const"], (), {"value": as_weight(value, data_type)}, name)[0]

    def create_variable(
        self, value: Any, *, name: str | None = None, data_type: DataType | None = None, replicated: Replicated = False
    ) -> TensorHolder:
        """State that a session keeps between runs. The graphs of one session share it by `name`."""
        with self._refusing("create_variable"):
            attrs = {"value": as_weight(value, data_type), "shared_name": name or "", **self._promise(replicated)}
            return self._call(REGISTRY["Variable"], (), attrs, name)[0]

    def _promise(self, replicated: Replicated) -> dict[str, Any]:
        if not isinstance(replicated, str | list | tuple):
            return {"replicated": replicated}
        groups = self._known_groups(replicated)
        return {"replicated": True} if WORLD_GROUP in groups else {"replicated_in": groups}

    def _known_groups(self, names: str | Sequence[str]) -> tuple[str, ...]:
        for name in (groups := to_names(names) or ()):
            if name != WORLD_GROUP and name not in self._groups:
                hint = suggestion(name, [WORLD_GROUP, *self._groups])
                raise RuleError(f"there is no group {name!r}{hint}; declare it first, with create_group")
        return groups

    def create_group(self, name: str, ranks: Sequence[int] | Sequence[Sequence[int]]) -> str:
        """Declare a group for collectives, and return its name.

        With several lists, such as [[0, 1], [2, 3]], each rank uses the one that holds it.
        """
        with self._refusing(f"create_group({name!r:.40})"):
            if len(_checked_name(name)) > MAX_GROUP_NAME or name == WORLD_GROUP:
                raise RuleError(f"a group's name has at most {MAX_GROUP_NAME} characters and is not {WORLD_GROUP}")
            nested = isinstance(ranks, list | tuple | np.ndarray) and len(ranks) and np.ndim(ranks[0])
            try:
                sets = tuple(map(to_ints, ranks if nested else [ranks]))
            except RuleError as error:
                raise RuleError(f"each rank {error}") from None
            members = [rank for ranks in sets for rank in ranks]
            if not all(sets) or min(members) < 0 or len(set(members)) != len(members):
                raise RuleError(f"it needs at least one rank, none negative and none twice; got {ranks!r:.80}")
            if self._groups.setdefault(name, sets) != sets:
                raise RuleError(f"it is already declared as {[list(ranks) for ranks in self._groups[name]]}")
        return name

    def set_graph_output(self, tensor: TensorHolder, index: int, *, name: str | None = None) -> None:
        with self._refusing("set_graph_output"):
            value = self._own(tensor)._value
            if not isinstance(index, int | np.integer) or index < 0:
                raise RuleError(f"the index must be an integer from 0 up; got {index!r:.60}")
            if index in self._outputs:
                raise RuleError(f"output {index} is already {self._outputs[index][0].name}; use another index")
            self._outputs[to_int(index)] = (value, None if name is None else _checked_name(name))

    def build_and_reset(self, outputs: Sequence[TensorHolder] | TensorHolder | None = None) -> Graph:
        """Finish the graph and empty the builder. `outputs` stands in for calls of set_graph_output."""
        with self._refusing("build_and_reset"):
            chosen = self._outputs
            if outputs is not None:
                if chosen:
                    raise RuleError("outputs were already set; use set_graph_output or the list, not both")
                listed = outputs if isinstance(outputs, list | tuple) else [outputs]
                chosen = {index: (self._own(tensor)._value, None) for index, tensor in enumerate(listed)}
            graph = self._graph(chosen)
            if not graph.outputs and not graph.effect:
                raise RuleError("the graph has no output; pass a list of tensors, or call set_graph_output")
        log.configure()
        log.logger.info("built graph %s: %d nodes", graph.name, len(graph.nodes))
        self._reset()
        return graph

    def _graph(self, outputs: Mapping[int, tuple[Value, str | None]]) -> Graph:
        for what, indexes in (("input", self._inputs), ("output", outputs)):
            if missing := set(range(len(indexes))) - set(indexes):
                raise RuleError(f"{what} {min(missing)} is missing; {what}s are numbered from 0 with no gap")
        ordered = [outputs[index] for index in range(len(outputs))]
        for value, _ in ordered:
            if value.type.dtype in dtypes.BLOCKS:
                raise RuleError(f"an output cannot be {value.type.dtype}; Cast {value.node.name} to a float type first")
        names = [name or f"output_{index}" for index, (_, name) in enumerate(ordered)]
        if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise RuleError(f"two outputs are named {repeated[0]!r}; give each its own name")
        return Graph(self.name, self._nodes, [value for value, _ in ordered], names, self._groups)

    @contextlib.contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuleError as error:
            raise _refusal(what, error) from None

    def _own(self, tensor: Any) -> TensorHolder:
        if not isinstance(tensor, TensorHolder):
            raise RuleError(f"expected a tensor; got {tensor!r:.60}")
        if tensor._builder is not self:
            raise RuleError(f"{tensor._node.label} belongs to another builder, {tensor._builder.name!r}")
        if tensor._epoch is not self._epoch:
            raise RuleError(f"{tensor._node.label} belongs to a graph that is already built; make it again")
        return tensor

    def _fresh_name(self, kind: str) -> str:
        while (name := f"{kind}_{self._counters[kind]}") in self._names:
            self._counters[kind] += 1
        return name

    def _unused(self, name: str) -> str:
        if _checked_name(name) in self._names:
            raise RuleError(f"the name {name!r} is taken; every node needs its own")
        return name

    def _rename(self, tensor: TensorHolder, name: str) -> None:
        with self._refusing("named"):
            node = self._own(tensor)._node
            if name != node.name:
                node.name = self._unused(name)
                self._names.add(name)

    def _append(self, node: Node) -> Node:
        if node.op.name == "Data" and self._inputs.setdefault(node.attrs["index"], node) is not node:
            taken = self._inputs[node.attrs["index"]]
            raise RuleError(f"input {node.attrs['index']} is already {taken.label}; use another index")
        if node.op.name == "Assign" and variable_of(node).op.name != "Variable":
            raise RuleError(f"ref must come from create_variable, not from {variable_of(node).label}")
        self._names.add(node.name)
        self._nodes.append(node)
        return node

    def _call(
        self, op: OpDef, arguments: Sequence[Any], attrs: Mapping[str, Any], name: str | None = None
    ) -> list[TensorHolder]:
        """Add a node as a user wrote it: with one argument for each port, under the current scopes."""
        scope = scopes.current.get()
        start = len(self._nodes)
        try:
            converted = op.convert_attributes(attrs)
            inputs = self._connect(op, arguments)
            controls: tuple[Node, ...] = ()
            if scope.controls:
                controls = tuple(dict.fromkeys(self._own(tensor)._node for tensor in scope.controls))
                inputs = _after_assignments(inputs, controls)
            annotations = scope.annotations
            if annotations and (clash := annotations.keys() & op.attributes.keys()):
                if self._source is None:
                    raise RuleError(f"attr_scope cannot set the operator's own attribute {min(clash)!r}")
                annotations = without_clashes(annotations, clash)  # A transform chose this operator, not the user.
            name = self._fresh_name(op.name) if name is None else self._unused(name)
            node = Node(op, name, inputs, converted, controls, annotations, self._source or caller())
            self._append(node)
        except (RuleError, GraphError) as error:
            del self._nodes[start:]  # the constants made for this call
            if isinstance(error, GraphError):
                raise error.with_traceback(None) from None
            raise _refusal(op.name, error) from None
        return [TensorHolder(self, node, index) for index in range(len(node.types) or 1)]

    def _connect(self, op: OpDef, arguments: Sequence[Any]) -> tuple[Value | None, ...]:
        pairs: list[tuple[Port, Any]] = []
        for port, argument in zip(op.ports, arguments, strict=True):
            if not port.dynamic:
                pairs.append((port, argument))
            elif isinstance(argument, list | tuple):
                pairs += [(port, item) for item in argument]
            else:
                raise RuleError(f"{port.name} must be a list of tensors; got {argument!r:.60}")
        if op.has_lists and len({len(a) for port, a in zip(op.ports, arguments, strict=True) if port.dynamic}) > 1:
            raise RuleError("its lists of tensors must have one length")
        inputs: list[Value | None] = []
        for port, argument in pairs:
            if isinstance(argument, TensorHolder):
                inputs.append(self._own(argument)._value)
            elif argument is None and port.optional:
                inputs.append(None)
            else:
                try:
                    inputs.append(self._literal(port, argument, pairs)._value)
                except RuleError as error:
                    raise RuleError(f"{port.name}: {error}") from None
        return tuple(inputs)

    def _literal(self, port: Port, value: Any, others: Sequence[tuple[Port, Any]]) -> TensorHolder:
        if port.kind is PortKind.STATIC:
            items = list(value) if isinstance(value, list | tuple | range) else None
            if isinstance(value, str):
                return self._size(dims.parse(value))
            if items is not None and any(isinstance(item, str | TensorHolder) for item in items):
                return self._sizes(items)
            return self.create_const(ArrayWeight(to_array(value, dtypes.INT64 if items == [] else None)))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            raise RuleError(f"got all the outputs of an operator; pick one, such as .{value._fields[0]}")
        if isinstance(value, list | tuple) and any(isinstance(item, TensorHolder) for item in value):
            raise RuleError("got a list of tensors where one is due; pick one, or join them with ConcatV2")
        peers = (x.data_type for p, x in others if p.kind is PortKind.OPERAND and isinstance(x, TensorHolder))
        beside = next(peers, None) if port.kind is PortKind.OPERAND else None
        return self.create_const(ArrayWeight(to_array(value, beside=beside)))

    def _sizes(self, items: Sequence[Any], is_exact: bool = False) -> TensorHolder:
        """An int64 vector from numbers, scalar tensors and expressions in named sizes. See `_size`."""
        parts = []
        for item in items:
            if isinstance(item, str):
                parts.append(self._size(dims.parse(item), is_exact))
            else:
                parts.append(item if isinstance(item, TensorHolder) else self._literal(_SIZE_PORT, item, ()))
        rows = [part._apply("Reshape", part, [1]) for part in map(_as_int64, parts)]
        return rows[0]._apply("ConcatV2", rows, 0, N=len(rows))

    def _size(self, dim: dims.Dim, is_exact: bool = False) -> TensorHolder:
        """A named dimension as an int64 scalar, read with Shape from the input that has it.

        A division in it rounds toward zero. With `is_exact`, a remainder is an error in the run instead.
        """
        if isinstance(dim, int):
            return self.create_const(dim)
        if dim.isidentifier():
            for node in self._inputs.values():
                if dim in (shape := node.type.shape or ()):
                    data = TensorHolder(self, node)
                    return data._apply("Shape", data, dtype=dtypes.INT64)[shape.index(dim)]
            raise RuleError(f"no input has a dimension named {dim!r}")
        terms = dims.terms(dim)
        denominator = int(np.lcm.reduce([count.denominator for count in terms.values()]))
        total = None
        for names, count in terms.items():
            term = self.create_const(int(count * denominator))
            for name in names:
                term = term * self._size(name)
            total = term if total is None else total + term
        assert total is not None
        if denominator == 1:
            return total
        return total._apply("DivideSize", total, parts=denominator) if is_exact else total / denominator


def variable_of(node: Node) -> Node:
    """The node at the start of a chain of Assigns."""
    while node.op.name == "Assign":
        node = node.operands[0].node
    return node


def _after_assignments(inputs: tuple[Value | None, ...], controls: Sequence[Node]) -> tuple[Value | None, ...]:
    """A variable that is read behind a control edge from its Assign gives the new value, as in GE."""
    assigns = [node for node in controls if node.op.name == "Assign"]
    of_optimizers = (node for node in assigns if node.operands[1].node.op.name.startswith("ApplyAdam"))
    moments = [other for node in of_optimizers for other in node.controls if other.op.name == "Assign"]
    latest = {variable_of(node): node.outputs[0] for node in moments + assigns}
    return tuple(value and latest.get(value.node, value) for value in inputs)


def _as_int64(tensor: TensorHolder) -> TensorHolder:
    if tensor.data_type is not dtypes.INT32:
        return tensor
    return tensor._apply("Cast", tensor, dst_type=dtypes.INT64)


def as_weight(value: Any, data_type: DataType | None) -> Weight:
    if isinstance(data_type, int) and data_type in dtypes.BLOCKS and getattr(value, "dtype", None) is not data_type:
        floats = as_weight(value, dtypes.FP32)
        dtypes.packed_shape(DataType(data_type), floats.shape)
        return in_memory(Quantized(floats, data_type, "the constant"))
    if isinstance(value, Weight) and value.dtype in dtypes.BLOCKS:
        return value if data_type in (None, value.dtype) else as_weight(Dequantized(value), data_type)
    dtype = None if data_type is None else dtypes.as_data_type(data_type)
    if not isinstance(value, Weight):
        return ArrayWeight(to_array(value, dtype))
    if dtype is None or dtype is value.dtype:
        return value
    if isinstance(value, Interleaved):
        return Interleaved(as_weight(value.source, dtype), *value.settings)
    if (
        isinstance(value, FileWeight)
        and dtype in dtypes.FLOATS
        and dtypes.promote(value.dtype, dtype) is dtype
        and value.dtype in dtypes.FLOATS
    ):
        return FileWeight(value.stored, dtype, value.block)  # Widening cannot fail, so it can wait.
    return ArrayWeight(to_array(value.read(), dtype))


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name or "\0" in name:
        raise RuleError(f"a name must be a string that is not empty; got {name!r:.60}")
    return to_text(name)


def _refusal(what: str, problem: object) -> GraphError:
    source = caller()
    return GraphError(f"{what}{f' ({source})' if source else ''}: {problem}")
