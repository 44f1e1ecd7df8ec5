"""Exponentials, logarithms, roots and error functions in standard ONNX."""

import functools
import math

import numpy as np

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.ir import Node, dtypes
from graphsdk.ops.functions import is_natural, log_of_base

_ERFC_LIMIT = 26.5  # Beyond this, erfc is too small for a normal double.
_ERFC_DEGREE = 24


@onnx_rule(ops.Sqrt, ops.Reciprocal, ops.Erf)
def _same_name_in_onnx(emitter: Emitter, node: Node) -> str:
    return emitter.op(node.op.name, emitter.upcast(node.input("x")))


@onnx_rule(ops.Rsqrt)
def _rsqrt(emitter: Emitter, node: Node) -> str:
    return emitter.op("Reciprocal", emitter.op("Sqrt", emitter.upcast(node.input("x"))))


def _scale_and_shift(emitter: Emitter, node: Node, x: str) -> str:
    scaled = emitter.op("Mul", x, emitter.const(node.attrs["scale"], x))
    return emitter.op("Add", scaled, emitter.const(node.attrs["shift"], x))


@onnx_rule(ops.Exp)
def _exp(emitter: Emitter, node: Node) -> str:
    x = emitter.upcast(node.input("x"))
    if is_natural(node.attrs):
        return emitter.op("Exp", x)
    exponent = _scale_and_shift(emitter, node, x)
    log_base = emitter.const(log_of_base(node.attrs), x)
    return emitter.op("Exp", emitter.op("Mul", exponent, log_base))


@onnx_rule(ops.Log)
def _log(emitter: Emitter, node: Node) -> str:
    x = emitter.upcast(node.input("x"))
    if is_natural(node.attrs):
        return emitter.op("Log", x)
    argument = _scale_and_shift(emitter, node, x)
    log_base = emitter.const(log_of_base(node.attrs), x)
    return emitter.op("Div", emitter.op("Log", argument), log_base)


@onnx_rule(ops.Log1p)
def _log1p(emitter: Emitter, node: Node) -> str:
    """With u = 1 + x as it was rounded, log(u) / (u - 1) is an accurate slope, and the result is x times that."""
    x = emitter.upcast(node.input("x"))
    one = emitter.const(1, x)
    rounded = emitter.op("Add", x, one)
    logarithm = emitter.op("Log", rounded)
    corrected = emitter.op("Mul", logarithm, emitter.op("Div", x, emitter.op("Sub", rounded, one)))
    small_result = emitter.where(emitter.predicate("Equal", rounded, one), x, corrected)
    return emitter.where(emitter.predicate("Greater", x, one), logarithm, small_result)


@onnx_rule(ops.Expm1)
def _expm1(emitter: Emitter, node: Node) -> str:
    """With u = e^x as it was rounded, (u - 1) / log(u) is an accurate slope, and the result is x times that."""
    x = emitter.upcast(node.input("x"))
    one = emitter.const(1, x)
    rounded = emitter.op("Exp", x)
    difference = emitter.op("Sub", rounded, one)
    corrected = emitter.op("Mul", difference, emitter.op("Div", x, emitter.op("Log", rounded)))
    small_result = emitter.where(emitter.predicate("Equal", rounded, one), x, corrected)
    return emitter.where(emitter.predicate("Greater", emitter.op("Abs", x), one), difference, small_result)


@functools.cache
def _erfc_coefficients() -> list[float]:
    """Fit the polynomial p in erfc(x) = t e^(p(2 t - 1) - x^2), where t = 2 / (2 + x). The highest power is first."""

    def exponent(argument: float) -> float:
        t = (argument + 1) / 2
        x = 2 / t - 2
        return math.log(math.erfc(x) / t) + x * x

    lowest_argument = 4 / (2 + _ERFC_LIMIT) - 1
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(exponent), _ERFC_DEGREE, [lowest_argument, 1])
    return [float(coefficient) for coefficient in fitted.convert(kind=np.polynomial.Polynomial).coef[::-1]]


@onnx_rule(ops.Erfc)
def _erfc(emitter: Emitter, node: Node) -> str:
    """ONNX has only Erf, and 1 - erf(x) has no correct digit for a large x."""
    x = emitter.get(node.input("x"), dtypes.FP64)
    two = emitter.const(2, x)
    t = emitter.op("Div", two, emitter.op("Add", emitter.op("Abs", x), two))
    argument = emitter.op("Sub", emitter.op("Mul", t, two), emitter.const(1, x))
    polynomial, *lower_coefficients = (emitter.const(coefficient, x) for coefficient in _erfc_coefficients())
    for coefficient in lower_coefficients:
        polynomial = emitter.op("Add", emitter.op("Mul", polynomial, argument), coefficient)
    tail = emitter.op("Mul", t, emitter.op("Exp", emitter.op("Sub", polynomial, emitter.op("Mul", x, x))))
    return emitter.where(emitter.predicate("Less", x, emitter.const(0, x)), emitter.op("Sub", two, tail), tail)
