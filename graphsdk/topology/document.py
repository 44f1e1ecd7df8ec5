"""A rank table's JSON as people save and paste it."""

import json
import re
from typing import Any

from graphsdk.topology.fields import Field, JsonObject, Problems

# The closing quote is optional: a string that failed to match would be scanned again from each quote inside it.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_NOT_STRICT_JSON = {
    "comment": re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"),
    "non-ASCII space": re.compile(rf"({_STRING})|[\u00a0\u3000\u200b\ufeff\x1a]"),
    "trailing comma": re.compile(rf"({_STRING})|,(?=\s*+[\]}}])"),
}
# The first key of a table, behind its quote: plain, or escaped for a JSON string, a CSV cell or a web page.
_FIRST_KEY = re.compile(
    r'((?<!\\)\\++"|""|&quot;|")(?:status|version|(?:server|rank|group)_(?:list|count))(?:\\|"|&quot;)'
)
_TOP_KEYS = {"status", "version", "server_list", "rank_list", "group_list"}


def parse(data: bytes, problems: Problems) -> Field | None:
    """The root of the document, or None if it cannot be read. Faults are added to `problems`."""
    original = _decode(data, problems).replace("\r\n", "\n").replace("\r", "\n")
    text = _blank_out_extensions(original, problems)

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
        fault = "the JSON nests too deep or holds an endless number; is it the right file?"
    if not isinstance(root, dict) or _TOP_KEYS.isdisjoint(root):
        fault = _describe_escaping(original) or fault
    if fault is None:
        return Field(root, "$", problems)
    problems.warnings.clear()
    problems.errors.append(fault)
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


def _blank_out_extensions(text: str, problems: Problems) -> str:
    """Replace what strict JSON forbids with blanks of the same size, which keep a later error's line and column."""
    for what, pattern in _NOT_STRICT_JSON.items():
        if first := next((match for match in pattern.finditer(text) if not match[1]), None):
            line = text.count("\n", 0, first.start()) + 1
            problems.warnings.append(f"line {line}: a {what}, which strict JSON does not allow; remove each one")
            text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    return text


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    if found := error.doc[error.pos :].strip()[:20]:
        detail = f"{error.msg}, at {found!r}"
    elif error.doc.strip():
        detail = "the file is cut short"
    else:
        detail = "the file is empty"
    return (
        f"line {error.lineno}, column {error.colno}: not JSON ({detail}); "
        "mend it, or print a new table with `graphsdk rank-table new --devices 0-7`"
    )


def _describe_escaping(text: str) -> str | None:
    """The fault of a table that was copied out of a string with its quotes still escaped, if this is one."""
    first_key = _FIRST_KEY.search(text)
    if first_key is None or first_key[1] == '"':
        return None
    quote = first_key[1][-16:]
    steps = [f'replace each {quote} with "']
    if backslashes := "\\" * ((quote.count("\\") + 1) // 2):
        steps += [f"remove each {backslashes}{letter}" for letter in "nrt" if backslashes + letter in text]
    return (
        f"the table has escaped quotes ({quote}), as if copied out of a string; "
        f"keep only the table, from its {{ to its }}, then {', and '.join(steps)}"
    )
