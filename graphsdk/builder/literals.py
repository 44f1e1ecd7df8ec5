"""Turning what users write at an operator's ports, such as numbers and named sizes, into values of the graph."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graphsdk.builder.constants import to_array
from graphsdk.builder.tensor import TensorHolder, apply_operator, value_of
from graphsdk.errors import RuleError
from graphsdk.ir import ArrayWeight, OpDef, Port, PortKind, Value, dims, dtypes
from graphsdk.ir.dtypes import DataType

if TYPE_CHECKING:
    from graphsdk.builder.draft import GraphDraft


def connect(draft: "GraphDraft", op: OpDef, arguments: Sequence[Any]) -> tuple[Value | None, ...]:
    """Return a node's flat inputs, given one argument for each port."""
    connections = _flattened(op, arguments)
    inputs: list[Value | None] = []
    for port, argument in connections:
        if isinstance(argument, TensorHolder):
            inputs.append(value_of(draft.check_own(argument)))
        elif argument is None and port.optional:
            inputs.append(None)
        else:
            try:
                inputs.append(value_of(_literal(draft, port, argument, connections)))
            except RuleError as error:
                raise RuleError(f"{port.name}: {error}") from None
    return tuple(inputs)


def _flattened(op: OpDef, arguments: Sequence[Any]) -> list[tuple[Port, Any]]:
    if not op.has_lists:
        return list(zip(op.ports, arguments, strict=True))
    connections: list[tuple[Port, Any]] = []
    list_lengths = set()
    for port, argument in zip(op.ports, arguments, strict=True):
        if not port.dynamic:
            connections.append((port, argument))
        elif isinstance(argument, list | tuple):
            connections += [(port, item) for item in argument]
            list_lengths.add(len(argument))
        else:
            raise RuleError(f"{port.name} must be a list of tensors; got {argument!r:.60}")
    if len(list_lengths) > 1:
        raise RuleError("its lists of tensors must have one length")
    return connections


def _literal(draft: "GraphDraft", port: Port, value: Any, connections: Sequence[tuple[Port, Any]]) -> TensorHolder:
    if port.kind is PortKind.STATIC:
        return _static_literal(draft, value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        raise RuleError(f"got all the outputs of an operator; pick one, such as .{value._fields[0]}")
    if isinstance(value, list | tuple) and any(isinstance(item, TensorHolder) for item in value):
        raise RuleError("got a list of tensors where one is due; pick one, or join them with ConcatV2")
    beside = _dtype_of_first_operand(connections) if port.kind is PortKind.OPERAND else None
    return draft.constant(ArrayWeight(to_array(value, beside=beside)))


def _dtype_of_first_operand(connections: Sequence[tuple[Port, Any]]) -> DataType | None:
    for port, argument in connections:
        if port.kind is PortKind.OPERAND and isinstance(argument, TensorHolder):
            return argument.data_type
    return None


def _static_literal(draft: "GraphDraft", value: Any) -> TensorHolder:
    if isinstance(value, str):
        return size_scalar(draft, dims.parse(value))
    is_list = isinstance(value, list | tuple | range)
    if is_list and any(isinstance(item, str | TensorHolder) for item in value):
        return size_vector(draft, value)
    is_empty = is_list and len(value) == 0
    return draft.constant(ArrayWeight(to_array(value, dtypes.INT64 if is_empty else None)))


def size_vector(draft: "GraphDraft", sizes: Sequence[Any], *, is_exact: bool = False) -> TensorHolder:
    """Return an int64 vector of numbers, scalar tensors and expressions in named sizes. See `size_scalar`."""
    scalars = []
    for size in sizes:
        if isinstance(size, str):
            scalars.append(size_scalar(draft, dims.parse(size), is_exact=is_exact))
        else:
            scalars.append(size if isinstance(size, TensorHolder) else _static_literal(draft, size))
    vectors = [apply_operator(draft, "Reshape", _as_int64(scalar), [1]) for scalar in scalars]
    return apply_operator(draft, "ConcatV2", vectors, 0, N=len(vectors))


def size_scalar(draft: "GraphDraft", size: dims.Dim, *, is_exact: bool = False) -> TensorHolder:
    """Return a size as an int64 scalar. A name in it is read with Shape from the input that has it.

    A division in it rounds toward zero. With `is_exact`, a remainder is an error in the run instead.
    """
    if isinstance(size, int):
        return draft.constant(size)
    if size.isidentifier():
        return _named_size(draft, size)
    terms = dims.terms(size)
    denominator = math.lcm(*(coefficient.denominator for coefficient in terms.values()))
    total = None
    for names, coefficient in terms.items():
        term = draft.constant(int(coefficient * denominator))
        for name in names:
            term = term * _named_size(draft, name)
        total = term if total is None else total + term
    assert total is not None
    if denominator == 1:
        return total
    return apply_operator(draft, "DivideSize", total, parts=denominator) if is_exact else total / denominator


def _named_size(draft: "GraphDraft", name: str) -> TensorHolder:
    for node in draft.inputs.values():
        shape = node.type.shape or ()
        if name in shape:
            sizes = apply_operator(draft, "Shape", draft.tensor(node.outputs[0]), dtype=dtypes.INT64)
            return sizes[shape.index(name)]
    raise RuleError(f"no input has a dimension named {name!r}")


def _as_int64(tensor: TensorHolder) -> TensorHolder:
    if tensor.data_type is not dtypes.INT32:
        return tensor
    return apply_operator(tensor._draft, "Cast", tensor, dst_type=dtypes.INT64)
