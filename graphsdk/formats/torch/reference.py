"""A module's eager results in its own dtypes and in float64. Their difference is the error that rounding causes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphsdk.errors import GraphError, RunError
from graphsdk.formats.torch import call_module
from graphsdk.formats.torch.internals import OpOverload, TorchDispatchMode, pytree, schema_of
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array


def results_as_written(module: torch.nn.Module, feeds: Mapping[str, Array]) -> list[Array]:
    """Run the module, after checking that it can be a reference."""
    name = type(module).__name__
    if any(tensor.is_meta for tensor in _weights(module).values()):
        raise GraphError(f"cannot compare with {name}: it is on the meta device; load its weights on the CPU")
    with torch.random.fork_rng(devices=[]):
        state = torch.get_rng_state()
        results = call_module(module, feeds)
        # The difference between two random results would be taken for rounding, and then any graph would pass.
        if not torch.equal(state, torch.get_rng_state()):
            raise GraphError(f"cannot compare with {name}: it draws random numbers; if that is dropout, call eval()")
    return results


def results_in_float64(module: torch.nn.Module, feeds: Mapping[str, Array]) -> list[Array] | None:
    """Run the module with every float in float64, or return None if its code does not allow that."""
    caller = _Caller(module)
    weights = _replace_floats(_weights(caller), torch.float64)
    wide_feeds = {
        name: array.astype(dtypes.FP64.numpy) if dtypes.from_numpy(array.dtype) in dtypes.FLOATS else array
        for name, array in feeds.items()
    }
    try:
        with _InFloat64():  # type: ignore[no-untyped-call]
            results: list[Array] = torch.func.functional_call(caller, weights, (wide_feeds,))
    except (RunError, RuntimeError):
        return None
    return results


def _weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    return {name: tensor.detach() for name, tensor in named}


class _Caller(torch.nn.Module):
    """Has `call_module` as its forward, so that `functional_call` can replace the weights for that call alone."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, feeds: Mapping[str, Array]) -> list[Array]:
        return call_module(self.module, feeds)


class _InFloat64(TorchDispatchMode):
    """Widens the floats of every operator. Wider weights are not enough, since models also ask for fp32 by name."""

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        def call_in(dtype: torch.dtype) -> Any:
            return op(*_replace_floats(args, dtype), **_replace_floats(kwargs or {}, dtype))

        try:
            result = call_in(torch.float64)
        except RuntimeError:  # Some operators have no kernel for float64.
            if schema_of(op).is_mutable:  # It would write to a copy.
                raise
            result = call_in(torch.float32)
        return _replace_floats(result, torch.float64)


def _replace_floats(values: Any, dtype: torch.dtype) -> Any:
    """Return nested lists and dicts with this dtype for each float tensor, and in place of each float dtype."""

    def replace(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(dtype)
        return dtype if isinstance(value, torch.dtype) and value.is_floating_point else value

    return pytree.tree_map(replace, values)
