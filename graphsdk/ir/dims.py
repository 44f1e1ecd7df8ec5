"""Dimensions: an int, -1 for unknown, or text that is a polynomial in named sizes, such as "2*batch+1".

The text is always in one normal form, so two dimensions are provably equal exactly when they are ==.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction

from graphsdk.errors import RuleError

Dim = int | str
Shape = tuple[Dim, ...]
Polynomial = Mapping[tuple[str, ...], Fraction]  # sorted names of a term -> its coefficient

UNKNOWN = -1
# Past this length an expression tells a reader nothing, and squaring it again and again would not end.
_LONGEST_TEXT = 200


@functools.lru_cache(maxsize=4096)
def terms(dim: Dim) -> Polynomial:
    if isinstance(dim, int):
        return {(): Fraction(dim)} if dim else {}
    polynomial = {}
    for sign, body in re.findall(r"([+-]?)([^+-]+)", dim):
        numerator, _, denominator = body.partition("/")
        names = numerator.split("*")
        count = int(names.pop(0)) if names[0].isdecimal() else 1
        polynomial[tuple(names)] = Fraction(-count if sign == "-" else count, int(denominator or 1))
    return polynomial


def _from_terms(polynomial: Polynomial) -> Dim | None:
    polynomial = {names: count for names, count in polynomial.items() if count}
    if not any(polynomial):
        constant = polynomial.get((), Fraction(0))
        return int(constant) if constant.denominator == 1 else None
    text = ""
    for names, count in sorted(polynomial.items(), key=lambda term: (-len(term[0]), term[0])):
        factors = [str(abs(count.numerator))] * (abs(count.numerator) != 1 or not names) + list(names)
        text += "+-"[count < 0] + "*".join(factors) + f"/{count.denominator}" * (count.denominator != 1)
    return text.removeprefix("+") if len(text) <= _LONGEST_TEXT else None


def parse(text: str) -> Dim:
    """A dimension from text that a user wrote."""
    compact = re.sub(r"\s*([-+*/])\s*", r"\1", text)
    factor = r"(?:[^\W\d]\w*|\d{1,18})"
    term = rf"{factor}(?:\*{factor})*(?:/[1-9]\d{{0,17}})?"
    total: Dim | None = None
    if len(compact) <= _LONGEST_TEXT and re.fullmatch(rf"-?{term}(?:[+-]{term})*", compact):
        total = 0
        for sign, body in re.findall(r"([+-]?)([^+-]+)", compact):
            numerator, _, denominator = body.partition("/")
            product: Dim | None = -1 if sign == "-" else 1
            for word in numerator.split("*"):
                product = times(product, int(word) if word.isdecimal() else word)
            total = plus(total, over(product, int(denominator or 1)))
    if total is None:
        raise RuleError(f'{text!r} is not a dimension; write a name or an expression such as "2*batch+1"')
    return total


# The next five work on the elements of shape tensors, where -1 is a number and None is unknown.


def plus(a: Dim | None, b: Dim | None) -> Dim | None:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    total = dict(terms(a))
    for names, count in terms(b).items():
        total[names] = total.get(names, 0) + count
    return _from_terms(total)


def times(a: Dim | None, b: Dim | None) -> Dim | None:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    total: dict[tuple[str, ...], Fraction] = {}
    for left, left_count in terms(a).items():
        for right, right_count in terms(b).items():
            names = tuple(sorted(left + right))
            total[names] = total.get(names, 0) + left_count * right_count
    return _from_terms(total)


def over(a: Dim | None, b: Dim | None) -> Dim | None:
    """a / b where the caller knows that it leaves no remainder."""
    if a is None or b is None or b == 0:
        return None
    if a == b:
        return 1
    if len(terms(b)) != 1:
        return None
    ((divisors, scale),) = terms(b).items()
    quotient = {}
    for names, count in terms(a).items():
        rest = list(names)
        for name in divisors:
            if name not in rest:
                return None
            rest.remove(name)
        quotient[tuple(rest)] = count / scale
    return _from_terms(quotient)


def quotient(a: Dim | None, b: Dim | None) -> Dim | None:
    """a / b rounded toward zero. With names it is known only if no feed can leave a remainder, or divide by zero."""
    if a is None or not isinstance(b, int) or b == 0:
        return None
    if isinstance(a, int):
        return int(Fraction(a, b))
    is_exact = all((count / b).denominator == 1 for count in terms(a).values())
    return over(a, b) if is_exact else None


def may_be_negative(element: Dim | None) -> bool:
    """Whether it is an expression in names that some feed could make negative, such as "n-3"."""
    return isinstance(element, str) and any(count < 0 for count in terms(element).values())


def to_element(dim: Dim) -> Dim | None:
    return None if dim == UNKNOWN else dim


def from_element(element: Dim | None) -> Dim:
    return UNKNOWN if element is None else element


def total(dims: Iterable[Dim]) -> Dim:
    return from_element(functools.reduce(plus, map(to_element, dims), to_element(0)))


def product(dims: Iterable[Dim]) -> Dim:
    return from_element(functools.reduce(times, map(to_element, dims), to_element(1)))


def divide(dim: Dim, parts: Dim, what: str) -> Dim:
    if is_static(dim) and is_static(parts) and (parts == 0 or int(dim) % int(parts)):
        raise RuleError(f"{what} must divide by {parts}, but it is {dim}")
    return from_element(over(to_element(dim), to_element(parts)))


def is_static(dim: Dim) -> bool:
    return isinstance(dim, int) and dim >= 0


def differ(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are provably different. What cannot be proved is checked when the feeds come."""
    if a == b or UNKNOWN in (a, b):
        return False
    return isinstance(plus(a, times(b, -1)), int)


def shapes_differ(a: Shape | None, b: Shape | None) -> bool:
    return a is not None and b is not None and (len(a) != len(b) or any(map(differ, a, b)))


def merge(a: Dim, b: Dim, what: str) -> Dim:
    """The better known of two dimensions that have to be equal."""
    if differ(a, b):
        raise RuleError(f"{what} must be equal, but they are {a} and {b}")
    return b if a == UNKNOWN or is_static(b) else a


def broadcast(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None:
        return None
    if a == b or not b:
        return a
    pad = len(b) - len(a)
    result = []
    for left, right in zip((1,) * pad + a, (1,) * -pad + b, strict=True):
        if left == right or 1 in (left, right):
            result.append(right if left == 1 else left)
        elif is_static(left) and is_static(right):
            raise RuleError(
                f"the shapes {show(a)} and {show(b)} do not broadcast: {left} and {right} differ, and neither is 1"
            )
        else:
            result.append(left if is_static(left) else right if is_static(right) else UNKNOWN)
    return tuple(result)


def show(shape: Iterable[Dim | None] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(str(from_element(dim)) for dim in shape)}]"
