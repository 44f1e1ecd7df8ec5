"""Translating one call of a torch operator: by its rule, or else by torch's decomposition into other operators."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from graphsdk import ops
from graphsdk.builder import GraphDraft
from graphsdk.errors import GraphError, RuleError, require
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.assumptions import Assumptions
from graphsdk.formats.torch.internals import OpOverload, pytree
from graphsdk.formats.torch.memory import TorchTensor, View
from graphsdk.formats.torch.rules import RULES, WRITE_BACKS
from graphsdk.formats.torch.rules.call import Call, rule_arguments
from graphsdk.formats.torch.sizes import SYMBOLIC, Sizes, dim_of
from graphsdk.formats.torch.tensors import data_type_of, weight_of
from graphsdk.ir import dims
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, flat_positions, shape_of

Kwargs = Mapping[str, Any]


class NoRule(RuleError):
    """An operator has neither a rule nor a decomposition."""


class OperatorTranslator:
    """Adds the nodes for torch's operators to one graph.

    Arguments and results are as torch has them, with a TorchTensor for each tensor.
    """

    def __init__(self, draft: GraphDraft, fake_mode: internals.FakeTensorMode) -> None:
        self.draft = draft
        self.fake_mode = fake_mode
        self.sizes = Sizes(draft)
        self.assumptions = Assumptions(draft, self.sizes)
        self._being_decomposed: set[OpOverload] = set()

    def apply(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs, fake_result: Any) -> Any:
        """Translate one call. `fake_result` is what torch gives for it on fake tensors."""
        if internals.name_of(op) not in RULES:
            if internals.schema_of(op).is_mutable:
                return self._apply_in_place(op, args, kwargs)
            if internals.is_composite(op):  # Its steps make the views, if it gives any.
                return self._decomposed(op, op.decompose, args, kwargs)
        result = self._compute(op, args, kwargs, fake_result)
        self._link_views(op, args, kwargs, result)
        return result

    def apply_anew(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> Any:
        """Translate a call that is not in the traced program."""
        return self.apply(op, args, kwargs, self._run_on_fakes(op, args, kwargs))

    def _run_on_fakes(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> Any:
        with internals.on_fake_tensors(self.fake_mode):
            return op(*_fakes(args), **_fakes(kwargs))

    def _compute(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs, fake_result: Any) -> Any:
        """Return the results as tensors that share no memory."""
        rule = RULES.get(internals.name_of(op))
        if rule is not None:
            call = self._call(op, args, kwargs, fake_result)
            return self.wrap(fake_result, rule(call, *map(self.graph_value, call.arguments)))
        decomposition = internals.decomposition_of(op)
        if decomposition is None or op in self._being_decomposed:
            raise NoRule("graphsdk has no such operator")
        return self.wrap(fake_result, self.graph_value(self._decomposed(op, decomposition, args, kwargs)))

    def _call(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs, fake_result: Any) -> Call:
        return Call(self.draft, self.sizes, self.assumptions, rule_arguments(op, args, kwargs), fake_result)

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
        if isinstance(fake, SYMBOLIC):
            self.sizes.define(internals.expression_of(fake), lambda: value)
        if not isinstance(fake, torch.Tensor):
            return fake
        if isinstance(value, RuleError):
            return TorchTensor(fake, value)
        self.sizes.define_by_shape(fake, value)
        return TorchTensor(fake, self._with_shape_of(fake, as_dtype(value, data_type_of(fake.dtype))))

    def _with_shape_of(self, fake: torch.Tensor, value: Tensor) -> Tensor:
        """Return the value with the sizes that torch knows and the type rules do not. `shard` needs them."""
        sizes = [self.sizes.number(size) for size in fake.shape]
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

    def _decomposed(self, op: OpOverload, function: Callable[..., Any], args: Sequence[Any], kwargs: Kwargs) -> Any:
        """Run torch's decomposition on fake tensors, and translate each operator that it calls."""
        recorder = _Recorder(self, (args, kwargs))
        outer = self._being_decomposed
        self._being_decomposed = outer | {op}
        try:
            with internals.on_fake_tensors(self.fake_mode), recorder:
                fake_result = function(*_fakes(args), **_fakes(kwargs))
        except (RuleError, GraphError):
            raise
        except Exception as error:
            raise RuleError(f"torch cannot decompose it: {str(error).partition(chr(10))[0]}") from None
        finally:
            self._being_decomposed = outer
        if fake_result is NotImplemented:
            raise NoRule("graphsdk has no such operator")
        return recorder.tracked(fake_result)

    def _apply_in_place(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> Any:
        """Translate an operator such as add_ or add.out as the one that gives a new tensor, and a write."""
        functional = _functional_form(op)
        if functional is None:
            decomposition = op.decompose if internals.is_composite(op) else internals.decomposition_of(op)
            if decomposition is None or op in self._being_decomposed:
                raise NoRule("graphsdk has no such operator")
            return self._decomposed(op, decomposition, args, kwargs)
        target = kwargs.get("out", args[0])
        result = self.apply_anew(functional, args, {name: value for name, value in kwargs.items() if name != "out"})
        if torch.Tag.inplace_view in op.tags:  # Such an operator changes the tensor's shape, and no element.
            return result
        value = as_dtype(result.read(), data_type_of(target.fake.dtype))
        require(not dims.shapes_differ(value.shape, target.read().shape), "it resizes the tensor that it writes to")
        target.write(value)
        return target

    def _link_views(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs, result: Any) -> None:
        base = args[0] if args else None
        if not isinstance(base, TorchTensor):
            return
        is_view = any(output.alias_info for output in internals.schema_of(op).returns)
        # dropout and a few others return their very input, although their schemas do not say so.
        may_be_input = isinstance(result, TorchTensor) and internals.is_composite(op) and result.read() is base.read()
        if not is_view and not may_be_input:
            return
        for index, output in enumerate(result if isinstance(result, list) else [result]):
            call = _ViewCall(self, op, args, kwargs, index)
            output.view = View(base, base.read(), call.take, call.put_back, call.shares_memory)


class _ViewCall:
    """A call that gave a view, which can be repeated or undone when the program writes to the memory."""

    def __init__(
        self, translator: OperatorTranslator, op: OpOverload, args: Sequence[Any], kwargs: Kwargs, index: int
    ) -> None:
        self._translator = translator
        self._op = op
        self._base_fake, self._other_args, self._kwargs = args[0].fake, args[1:], kwargs
        self._index = index

    def _own_output(self, result: Any) -> Any:
        return result[self._index] if isinstance(result, list | tuple) else result

    def _fake_result(self) -> Any:
        return self._translator._run_on_fakes(self._op, [self._base_fake, *self._other_args], self._kwargs)

    def shares_memory(self) -> bool:
        storage = self._own_output(self._fake_result()).untyped_storage()
        return StorageWeakRef(storage) == StorageWeakRef(self._base_fake.untyped_storage())

    def take(self, base: Tensor, fake: torch.Tensor | None = None) -> Tensor:
        args = [TorchTensor(self._base_fake if fake is None else fake, base), *self._other_args]
        view: TorchTensor = self._own_output(self._translator.apply_anew(self._op, args, self._kwargs))
        return view.read()

    def put_back(self, base: Tensor, view: Tensor) -> Tensor:
        translator = self._translator
        rule = WRITE_BACKS.get(internals.name_of(self._op))
        if rule is not None:
            call = translator._call(self._op, [None, *self._other_args], self._kwargs, self._base_fake)
            return rule(call, base, view, *map(translator.graph_value, call.arguments[1:]))
        # The same view of 0, 1, 2, ... says where each element of the view lies.
        with internals.on_fake_tensors(translator.fake_mode):
            fake_positions = self._base_fake.new_empty(self._base_fake.shape, dtype=torch.int64)
        positions = self.take(flat_positions(base), fake_positions)
        flat = functools.partial(ops.Reshape, shape=[-1])
        return ops.Reshape(ops.ScatterElements(flat(base), flat(positions), flat(view)), shape_of(base))


class _Recorder(internals.TorchDispatchMode):
    """Translates the operators that run while it is active."""

    def __init__(self, translator: OperatorTranslator, arguments: Any) -> None:
        super().__init__()
        self._translator = translator
        self._tensors = {id(leaf.fake): leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, TorchTensor)}
        self._results: list[Any] = []  # They are kept, so that no id is used twice.

    def tracked(self, fakes: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._tensor_for, fakes)

    def _tensor_for(self, fake: torch.Tensor) -> TorchTensor:
        if id(fake) in self._tensors:
            return self._tensors[id(fake)]
        literal = internals.real_value_of(fake)
        if literal is None:
            raise RuleError("torch's decomposition of it uses a tensor that cannot be traced")
        with internals.on_real_tensors():
            weight = weight_of(literal, is_copied=True)
        return TorchTensor(fake, ops.StopGradient(self._translator.draft.constant(weight)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tracked_args, tracked_kwargs = self.tracked((args, kwargs))
        if torch.Tag.inplace_view in func.tags:  # The fake tensor is about to get another shape.
            tracked_args[0].fake = args[0].detach()
        fake_result = func(*args, **kwargs)
        fakes = pytree.tree_leaves(fake_result)
        if internals.name_of(func) not in RULES and not any(isinstance(fake, torch.Tensor) for fake in fakes):
            return fake_result  # It only asks for a size, a device or the like.
        try:
            result = self._translator.apply(func, tracked_args, tracked_kwargs, fake_result)
        except NoRule:
            raise RuleError(f"it needs {func}, and graphsdk has no such operator") from None
        self._results.append(fake_result)
        for fake, tensor in zip(fakes, pytree.tree_leaves(result), strict=True):
            if isinstance(tensor, TorchTensor):
                self._tensors[id(fake)] = tensor
                self._tensors.setdefault(id(tensor.fake), tensor)
        return fake_result


def _fakes(arguments: Any) -> Any:
    return pytree.tree_map_only(TorchTensor, lambda tensor: tensor.fake, arguments)


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    """Return the operator that takes the same arguments as an in-place one, and gives a new tensor."""
    schema = internals.schema_of(op)
    written = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    namespace, _, name = schema.name.partition("::")
    if namespace != "aten" or written not in (["out"], [schema.arguments[0].name]):
        return None
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    types = [str(argument.type) for argument in schema.arguments if argument.name != "out"]
    for overload in packet.overloads() if packet else ():
        candidate: OpOverload = getattr(packet, overload)
        own = internals.schema_of(candidate)
        if not own.is_mutable and [str(argument.type) for argument in own.arguments] == types:
            return candidate
    return None
