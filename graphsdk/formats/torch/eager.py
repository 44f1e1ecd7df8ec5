"""Calling a module with a graph's feeds, which is how `compare` takes a module as its reference."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from graphsdk.errors import RunError
from graphsdk.formats.torch import exporting
from graphsdk.formats.torch.internals import pytree
from graphsdk.formats.torch.tensors import array_of, tensor_of
from graphsdk.ir.dtypes import Array


def call(module: Any, feeds: Mapping[str, Array]) -> list[Array]:
    """Return the tensors and numbers that the module gives. Its buffers are afterwards as they were."""
    args, kwargs = _arguments(module, feeds)
    with torch.no_grad(), _restoring_buffers(module):
        try:
            result = module(*args, **kwargs)
        except Exception as error:  # The module's own code runs here, and can raise anything.
            raise RunError(f"{type(module).__name__} failed on the feeds: {type(error).__name__}: {error}") from error
        leaves = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor | int | float)]
        return [array_of(torch.as_tensor(leaf)).copy() for leaf in leaves]


def export_call(module: Any, feeds: Mapping[str, Array]) -> exporting.Exported:
    exported = exporting.export(module, *_arguments(module, feeds), dynamic_shapes=None)
    return dataclasses.replace(exported, input_names=dict(enumerate(feeds)))


def _arguments(module: Any, feeds: Mapping[str, Array]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pass the feeds by name if forward has parameters of those names, and otherwise in order."""
    exporting.check_module(module)
    tensors = {name: tensor_of(array) for name, array in feeds.items()}
    if _takes_by_name(module, tensors.keys()):
        return (), exporting.with_cache_off(module, (), tensors)
    args = tuple(tensors.values())
    return args, exporting.with_cache_off(module, args, {})


def _takes_by_name(module: torch.nn.Module, names: Collection[str]) -> bool:
    parameters = inspect.signature(module.forward).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if inspect.Parameter.POSITIONAL_ONLY in kinds:
        return False
    is_declared = [name in parameters for name in names]
    takes_other_names = inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds
    return any(is_declared) if takes_other_names else all(is_declared)


@contextlib.contextmanager
def _restoring_buffers(module: torch.nn.Module) -> Iterator[None]:
    """Run the module on copies of its buffers. A graph that was imported from it shares the originals."""
    originals = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
    ]
    copies = {buffer: buffer.clone() for buffer in module.buffers()}
    try:
        for owner, name, buffer in originals:
            setattr(owner, name, copies[buffer])
        yield
    finally:
        for owner, name, buffer in originals:
            setattr(owner, name, buffer)
