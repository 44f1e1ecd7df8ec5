"""Reading a JSON document field by field, while recording everything that is wrong with it."""

import dataclasses
import ipaddress
import json
import re
from collections.abc import Sequence
from typing import Any

from graphsdk.errors import suggestion

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_WHOLE_NUMBER = re.compile(r"([0-9]{1,10})(?:\.0)?")
_SHOWN_CHARACTERS = 80


@dataclasses.dataclass
class Problems:
    """The messages about one rank table."""

    errors: list[str] = dataclasses.field(default_factory=list)  # graphsdk cannot use the table.
    warnings: list[str] = dataclasses.field(default_factory=list)  # graphsdk can use it, but HCCL would refuse it.
    notes: list[str] = dataclasses.field(default_factory=list)  # The table is valid, but this is worth knowing.


class JsonObject(dict[str, Any]):
    """A JSON object that remembers which keys were read, and which appear twice with different values.

    The json module would silently keep the last of two such values.
    """

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.conflicts = {key for key, value in pairs if self[key] is not value and self[key] != value}
        self.keys_read: set[str] = set()


def as_json(value: object) -> str:
    """Return a value as JSON, shortened to fit into a message."""
    if isinstance(value, str):
        value = value[:_SHOWN_CHARACTERS]
    return json.dumps(value, ensure_ascii=False)[:_SHOWN_CHARACTERS]


class Field:
    """One place in the document, with its path, such as $.server_list[0].server_id.

    A field exists even where the document has nothing. It is then false, and its value is None. The methods that check
    a field never raise: they record a message that starts with the path and the value, and carry on.
    """

    def __init__(
        self, value: Any, path: str, problems: Problems, owner: JsonObject | None = None, *, is_lenient: bool = False
    ) -> None:
        self.value = value
        self.path = path
        self._problems = problems
        self._owner = owner
        self._is_lenient = is_lenient

    def __getitem__(self, key: str) -> "Field":
        owner = self.value if isinstance(self.value, JsonObject) else JsonObject([])
        owner.keys_read.add(key)
        field = Field(owner.get(key), f"{self.path}.{key}", self._problems, owner, is_lenient=self._is_lenient)
        if key in owner.conflicts:
            field.error("the key appears twice, with different values; keep one")
        return field

    def __bool__(self) -> bool:
        return self.value is not None

    def optional(self, key: str) -> "Field":
        """Return a field that may be left out, and warn if it is null instead."""
        field = self[key]
        if field.is_null:
            field.warn("HCCL takes no null; leave the field out")
        return field

    def lenient(self) -> "Field":
        """Return this field with all errors in it turned into warnings, for data that graphsdk does not need."""
        return Field(self.value, self.path, self._problems, self._owner, is_lenient=True)

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_null(self) -> bool:
        """Whether the document has an explicit null here, as opposed to nothing."""
        return self.value is None and (self._owner is None or self.key in self._owner)

    def error(self, remedy: str) -> None:
        messages = self._problems.warnings if self._is_lenient else self._problems.errors
        messages.append(self._message(remedy))

    def warn(self, remedy: str) -> None:
        self._problems.warnings.append(self._message(remedy))

    def note(self, remark: str) -> None:
        self._problems.notes.append(self._message(remark))

    def set_to(self, value: object) -> str:
        """Return the advice to give this field that value, such as 'write "1.0"' or 'add "version": "1.0"'."""
        if self or self.is_null:
            return f"write {as_json(value)}"
        return f'add "{self.key}": {as_json(value)}'

    def _message(self, remedy: str) -> str:
        if isinstance(self.value, dict):
            found = "an object"
        elif isinstance(self.value, list):
            found = "a list"
        elif self._owner is None or self.key in self._owner:
            found = as_json(self.value)
        else:
            unknown_keys = [key for key in self._owner if key not in self._owner.keys_read]
            found = "missing" + suggestion(self.key, unknown_keys).replace("did you mean", "it has")
        return f"{self.path} is {found}: {remedy}".encode(errors="replace").decode()

    def elements(self) -> list["Field"]:
        """Return the elements of a list, or no elements if this is not a list."""
        values = self.value if isinstance(self.value, list) else []
        return [
            Field(value, f"{self.path}[{index}]", self._problems, is_lenient=self._is_lenient)
            for index, value in enumerate(values)
        ]

    def objects(self, what: str, at_most: int | None = None) -> list["Field"]:
        """Check that this is a list of objects and is not empty, and return them. `what` names one of them."""
        elements = self.elements()
        if not elements:
            self.error(f"give a list of at least one {what}")
        if at_most is not None and len(elements) > at_most:
            self.warn(f"it has {len(elements)} entries, and HCCL takes at most {at_most}; shorten it")
        for element in elements:
            if not isinstance(element.value, dict):
                element.error(f"give an object that describes the {what}")
        return [element for element in elements if isinstance(element.value, dict)]

    def as_number(self) -> int | None:
        """Return the whole number here, whether or not it is in quotes, or else None. No problem is recorded."""
        if type(self.value) not in (str, int, float):
            return None
        match = _WHOLE_NUMBER.fullmatch(str(self.value).strip())
        return int(match[1]) if match else None

    def number(self, *, quoted: bool, within: range | None = None) -> int | None:
        """Check and return a whole number, which the dialect wants in quotes if `quoted`.

        Wrong quotes and a number outside `within` are only warnings, because they matter to HCCL and not to graphsdk.
        """
        number = self.as_number()
        wanted = f"from {within[0]} to {within[-1]}" if within else "from 0 up"
        remedy = f"give a whole number {wanted}, {'in' if quoted else 'without'} quotes"
        expected = str(number) if quoted else number
        if number is None:
            self.error(remedy)
        elif within and number not in within:
            self.warn(remedy)
        elif type(self.value) is not type(expected) or self.value != expected:
            self.warn(f"HCCL wants a {'string' if quoted else 'number'} here; {self.set_to(expected)}")
        return number

    def label(self, may_be_empty: bool = False) -> str | None:
        """Check and return a name, which should be a string."""
        if type(self.value) is int:
            self.warn(f"HCCL wants a string here; {self.set_to(str(self.value))}")
        elif not isinstance(self.value, str) or not (self.value or may_be_empty):
            self.error("give a string" if may_be_empty else "give a name that is not empty")
            return None
        return str(self.value)

    def expect_one_of(self, choices: Sequence[str], reason: str) -> None:
        """Warn, giving this reason, if the value is not one of the choices."""
        if self.value not in choices:
            self.warn(f"{reason}; {', or '.join(map(self.set_to, choices))}")

    def addresses(self, alternative: str | None = None, may_be_several: bool = False) -> list[IPAddress]:
        """Check and return the IP addresses here, which are separated by commas.

        If the value is no address, the warning offers `alternative` as a second remedy.
        """
        parts = [part.strip() for part in str(self.value).split(",")]
        try:
            addresses = [ipaddress.ip_address(part) for part in parts]
        except ValueError:
            remedy = "give the real one" if alternative is None else f"give the real one, or {alternative}"
            self.warn(f"that is not an IP address; {remedy}")
            return []
        if len(parts) > 1 and not may_be_several:
            self.warn(f"HCCL takes one address here; {self.set_to(parts[0])}")
        elif ",".join(parts) != self.value:
            self.warn("HCCL takes no spaces around an address; remove the spaces")
        return addresses
