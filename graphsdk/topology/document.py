"""JSON as people save it, read field by field with a record of everything that is wrong."""

import dataclasses
import ipaddress
import json
import re
from collections.abc import Iterable
from typing import Any

from graphsdk.errors import suggestion

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_ODD_SPACE = re.compile(rf"({_STRING})|[\u00a0\u3000\u200b\ufeff\x1a]")


@dataclasses.dataclass
class Problems:
    errors: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)  # usable here, but HCCL would refuse it


class _Object(dict[str, Any]):
    """Remembers keys that stand twice with different values, of which json keeps the last without a word."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.conflicts = {key for key, value in pairs if self[key] is not value and self[key] != value}


def parse(data: bytes, problems: Problems) -> "Field | None":
    text = _decode(data, problems).replace("\r\n", "\n").replace("\r", "\n")
    for pattern, what in ((_COMMENT, "comment"), (_ODD_SPACE, "non-ASCII space"), (_TRAILING_COMMA, "trailing comma")):
        if first := next((match for match in pattern.finditer(text) if not match[1]), None):
            line = text.count("\n", 0, first.start()) + 1
            problems.warnings.append(f"line {line}: a {what}, which strict JSON does not allow; remove each one")
            # Blanks of the same size keep the line and column of any later error true.
            text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        return Field(json.loads(text, object_pairs_hook=_Object), "$", problems)
    except json.JSONDecodeError as error:
        found = text[error.pos :].strip()[:20]
        detail = (
            f"{error.msg}, at {found!r}" if found else "the file is cut short" if text.strip() else "the file is empty"
        )
        problems.warnings.clear()
        problems.errors.append(
            f"line {error.lineno}, column {error.colno}: not JSON ({detail}); "
            "mend it, or write a table with `graphsdk rank-table new`"
        )
    except (RecursionError, ValueError):
        problems.errors.append("the JSON nests too deep or holds an endless number; is it the right file?")
    return None


def _decode(data: bytes, problems: Problems) -> str:
    encoding = json.detect_encoding(data)
    # Tables from Chinese Windows come in GBK, and Latin-1 takes any bytes at all.
    for candidate in (encoding, "gb18030", "latin-1"):
        try:
            text = data.decode(candidate)
        except UnicodeError:
            continue
        break
    if not candidate.startswith("utf-8"):
        name = candidate.upper() if candidate == encoding else "a legacy encoding"
        problems.warnings.append(f"the file is in {name}; save it as UTF-8")
    return text


class Field:
    """One place in the document. A value of None means that nothing is there."""

    def __init__(self, value: Any, path: str, problems: Problems, siblings: Iterable[str] = ()) -> None:
        self.value = value
        self.path = path
        self._problems = problems
        self._siblings = siblings

    def __getitem__(self, key: str) -> "Field":
        entries = self.value if isinstance(self.value, dict) else {}
        field = Field(entries.get(key), f"{self.path}.{key}", self._problems, entries)
        if key in getattr(entries, "conflicts", ()):
            field.error("the key stands twice, with different values; keep one")
        return field

    def __bool__(self) -> bool:
        return self.value is not None

    def error(self, remedy: str) -> None:
        self._note(self._problems.errors, remedy)

    def warn(self, remedy: str) -> None:
        self._note(self._problems.warnings, remedy)

    def _note(self, notes: list[str], remedy: str) -> None:
        if self.value is None:
            near = suggestion(self.path.rpartition(".")[2], self._siblings).replace("did you mean", "it has")
            note = f"{self.path} is missing{near}: {remedy}"
        else:
            shown = "an object" if isinstance(self.value, dict) else "a list" if isinstance(self.value, list) else ""
            note = f"{self.path} is {shown or json.dumps(self.value, ensure_ascii=False)[:80]}: {remedy}"
        notes.append(note.encode(errors="replace").decode())

    def items(self, what: str) -> list["Field"]:
        """The objects of a list that must not be empty."""
        if not isinstance(self.value, list) or not self.value:
            self.error(f"give a list of at least one {what}")
            return []
        fields = [Field(item, f"{self.path}[{index}]", self._problems) for index, item in enumerate(self.value)]
        for field in fields:
            if not isinstance(field.value, dict):
                field.error(f"give an object that describes a {what}")
        return [field for field in fields if isinstance(field.value, dict)]

    def number(self, quoted: bool = True) -> int | None:
        """A whole number from 0 up, which the dialect wants as a string or not."""
        text = str(self.value).strip() if type(self.value) in (str, int, float) else ""
        if not re.fullmatch(r"[0-9]{1,10}(\.0)?", text):
            self.error("give a whole number from 0 up, such as " + ('"0"' if quoted else "0"))
            return None
        number = int(text.removesuffix(".0"))
        proper = str(number) if quoted else number
        if type(self.value) is not type(proper) or self.value != proper:
            self.warn(f"HCCL wants a {'string' if quoted else 'number'} here; write {json.dumps(proper)}")
        return number

    def label(self) -> str | None:
        if type(self.value) is int:
            self.warn(f'HCCL wants a string here; write "{self.value}"')
        elif not isinstance(self.value, str) or not self.value:
            self.error("give a name that is not empty")
            return None
        return str(self.value)

    def addresses(self) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
        """The addresses of an optional field, which may list several with commas."""
        if self.value in (None, ""):
            return []
        try:
            return [ipaddress.ip_address(part.strip()) for part in str(self.value).split(",")]
        except ValueError:
            self.warn("that is not an IP address; give the real one, or leave the field out")
            return []
