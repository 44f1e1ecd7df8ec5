"""Declaring an operator. Its function's signature is the schema, and its rules attach to it with decorators."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Generic, NoReturn, ParamSpec, TypeVar

from graphsdk.builder import GraphBuilder, GraphDraft, TensorHolder, draft_of
from graphsdk.builder.attributes import converter_for, optional_type
from graphsdk.builder.draft import refusal
from graphsdk.errors import RuleError, suggestion
from graphsdk.ir import REGISTRY, Graph, OpDef, Port, PortKind
from graphsdk.ir.dims import Dim
from graphsdk.ir.dtypes import Array
from graphsdk.ir.opdef import REQUIRED, Attribute, Rules
from graphsdk.ir.rule import DeclarationError, Rule
from graphsdk.ir.traits import Role, Traits

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

Tensor = TensorHolder
# The annotations that make a parameter an input. Every other parameter is an attribute.
Operand = Annotated[Tensor | Array | float | Sequence[Any], PortKind.OPERAND]
Auxiliary = Annotated[Tensor | Array | float | Sequence[Any], PortKind.AUXILIARY]
Static = Annotated[Tensor | Array | Dim | Sequence[Dim | Tensor], PortKind.STATIC]
# GE's calls state how long a list of outputs is. That follows from the rest, so nodes do not keep it.
OutputCount = Annotated[int, "count"]

# What each kind of rule can ask for, beside the operator's inputs and attributes.
_EXTRAS = {
    "known_values": ("y",),
    "decomposition": (),
    "gradient": ("dy", "dys", "y", "ys", "call"),
    "sharding": ("y", "node"),
    "local_node": ("part",),
    "slicing": ("y", "node"),
    "work": ("y",),
}
_RESERVED_NAMES = {"inputs", "attrs"}.union(*_EXTRAS.values())


class Operator(OpDef, Generic[P, R]):
    """An operator. Calling it adds a node, and its decorators declare its rules.

    A rule's parameters say what it needs, by name: any port, any attribute, and the extras that are listed for it
    below. docs/extending.md has an example of each.
    """

    def __init__(self, function: Callable[P, R], type_rule: Callable[..., Any], traits: Traits) -> None:
        name = function.__name__
        ports, attributes = _read_signature(function)
        rule = Rule(f"the type rule of {name}", type_rule, [port.name for port in ports], attributes, ())
        super().__init__(name, ports, attributes, traits, Rules(rule))
        _check_declaration(self)
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return self._function(*args, **kwargs)
        except (RuleError, TypeError) as error:
            _raise_as_misuse(self._function, error)

    if not typing.TYPE_CHECKING:
        # With these two, an operator behaves as a function does: `help` shows its signature, and it pickles by name.
        def __get__(self, instance, owner=None):
            return self if instance is None else types.MethodType(self, instance)

        def __reduce__(self):
            return self.name

    def decomposition(self, function: F) -> F:
        """Declare how the operator is written with other operators. Every stage that lacks a rule for it uses this.

        The rule gets tensors, and returns a tensor for each output. They may be in a wider dtype.
        """
        return self._declare("decomposition", function)

    def gradient(self, function: F) -> F:
        """Declare the gradient. The rule gets tensors, and returns the inputs' gradients in a dict by port name.

        `dy` is the gradient of the first output and `y` that output; `dys` and `ys` list them for all outputs. The
        gradient of an output that the loss does not depend on is None. `call.again` adds the operator once more. The
        rule need not ask which gradients are wanted, since unused nodes are removed. It can return None to leave a
        node to the decomposition. For an element-wise operator, broadcasting is undone afterwards.
        """
        if not self.traits.passes_gradient or isinstance(self.traits.no_gradient, str):
            raise DeclarationError(f"{self.name} has a gradient rule, but its traits say that it has no gradient")
        return self._declare("gradient", function)

    def sharding(self, function: F) -> F:
        """Declare along which dimensions a node can be split. The rule gets types, and yields a `Label` for each way.

        `y` is the type of the first output, and `node` the node. Every rank is known. An element-wise operator needs
        no such rule.
        """
        return self._declare("sharding", function)

    def local_node(self, function: F) -> F:
        """Declare how a rank computes its part of a split node, if the same node on its parts of the inputs does not.

        The rule gets the rank's tensors and `part`, which is a `NodePart`, and returns a list of the outputs.
        """
        return self._declare("local_node", function)

    def slicing(self, function: F) -> F:
        """Declare that the operator takes slices of its input `x`, so that `shard` can take a fused weight apart.

        The rule gets what a sharding rule does, with every static input known. It returns a dimension and a range of
        it for each output, or None if the node does anything else.
        """
        return self._declare("slicing", function)

    def work(self, function: F) -> F:
        """Declare the multiply-adds of a product, for `estimate`. The rule gets static types, and returns a `Work`.

        `y` is the type of the first output. An operator with the trait `transpose_flags` needs no such rule.
        """
        return self._declare("work", function)

    def known_values(self, function: F) -> F:
        """Declare how the elements of a short integer output follow from the inputs' types, as a shape's do.

        The rule gets types, with `y` for the output's, and returns the elements or None. A node whose elements are
        all known is never run.
        """
        return self._declare("known_values", function)

    def _declare(self, kind: str, function: F) -> F:
        description = f"the {kind.replace('_', ' ')} rule of {self.name}"
        if getattr(self.rules, kind) is not None:
            raise DeclarationError(f"{description} is declared twice")
        rule = Rule(description, function, list(self.port_numbers), self.attributes, _EXTRAS[kind])
        setattr(self.rules, kind, rule)
        return function


def operator(type_rule: Callable[..., Any], **traits: Any) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Make the decorated function an operator.

    Args:
        type_rule: It gets the inputs' types and the attributes, by name, and returns the output's type or a list of
            types. It raises RuleError for what the operator does not take.
        traits: The fields of `graphsdk.ir.traits.Traits` that differ from their defaults.
    """

    def register(function: Callable[P, R]) -> Operator[P, R]:
        op = Operator(function, type_rule, Traits(**traits))
        REGISTRY[op.name] = op
        return op

    return register


def _read_signature(function: Callable[..., Any]) -> tuple[list[Port], dict[str, Attribute]]:
    ports, attributes = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        annotation = parameter.annotation
        if name in _RESERVED_NAMES:
            raise DeclarationError(f"{function.__name__} cannot have a parameter {name!r}, which rules use otherwise")
        if port := _as_port(name, annotation):
            ports.append(port)
        elif annotation not in (OutputCount, GraphBuilder):
            default = REQUIRED if parameter.default is parameter.empty else parameter.default
            if optional_type(annotation) and default not in (None, REQUIRED):
                # A file leaves out an attribute that is None, so it would load with another value.
                raise DeclarationError(f"the optional attribute {name} of {function.__name__} must default to None")
            attributes[name] = Attribute(converter_for(annotation), default, is_subgraph=annotation is Graph)
    return ports, attributes


def _as_port(name: str, annotation: Any) -> Port | None:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    inner = annotation if origin is Annotated or not arguments else arguments[0]
    if origin is Sequence and type(None) in typing.get_args(inner):  # a list whose entries may be absent
        arguments = typing.get_args(inner)
        inner = arguments[0]
    kind = getattr(inner, "__metadata__", [None])[0]
    if not isinstance(kind, PortKind):
        return None
    return Port(name, kind, optional=type(None) in arguments, dynamic=origin is Sequence)


def _check_declaration(op: OpDef) -> None:
    traits = op.traits
    if op.name in REGISTRY:
        raise DeclarationError(f"there is already an operator named {op.name}")
    if traits.role is not Role.COMPUTE and any(other.traits.role is traits.role for other in REGISTRY.values()):
        raise DeclarationError(f"{op.name} cannot have {traits.role}, which another operator has")
    if op.subgraph_attributes and traits.role is not Role.IF:
        raise DeclarationError(f"{op.name} has a subgraph, but the engines and transforms know only those of If")
    if traits.elementwise and any(port.dynamic or port.kind is PortKind.STATIC for port in op.ports):
        raise DeclarationError(f"{op.name} has a static or a dynamic port, so it cannot be element-wise")
    if traits.matmul and not traits.transpose_flags:
        raise DeclarationError(f"{op.name} is a matmul, so it must name its transpose_flags")
    _check_names(op, "port", traits.named_ports, op.port_numbers)
    _check_names(op, "attribute", traits.named_attributes, op.attributes)


def _check_names(op: OpDef, kind: str, names: Sequence[str], existing: Collection[str]) -> None:
    for name in names:
        if name not in existing:
            raise DeclarationError(
                f"the traits of {op.name} need the {kind} {name!r}, which it lacks{suggestion(name, existing)}"
            )


def emit(op: OpDef, arguments: Mapping[str, Any]) -> Tensor:
    """Add a node, given the `locals()` of its operator's function, and return its output."""
    return emit_all(op, arguments)[0]


def emit_all(op: OpDef, arguments: Mapping[str, Any]) -> list[Tensor]:
    """Add a node, given the `locals()` of its operator's function, and return all its outputs."""
    operands = [arguments[port.name] for port in op.ports]
    if op.ports:
        draft = draft_among(operands)
        if draft is None:
            problem = "no operand is a tensor, so there is no graph to add to; make one with builder.create_const"
            raise refusal(op.name, problem)
    elif isinstance(arguments["builder"], GraphBuilder):
        draft = draft_of(arguments["builder"])
    else:
        raise refusal(op.name, "the first argument must be a GraphBuilder")
    return draft.add(op, operands, {name: arguments[name] for name in op.attributes})


def draft_among(operands: Sequence[Any]) -> GraphDraft | None:
    """Return the graph under construction of the first tensor among these operands, or in a list among them."""
    for operand in operands:
        if isinstance(operand, Tensor):
            return draft_of(operand)
        if isinstance(operand, list | tuple) and (draft := draft_among(operand)):
            return draft
    return None


def check_output_count(stated: Any, actual: Any, what: str) -> None:
    """Check an `OutputCount` argument."""
    if stated != actual:
        raise RuleError(f"the number of outputs must equal {what}, which is {actual!r}; got {stated!r}")


def explaining_misuse(function: Callable[P, R]) -> Callable[P, R]:
    """Make a wrong call of the function, or a rule that it finds broken, a GraphError with the user's line."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except (RuleError, TypeError) as error:
            _raise_as_misuse(function, error)

    return call


def _raise_as_misuse(function: Callable[..., Any], error: RuleError | TypeError) -> NoReturn:
    if isinstance(error, RuleError):
        raise refusal(function.__name__, error) from None
    if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
        raise error  # It came from inside, not from the way the function was called.
    raise refusal(function.__name__, f"{error}\n  the call is {plain_signature(function)}") from None


SHORTHANDS: dict[str, Callable[..., Any]] = {}


def shorthand(function: Callable[P, R]) -> Callable[P, R]:
    """Make the function a public name of `graphsdk.ops` that is no operator, but adds the nodes of several.

    Its first argument must be a tensor, whose graph gets the nodes.
    """
    first_parameter = next(iter(inspect.signature(function).parameters))
    checked = explaining_misuse(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        first = args[0] if args else kwargs.get(first_parameter)
        if not isinstance(first, Tensor):
            raise refusal(function.__name__, f"{first_parameter} must be a tensor; got {first!r:.60}")
        return checked(*args, **kwargs)

    SHORTHANDS[function.__name__] = call
    return call


def plain_signature(function: Callable[..., Any]) -> str:
    """Return the function's name and parameters as text, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{function.__name__}{inspect.Signature(bare)}"
