"""The passes that turn several nodes into one: around matrix products, sums of squares and norms.

No fusion may make a value depend on a collective that it did not depend on before, because the ranks have agreed on
their batches of all-reduces from the graphs as they were written.
"""

from collections.abc import Hashable

from graphsdk import ops
from graphsdk.builder import Replay, rewrite, value_of
from graphsdk.ir import Node, OpDef, Value, dims, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.weights.derived import Joined
from graphsdk.ops import linalg
from graphsdk.ops.arithmetic import is_square
from graphsdk.ops.linalg import FusedMatMul
from graphsdk.ops.nn import AddLayerNorm
from graphsdk.ops.reduce import SumOfSquares
from graphsdk.transforms.optimize.patterns import can_absorb, inputs_with, new_inputs, nodes_without_controls

# In a half type the graph rounds between a product and what follows it, and fusing would leave that rounding out.
_FUSABLE_DTYPES = (dtypes.FP32, dtypes.FP64)
# Merging products saves a few microseconds and copies their weights, so it does not pay for large ones.
_MAX_MERGED_BYTES = 16 << 20


def _is_fusable_product(graph: Graph, user: Node, value: Value) -> bool:
    return value.node.traits.matmul and value.type.dtype in _FUSABLE_DTYPES and can_absorb(graph, user, value)


def _adjoint_attrs(product: Node) -> dict[str, bool]:
    """Return the attributes adj_x1 and adj_x2 that transpose what this product transposes."""
    return dict(zip(linalg.ADJOINT_FLAGS, linalg.transposes(product), strict=True))


def fuse_bias(graph: Graph) -> Graph:
    """Turn a matrix product and the addition of a row vector into one BatchMatMulV2 with a bias."""
    matches: dict[Node, tuple[Node, Value]] = {}
    for node in nodes_without_controls(graph):
        if node.op is not ops.Add:
            continue
        x1, x2 = node.input("x1"), node.input("x2")
        for product, bias in ((x1, x2), (x2, x1)):
            if _is_fusable_product(graph, node, product) and _can_be_bias(bias, product):
                matches[node] = product.node, bias

    def fuse(replay: Replay, add: Node) -> None:
        product, bias = matches[add]
        offset_w = None
        inputs = [*new_inputs(replay, product, "x1", "x2"), replay.values[bias], offset_w]
        replay.copy(add, op=ops.BatchMatMulV2, inputs=inputs, attrs=_adjoint_attrs(product) | {"offset_x": 0})

    return rewrite(graph, matches, fuse)


def _can_be_bias(bias: Value, product: Value) -> bool:
    """Whether the product has no bias yet, and this value has its dtype and one element for each of its columns."""
    shape = product.type.shape
    if linalg.bias_of(product.node) or not shape or not dims.is_static(shape[-1]):
        return False
    return bias.type.shape == shape[-1:] and bias.type.dtype is product.type.dtype


def merge_matmuls(graph: Graph) -> Graph:
    """Turn the products of one input with several constant weights, as for Q, K and V, into one product and a split."""
    products_by_key: dict[Hashable, list[Node]] = {}
    for node in nodes_without_controls(graph):
        if node.traits.matmul and _has_own_constant_weights(graph, node):
            products_by_key.setdefault(_merge_key(node), []).append(node)
    siblings_of = {node: group for group in filter(_is_worth_merging, products_by_key.values()) for node in group}
    results: dict[Node, Value] = {}

    def merge(replay: Replay, node: Node) -> None:
        if node not in results:  # The first of the siblings adds the product for them all.
            siblings = siblings_of[node]
            results.update(zip(siblings, _add_merged_product(replay, siblings), strict=True))
        replay.replace(node, [results[node]])

    return rewrite(graph, siblings_of, merge)


def _is_worth_merging(products: list[Node]) -> bool:
    return len(products) > 1 and sum(product.input("x2").type.nbytes for product in products) <= _MAX_MERGED_BYTES


def _weight_and_bias(product: Node) -> list[Value]:
    bias = linalg.bias_of(product)
    return [product.input("x2")] if bias is None else [product.input("x2"), bias]


def _has_own_constant_weights(graph: Graph, product: Node) -> bool:
    """Whether x2 is a matrix, and it and any bias are constants that only this product reads."""
    are_own = all(value.node.is_constant and can_absorb(graph, product, value) for value in _weight_and_bias(product))
    return are_own and len(product.input("x2").type.sizes) == 2


def _merge_key(product: Node) -> Hashable:
    """Return what products must have in common to be merged."""
    transpose_x1, transpose_x2 = linalg.transposes(product)
    depth, _ = linalg.matrix_sizes(product.input("x2").type.sizes, transpose_x2)
    weight_dtypes = tuple(value.type.dtype for value in _weight_and_bias(product))
    return product.input("x1"), transpose_x1, transpose_x2, depth, weight_dtypes


def _add_merged_product(replay: Replay, products: list[Node]) -> list[Value]:
    """Add one product with the weights of all these side by side, and return the part of its result for each."""
    first = products[0]
    _, transpose_x2 = linalg.transposes(first)
    column_dim = 0 if transpose_x2 else 1

    def joined(port: str, dim: int) -> Value:
        weights = [product.input(port).node.attrs["value"] for product in products]
        return value_of(replay.draft.constant(Joined(weights, dim)))

    joined_inputs = {"x2": joined("x2", column_dim)}
    if linalg.bias_of(first):
        joined_inputs["bias"] = joined("bias", 0)
    (merged,) = replay.add_like(first, inputs=inputs_with(replay, first, joined_inputs)).outputs
    widths = [product.input("x2").type.sizes[column_dim] for product in products]
    parts = ops.SplitV(replay.tensor(merged), widths, -1, len(products), num_split=len(products))
    return list(map(value_of, parts))


def fuse_activation(graph: Graph) -> Graph:
    """Turn a matrix product and the ReLU, squared ReLU or GELU of its result into one FusedMatMul."""
    # By the last node of the pattern: the product, and the name of the activation.
    matches: dict[Node, tuple[Node, linalg.Activation]] = {}
    for node in nodes_without_controls(graph):
        if node.op not in (ops.Relu, ops.Gelu, ops.GeluV2) or not _is_fusable_product(graph, node, node.input("x")):
            continue
        product = node.input("x").node
        activation = linalg.activation_of(node)
        square = _square_that_alone_reads(graph, node.outputs[0]) if activation == "relu" else None
        if square is None:
            matches[node] = product, activation
        else:
            matches[square] = product, "squared_relu"

    def fuse(replay: Replay, node: Node) -> None:
        product, activation = matches[node]
        bias = linalg.bias_of(product)
        inputs = [*new_inputs(replay, product, "x1", "x2"), None if bias is None else replay.values[bias]]
        replay.copy(node, op=FusedMatMul, inputs=inputs, attrs=_adjoint_attrs(product) | {"activation": activation})

    return rewrite(graph, matches, fuse)


def _square_that_alone_reads(graph: Graph, value: Value) -> Node | None:
    user = next(iter(graph.users[value]), None)
    return user if user is not None and can_absorb(graph, user, value) and is_square(user) else None


def fuse_squares(graph: Graph) -> Graph:
    """Turn the sum of all the squares of a tensor into a SumOfSquares, which does not store them."""

    def is_sum_of_squares(node: Node) -> bool:
        if node.op is not ops.ReduceSum or node.type.shape != () or node.type.dtype not in _FUSABLE_DTYPES:
            return False
        squares = node.input("x")
        return can_absorb(graph, node, squares) and is_square(squares.node)

    def fuse(replay: Replay, node: Node) -> None:
        square = node.input("x").node
        replay.copy(node, op=SumOfSquares, inputs=new_inputs(replay, square, "x1"), attrs={})

    return rewrite(graph, set(filter(is_sum_of_squares, nodes_without_controls(graph))), fuse)


def fuse_add_norm(graph: Graph) -> Graph:
    """Turn an Add and the norm of its sum into one node, whose last output is the sum."""
    # By the norm: the fused operator, and the ports of the norm's parameters.
    matches: dict[Node, tuple[OpDef, tuple[str, ...]]] = {}
    for node in nodes_without_controls(graph):
        if node.op is ops.RmsNorm and _follows_fusable_add(graph, node, "gamma"):
            matches[node] = ops.AddRmsNorm, ("gamma",)
        elif node.op is ops.LayerNorm and _follows_fusable_add(graph, node, "gamma", "beta"):
            uses_statistics = any(graph.users[value] for value in node.outputs[1:])
            if _is_over_last_axis(node) and not uses_statistics:
                matches[node] = AddLayerNorm, ("gamma", "beta")

    def fuse(replay: Replay, norm: Node) -> None:
        fused_op, parameter_ports = matches[norm]
        add = norm.input("x").node
        inputs = new_inputs(replay, add, "x1", "x2") + new_inputs(replay, norm, *parameter_ports)
        fused = replay.copy(norm, op=fused_op, inputs=inputs, attrs={"epsilon": norm.attrs["epsilon"]})
        replay.replace(add, [fused.outputs[-1]])

    return rewrite(graph, matches, fuse)


def _follows_fusable_add(graph: Graph, norm: Node, *parameter_ports: str) -> bool:
    """Whether the norm is the first reader of an Add that neither broadcasts nor promotes.

    The parameters must be inputs or weights. Otherwise the sum could come to depend on a collective through them.
    """
    total = norm.input("x")
    add = total.node
    if add.op is not ops.Add or add.controls or graph.users[total][0] is not norm:
        return False
    shape = total.type.shape
    if not shape or dims.UNKNOWN in shape:
        return False
    has_computed_parameters = any(norm.input(port).node.inputs for port in parameter_ports)
    return not has_computed_parameters and all(value.type == total.type for value in add.operands)


def _is_over_last_axis(layer_norm: Node) -> bool:
    last_axes = (-1, len(layer_norm.input("x").type.shape or ()) - 1)
    return layer_norm.attrs["begin_norm_axis"] in last_axes and layer_norm.attrs["begin_params_axis"] in last_axes
