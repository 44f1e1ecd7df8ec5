"""graphsdk/ops/__init__.py, which exports every operator that is not internal."""

import importlib
import pkgutil

from graphsdk import ops
from graphsdk.ir import REGISTRY
from graphsdk.ops.define import SHORTHANDS

LINE_LENGTH = 120
HEADER = '''"""GE's operators, under GE's names, and a few of graphsdk's own. docs/operators.md describes them.

Each module here is one family, in which an operator stands together with all its rules. scripts/generate.py writes this
file from their declarations.
"""
'''


def public_operators():
    """Return the public functions of `graphsdk.ops` by name, from every module that the package has."""
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"graphsdk.ops.{module.name}")
    return {name: op for name, op in REGISTRY.items() if not op.traits.internal} | SHORTHANDS


def import_statement(module, names, comment=""):
    line = f"from {module} import {', '.join(names)}{comment}"
    if len(line) <= LINE_LENGTH:
        return line
    return "\n".join([f"from {module} import ({comment}", *(f"    {name}," for name in names), ")"])


def render():
    public = public_operators()
    by_family = {}
    for name in sorted(public, key=str.lower):
        by_family.setdefault(public[name].__module__, []).append(name)
    only_internal = {op.__module__ for op in REGISTRY.values()} - set(by_family)
    modules = sorted(name.rpartition(".")[2] for name in only_internal)
    imports = [import_statement("graphsdk.ops", modules, "  # noqa: F401  (graph files hold these operators)")]
    imports += [import_statement(family, names) for family, names in sorted(by_family.items())]
    exported = ["__all__ = [", *(f'    "{name}",' for name in sorted(public)), "]"]
    return "\n".join([HEADER, *imports, "", *exported, ""])
