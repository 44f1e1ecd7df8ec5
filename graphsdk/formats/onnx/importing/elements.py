"""Arithmetic and logic on the elements of shapes. Each function gives None if only the run can tell the result."""

import math
from collections.abc import Callable

from graphsdk.formats.onnx.importing.values import Element, RunElement
from graphsdk.ir import dims


def _expression(element: Element) -> dims.Dim | None:
    return None if isinstance(element, RunElement) else element


def bounds(element: Element | None) -> tuple[float, float]:
    """Return the least and the greatest value that an element can have, since no size is negative."""
    if element is None or isinstance(element, RunElement):
        return (0 if element and element.is_size else -math.inf), math.inf
    if not isinstance(element, str):
        return element, element
    terms = dims.terms(element)
    constant = float(terms.get((), 0))
    coefficients = [coefficient for names, coefficient in terms.items() if names]
    return (constant if min(coefficients) > 0 else -math.inf), (constant if max(coefficients) < 0 else math.inf)


def _plus(a: Element, b: Element) -> dims.Dim | None:
    return dims.plus(_expression(a), _expression(b))


def _times(a: Element, b: Element) -> dims.Dim | None:
    return dims.times(_expression(a), _expression(b))


def minus(a: Element, b: Element) -> dims.Dim | None:
    return dims.plus(_expression(a), _times(b, -1))


def _quotient(a: Element, b: Element) -> dims.Dim | None:
    if not isinstance(b, str):
        return dims.quotient(_expression(a), _expression(b))
    return dims.quotient(dims.over(_expression(a), b), 1)  # Dividing by 1 drops a result that has a fraction.


def _remainder(a: Element, b: Element) -> int | None:
    quotient = _quotient(a, b)
    return 0 if quotient is not None and _times(quotient, b) == a else None


def is_less(a: Element, b: Element) -> bool | None:
    difference = minus(a, b)
    if difference is None:
        (least_a, greatest_a), (least_b, greatest_b) = bounds(a), bounds(b)
        least, greatest = least_a - greatest_b, greatest_a - least_b
    else:
        least, greatest = bounds(difference)
    if greatest < 0:
        return True
    return False if least >= 0 else None


def is_at_most(a: Element, b: Element) -> bool | None:
    is_greater = is_less(b, a)
    return None if is_greater is None else not is_greater


def _is_equal(a: Element, b: Element) -> bool | None:
    if a == b:
        return True
    return False if is_less(a, b) or is_less(b, a) else None


def _choose(condition: Element | None, if_true: Element, if_false: Element) -> Element | None:
    if condition is None or isinstance(condition, RunElement):
        return None
    return if_true if condition else if_false


def _minimum(a: Element, b: Element) -> Element | None:
    return a if is_at_most(a, b) else _choose(is_at_most(b, a), b, a)


def _maximum(a: Element, b: Element) -> Element | None:
    return b if is_at_most(a, b) else _choose(is_at_most(b, a), a, b)


# By the name of the ONNX operator.
ELEMENT_FUNCTIONS: dict[str, Callable[..., Element | None]] = {
    "Add": _plus,
    "Sub": minus,
    "Mul": _times,
    "Div": _quotient,
    "Mod": _remainder,
    "Neg": lambda a: minus(0, a),
    "Abs": lambda a: a if is_at_most(0, a) else None,
    "Min": _minimum,
    "Max": _maximum,
    "Equal": _is_equal,
    "Less": is_less,
    "LessOrEqual": is_at_most,
    "Greater": lambda a, b: is_less(b, a),
    "GreaterOrEqual": lambda a, b: is_at_most(b, a),
    "Where": _choose,
}
