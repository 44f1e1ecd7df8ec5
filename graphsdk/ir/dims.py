"""Dimensions of shapes, and arithmetic on them.

A dimension is an int, or -1 if it is unknown, or a string that holds a polynomial in named sizes, such as "2*batch+1".
The string is always in one normal form, so two dimensions are provably equal exactly when they are ==.

An element is an entry of a shape tensor. It is like a dimension, except that -1 is an ordinary number and None means
unknown. `plus`, `times`, `over`, `quotient` and `may_be_negative` take elements; `to_element` and `from_element`
convert.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction

from graphsdk.errors import RuleError

Dim = int | str
Shape = tuple[Dim, ...]
# Each term's names, sorted, and its coefficient. "2*batch+1" is {("batch",): 2, (): 1}.
Polynomial = Mapping[tuple[str, ...], Fraction]

UNKNOWN = -1
# A longer expression counts as unknown. It would tell a reader nothing, and repeated squaring would never finish.
_LONGEST_TEXT = 200
# Arithmetic on polynomials is slow, and every layer of a model asks for the same few results.
_cached = functools.lru_cache(maxsize=4096, typed=True)


@_cached
def terms(dim: Dim) -> Polynomial:
    """Return the polynomial of a number, or of a string in the normal form."""
    if isinstance(dim, int):
        return {(): Fraction(dim)} if dim else {}
    polynomial = {}
    for sign, body in re.findall(r"([+-]?)([^+-]+)", dim):
        numerator, _, denominator = body.partition("/")
        names = numerator.split("*")
        coefficient = int(names.pop(0)) if names[0].isdecimal() else 1
        if sign == "-":
            coefficient = -coefficient
        polynomial[tuple(names)] = Fraction(coefficient, int(denominator or 1))
    return polynomial


def _from_terms(polynomial: Polynomial) -> Dim | None:
    """Return a polynomial in the normal form, or None if it is a fraction or is too long."""
    polynomial = {names: coefficient for names, coefficient in polynomial.items() if coefficient}
    has_names = any(polynomial)
    if not has_names:
        constant = polynomial.get((), Fraction(0))
        return int(constant) if constant.denominator == 1 else None
    # Terms of a higher degree come first, and those of one degree are in alphabetical order.
    ordered = sorted(polynomial, key=lambda names: (-len(names), names))
    text = "".join(_term_text(names, polynomial[names]) for names in ordered)
    return text.removeprefix("+") if len(text) <= _LONGEST_TEXT else None


def _term_text(names: tuple[str, ...], coefficient: Fraction) -> str:
    """Return one term with its sign, such as "+batch" or "-3*n/2"."""
    sign = "-" if coefficient < 0 else "+"
    factors = list(names)
    if abs(coefficient.numerator) != 1 or not names:
        factors.insert(0, str(abs(coefficient.numerator)))
    divisor = "" if coefficient.denominator == 1 else f"/{coefficient.denominator}"
    return sign + "*".join(factors) + divisor


@_cached
def parse(text: str) -> Dim:
    """Return the dimension that a user's text stands for, in the normal form."""
    compact = re.sub(r"\s*([-+*/])\s*", r"\1", text)
    factor = r"(?:[^\W\d]\w*|\d{1,18})"  # a name or a number
    term = rf"{factor}(?:\*{factor})*(?:/[1-9]\d{{0,17}})?"  # factors, and perhaps a number that divides them
    result: Dim | None = None
    if len(compact) <= _LONGEST_TEXT and re.fullmatch(rf"-?{term}(?:[+-]{term})*", compact):
        result = 0
        for sign, body in re.findall(r"([+-]?)([^+-]+)", compact):
            numerator, _, denominator = body.partition("/")
            product: Dim | None = -1 if sign == "-" else 1
            for word in numerator.split("*"):
                product = times(product, int(word) if word.isdecimal() else word)
            result = plus(result, over(product, int(denominator or 1)))
    if result is None:
        raise RuleError(f'{text!r} is not a dimension; write a name or an expression such as "2*batch+1"')
    return result


@_cached
def plus(a: Dim | None, b: Dim | None) -> Dim | None:
    """Return the sum of two elements."""
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    total = dict(terms(a))
    for names, coefficient in terms(b).items():
        total[names] = total.get(names, 0) + coefficient
    return _from_terms(total)


@_cached
def times(a: Dim | None, b: Dim | None) -> Dim | None:
    """Return the product of two elements."""
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    total: dict[tuple[str, ...], Fraction] = {}
    for left, left_coefficient in terms(a).items():
        for right, right_coefficient in terms(b).items():
            names = tuple(sorted(left + right))
            total[names] = total.get(names, 0) + left_coefficient * right_coefficient
    return _from_terms(total)


@_cached
def over(a: Dim | None, b: Dim | None) -> Dim | None:
    """Return a / b for two elements, where the caller knows that there is no remainder."""
    if a is None or b is None or b == 0:
        return None
    if a == b:
        return 1
    if len(terms(b)) != 1:  # Division by a sum is not attempted.
        return None
    ((divisors, scale),) = terms(b).items()
    quotient = {}
    for names, coefficient in terms(a).items():
        rest = list(names)
        for name in divisors:
            if name not in rest:
                return None
            rest.remove(name)
        quotient[tuple(rest)] = coefficient / scale
    return _from_terms(quotient)


@_cached
def quotient(a: Dim | None, b: Dim | None) -> Dim | None:
    """Return a / b for two elements, rounded toward zero.

    With named sizes, the result is known only if no feed can leave a remainder or divide by zero.
    """
    if a is None or not isinstance(b, int) or b == 0:
        return None
    if isinstance(a, int):
        return int(Fraction(a, b))
    is_exact = all((coefficient / b).denominator == 1 for coefficient in terms(a).values())
    return over(a, b) if is_exact else None


def may_be_negative(element: Dim | None) -> bool:
    """Return whether an element is an expression that some feed could make negative, such as "n-3"."""
    return isinstance(element, str) and any(coefficient < 0 for coefficient in terms(element).values())


def to_element(dim: Dim) -> Dim | None:
    return None if dim == UNKNOWN else dim


def from_element(element: Dim | None) -> Dim:
    return UNKNOWN if element is None else element


def total(dims: Iterable[Dim]) -> Dim:
    """Return the sum of the dimensions."""
    return from_element(functools.reduce(plus, map(to_element, dims), to_element(0)))


def product(dims: Iterable[Dim]) -> Dim:
    """Return the product of the dimensions."""
    return from_element(functools.reduce(times, map(to_element, dims), to_element(1)))


def divide(dim: Dim, parts: Dim, what: str) -> Dim:
    """Divide a dimension into equal parts, or raise a RuleError that calls it `what`."""
    if is_static(dim) and is_static(parts):
        is_divisible = parts != 0 and int(dim) % int(parts) == 0
        if not is_divisible:
            raise RuleError(f"{what} must divide by {parts}, but it is {dim}")
    return from_element(over(to_element(dim), to_element(parts)))


def is_static(dim: Dim) -> bool:
    """Return whether the dimension is a known number."""
    return isinstance(dim, int) and dim >= 0


def differ(a: Dim, b: Dim) -> bool:
    """Return whether two dimensions are provably different. What cannot be proved is checked when the graph runs."""
    if a == b or UNKNOWN in (a, b):
        return False
    difference = plus(a, times(b, -1))
    return isinstance(difference, int)  # It cannot be 0, because equal dimensions are ==.


def shapes_differ(a: Shape | None, b: Shape | None) -> bool:
    """Return whether two shapes are provably different. None is a shape of unknown rank."""
    if a is None or b is None:
        return False
    return len(a) != len(b) or any(map(differ, a, b))


def merge(a: Dim, b: Dim, what: str) -> Dim:
    """Return the more precise of two dimensions that must be equal, or raise a RuleError that calls them `what`."""
    if differ(a, b):
        raise RuleError(f"{what} must be equal, but they are {a} and {b}")
    return b if a == UNKNOWN or is_static(b) else a


def broadcast(a: Shape | None, b: Shape | None) -> Shape | None:
    """Return the shape that two shapes broadcast to, by numpy's rules. None is a shape of unknown rank."""
    if a is None or b is None:
        return None
    if a == b or not b:
        return a
    rank = max(len(a), len(b))
    padded_a = (1,) * (rank - len(a)) + a
    padded_b = (1,) * (rank - len(b)) + b
    result = []
    for left, right in zip(padded_a, padded_b, strict=True):
        if left == 1:
            result.append(right)
        elif right == 1 or left == right:
            result.append(left)
        elif is_static(left) and is_static(right):
            raise RuleError(
                f"the shapes {show(a)} and {show(b)} do not broadcast: {left} and {right} differ, and neither is 1"
            )
        elif is_static(left):
            result.append(left)
        elif is_static(right):
            result.append(right)
        else:
            result.append(UNKNOWN)  # Either of the two may turn out to be 1.
    return tuple(result)


def show(shape: Iterable[Dim | None] | None) -> str:
    """Return a shape as messages print it, such as "[batch, 64]", or "[...]" if its rank is unknown."""
    if shape is None:
        return "[...]"
    return "[" + ", ".join(str(from_element(dim)) for dim in shape) + "]"
