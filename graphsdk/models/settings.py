"""Reading the keys of a model's JSON file or GGUF metadata, so that each is followed, refused or reported by name."""

import json
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models.value_rules import COUNT, RATE, RULE_OF_TYPE, ValueRule

REQUIRED: Any = object()  # the default of a key that must be present
GGUF_PLACE = "its metadata"  # what messages call the keys of a GGUF file


class Settings:
    """The keys and values of one file. A null counts as an absent key.

    `get` checks one value as it is read, and `check` checks many against a table. `raw`, `get`, `count`, `rate` and
    `refuse` remember their keys, so that `warn_of_unread` can report the others.
    """

    def __init__(self, values: dict[str, Any], model: str, place: str) -> None:
        """Wrap the values. Messages name the `model`, and the `place` of the values, such as config.json."""
        self.values = values
        self.model = model
        self.place = place
        self._read: set[str] = set()

    def raw(self, key: str) -> Any:
        """Return a value without checking it, or None if the key is absent."""
        self._read.add(key)
        return self.values.get(key)

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """Return a value, which must have the type `kind`. A number must also be above 0."""
        value = self.raw(key)
        if value is None and default is not REQUIRED:
            return default
        rule = RULE_OF_TYPE[kind]
        if not rule.accepts(value):
            raise self.invalid(key, rule.wanted)
        return value

    def count(self, key: str) -> int:
        """Return a whole number that must be present. Unlike with `get`, it may be 0."""
        value = self.raw(key)
        if not COUNT.accepts(value):
            raise self.invalid(key, COUNT.wanted)
        return int(value)

    def rate(self, key: str, default: float) -> float:
        """Return the share of elements that a dropout zeroes."""
        value = self.raw(key)
        if value is None:
            return default
        if not RATE.accepts(value):
            raise self.invalid(key, RATE.wanted)
        return float(value)

    def section(self, key: str) -> "Settings":
        """Return the settings in the JSON object under a key. They are empty if the key is absent."""
        return Settings(self.get(key, dict, {}), self.model, f"{key} of {self.place}")

    def with_prefix(self, prefix: str) -> dict[str, Any]:
        """Return the values whose keys start with `prefix`, under their keys without it. They are not checked."""
        return {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}

    def check(
        self, rules: Mapping[str, ValueRule], *, prefix: str = "", required: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Return `with_prefix(prefix)`, after checking that the required keys exist and that all follow their rules."""
        found = self.with_prefix(prefix)
        for key in required:
            if key not in found:
                raise self.missing(prefix + key)
        for key, value in found.items():
            if key in rules and not rules[key].accepts(value):
                raise self.invalid(prefix + key, rules[key].wanted)
        return found

    def refuse(self, **usual: Any) -> None:
        """Raise an error if one of these keys is set to anything but the given value, which is the supported one."""
        for key, usual_value in usual.items():
            value = self.raw(key)
            is_unset = value is None or (usual_value is None and value in ({}, []))
            if not is_unset and value != usual_value:
                raise self.unsupported(key, value, f"only {json.dumps(usual_value)}")

    def warn_of_unread(self, harmless: Collection[str] = ()) -> None:
        """Warn of the keys that nothing has read. They are not refused, because it is unknown whether they matter."""
        unread = [
            key
            for key, value in self.values.items()
            if value is not None and key not in self._read and key not in harmless
        ]
        if unread:
            warnings.warn(
                f"{self.model}: graphsdk does not follow {name_some(unread)} in {self.place}; "
                "if the model depends on that, the results are wrong",
                stacklevel=2,
            )

    def missing(self, key: str) -> ModelError:
        """Return the error for a key that must be present."""
        return ModelError(f"{self.model} lacks the key {key}; get the file again, or make it from the original model")

    def invalid(self, key: str, wanted: str) -> ModelError:
        """Return the error for a malformed value. `wanted` ends the sentence "the key must be ..."."""
        found = f"{self.values[key]!r:.60}" if self.values.get(key) is not None else "missing"
        return ModelError(f"{self.model}: {key} in {self.place} must be {wanted}; it is {found}")

    def unsupported(self, key: str, value: Any, supported: str) -> ModelError:
        """Return the error for a valid value that graphsdk cannot follow. `supported` says what it can follow."""
        return ModelError(
            f"{self.model}: {key} = {value!r:.80} in {self.place} is not implemented; graphsdk supports {supported}"
        )


def name_some(names: Sequence[str], most: int = 8) -> str:
    """List the first few names for a message, as in "a, b and 3 more"."""
    shown = ", ".join(name[:100] for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
