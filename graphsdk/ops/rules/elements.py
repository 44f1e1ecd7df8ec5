"""Arithmetic on the known elements of short integer tensors, for `known_values` rules.

An element is a number, an expression in named sizes, or None if it is unknown. A named size may be any number from 0
up, so each function here gives None unless its result holds for all of them.
"""

import functools
from collections.abc import Callable

from graphsdk.ir import TensorType, dims
from graphsdk.ir.dims import Dim
from graphsdk.ir.types import Elements

Element = Dim | None


def each(function: Callable[[Element], Element], x: TensorType) -> Elements | None:
    """Apply a function to the known elements of one operand."""
    return None if x.known is None else tuple(map(function, x.known))


def pairwise(combine: Callable[[Element, Element], Element], x1: TensorType, x2: TensorType) -> Elements | None:
    """Apply a function to the known elements of two operands, of which one may be a scalar."""
    if not x1.known or not x2.known:
        return None
    count = max(len(x1.known), len(x2.known))
    left = x1.known * (count // len(x1.known))
    right = x2.known * (count // len(x2.known))
    return tuple(map(combine, left, right))


def reduced(combine: Callable[[Element, Element], Element], x: TensorType, y: TensorType) -> Elements | None:
    """Combine the known elements of x into one, if the type y of a reduction's result holds just one."""
    if not x.known or y.shape not in ((), (1,)):
        return None
    return (functools.reduce(combine, x.known),)


def negated(a: Element) -> Element:
    return dims.times(a, -1)


def minus(a: Element, b: Element) -> Element:
    return dims.plus(a, negated(b))


def is_at_least(a: Element, b: Element) -> bool:
    """Whether a >= b for every feed."""
    difference = minus(a, b)
    return difference is not None and all(coefficient >= 0 for coefficient in dims.terms(difference).values())


def larger(a: Element, b: Element) -> Element:
    if is_at_least(a, b):
        return a
    return b if is_at_least(b, a) else None


def smaller(a: Element, b: Element) -> Element:
    if is_at_least(a, b):
        return b
    return a if is_at_least(b, a) else None


def magnitude(a: Element) -> Element:
    return larger(a, negated(a))


def floor_quotient(a: Element, b: Element) -> Element:
    """Return a // b. With named sizes it is known if b divides every term that has a name, as in (4*n+3) // 2."""
    if a is None or not isinstance(b, int) or b == 0:
        return None
    if isinstance(a, int):
        return a // b
    constant = dims.terms(a).get((), 0)
    if constant.denominator != 1:
        return None
    return dims.plus(dims.quotient(minus(a, int(constant)), b), int(constant) // b)


def floor_remainder(a: Element, b: Element) -> Element:
    """Return a % b, which has the sign of b."""
    return minus(a, dims.times(floor_quotient(a, b), b))


def truncated_remainder(a: Element, b: Element) -> Element:
    """Return the remainder of a / b that has the sign of a."""
    if is_at_least(a, 0):
        return floor_remainder(a, magnitude(b))
    return minus(a, dims.times(dims.quotient(a, b), b))
