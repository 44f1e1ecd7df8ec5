"""Settings that apply to every node made inside a `with` block."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from graphsdk.builder.attributes import to_annotation, to_text
from graphsdk.builder.tensor import TensorHolder
from graphsdk.errors import GraphError, RuleError
from graphsdk.ir.node import NO_ANNOTATIONS
from graphsdk.ir.provenance import FROM_USER, Provenance

_USER_PREFIX = "user."


class Scope(NamedTuple):
    """What each new node gets."""

    annotations: Mapping[str, Any] = NO_ANNOTATIONS
    controls: tuple[TensorHolder, ...] = ()
    provenance: Provenance = FROM_USER


_EMPTY = Scope()
current: ContextVar[Scope] = ContextVar("scope", default=_EMPTY)


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        current.reset(token)


def attr_scope(attributes: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Put attributes of your own on every node made inside the `with` block.

    They are kept in dumps, where netron shows them, and they change no result.

    Args:
        attributes: Values by name. A value is a string, a number, a bool, or a flat list of one of those.

    Returns:
        A context manager. Scopes can nest, and the inner one wins where both set a name.
    """
    if not isinstance(attributes, Mapping):
        raise GraphError(f"attr_scope takes a dict; got {attributes!r:.60}")
    scope = current.get()
    annotations = dict(scope.annotations)
    for name, value in attributes.items():
        try:
            if not to_text(name):
                raise RuleError("needs a name")
            annotations[name] = to_annotation(value)
        except RuleError as error:
            raise GraphError(f"attr_scope: the attribute {name!r} {error}") from None
    return entered(scope._replace(annotations=annotations))


def control_dependency_scope(tensors: Sequence[TensorHolder]) -> contextlib.AbstractContextManager[None]:
    """Make every node made inside the `with` block wait for other nodes.

    Args:
        tensors: Tensors of the same builder. New nodes run after the nodes that yield them.

    Returns:
        A context manager. Scopes can nest, and their dependencies add up.
    """
    if not isinstance(tensors, list | tuple) or not all(isinstance(tensor, TensorHolder) for tensor in tensors):
        raise GraphError(f"control_dependency_scope takes a list of tensors; got {tensors!r:.60}")
    scope = current.get()
    return entered(scope._replace(controls=scope.controls + tuple(tensors)))


def with_provenance(**fields: Any) -> contextlib.AbstractContextManager[None]:
    """Set these fields of `Provenance` on every node made inside the `with` block."""
    scope = current.get()
    return entered(scope._replace(provenance=scope.provenance._replace(**fields)))


def fresh_scope() -> contextlib.AbstractContextManager[None]:
    """Leave the user's scopes for the `with` block, in order to build a graph that is not theirs."""
    return entered(_EMPTY)


def without_controls() -> contextlib.AbstractContextManager[None]:
    """Leave the control dependencies for the `with` block, and keep the rest of the scope."""
    return entered(current.get()._replace(controls=()))


def without_clashes(annotations: Mapping[str, Any], attributes: Collection[str]) -> Mapping[str, Any]:
    """Return the annotations, with the prefix "user." on each name that is also an operator's attribute."""
    if not any(name in attributes for name in annotations):
        return annotations
    return {_USER_PREFIX + name if name in attributes else name: value for name, value in annotations.items()}
