"""Rules about the package's own source, which docs/architecture.md and docs/extending.md give the reasons for."""

import ast
import re

from support import ROOT

from graphsdk import ops
from graphsdk.builder import GraphBuilder, GraphDraft, Replay, TensorHolder, draft_of
from graphsdk.ir import REGISTRY
from graphsdk.ops.define import SHORTHANDS

PACKAGE = ROOT / "graphsdk"
MAX_OPERATOR_COMPARISONS = 40
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def names_an_operator(expression):
    """Whether it is an operator, its name as a string, or a list that holds one."""
    match expression:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name in REGISTRY
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            return any(map(names_an_operator, items))
    return False


def operator_comparisons():
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare):
                sides = [node.left, *node.comparators]
                if any(names_an_operator(side) or ast.unparse(side).endswith(".op.name") for side in sides):
                    yield f"{path}:{node.lineno}: {ast.unparse(node)}"


def test_few_places_ask_for_a_particular_operator():
    found = list(operator_comparisons())
    assert len(found) <= MAX_OPERATOR_COMPARISONS, "\n".join(["ask for a trait instead:", *found])


def test_only_the_builder_reads_its_private_attributes():
    classes = (GraphBuilder, GraphDraft, Replay, TensorHolder)
    b = GraphBuilder()
    instances = (b, draft_of(b), Replay(b.build_and_reset([b.create_const(0)])))
    private = {name for owner in classes + instances for name in vars(owner) if re.fullmatch("_[a-z].*", name)}
    uses = [
        f"{path}:{node.lineno}: {ast.unparse(node)}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
        if path.parts[1] != "builder"
    ]
    assert "_draft" in private and uses == []


def test_few_modules_lie_loose():
    assert sorted(path.name for path in PACKAGE.glob("*.py")) == [
        "__init__.py",
        "__main__.py",
        "errors.py",
        "version.py",
    ]


def test_every_module_says_what_it_is_for():
    assert [str(path) for path, tree in TREES.items() if not ast.get_docstring(tree)] == []


def test_no_two_classes_share_a_name():
    places = {}
    for path, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places.setdefault(node.name.lstrip("_"), []).append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_every_operator_that_is_not_internal_is_exported():
    public = {name for name, op in REGISTRY.items() if not op.traits.internal} | set(SHORTHANDS)
    assert set(ops.__all__) == public, "run `python scripts/generate.py`"
