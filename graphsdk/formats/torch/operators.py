"""Translating one call of a torch operator: by its rule, or else by torch's decomposition into other operators."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from graphsdk import ops
from graphsdk.builder import GraphDraft
from graphsdk.errors import GraphError, RuleError, require
from graphsdk.formats.torch import internals, views
from graphsdk.formats.torch.assumptions import Assumptions
from graphsdk.formats.torch.internals import OpOverload
from graphsdk.formats.torch.memory import TorchTensor, fakes_of
from graphsdk.formats.torch.recording import NoRule, Recorder
from graphsdk.formats.torch.rules import COMPLEX_RULES, RULES
from graphsdk.formats.torch.rules.call import TorchCall, rule_arguments
from graphsdk.formats.torch.sizes import SYMBOLIC, Sizes, dim_of
from graphsdk.formats.torch.tensors import data_type_of
from graphsdk.ir import dims
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype

Kwargs = Mapping[str, Any]
# Some decompositions, such as roll's, call their own operator once for each dimension. Others never stop.
_MAX_RECURSION = 8


class OperatorTranslator:
    """Adds the nodes for torch's operators to one graph.

    Arguments and results are as torch has them, with a TorchTensor for each tensor.
    """

    def __init__(self, draft: GraphDraft, fake_mode: internals.FakeTensorMode) -> None:
        self.draft = draft
        self.fake_mode = fake_mode
        self.sizes = Sizes(draft)
        self.assumptions = Assumptions(draft, self.sizes)
        self._being_decomposed: list[OpOverload] = []

    def apply(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs, fake_result: Any) -> Any:
        """Translate one call. `fake_result` is what torch gives for it on fake tensors."""
        args, kwargs = views.on_whole_memory(op, args, kwargs)
        is_complex = _holds_complex([fake_result, *args])
        rule = (COMPLEX_RULES if is_complex else RULES).get(internals.name_of(op))
        if rule is not None:
            call = self.call(op, args, kwargs, fake_result)
            result = self.wrap(fake_result, rule(call, *map(self.graph_value, call.arguments)))
        elif internals.schema_of(op).is_mutable:
            return self._apply_in_place(op, args, kwargs)
        elif internals.is_composite(op):  # Its steps make the views, if it gives any.
            return self._with_symbols_of(fake_result, self.decompose(op, op.decompose, args, kwargs))
        elif is_complex:
            raise NoRule("graphsdk has no complex numbers, beyond the few operators that rotary positions need")
        else:
            steps = self.decompose(op, internals.decomposition_of(op), args, kwargs)
            result = self.wrap(fake_result, self.graph_value(steps))  # The results share no memory so.
        views.link(self, op, args, kwargs, result)
        return result

    def apply_anew(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> Any:
        """Translate a call that is not in the traced program."""
        return self.apply(op, args, kwargs, self.run_on_fakes(op, args, kwargs))

    def run_on_fakes(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Kwargs) -> Any:
        with _as_rule_error(), internals.on_fake_tensors(self.fake_mode):
            return function(*fakes_of(args), **fakes_of(kwargs))

    def decompose(
        self, op: OpOverload, function: Callable[..., Any] | None, args: Sequence[Any], kwargs: Kwargs
    ) -> Any:
        """Run torch's decomposition of an operator on fake tensors, and translate each operator that it calls."""
        if function is None or self._being_decomposed.count(op) == _MAX_RECURSION:
            raise NoRule("graphsdk has no such operator")
        recorder = Recorder(self.draft, self.apply, (args, kwargs))
        self._being_decomposed.append(op)
        try:
            with _as_rule_error(), internals.on_fake_tensors(self.fake_mode), internals.without_backends(), recorder:
                fake_result = function(*fakes_of(args), **fakes_of(kwargs))
        finally:
            self._being_decomposed.pop()
        if fake_result is NotImplemented:
            raise NoRule("graphsdk has no such operator")
        return recorder.tracked(fake_result)

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs, fake_result: Any) -> TorchCall:
        return TorchCall(self.draft, self.sizes, self.assumptions, rule_arguments(op, args, kwargs), fake_result)

    def graph_value(self, argument: Any) -> Any:
        """Return an argument as a rule gets it: with the graph's tensors, and scalars for symbolic numbers."""
        if isinstance(argument, TorchTensor):
            return argument.read()
        if isinstance(argument, list | tuple):
            return [self.graph_value(item) for item in argument]
        return self.sizes.number(argument)

    def wrap(self, fake: Any, value: Any) -> Any:
        """Pair torch's results with the values that were computed for them."""
        if isinstance(fake, list | tuple):
            return [self.wrap(own, part) for own, part in zip(fake, value, strict=True)]
        if isinstance(fake, SYMBOLIC) and value is not None:
            self.sizes.define(internals.expression_of(fake), lambda: value)
        if not isinstance(fake, torch.Tensor):
            return fake
        if isinstance(value, RuleError):
            return TorchTensor(fake, value)
        self.sizes.define_by_shape(fake, value)
        return TorchTensor(fake, self._with_shape_of(fake, as_dtype(value, data_type_of(fake.dtype.to_real()))))

    def _with_symbols_of(self, fake: Any, result: Any) -> Any:
        """Give a decomposition's result the program's symbols. For a size that depends on data, it made new ones."""
        if isinstance(fake, list | tuple):
            return [self._with_symbols_of(own, part) for own, part in zip(fake, result, strict=True)]
        if isinstance(fake, torch.Tensor) and not self.sizes.can_compute_shape(fake):
            self.sizes.define_by_shape(fake, result.read())
            result.fake = fake
        return result

    def _with_shape_of(self, fake: torch.Tensor, value: Tensor) -> Tensor:
        """Return the value with the sizes that torch knows and the type rules do not. `shard` needs them."""
        sizes = self.sizes.of_value(fake)
        shape = tuple(map(dim_of, sizes))
        if value.shape == shape:
            return value
        if dims.shapes_differ(value.shape, shape):
            raise RuleError(f"torch gives the shape {dims.show(shape)} here, and graphsdk {dims.show(value.shape)}")
        if value.shape is not None and all(
            size in (own, dims.UNKNOWN) for own, size in zip(value.shape, shape, strict=True)
        ):
            return value
        return ops.Reshape(value, self.sizes.vector(sizes))

    def _apply_in_place(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> Any:
        """Translate an operator such as add_ or add.out as the one that gives new tensors, and writes."""
        functional = _functional_form(op)
        if functional is None:
            decomposition = op.decompose if internals.is_composite(op) else internals.decomposition_of(op)
            return self.decompose(op, decomposition, args, kwargs)
        out_names = _out_names(op)
        targets = [kwargs[name] for name in out_names] or [args[0]]
        result = self.apply_anew(functional, args, {name: kwargs[name] for name in kwargs if name not in out_names})
        if torch.Tag.inplace_view in op.tags:  # Such an operator changes the tensor's shape, and no element.
            if result.view is None:  # resize_ does not tell whether it keeps the memory.
                views.link_blindly(args[0], result, f"it writes to memory that {op} may share between tensors")
            return result
        for target, tensor in zip(targets, result if isinstance(result, list) else [result], strict=True):
            value, old = tensor.read(), target.read()
            require(not dims.shapes_differ(value.shape, old.shape), "it resizes the tensor that it writes to")
            target.write(as_dtype(value, old.data_type))
        return targets if isinstance(result, list) else targets[0]


@contextlib.contextmanager
def _as_rule_error() -> Iterator[None]:
    """Turn a failure within torch, such as on a size that depends on data, into a refusal of the operator."""
    try:
        yield
    except (RuleError, GraphError):
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise RuleError(f"torch cannot decompose it: {first_line}") from None


def _holds_complex(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_complex, value))
    fake = value.fake if isinstance(value, TorchTensor) else value
    return isinstance(fake, torch.Tensor) and fake.dtype.is_complex


def _out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in internals.schema_of(op).arguments if argument.is_out]


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    """Return the operator that takes the same arguments as an in-place one, and gives new tensors."""
    schema = internals.schema_of(op)
    written = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    if [argument.name for argument in written] not in (_out_names(op), [schema.arguments[0].name]):
        return None
    namespace, _, name = schema.name.partition("::")
    if namespace != "aten" or any(str(argument.type) != "Tensor" for argument in written):
        return None
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    inputs = [argument for argument in schema.arguments if not argument.is_out]
    for overload in packet.overloads() if packet else ():
        candidate: OpOverload = getattr(packet, overload)
        own = internals.schema_of(candidate)
        if not own.is_mutable and _types(own.arguments) == _types(inputs):
            return candidate
    return None


def _types(arguments: Sequence[Any]) -> list[str]:
    return [str(argument.type) for argument in arguments]
