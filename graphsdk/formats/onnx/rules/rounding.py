"""Rounding, and division with a remainder, in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.formats.onnx.rules import integers
from graphsdk.formats.onnx.rules.arithmetic import arithmetic_operands
from graphsdk.ir import Node, dtypes


@onnx_rule(ops.Round)
def _round(emitter: Emitter, node: Node) -> str:
    value, decimals = node.input("x"), node.attrs["decimals"]
    if value.type.dtype in dtypes.INDICES:
        if decimals >= 0:
            return emitter.get(value)
        return integers.round_to_multiple(emitter, emitter.get(value), 10**-decimals)
    if decimals == 0:
        return emitter.op("Round", emitter.upcast(value))

    scale, undo_scale = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    x = emitter.get(value, dtypes.FP64)
    power_of_ten = emitter.const(10 ** abs(decimals), dtypes.FP64)
    scaled = emitter.op(scale, x, power_of_ten)
    has_overflowed = emitter.predicate("IsInf", scaled)
    rounded = emitter.op(undo_scale, emitter.op("Round", scaled), power_of_ten)
    return emitter.where(has_overflowed, x, rounded)


@onnx_rule(ops.Floor, ops.Ceil)
def _floor_or_ceil(emitter: Emitter, node: Node) -> str:
    x = node.input("x")
    return emitter.op(node.op.name, emitter.upcast(x)) if x.type.dtype in dtypes.FLOATS else emitter.get(x)


def _truncated_remainder(emitter: Emitter, dividend: str, divisor: str) -> str:
    """Return the remainder that has the dividend's sign. onnxruntime finds that of integers through doubles."""
    if emitter.dtypes[dividend] in dtypes.FLOATS:
        return emitter.op("Mod", dividend, divisor, fmod=1)
    return emitter.op("Sub", dividend, emitter.op("Mul", integers.divide(emitter, dividend, divisor), divisor))


def _was_rounded_up(emitter: Emitter, remainder: str, divisor: str) -> str:
    """Return whether a quotient that was rounded toward zero, and left this remainder, lies above the exact one."""
    zero = emitter.const(0, divisor)

    def has_signs(of_remainder: str, of_divisor: str) -> str:
        return emitter.op(
            "And", emitter.predicate(of_remainder, remainder, zero), emitter.predicate(of_divisor, divisor, zero)
        )

    return emitter.op("Or", has_signs("Less", "Greater"), has_signs("Greater", "Less"))


@onnx_rule(ops.Mod)
def _mod(emitter: Emitter, node: Node) -> str:
    return _truncated_remainder(emitter, *arithmetic_operands(emitter, node))


@onnx_rule(ops.FloorMod)
def _floor_mod(emitter: Emitter, node: Node) -> str:
    dividend, divisor = arithmetic_operands(emitter, node)
    remainder = _truncated_remainder(emitter, dividend, divisor)
    return emitter.where(_was_rounded_up(emitter, remainder, divisor), emitter.op("Add", remainder, divisor), remainder)


@onnx_rule(ops.FloorDiv)
def _floor_div(emitter: Emitter, node: Node) -> str:
    """The floor of a float quotient would be too large where the division rounds up to a whole number."""
    dividend, divisor = arithmetic_operands(emitter, node)
    remainder = _truncated_remainder(emitter, dividend, divisor)
    excess = emitter.cast(_was_rounded_up(emitter, remainder, divisor), emitter.dtypes[dividend])
    if emitter.dtypes[dividend] not in dtypes.FLOATS:
        return emitter.op("Sub", integers.divide(emitter, dividend, divisor), excess)
    truncated = emitter.op("Round", emitter.op("Div", emitter.op("Sub", dividend, remainder), divisor))
    is_by_zero = emitter.predicate("Equal", divisor, emitter.const(0, divisor))
    return emitter.where(is_by_zero, emitter.op("Div", dividend, divisor), emitter.op("Sub", truncated, excess))
