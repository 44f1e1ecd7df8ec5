"""All that the importer uses of torch beyond its public interface. A new release of torch is checked here."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import predispatch
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._prims_common import (
    compute_elementwise_output_logical_to_physical_perm,
    is_non_overlapping_and_dense_or_false,
)
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode", "OpOverload", "TorchDispatchMode", "pytree"]

START_OF_VMAP = predispatch._vmap_increment_nesting


def without_compilation(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that torch.compile was given, whose parameters and weights have their own names."""
    original: torch.nn.Module = getattr(module, "_orig_mod", module)
    return original


def schema_of(op: OpOverload) -> Any:
    return op._schema


@functools.cache
def name_of(op: OpOverload) -> str:
    """Return the name under which a rule is registered, such as "add.Tensor", "relu" or "library.op"."""
    return str(op).removeprefix("aten.").removesuffix(".default")


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Return the dict that holds a module's own buffers. Changing it runs no hook."""
    return module._buffers


def fake_mode_of(values: Any) -> FakeTensorMode:
    """Return the mode that the fake tensors among these values belong to."""
    return detect_fake_mode(values) or FakeTensorMode()


@contextlib.contextmanager
def on_fake_tensors(mode: FakeTensorMode) -> Iterator[None]:
    """Let operators run on fake tensors as they do in torch.export, where sizes stay symbolic."""
    with mode, enable_python_dispatcher(), torch.no_grad():
        yield


@contextlib.contextmanager
def without_backends() -> Iterator[None]:
    """Keep decompositions, such as that of an LSTM, from choosing a kernel of oneDNN. torch.export does the same."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def on_real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Leave the fake mode for the `with` block."""
    return unset_fake_temporarily()


def real_value_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a tensor with data: the tensor itself, or the constant that a fake one was made from."""
    return tensor.constant if isinstance(tensor, FakeTensor) else tensor


def dense_order(fake: torch.Tensor) -> list[int] | None:
    """Return the dimensions from the longest stride to the shortest, or None if the elements leave gaps or overlap."""
    if not is_non_overlapping_and_dense_or_false(fake):
        return None
    order, _ = compute_elementwise_output_logical_to_physical_perm(fake)
    return list(order)


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether torch itself runs the operator as a sequence of others."""
    return bool(op._can_decompose())


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Return torch's formula for an operator that has a kernel. Those into core ATen are preferred."""
    return _core_decompositions().get(op) or decomposition_table.get(op)


@functools.cache
def _core_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(torch.export.default_decompositions().decomp_table)


def is_cast_by_autocast(op: OpOverload, device: str) -> bool:
    key = f"Autocast{device.upper()}"
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), getattr(torch._C.DispatchKey, key)))


def expression_of(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """Return the sympy expression of a symbolic number. Unlike the number, it can be compared with no side effect."""
    return value.node.expr


def assume_equal(first: torch.SymInt, second: torch.SymInt) -> None:
    """Let torch simplify its expressions with the knowledge that two sizes are equal."""
    torch._check(first == second)


def names_of_dims(shape_env: Any) -> dict[Any, str]:
    """Return the name of the `torch.export.Dim` that each symbol came from, if it came from one."""
    debug_names = shape_env.source_name_to_debug_name
    pairs = [(symbol, source.name) for symbol, sources in shape_env.var_to_sources.items() for source in sources]
    # A Dim that stands only in an expression, as n does in 2*n, is a source itself.
    names = [(symbol, debug_names.get(source, source)) for symbol, source in pairs]
    return {symbol: name for symbol, name in names if name.isidentifier()}
