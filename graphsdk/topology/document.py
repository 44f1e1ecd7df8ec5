"""Parsing a rank table's JSON, with tolerance for what editors and copying add: comments, odd encodings and more."""

import json
import re
from typing import Any

from graphsdk.topology.fields import Field, JsonObject, Problems

# The closing quote is optional: a string that failed to match would be scanned again from each quote inside it.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
# Each pattern matches either a string, as group 1, which must be left alone, or the thing that JSON forbids.
_NOT_STRICT_JSON = {
    "comment": re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"),
    "non-ASCII space": re.compile(rf"({_STRING})|[\u00a0\u3000\u200b\ufeff\x1a]"),
    "trailing comma": re.compile(rf"({_STRING})|,(?=\s*+[\]}}])"),
}
# One of a table's top-level keys. Group 1 is its opening quote: plain, or escaped for JSON, for CSV or for HTML.
_FIRST_KEY = re.compile(
    r'((?<!\\)\\++"|""|&quot;|")(?:status|version|(?:server|rank|group)_(?:list|count))(?:\\|"|&quot;)'
)
_TOP_KEYS = {"status", "version", "server_list", "rank_list", "group_list"}


def parse(data: bytes, problems: Problems) -> Field | None:
    """Return the root of the document, or None if it cannot be read. What is wrong is added to `problems`."""
    original = _decode(data, problems).replace("\r\n", "\n").replace("\r", "\n")
    text = _blank_out_invalid_json(original, problems)

    def read_constant(word: str) -> float:
        problems.warnings.append(f"the file has {word}, which strict JSON does not allow; put it in quotes")
        return float(word)

    root: Any = None
    fault = None
    try:
        root = json.loads(text, object_pairs_hook=JsonObject, parse_constant=read_constant)
    except json.JSONDecodeError as error:
        fault = _describe_syntax_error(error)
    except (RecursionError, ValueError):
        fault = "the JSON is nested too deeply, or holds a number with too many digits; is it the right file?"
    if not isinstance(root, dict) or _TOP_KEYS.isdisjoint(root):
        fault = _describe_escaping(original) or fault
    if fault is None:
        return Field(root, "$", problems)
    problems.warnings.clear()
    problems.errors.append(fault)
    return None


def _decode(data: bytes, problems: Problems) -> str:
    encoding = json.detect_encoding(data)
    # Tables from Chinese Windows come in GBK, which is a part of GB 18030. Latin-1 can decode any bytes at all.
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


def _blank_out_invalid_json(text: str, problems: Problems) -> str:
    """Replace what strict JSON forbids with as many spaces, so that a later error has the right line and column."""
    for what, pattern in _NOT_STRICT_JSON.items():
        first = next((match for match in pattern.finditer(text) if not match[1]), None)
        if first is not None:
            line = text.count("\n", 0, first.start()) + 1
            problems.warnings.append(f"line {line}: a {what}, which strict JSON does not allow; remove each one")
            text = pattern.sub(_blank_unless_string, text)
    return text


def _blank_unless_string(match: re.Match[str]) -> str:
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    if found := error.doc[error.pos :].strip()[:20]:
        detail = f"{error.msg}, at {found!r}"
    elif error.doc.strip():
        detail = "the file is cut short"
    else:
        detail = "the file is empty"
    return (
        f"line {error.lineno}, column {error.colno}: not JSON ({detail}); "
        "correct it, or print a new table with `graphsdk rank-table new --devices 0-7`"
    )


def _describe_escaping(text: str) -> str | None:
    """If the table was copied out of a string with its quotes still escaped, return a message on how to fix it."""
    first_key = _FIRST_KEY.search(text)
    if first_key is None or first_key[1] == '"':
        return None
    quote = first_key[1][-16:]
    steps = [f'replace each {quote} with "']
    # Where a quote has 1, 3 or 7 backslashes before it, an escaped line break has 1, 2 or 4.
    backslashes = "\\" * ((quote.count("\\") + 1) // 2)
    if backslashes:
        steps += [f"remove each {backslashes}{letter}" for letter in "nrt" if backslashes + letter in text]
    return (
        f"the table has escaped quotes ({quote}), as if copied out of a string; "
        f"keep only the table, from its {{ to its }}, then {', and '.join(steps)}"
    )
