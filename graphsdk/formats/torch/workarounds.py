"""Two things that torch.export gets wrong unless the module is changed a little while it is traced."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphsdk.errors import GraphError
from graphsdk.formats.torch.internals import buffers_of, pytree


@contextlib.contextmanager
def naming_all_keywords(module: torch.nn.Module, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Give forward a parameter for each argument that goes into its **kwargs, beside which no size could vary."""
    original = module.forward
    signature = inspect.signature(original)
    parameters = [own for own in signature.parameters.values() if own.kind is not own.VAR_KEYWORD]
    unnamed = [name for name in kwargs if name not in [own.name for own in parameters]]
    if not unnamed or not all(name.isidentifier() for name in unnamed):
        yield
        return

    def with_named_keywords(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in unnamed]
    with_named_keywords.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    had_own_forward = "forward" in vars(module)
    module.forward = with_named_keywords
    try:
        yield
    finally:
        del module.forward
        if had_own_forward:
            module.forward = original


@contextlib.contextmanager
def writing_rebound_buffers(module: torch.nn.Module) -> Iterator[None]:
    """Turn `self.buffer = value` into a write at the end of the call. torch would drop it in a submodule."""
    before: list[tuple[str, torch.nn.Module, str, torch.Tensor]] = []

    def note_buffers(*call: Any) -> None:
        before[:] = [
            (f"{path}.{name}".lstrip("."), owner, name, buffer)
            for path, owner in module.named_modules()
            for name, buffer in buffers_of(owner).items()
            if buffer is not None
        ]

    def write_buffers(_: torch.nn.Module, args: Any, result: Any) -> Any:
        writes = []
        for path, owner, name, old in before:
            new = buffers_of(owner).get(name)
            if new is not old:
                writes.append((old, _copy_for(path, old, new)))
                buffers_of(owner)[name] = old
        if writes:  # The result may hold a buffer's old tensor.
            result = pytree.tree_map_only(torch.Tensor, torch.clone, result)
        for old, new in writes:
            old.copy_(new)
        return result

    with module.register_forward_pre_hook(note_buffers), module.register_forward_hook(write_buffers):
        yield


def _copy_for(path: str, old: torch.Tensor, new: torch.Tensor | None) -> torch.Tensor:
    if new is None or new.dtype != old.dtype or new.shape != old.shape:
        raise GraphError(
            f"from_torch: the call gives the buffer {path} another shape or dtype, which a variable cannot change. "
            "Make the buffer large enough beforehand, and write into it"
        )
    return new.detach().clone()
