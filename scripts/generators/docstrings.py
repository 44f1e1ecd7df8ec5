"""Signatures and Google-style docstrings as Markdown."""

import inspect
import re
import textwrap

SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):$")
LISTS = {"Args": "Parameters", "Attributes": "Attributes", "Raises": "Raises"}


def call_block(name, function, result=""):
    """Return the call as a block of code. Annotations are left out, since the text says what each parameter takes."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    call = f"{name}{inspect.Signature(parameters)}{result}"
    return f"```\n{textwrap.fill(call, 110, subsequent_indent='    ')}\n```"


def to_markdown(documented):
    """Return an object's docstring, with its sections as lists."""
    lines, section = [], None
    for line in (inspect.getdoc(documented) or "").splitlines():
        if match := SECTION.match(line):
            section = match[1]
            lines += [f"**{LISTS.get(section, section)}**", ""]
        elif section and line.startswith("    "):
            entry = re.match(r"    ([\w*]+(?:, \w+)*): (.*)", line) if section in LISTS else None
            indent = "  " if section in LISTS else ""
            lines.append(f"- `{entry[1]}`: {entry[2]}" if entry else indent + line.strip())
        else:
            section = None if line else section
            lines.append(line)
    return "\n".join(lines)


def undocumented_parameters(function, text):
    """Return the names of the function's parameters that a docstring never mentions."""
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    return [name for name in names if not name.startswith("_") and not re.search(rf"\b{name}\b", text)]
