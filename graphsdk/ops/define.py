"""Turning a typed function into an operator. Its signature is the schema; nothing restates it."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ParamSpec, TypeVar

from graphsdk.builder import GraphBuilder, TensorHolder
from graphsdk.builder.attributes import converter_for
from graphsdk.errors import GraphError, RuleError, caller
from graphsdk.ir import REGISTRY, Effect, Graph, OpDef, Port, PortKind
from graphsdk.ir.dims import Dim
from graphsdk.ir.dtypes import Array
from graphsdk.ir.opdef import REQUIRED, Attribute, TypeRule

P = ParamSpec("P")
R = TypeVar("R")

Tensor = TensorHolder
Operand = Annotated[Tensor | Array | float | Sequence[Any], PortKind.OPERAND]
Auxiliary = Annotated[Tensor | Array | float | Sequence[Any], PortKind.AUXILIARY]
Static = Annotated[Tensor | Array | Dim | Sequence[Dim | Tensor], PortKind.STATIC]
# GE's calls state how long a list of outputs is. It follows from the rest, so nodes do not keep it.
OutputCount = Annotated[int, "count"]


def _port(name: str, annotation: Any) -> Port | None:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    inner = annotation if origin is Annotated or not arguments else arguments[0]
    kind = getattr(inner, "__metadata__", [None])[0]
    if not isinstance(kind, PortKind):
        return None
    return Port(name, kind, optional=type(None) in arguments, dynamic=origin is Sequence)


def operator(
    infer: TypeRule, effect: Effect = Effect.NONE, packed: str | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register the decorated function as an operator with this type rule."""

    def register(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)
        ports, attributes = [], {}
        for name, parameter in signature.parameters.items():
            if port := _port(name, parameter.annotation):
                ports.append(port)
            elif parameter.annotation not in (OutputCount, GraphBuilder):
                default = REQUIRED if parameter.default is parameter.empty else parameter.default
                attributes[name] = Attribute(converter_for(parameter.annotation), default)
        subgraphs = tuple(name for name, parameter in signature.parameters.items() if parameter.annotation is Graph)
        REGISTRY[function.__name__] = OpDef(
            function.__name__, tuple(ports), attributes, infer, effect, packed, subgraphs
        )

        return explaining_misuse(function)

    return register


def explaining_misuse(function: Callable[P, R]) -> Callable[P, R]:
    """Make a wrong call, or a broken rule, a GraphError with the function's name and the user's line."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except RuleError as error:
            raise _refusal(function, str(error)) from None
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise  # It came from inside, not from the way the function was called.
            raise _refusal(function, f"{error}\n  the call is {plain_signature(function)}") from None

    return call


def composite(function: Callable[P, R]) -> Callable[P, R]:
    """For a public function that adds other operators' nodes, to the builder of its first argument."""
    first, checked = next(iter(inspect.signature(function).parameters)), explaining_misuse(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not isinstance(given := args[0] if args else kwargs.get(first), Tensor):
            raise _refusal(function, f"{first} must be a tensor; got {given!r:.60}")
        return checked(*args, **kwargs)

    return call


def plain_signature(function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    return f"{function.__name__}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"


def emit_all(function: Callable[..., Any], arguments: Mapping[str, Any]) -> list[Tensor]:
    """Add a node, given the `locals()` of its operator's function."""
    op = REGISTRY[function.__name__]
    operands = [arguments[port.name] for port in op.ports]
    builder = builder_of(operands) if op.ports else arguments["builder"]
    if not isinstance(builder, GraphBuilder):
        problem = "no operand is a tensor, so there is no graph to add to; make one with builder.create_const"
        raise _refusal(function, problem if op.ports else "the first argument must be a GraphBuilder")
    return builder._call(op, operands, {name: arguments[name] for name in op.attributes})


def emit(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Tensor:
    return emit_all(function, arguments)[0]


def check_count(function: Callable[..., Any], stated: Any, actual: Any, what: str) -> None:
    if stated != actual:
        raise _refusal(function, f"the number of outputs must equal {what}, which is {actual!r}; got {stated!r}")


def builder_of(operands: Sequence[Any]) -> GraphBuilder | None:
    for operand in operands:
        if isinstance(operand, Tensor):
            return operand._builder
        if isinstance(operand, list | tuple):
            for item in operand:
                if isinstance(item, Tensor):
                    return item._builder
    return None


def _refusal(function: Callable[..., Any], problem: str) -> GraphError:
    return GraphError(f"{function.__name__} ({caller()}): {problem}")
