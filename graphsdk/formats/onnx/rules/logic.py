"""Comparisons, logic and element-wise choices in standard ONNX."""

import math

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, compute_dtype, onnx_rule
from graphsdk.formats.onnx.rules.arithmetic import promoted
from graphsdk.ir import Node, Value, dtypes


def _compare(emitter: Emitter, node: Node, op_type: str) -> str:
    return emitter.predicate(op_type, *promoted(emitter, node.input("x1"), node.input("x2")))


@onnx_rule(ops.Equal, ops.Less, ops.Greater)
def _same_name_in_onnx(emitter: Emitter, node: Node) -> str:
    return _compare(emitter, node, node.op.name)


@onnx_rule(ops.NotEqual)
def _not_equal(emitter: Emitter, node: Node) -> str:
    return emitter.op("Not", _compare(emitter, node, "Equal"))


@onnx_rule(ops.LessEqual)
def _less_or_equal(emitter: Emitter, node: Node) -> str:
    return _compare(emitter, node, "LessOrEqual")


@onnx_rule(ops.GreaterEqual)
def _greater_or_equal(emitter: Emitter, node: Node) -> str:
    return _compare(emitter, node, "GreaterOrEqual")


@onnx_rule(ops.LogicalAnd)
def _and(emitter: Emitter, node: Node) -> str:
    return emitter.op("And", emitter.get(node.input("x1")), emitter.get(node.input("x2")))


@onnx_rule(ops.LogicalOr)
def _or(emitter: Emitter, node: Node) -> str:
    return emitter.op("Or", emitter.get(node.input("x1")), emitter.get(node.input("x2")))


@onnx_rule(ops.LogicalNot)
def _not(emitter: Emitter, node: Node) -> str:
    return emitter.op("Not", emitter.get(node.input("x")))


def _may_hold_negative_zero(value: Value) -> bool:
    if value.node.is_constant and value.type.shape == ():
        scalar = float(value.node.attrs["value"].read())
        return scalar == 0 and math.copysign(1, scalar) < 0
    return value.type.dtype in dtypes.FLOATS


def _where_keeping_signs(
    emitter: Emitter, condition: str, choices: tuple[str, str], sources: tuple[Value, Value]
) -> str:
    """Add a Where that keeps the sign of a zero, which onnxruntime's own does only for its second choice.

    `choices` are the tensors for a true and for a false condition, and `sources` the values that they stand for.
    """
    if_true, if_false = choices
    true_source, false_source = sources
    if not _may_hold_negative_zero(true_source):
        return emitter.where(condition, if_true, if_false)
    opposite = emitter.op(
        "Xor", condition, emitter.const(True, condition)
    )  # onnxruntime would fold a Not into the Where.
    if not _may_hold_negative_zero(false_source):
        return emitter.where(opposite, if_false, if_true)
    one = emitter.const(1, if_true)
    return emitter.op("Mul", emitter.where(opposite, one, if_true), emitter.where(condition, one, if_false))


def _select_between(emitter: Emitter, condition: Value, if_true: Value, if_false: Value) -> str:
    return _where_keeping_signs(
        emitter, emitter.get(condition), promoted(emitter, if_true, if_false), (if_true, if_false)
    )


@onnx_rule(ops.Select)
def _select(emitter: Emitter, node: Node) -> str:
    return _select_between(emitter, node.input("condition"), node.input("x1"), node.input("x2"))


@onnx_rule(ops.SelectV2)
def _select_v2(emitter: Emitter, node: Node) -> str:
    return _select_between(emitter, node.input("condition"), node.input("then"), node.input("else_"))


@onnx_rule(ops.MaskedFill)
def _masked_fill(emitter: Emitter, node: Node) -> str:
    x, value = node.input("x"), node.input("value")
    filling = emitter.cast(emitter.get(value, x.type.dtype), compute_dtype(x.type.dtype))
    mask = emitter.get(node.input("mask"))
    return _where_keeping_signs(emitter, mask, (filling, emitter.upcast(x)), (value, x))
