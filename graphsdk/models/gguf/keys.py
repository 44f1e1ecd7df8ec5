"""Checking a GGUF file's keys against what each must hold."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from graphsdk.errors import ModelError


class Rule(NamedTuple):
    wanted: str  # completes "the key must be ..."
    accepts: Callable[[Any], bool]


def whole_number(lowest: int, highest: int) -> Rule:
    return Rule(
        f"a whole number from {lowest} to {highest}", lambda value: type(value) is int and lowest <= value <= highest
    )


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def matching(pattern: str) -> Rule:
    return Rule(f"like {pattern}", lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value)))


def list_of(items: str, rule: Rule) -> Rule:
    return Rule(f"a list of {items}", lambda value: isinstance(value, list) and all(map(rule.accepts, value)))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and not math.isnan(value)


SIZE = whole_number(1, 2**31 - 1)
TOKEN_ID = whole_number(0, 2**32 - 1)
TOKEN_IDS = list_of("token ids", TOKEN_ID)
NUMBER = Rule("a number", _is_number)
POSITIVE = Rule("a finite number above 0", lambda value: _is_number(value) and 0 < value < math.inf)
NOT_NEGATIVE = Rule("a finite number from 0 up", lambda value: _is_number(value) and 0 <= value < math.inf)
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("a string", lambda value: isinstance(value, str))
HARMLESS = Rule("anything", lambda value: True)  # for a key that changes neither numbers nor text


def section(fields: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The keys that start with `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}


def checked_section(
    model: str, fields: Mapping[str, Any], prefix: str, rules: Mapping[str, Rule], required: Iterable[str] = ()
) -> dict[str, Any]:
    """A section in which the keys that have a rule are checked."""
    found = section(fields, prefix)
    for key in required:
        if key not in found:
            raise missing_key(model, prefix + key)
    for key, value in found.items():
        if key in rules and not rules[key].accepts(value):
            raise ModelError(f"{model}: {prefix}{key} must be {rules[key].wanted}; it is {value!r:.60}")
    return found


def missing_key(model: str, key: str) -> ModelError:
    return ModelError(f"{model} lacks the key {key}; get the file again, or make it from the original model")


def not_implemented(model: str, key: str, value: Any, supported: str) -> ModelError:
    return ModelError(f"{model}: {key} = {value!r:.60} is not implemented; graphsdk has {supported}")
