"""docs/api.md, from the signatures and docstrings of all that the public packages export."""

import enum
import inspect
import sys

import graphsdk
from generators.docstrings import call_block, to_markdown, undocumented_parameters

PACKAGES = {"gs": graphsdk, "gs.models": graphsdk.models, "gs.training": graphsdk.training}
INTRODUCTION = """# API reference

<!-- scripts/generate.py writes this page from the docstrings. -->

This is all that is public, with `import graphsdk as gs`, apart from the [operators](operators.md) in `gs.ops`. A
program that uses only these names keeps working in later releases. Anything else, such as a graph's nodes, may change.
"""
# A released class has these attributes for graphsdk's own use. They have no place in a user's program.
_GRAPH_INTERNALS = {"depth", "effect", "users", "values_by_name", "walk"}
_OPTIMIZER_INTERNALS = {"apply", "rate", "settings", "standing_still"}
INTERNAL_MEMBERS = {"Graph": _GRAPH_INTERNALS} | dict.fromkeys(("SGD", "Adam", "AdamW"), _OPTIMIZER_INTERNALS)


def own_docstring(name, documented):
    """Return the docstring, after checking that it exists and mentions every parameter."""
    text = documented.__doc__ or ""
    if not text or text.startswith(f"{getattr(documented, '__name__', '')}("):  # A dataclass makes that one up.
        sys.exit(f"{name} is public, so it needs a docstring")
    if has_call(documented) and (missing := undocumented_parameters(documented, text)):
        sys.exit(f"the docstring of {name} must say what these are: {', '.join(missing)}")
    return to_markdown(documented)


def has_call(documented):
    """Whether users call it. They get the other classes from graphsdk's functions."""
    if inspect.isclass(documented):
        is_plain = not issubclass(documented, BaseException | enum.Enum)
        return is_plain and "Args:" in (documented.__doc__ or "")
    return inspect.isfunction(documented)


def public_members(cls):
    left_out = INTERNAL_MEMBERS.get(cls.__name__, set())
    for name, member in vars(cls).items():
        member = getattr(member, "__func__", member)
        is_documented_kind = inspect.isfunction(member) or isinstance(member, property)
        if is_documented_kind and not name.startswith("_") and name not in left_out:
            yield name, member


def entry(level, name, documented, call_name):
    parts = [f"{'#' * level} {name}"]
    if has_call(documented):
        parts.append(call_block(call_name, documented))
    parts.append(own_docstring(name, documented))
    return "\n\n".join(parts) + "\n"


def render():
    parts = [INTRODUCTION]
    for prefix, package in PACKAGES.items():
        exported = {name: getattr(package, name) for name in sorted(package.__all__, key=str.lower)}
        exported = {name: value for name, value in exported.items() if callable(value)}
        links = ", ".join(f"[{name}](#{name.lower()})" for name in exported)
        parts.append(f"## {prefix}\n\n{links}\n")
        for name, value in exported.items():
            parts.append(entry(3, name, value, f"{prefix}.{name}"))
            for member_name, member in public_members(value) if inspect.isclass(value) else ():
                parts.append(entry(4, f"{name}.{member_name}", member, member_name))
    return "\n".join(parts)
