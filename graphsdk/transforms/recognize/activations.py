"""Finding GELU and SiLU. Each is x times a gate, which is a function of a polynomial in x."""

import math

import numpy as np
from numpy.polynomial import Polynomial

from graphsdk import ops
from graphsdk.ir import Graph, Value, dtypes
from graphsdk.transforms.recognize.matching import (
    DIVISIONS,
    Replacement,
    argument_of,
    has_one_reader,
    in_either_order,
    number_in,
    operands_of,
    producer,
)

_TANH_SLOPE = math.sqrt(2 / math.pi)
_ERF_ARGUMENT = Polynomial([0, 1 / math.sqrt(2)])
_TANH_ARGUMENT = Polynomial([0, _TANH_SLOPE, 0, _TANH_SLOPE * 0.044715])
_MAX_DEPTH = 6  # of the operators in a polynomial


def find_activation(graph: Graph, value: Value) -> Replacement | None:
    if not producer(value, ops.Mul, *DIVISIONS) or value.type.dtype not in dtypes.FLOATS:
        return None
    factors, coefficient = _factors(graph, value)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        if x.type == value.type and (found := _activation(x, gate, coefficient)):
            return found
    return None


def _activation(x: Value, gate: Value, coefficient: float) -> Replacement | None:
    if coefficient == 1 and (argument := argument_of(gate, ops.Sigmoid)):
        polynomial = _polynomial(argument, x)
        if polynomial is not None and polynomial.degree() == 1 and polynomial.coef[0] == 0:
            return lambda new: ops.Swish(new(x), scale=float(polynomial.coef[1]))
    for one, function in in_either_order(gate, ops.Add) if coefficient == 0.5 else ():
        if number_in(one) == 1 and _is_polynomial(argument_of(function, ops.Erf), x, _ERF_ARGUMENT):
            return lambda new: ops.GeluV2(new(x))
        if number_in(one) == 1 and _is_polynomial(argument_of(function, ops.Tanh), x, _TANH_ARGUMENT):
            return lambda new: ops.GeluV2(new(x), approximate="tanh")
    return None


def _factors(graph: Graph, product: Value) -> tuple[list[Value], float]:
    """Return the tensors of a product, and its constant factor. A value that has other readers counts as one tensor."""
    tensors: list[Value] = []
    coefficient = 1.0
    pending = [product]
    while pending and len(tensors) <= 2:
        value = pending.pop()
        is_part = value is product or has_one_reader(graph, value)
        divisions = [(x, number_in(divisor)) for x, divisor in operands_of(value, *DIVISIONS)]
        if (number := number_in(value)) is not None:
            coefficient *= number
        elif is_part and (pairs := operands_of(value, ops.Mul)):
            pending += pairs[0]
        elif is_part and divisions and (divisor := divisions[0][1]):
            pending.append(divisions[0][0])
            coefficient /= divisor
        else:
            tensors.append(value)
    return tensors, coefficient


def _is_polynomial(value: Value | None, x: Value, wanted: Polynomial) -> bool:
    """Whether the value is this polynomial of x, as nearly as constants of its dtype can say it."""
    found = None if value is None else _polynomial(value, x)
    if found is None or found.degree() != wanted.degree():
        return False
    return np.allclose(found.coef, wanted.coef, rtol=1e-14 if x.type.dtype is dtypes.FP64 else 2e-7, atol=0)


def _polynomial(value: Value, x: Value, depth: int = _MAX_DEPTH) -> Polynomial | None:
    if value == x:
        return Polynomial([0, 1])
    if (number := number_in(value)) is not None:
        return Polynomial([number])
    pairs = operands_of(value, ops.Add, ops.Mul, ops.Pow, *DIVISIONS)
    if not pairs or not depth:
        return None
    first, second = (_polynomial(operand, x, depth - 1) for operand in pairs[0])
    if first is None or second is None:
        return None
    if producer(value, ops.Add):
        return first + second
    if producer(value, ops.Mul):
        return first * second
    number = number_in(pairs[0][1])
    if producer(value, ops.Pow):
        return first ** int(number) if number is not None and number in (2, 3) else None
    return first / number if number else None
