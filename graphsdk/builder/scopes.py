"""Settings that apply to every node made inside a `with` block."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from graphsdk.builder.attributes import to_annotation, to_text
from graphsdk.builder.tensor import TensorHolder
from graphsdk.errors import GraphError, RuleError
from graphsdk.ir.marks import without_clashes
from graphsdk.ir.node import NOTHING


class Scope(NamedTuple):
    annotations: Mapping[str, Any] = NOTHING
    controls: tuple[TensorHolder, ...] = ()


_EMPTY = Scope()
current: ContextVar[Scope] = ContextVar("scope", default=_EMPTY)


@contextlib.contextmanager
def entered(scope: Scope = _EMPTY) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        current.reset(token)


def attr_scope(attributes: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Put these attributes on every node made inside. They are kept in dumps and change no result.

    A name that graphsdk itself uses on a node, such as "_split", is kept with the prefix "user.".
    """
    if not isinstance(attributes, Mapping):
        raise GraphError(f"attr_scope takes a dict; got {attributes!r:.60}")
    annotations = {}
    for name, value in attributes.items():
        try:
            if not to_text(name):
                raise RuleError("needs a name")
            annotations[name] = to_annotation(value)
        except RuleError as error:
            raise GraphError(f"attr_scope: the attribute {name!r} {error}") from None
    return marked(without_clashes(annotations))


def marked(annotations: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """As `attr_scope`, for the transforms' own marks."""
    scope = current.get()
    return entered(scope._replace(annotations={**scope.annotations, **annotations}))


def control_dependency_scope(tensors: Sequence[TensorHolder]) -> contextlib.AbstractContextManager[None]:
    """Make every node made inside wait for the nodes that yield these tensors."""
    if not isinstance(tensors, list | tuple) or not all(isinstance(t, TensorHolder) for t in tensors):
        raise GraphError(f"control_dependency_scope takes a list of tensors; got {tensors!r:.60}")
    scope = current.get()
    return entered(scope._replace(controls=scope.controls + tuple(tensors)))
