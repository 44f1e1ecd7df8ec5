"""Following one of torch's decompositions as it runs on fake tensors."""

from collections.abc import Callable
from typing import Any

import torch

from graphsdk import ops
from graphsdk.builder import GraphDraft
from graphsdk.errors import RuleError
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.internals import pytree
from graphsdk.formats.torch.memory import TorchTensor
from graphsdk.formats.torch.rules import RULES
from graphsdk.formats.torch.tensors import weight_of


class NoRule(RuleError):
    """An operator has neither a rule nor a decomposition."""


class Recorder(internals.TorchDispatchMode):
    """Hands each operator that runs while it is active to `translate`, with a TorchTensor for each fake tensor."""

    def __init__(self, draft: GraphDraft, translate: Callable[..., Any], arguments: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draft = draft
        self._translate = translate
        self._tensors = {id(leaf.fake): leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, TorchTensor)}
        self._results: list[Any] = []  # They are kept, so that no id is used twice.

    def tracked(self, fakes: Any) -> Any:
        """Replace the fake tensors that the decomposition got or made by their TorchTensors."""
        return pytree.tree_map_only(torch.Tensor, self._tensor_for, fakes)

    def _tensor_for(self, fake: torch.Tensor) -> TorchTensor:
        if id(fake) in self._tensors:
            return self._tensors[id(fake)]
        literal = internals.real_value_of(fake)
        if literal is None:
            raise RuleError("torch's decomposition of it uses a tensor that cannot be traced")
        with internals.on_real_tensors():
            weight = weight_of(literal, is_copied=True)
        return TorchTensor(fake, ops.StopGradient(self._draft.constant(weight)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tracked_args, tracked_kwargs = self.tracked((args, kwargs))
        if torch.Tag.inplace_view in func.tags:  # The fake tensor is about to get another shape.
            tracked_args[0].fake = args[0].detach()
        fake_result = func(*args, **kwargs)
        fakes = pytree.tree_leaves(fake_result)
        has_effect = internals.name_of(func) in RULES or internals.schema_of(func).is_mutable
        if not has_effect and not any(isinstance(fake, torch.Tensor) for fake in fakes):
            return fake_result  # It only asks for a size, a device or the like.
        try:
            result = self._translate(func, tracked_args, tracked_kwargs, fake_result)
        except NoRule as error:
            raise RuleError(f"it needs {func}, and {error}") from None
        self._results.append(fake_result)
        for fake, tensor in zip(fakes, pytree.tree_leaves(result), strict=True):
            if isinstance(tensor, TorchTensor):
                self._tensors[id(fake)] = tensor
                self._tensors.setdefault(id(tensor.fake), tensor)
        return fake_result
