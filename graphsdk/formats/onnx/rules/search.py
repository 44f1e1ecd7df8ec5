"""Searches and top-k in standard ONNX. ONNX does not say how they order NaN, so these rules look for it separately."""

import math

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, constant_ints, onnx_rule, rank_of
from graphsdk.formats.onnx.rules.reduce import any_along
from graphsdk.ir import Node, dtypes


@onnx_rule(ops.ArgMax, ops.ArgMaxV2)
def _arg_max(emitter: Emitter, node: Node) -> str:
    return _index_of_extreme(emitter, node, "ArgMax")


@onnx_rule(ops.ArgMin)
def _arg_min(emitter: Emitter, node: Node) -> str:
    return _index_of_extreme(emitter, node, "ArgMin")


def _index_of_extreme(emitter: Emitter, node: Node, op_type: str) -> str:
    """Return what one of ONNX's two searches finds, or the index of the first NaN."""
    value = node.input("x")
    x = emitter.upcast(value)
    axis = constant_ints(node.input("dimension"))[0] % rank_of(value)
    index = emitter.op(op_type, x, axis=axis, dtype=dtypes.INT64)
    if emitter.dtypes[x] in dtypes.FLOATS:
        is_nan = emitter.predicate("IsNaN", x)
        first_nan = emitter.op("ArgMax", emitter.cast(is_nan, dtypes.INT32), axis=axis, dtype=dtypes.INT64)
        index = emitter.where(any_along(emitter, is_nan, [axis]), first_nan, index)
    return emitter.op("Squeeze", index, emitter.ints(axis))


def top_k(emitter: Emitter, x: str, k: str, *, axis: int, largest: bool = True) -> list[str]:
    """Return the k largest or smallest elements, and their indices."""

    def search(keys: str) -> list[str]:
        return emitter.multi_output_op(
            "TopK", [keys, k], [emitter.dtypes[keys], dtypes.INT64], axis=axis, largest=largest
        )

    if emitter.dtypes[x] not in dtypes.FLOATS:
        return search(x)
    # The first search takes NaN for infinity.
    is_nan = emitter.predicate("IsNaN", x)
    infinity = emitter.const(math.inf, x)
    keys = emitter.where(is_nan, infinity, x)
    _, by_value = search(keys)
    # The second orders just those two, by a level of 2 for NaN and 1 for infinity. They fill the same places in both.
    is_nan_or_infinity = emitter.cast(emitter.predicate("Equal", keys, infinity), dtypes.INT32)
    levels = emitter.op("Add", is_nan_or_infinity, emitter.cast(is_nan, dtypes.INT32))
    found_levels, by_level = search(levels)
    indices = emitter.where(emitter.cast(found_levels, dtypes.BOOL), by_level, by_value)
    return [emitter.op("GatherElements", x, indices, axis=axis), indices]


@onnx_rule(ops.TopKV2)
def _top_k(emitter: Emitter, node: Node) -> list[str]:
    x = node.input("x")
    axis = node.attrs["dim"] % rank_of(x)
    return top_k(
        emitter, emitter.upcast(x), emitter.int_vector(node.input("k")), axis=axis, largest=node.attrs["largest"]
    )
