"""Linking the result of an operator to the tensor that it is a view of, so that writes reach both."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from graphsdk import ops
from graphsdk.errors import RuleError, require
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.internals import OpOverload
from graphsdk.formats.torch.memory import TorchTensor, ViewLink
from graphsdk.formats.torch.rules import WRITE_BACKS
from graphsdk.formats.torch.rules.activations import DROPOUTS
from graphsdk.formats.torch.rules.call import rule_arguments
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import flat_positions, shape_of

if TYPE_CHECKING:
    from graphsdk.formats.torch.operators import OperatorTranslator

Kwargs = Mapping[str, Any]


def link(translator: OperatorTranslator, op: OpOverload, args: Sequence[Any], kwargs: Kwargs, result: Any) -> None:
    """Link the results of a call to its first argument, if they may share its memory."""
    base = args[0] if args else None
    if not isinstance(base, TorchTensor):
        return
    if internals.name_of(op) in DROPOUTS:  # They return their very input, although on fake tensors they copy it.
        result.view = ViewLink(base, base.read(), lambda value: value, lambda _, value: value, lambda: True)
        return
    is_view = any(output.alias_info for output in internals.schema_of(op).returns)
    # type_as and a few others may return their input too, although their schemas do not say so.
    may_be_input = isinstance(result, TorchTensor) and internals.is_composite(op) and result.read() is base.read()
    if not is_view and not may_be_input:
        return
    for index, output in enumerate(result if isinstance(result, list) else [result]):
        call = _ViewCall(translator, op, args, kwargs, index)
        output.view = ViewLink(base, base.read(), call.take, call.put_back, call.shares_memory)


def link_blindly(base: TorchTensor, result: TorchTensor, reason: str) -> None:
    """Link two tensors so that a write is refused if the other one is read afterwards."""

    def refuse(*values: Tensor) -> NoReturn:
        raise RuleError(reason)

    result.view = ViewLink(base, base.read(), refuse, refuse, lambda: True)


def on_whole_memory(op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> tuple[Sequence[Any], Kwargs]:
    """Let a call of as_strided start from the tensor that owns the memory, since it can reach all of that."""
    if op is not torch.ops.aten.as_strided.default:
        return args, kwargs
    tensor, sizes, strides, offset = rule_arguments(op, args, kwargs)
    return [tensor.owner(), sizes, strides, tensor.fake.storage_offset() if offset is None else offset], {}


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

    @functools.cached_property
    def _view_fake(self) -> Any:
        args = [self._base_fake, *self._other_args]
        return self._own_output(self._translator.run_on_fakes(self._op, args, self._kwargs))

    def shares_memory(self) -> bool:
        view, base = (StorageWeakRef(fake.untyped_storage()) for fake in (self._view_fake, self._base_fake))
        return bool(view == base)

    def take(self, base: Tensor, fake: torch.Tensor | None = None) -> Tensor:
        args = [TorchTensor(self._base_fake if fake is None else fake, base), *self._other_args]
        view: TorchTensor = self._own_output(self._translator.apply_anew(self._op, args, self._kwargs))
        return view.read()

    def put_back(self, base: Tensor, view: Tensor) -> Tensor:
        translator = self._translator
        is_complex = self._base_fake.is_complex() or self._view_fake.is_complex()
        require(not is_complex, "it writes to a view of complex numbers; clone that first")
        rule = WRITE_BACKS.get(internals.name_of(self._op))
        if rule is not None:
            call = translator.call(self._op, [None, *self._other_args], self._kwargs, self._base_fake)
            return rule(call, base, view, *map(translator.graph_value, call.arguments[1:]))
        overlaps = translator.run_on_fakes(_may_overlap, [self._view_fake], {})
        require(not overlaps, f"it writes to a view by {self._op}, in which elements share memory; clone that first")
        # The same view of 0, 1, 2, ... says where each element of the view lies.
        fake_positions = translator.run_on_fakes(torch.empty_like, [self._base_fake], {"dtype": torch.int64})
        positions = self.take(flat_positions(base), fake_positions)
        flat = functools.partial(ops.Reshape, shape=[-1])
        return ops.Reshape(ops.ScatterElements(flat(base), flat(positions), flat(view)), shape_of(base))


def _may_overlap(fake: torch.Tensor) -> bool:
    """Whether some dimension's step is too short to get past all that the shorter steps reach."""
    reach = 0
    for stride, size in sorted(zip(fake.stride(), fake.shape, strict=True), key=lambda pair: pair[0]):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
