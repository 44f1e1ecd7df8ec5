"""What one node costs, whatever the hardware: its arithmetic, its traffic with memory, and its message."""

from typing import NamedTuple

from graphsdk.ir import Node, PortKind, Value, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.linalg import matrix_sizes, transposes
from graphsdk.ops.rules.work import Work, count_elements
from graphsdk.planning.sizes import StaticTypes
from graphsdk.planning.traffic import Message

_NO_WORK = Work(0)


class Operation(NamedTuple):
    """One node that takes time."""

    node: Node
    work: Work
    dtype: DataType  # in which it multiplies
    moved_bytes: int  # read from memory and written to it
    message: Message | None

    @property
    def flops(self) -> int:
        return 2 * self.work.multiply_adds


def operation_of(node: Node, types: StaticTypes, stored_bytes: dict[Value, int], message: Message | None) -> Operation:
    """`stored_bytes` has the size of the memory behind each operand, which for a broadcast is less than its own."""
    work = work_of(node, types)
    dtype = _multiplied_dtype(node) if work.multiply_adds else dtypes.FP32
    is_only_message = message is not None and not work.multiply_adds
    return Operation(node, work, dtype, 0 if is_only_message else _moved_bytes(node, types, stored_bytes), message)


def work_of(node: Node, types: StaticTypes) -> Work:
    """Return the multiply-adds of a product, a convolution or attention. Other arithmetic is bound by memory."""
    rule = node.op.rules.work
    if rule is not None:
        input_types = node.op.by_port([value and types[value] for value in node.inputs])
        work: Work = rule(input_types, node.attrs, y=types[node.outputs[0]])
        return work
    if node.traits.transpose_flags is None:
        return _NO_WORK
    x1, x2, y = types[node.input("x1")], types[node.input("x2")], types[node.outputs[0]]
    if min(len(x1.sizes), len(x2.sizes)) < 2:  # Its rank depends on the data.
        return _NO_WORK
    depth, columns = map(int, matrix_sizes(x2.sizes, transposes(node)[1]))
    # The first is too small if the result is scattered over ranks, and the second if x1 is broadcast or gathered.
    return Work(max(count_elements(y) * depth, count_elements(x1) * columns))


def _multiplied_dtype(product: Node) -> DataType:
    """A weight in a block format, or in int8 beside floats, is multiplied in the type of the activations.

    An operand that `shard` has widened counts as it was, since a card can give the product of halves in fp32.
    """
    operands = (first_input(own.node) if _is_widened(own.node) else own for own in _data_operands(product))
    operand_dtypes = [value.type.dtype for value in operands]
    return next((dtype for dtype in operand_dtypes if dtype in dtypes.FLOATS), operand_dtypes[0])


def _is_widened(node: Node) -> bool:
    return node.provenance.only_moves and node.traits.elementwise


def _data_operands(node: Node) -> list[Value]:
    ports = node.op.port_of_each(len(node.inputs))
    return [value for value, port in zip(node.inputs, ports, strict=True) if value and port.kind is PortKind.OPERAND]


def _moved_bytes(node: Node, types: StaticTypes, stored_bytes: dict[Value, int]) -> int:
    traits = node.traits
    read = {value: min(types[value].nbytes, stored_bytes[value]) for value in node.operands}
    written = [types[value].nbytes for value in node.outputs]
    if traits.lookup:
        read[node.input("x")] = written[0]
    for index, port in traits.updated_ports.items():  # Only the new entries of a cache are written.
        read[node.input(port)] = 0
        written[index] = 0
    if traits.grouped and traits.weight_ports:  # With fewer rows than experts, some experts' weights are not read.
        (weight,) = node.input_list(traits.weight_ports[0])
        rows, experts = types[node.outputs[0]].sizes[0], types[weight].sizes[0]
        read[weight] = read[weight] * min(rows, experts) // max(experts, 1)
    return sum(read.values()) + sum(written)
