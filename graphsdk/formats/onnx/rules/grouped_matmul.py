"""Grouped matrix products in standard ONNX: a slice of the rows and a product for each group."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import INT64_MAX, Emitter, Unsupported, onnx_rule, shape_of
from graphsdk.formats.onnx.rules.arithmetic import promoted
from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ops.grouped_matmul import GroupedOuterProduct


def _group_bounds(emitter: Emitter, node: Node, stacked: Value) -> list[str]:
    """Return the first row of each group, and the end of the last. `stacked` has an entry for each group."""
    count = dims.merge(shape_of(stacked)[0], shape_of(node.input("group_list"))[0], "the numbers of groups")
    if not dims.is_static(count):
        raise Unsupported("the number of groups must be fixed")
    ends = emitter.int_vector(node.input("group_list"))
    if node.attrs["group_list_type"] == 1:  # The list holds the size of each group.
        ends = emitter.op("CumSum", ends, emitter.const(0, ends))
    return [emitter.ints(0), *(emitter.op("Gather", ends, emitter.ints(group)) for group in range(int(count)))]


@onnx_rule(ops.GroupedMatmul)
def _grouped_matmul(emitter: Emitter, node: Node) -> str:
    (x_value,), (weight_value,) = node.input_list("x"), node.input_list("weight")
    x, weight = promoted(emitter, x_value, weight_value)
    if node.attrs["transpose_x"]:
        x = emitter.transpose_matrices(x, 2)
    if node.attrs["transpose_weight"]:
        weight = emitter.transpose_matrices(weight, 3)
    bounds = _group_bounds(emitter, node, weight_value)
    products = []
    for group in range(len(bounds) - 1):
        index = emitter.const(group, dtypes.INT64)
        rows = emitter.op("Slice", x, bounds[group], bounds[group + 1])
        product = emitter.op("MatMul", rows, emitter.op("Gather", weight, index))
        for bias in node.input_list("bias"):
            product = emitter.op("Add", product, emitter.op("Gather", emitter.get(bias, emitter.dtypes[x]), index))
        products.append(product)
    rows_left = emitter.size(emitter.op("Slice", x, bounds[-1], emitter.ints(INT64_MAX)), 0)
    zeros = emitter.full(0, x, emitter.concat(rows_left, emitter.size(weight, 2)))
    return emitter.op("Concat", *products, zeros, axis=0)


@onnx_rule(GroupedOuterProduct)
def _grouped_outer_product(emitter: Emitter, node: Node) -> str:
    x1, x2 = emitter.upcast(node.input("x1")), emitter.upcast(node.input("x2"))
    bounds = _group_bounds(emitter, node, node.outputs[0])
    # The first entry has no matrix. It gives the result its shape if there is no group.
    products = [emitter.full(0, x1, emitter.concat(emitter.ints(0), emitter.size(x1, 1), emitter.size(x2, 1)))]
    for group in range(len(bounds) - 1):
        left, right = (emitter.op("Slice", x, bounds[group], bounds[group + 1]) for x in (x1, x2))
        product = emitter.op("MatMul", emitter.transpose_matrices(left, 2), right)
        products.append(emitter.op("Unsqueeze", product, emitter.ints(0)))
    return emitter.op("Concat", *products, axis=0)
