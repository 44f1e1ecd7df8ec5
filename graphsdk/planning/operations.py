"""What each node costs, whatever the hardware: its arithmetic, its traffic with memory, and its message."""

from collections.abc import Collection
from typing import NamedTuple

from graphsdk.analysis.linearity import first_input, is_addition
from graphsdk.ir import Graph, Node, PortKind, Value, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.linalg import matrix_sizes, transposes
from graphsdk.ops.rules.work import Work, count_elements
from graphsdk.planning.liveness import Liveness
from graphsdk.planning.sizes import StaticTypes
from graphsdk.planning.traffic import Message, message_of

_NO_WORK = Work(0)


class NodeCost(NamedTuple):
    """One node that takes time."""

    node: Node
    work: Work
    dtype: DataType  # in which it multiplies
    moved_bytes: int  # read from memory and written to it
    fused_bytes: int  # the same, if the operators between two products or messages are fused into one kernel
    message: Message | None

    @property
    def flops(self) -> int:
        return 2 * self.work.multiply_adds


def operations_of(
    graph: Graph, types: StaticTypes, liveness: Liveness, batched: Collection[str]
) -> dict[Node, NodeCost]:
    """`batched` has the names of the all-reduces that travel together with the one before them."""
    operations: dict[Node, NodeCost] = {}
    fusable: list[Node] = []  # the nodes since the last product or message
    kernel: list[Node] = []  # the last product, and the nodes after it that its kernel takes over
    for node in graph.nodes:
        if node in liveness.idle_nodes or node.is_if:
            continue
        if kernel and not fusable and _can_finish_product(node, kernel[-1], liveness):
            moved, product = _moved_bytes(node, types, liveness), operations[kernel[0]]
            operations[node] = NodeCost(node, _NO_WORK, dtypes.FP32, moved, 0, None)
            saved = 2 * types[kernel[-1].output(0)].nbytes  # The result so far is neither written nor read.
            operations[product.node] = product._replace(fused_bytes=product.fused_bytes + moved - saved)
            kernel.append(node)
            continue
        work, message = work_of(node, types), message_of(node, types, joins_batch=node.name in batched)
        if message is None and not work.multiply_adds:
            fusable.append(node)
            continue
        operations |= _fused_operations(fusable, types, liveness)
        fusable = []
        moved = _moved_bytes(node, types, liveness) if work.multiply_adds else 0
        dtype = _multiplied_dtype(node) if work.multiply_adds else dtypes.FP32
        operations[node] = NodeCost(node, work, dtype, moved, moved, message)
        kernel = [node] if message is None else []
    return operations | _fused_operations(fusable, types, liveness)


def _can_finish_product(node: Node, earlier: Node, liveness: Liveness) -> bool:
    """A product's kernel can cast its result and add it to a tensor, which is how gradients are accumulated."""
    is_cast = node.traits.elementwise and node.traits.copies_input
    return (is_cast or is_addition(node)) and liveness.buffers[earlier.output(0)].last_reader is node


def _fused_operations(nodes: list[Node], types: StaticTypes, liveness: Liveness) -> dict[Node, NodeCost]:
    """One kernel reads each of its inputs once, and writes only what is read after it."""
    inside = set(nodes)
    already_read: set[Value] = set()
    operations = {}
    for node in nodes:
        read, written = _accesses(node, types, liveness)
        inputs = [value for value in read if value not in already_read and liveness.buffers[value].owner not in inside]
        outputs = [value for value in written if not liveness.buffers[value].is_private_to(inside)]
        already_read.update(inputs)
        fused = sum(read[value] for value in inputs) + sum(written[value] for value in outputs)
        operations[node] = NodeCost(
            node, _NO_WORK, dtypes.FP32, sum(read.values()) + sum(written.values()), fused, None
        )
    return operations


def _moved_bytes(node: Node, types: StaticTypes, liveness: Liveness) -> int:
    read, written = _accesses(node, types, liveness)
    return sum(read.values()) + sum(written.values())


def _accesses(node: Node, types: StaticTypes, liveness: Liveness) -> tuple[dict[Value, int], dict[Value, int]]:
    """Return the bytes that a node reads of each input, and those that it writes of each output."""
    traits, outputs = node.traits, node.outputs
    # A broadcast has more elements than the memory behind it.
    read = {value: min(types[value].nbytes, liveness.buffers[value].nbytes) for value in node.operands}
    written = {value: types[value].nbytes for value in outputs}
    if traits.lookup:
        read[node.input("x")] = written[outputs[0]]
    for index, port in traits.updated_ports.items():  # Only the new entries of a cache are written.
        read[node.input(port)] = written[outputs[index]] = 0
    if traits.grouped and traits.weight_ports:  # With fewer rows than experts, some experts' weights are not read.
        (weight,) = node.input_list(traits.weight_ports[0])
        rows, experts = types[outputs[0]].sizes[0], types[weight].sizes[0]
        read[weight] = read[weight] * min(rows, experts) // max(experts, 1)
    return read, written


def work_of(node: Node, types: StaticTypes) -> Work:
    """Return the multiply-adds of a product, a convolution or attention. Other arithmetic is bound by memory."""
    rule = node.op.rules.work
    if rule is None and node.traits.transpose_flags is None:
        return _NO_WORK
    if any(value.type.shape is None for value in (*node.operands, *node.outputs)):  # Its rank depends on the data.
        return _NO_WORK
    y = types[node.outputs[0]]
    if rule is not None:
        work: Work = rule(node.op.by_port([value and types[value] for value in node.inputs]), node.attrs, y=y)
        return work
    x1, x2 = types[node.input("x1")], types[node.input("x2")]
    depth, columns = map(int, matrix_sizes(x2.sizes, transposes(node)[1]))
    # The first is too small if the result is scattered over ranks, and the second if x1 is broadcast or gathered.
    return Work(max(count_elements(y) * depth, count_elements(x1) * columns))


def _multiplied_dtype(product: Node) -> DataType:
    """A weight in a block format, or in int8 beside floats, is multiplied in the type of the activations.

    An operand that `shard` has widened counts as it was, since a card can give the product of halves in fp32.
    """
    ports = product.op.port_of_each(len(product.inputs))
    operands = [own for own, port in zip(product.inputs, ports, strict=True) if own and port.kind is PortKind.OPERAND]
    operand_dtypes = [(first_input(own.node) if _is_widening(own.node) else own).type.dtype for own in operands]
    return next((dtype for dtype in operand_dtypes if dtype in dtypes.FLOATS), operand_dtypes[0])


def _is_widening(node: Node) -> bool:
    return node.provenance.only_moves and node.traits.elementwise
