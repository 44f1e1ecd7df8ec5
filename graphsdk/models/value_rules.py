"""Rules for the values in a model's files, each with the words that an error message uses for it."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from graphsdk.support.text import is_unicode


class ValueRule(NamedTuple):
    """What a key's value must be."""

    wanted: str  # the end of the sentence "the key must be ..."
    accepts: Callable[[Any], bool]


def whole_number(lowest: int, highest: int) -> ValueRule:
    return ValueRule(
        f"a whole number from {lowest} to {highest}", lambda value: type(value) is int and lowest <= value <= highest
    )


def one_of(*choices: str) -> ValueRule:
    return ValueRule(f"one of {', '.join(choices)}", lambda value: value in choices)


def matching(pattern: str) -> ValueRule:
    """Return the rule for a string that matches a regular expression."""
    return ValueRule(f"like {pattern}", lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value)))


def list_of(items: str, rule: ValueRule) -> ValueRule:
    """Return the rule for a list whose items all follow `rule`. Messages call them `items`."""
    return ValueRule(f"a list of {items}", lambda value: isinstance(value, list) and all(map(rule.accepts, value)))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and not math.isnan(value)


SIZE = whole_number(1, 2**31 - 1)
COUNT = whole_number(0, 2**31 - 1)
TOKEN_ID = whole_number(0, 2**32 - 1)
TOKEN_IDS = list_of("token ids", TOKEN_ID)
NUMBER = ValueRule("a number", _is_number)
POSITIVE = ValueRule("a finite number above 0", lambda value: _is_number(value) and 0 < value < math.inf)
NOT_NEGATIVE = ValueRule("a finite number from 0 up", lambda value: _is_number(value) and 0 <= value < math.inf)
RATE = ValueRule("a number from 0 to below 1", lambda value: _is_number(value) and 0 <= value < 1)
FLAG = ValueRule("true or false", lambda value: isinstance(value, bool))
TEXT = ValueRule("a string", lambda value: isinstance(value, str))
HARMLESS = ValueRule("anything", lambda value: True)  # for a key that affects neither the numbers nor the text

_SMALLEST_FLOAT = 1e-30  # These two are well within the range of fp32.
_LARGEST_FLOAT = 1e30

# The rule for a JSON value that is asked for by its Python type.
RULE_OF_TYPE: dict[type, ValueRule] = {
    int: SIZE,
    float: ValueRule(
        f"a number from {_SMALLEST_FLOAT} to {_LARGEST_FLOAT}",
        lambda value: type(value) in (int, float) and _SMALLEST_FLOAT <= value <= _LARGEST_FLOAT,
    ),
    bool: FLAG,
    str: ValueRule("a string", lambda value: isinstance(value, str) and is_unicode(value)),
    list: ValueRule("a list", lambda value: type(value) is list),
    dict: ValueRule("an object", lambda value: type(value) is dict),
}
