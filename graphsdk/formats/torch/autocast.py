"""The casts of an autocast block. torch.export leaves them out, although its results have the dtypes that they give."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphsdk.formats.torch import internals
from graphsdk.formats.torch.internals import OpOverload, pytree
from graphsdk.formats.torch.memory import TorchTensor
from graphsdk.formats.torch.operators import OperatorTranslator
from graphsdk.formats.torch.rules import RULES

# Autocast does not list these, but the one step that they have.
_CAST_WITHIN = ("conv1d.padding", "conv2d.padding", "conv3d.padding")


class Autocast(NamedTuple):
    device: str
    dtype: torch.dtype | None

    def apply(
        self, translator: OperatorTranslator, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], fake: Any
    ) -> Any:
        """Translate a call within the block. `fake` is its result."""
        if internals.is_cast_by_autocast(op, self.device) or internals.name_of(op) in _CAST_WITHIN:
            dtype = pytree.tree_leaves(fake)[0].dtype
            args, kwargs = pytree.tree_map_only(TorchTensor, lambda x: _cast(translator, x, dtype), (args, kwargs))
        elif internals.is_composite(op) and internals.name_of(op) not in RULES:
            # Its steps may be cast, as the products of an einsum are.
            steps = torch.autocast(self.device, self.dtype, cache_enabled=False)(op.decompose)
            return translator.decompose(op, steps, args, kwargs)
        return translator.apply(op, args, kwargs, fake)


def _cast(translator: OperatorTranslator, x: TorchTensor, dtype: torch.dtype) -> Any:
    if not (x.fake.is_floating_point() and dtype.is_floating_point) or x.fake.dtype is dtype:
        return x
    return translator.apply_anew(torch.ops.aten.to.dtype, [x, dtype], {})
