"""The keys of one of a model's files: read with a check of their type, and all accounted for."""

import json
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.support.text import is_unicode

REQUIRED: Any = object()

_LARGEST_INT = 2**31 - 1
_SMALLEST_FLOAT, _LARGEST_FLOAT = 1e-30, 1e30  # well within fp32
_DESCRIPTIONS = {
    int: f"a whole number from 1 to {_LARGEST_INT}",
    float: f"a number from {_SMALLEST_FLOAT} to {_LARGEST_FLOAT}",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class Settings:
    """It remembers which keys were read, so that the others can be reported. A null counts as an absent key."""

    def __init__(self, values: dict[str, Any], model: str, place: str) -> None:
        self.values = values
        self.model = model
        self.place = place  # where the values stand, as messages name it
        self._read: set[str] = set()

    def raw(self, key: str) -> Any:
        """The value, unchecked, or None."""
        self._read.add(key)
        return self.values.get(key)

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """The value, which must be of this kind. Numbers must be above 0."""
        value = self.raw(key)
        if value is None and default is not REQUIRED:
            return default
        if not _is_of_kind(value, kind):
            raise self.invalid(key, _DESCRIPTIONS[kind])
        return value

    def section(self, key: str) -> "Settings":
        """The object under a key. It is empty if the key is absent."""
        return Settings(self.get(key, dict, {}), self.model, f"{key} of {self.place}")

    def refuse(self, **usual: Any) -> None:
        """Refuse settings that would change the results, unless they have these values."""
        for key, usual_value in usual.items():
            value = self.raw(key)
            is_unset = value is None or (usual_value is None and value in ({}, []))
            if not is_unset and value != usual_value:
                raise self.unsupported(key, value, f"only {json.dumps(usual_value)}")

    def warn_of_unread(self, harmless: Collection[str] = ()) -> None:
        """Name the keys that nothing has read. Nobody can tell whether they matter, so they are not refused."""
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

    def invalid(self, key: str, wanted: str) -> ModelError:
        found = f"{self.values[key]!r:.60}" if self.values.get(key) is not None else "missing"
        return ModelError(f"{self.model}: {key} in {self.place} must be {wanted}; it is {found}")

    def unsupported(self, key: str, value: Any, supported: str) -> ModelError:
        return ModelError(
            f"{self.model}: {key} = {value!r:.80} in {self.place} is not implemented; graphsdk has {supported}"
        )


def name_some(names: Sequence[str], most: int = 8) -> str:
    """As in "a, b and 3 more"."""
    shown = ", ".join(name[:100] for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind is int:
        return type(value) is int and 1 <= value <= _LARGEST_INT
    if kind is float:
        return type(value) in (int, float) and bool(_SMALLEST_FLOAT <= value <= _LARGEST_FLOAT)
    if kind is str:
        return isinstance(value, str) and is_unicode(value)
    return type(value) is kind
