"""Tracing a module with torch.export, and finding the names of its inputs and of their sizes."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from graphsdk.errors import GraphError, suggestion
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.internals import pytree
from graphsdk.formats.torch.locations import line_of_failure
from graphsdk.formats.torch.workarounds import naming_all_keywords, writing_rebound_buffers

_MAX_LINES_OF_CAUSE = 6


@dataclasses.dataclass
class Exported:
    """A traced program, and the names that torch does not keep. Inputs are counted among the tensors of the call."""

    program: ExportedProgram
    name: str
    input_names: Mapping[int, str] = dataclasses.field(default_factory=dict)
    size_names: Mapping[tuple[int, int], str] = dataclasses.field(default_factory=dict)  # by input and dimension


class _UnknownContainer(Exception):
    """An argument holds its tensors in a class of its own, which only torch can match with `dynamic_shapes`."""


def export(module: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Exported:
    """Check the arguments of `from_torch`, and trace the module."""
    if isinstance(module, ExportedProgram):
        if args or kwargs or dynamic_shapes is not None:
            raise GraphError("from_torch: an ExportedProgram has its inputs and their sizes already; pass it alone")
        return Exported(module, "exported")
    check_module(module)
    module = internals.without_compilation(module)
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list | None) or not isinstance(kwargs, Mapping | None):
        raise GraphError("from_torch: args must be a tuple, as in (x,), and kwargs a dict")
    # torch takes one tensor in two places for one input, and the module may write to its arguments.
    copy_for_module = functools.partial(_copy, is_meta=_is_on_meta_device(module))
    args, kwargs = pytree.tree_map_only(torch.Tensor, copy_for_module, (tuple(args or ()), dict(kwargs or {})))
    kwargs = with_cache_off(module, args, kwargs)
    arguments = _arguments_by_name(module, args, kwargs)
    for name, value in arguments.items():
        if any(isinstance(leaf, np.ndarray) for leaf in pytree.tree_leaves(value)):
            raise GraphError(f"from_torch: {name} holds a numpy array; convert it with torch.from_numpy")
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    number_of = {id(tensor): number for number, tensor in enumerate(tensors)}

    size_names = {}
    if isinstance(dynamic_shapes, Mapping | tuple | list):
        try:
            varying = list(_varying_sizes(arguments, _specs_by_name(arguments, dynamic_shapes)))
        except _UnknownContainer:
            pass
        else:
            dynamic_shapes = _as_collection(varying)
            size_names = {(number_of[id(x)], dim): size for x, dim, size in varying if isinstance(size, str)}
    input_names = {number_of[id(value)]: name for name, value in arguments.items() if id(value) in number_of}
    return Exported(_traced(module, args, kwargs, dynamic_shapes), type(module).__name__, input_names, size_names)


def check_module(module: Any) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise GraphError("from_torch cannot trace TorchScript; pass the module that it was made from")
    if not isinstance(module, torch.nn.Module):
        raise GraphError(
            f"from_torch takes a torch.nn.Module or an ExportedProgram; got {module!r:.60}. It opens no file, since "
            "torch's files can run code: load the model yourself. A function can be the forward of a small module"
        )


def with_cache_off(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Add use_cache=False where transformers would by default return its KV cache, an object that is no tensor."""
    is_from_transformers = any(cls.__module__.startswith("transformers.") for cls in type(module).__mro__)
    left_open = list(inspect.signature(module.forward).parameters)[len(args) :]
    if is_from_transformers and "use_cache" in left_open:
        return {**kwargs, "use_cache": kwargs.get("use_cache", False)}
    return dict(kwargs)


def _is_on_meta_device(module: torch.nn.Module) -> bool:
    return {parameter.is_meta for parameter in module.parameters()} == {True}


def _copy(tensor: torch.Tensor, is_meta: bool) -> torch.Tensor:
    tensor = tensor.to("meta") if is_meta else tensor  # A tokenizer's tensors then serve a weightless model too.
    return tensor.detach().clone(memory_format=torch.contiguous_format if tensor.layout is torch.strided else None)


def _arguments_by_name(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the positional arguments and then the others. Those of a `*args` are called args_0, args_1 and so on."""
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        call = f"{type(module).__name__}.forward({', '.join(signature.parameters)})"
        raise GraphError(f"from_torch: args and kwargs do not fit {call}: {error}") from None
    arguments: dict[str, Any] = {}
    for name, value in signature.bind_partial(*args).arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            arguments |= {f"{name}_{position}": item for position, item in enumerate(value)}
        else:
            arguments[name] = value
    return arguments | dict(kwargs)


def _specs_by_name(arguments: Mapping[str, Any], dynamic_shapes: Mapping[str, Any] | Sequence[Any]) -> Any:
    if isinstance(dynamic_shapes, Mapping):
        return dynamic_shapes
    if len(dynamic_shapes) > len(arguments):
        raise GraphError(
            f"from_torch: dynamic_shapes has {len(dynamic_shapes)} entries, for the arguments {list(arguments)}; "
            'give one for each, as in (["batch", "seq"],)'
        )
    return dict(zip(arguments, dynamic_shapes, strict=False))


def _varying_sizes(value: Any, spec: Any, path: str = "") -> Iterator[tuple[torch.Tensor, int, Any]]:
    """Yield each tensor's dimensions that the spec mentions, with the name or the Dim that it gives them."""
    if spec is None:
        return
    if isinstance(value, int | float):
        raise GraphError(
            f"from_torch: {path} is a number, and only the sizes of tensors can vary; pass a tensor, or take it out "
            "of dynamic_shapes"
        )
    if not isinstance(spec, Mapping | tuple | list):
        raise GraphError(
            f"from_torch: dynamic_shapes has {spec!r:.40} for {path}; give a list with an entry for each "
            'dimension, as in ["batch", None], or a dict, as in {0: "batch"}'
        )
    entries = dict(spec) if isinstance(spec, Mapping) else dict(enumerate(spec))
    if isinstance(value, torch.Tensor):
        for dim, size in entries.items():
            if size is not None:
                _check_varying_size(value, dim, size, path)
                yield value, dim % value.ndim, size
        return
    if not isinstance(value, Mapping | tuple | list):
        raise _UnknownContainer
    parts = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
    for key, own in entries.items():
        if key not in parts:
            hint = suggestion(key, map(str, parts))
            raise GraphError(f"from_torch: dynamic_shapes names {key!r}, but {path or 'the call'} has no such{hint}")
        yield from _varying_sizes(parts[key], own, f"{path}[{key!r}]" if path else str(key))


def _check_varying_size(tensor: torch.Tensor, dim: Any, size: Any, path: str) -> None:
    if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
        raise GraphError(f"from_torch: dynamic_shapes names dimension {dim!r} of {path}, which has {tensor.ndim}")
    if isinstance(size, str) and not size.isidentifier():
        raise GraphError(f'from_torch: a size in dynamic_shapes is one word, such as "batch"; got {size!r:.40}')
    if isinstance(size, str | Dim) and tensor.shape[dim] < 2:
        raise GraphError(
            f"from_torch: dimension {dim} of {path} is to vary, but is {tensor.shape[dim]} in the example, which "
            "torch takes for fixed; use an example of size 2 or more. The graph will still run at size 1"
        )


def _as_collection(varying: Sequence[tuple[torch.Tensor, int, Any]]) -> ShapesCollection:
    """Return the sizes in torch's form. A name becomes Dim.DYNAMIC, which leaves it to torch to find the range."""
    example_sizes: dict[str, int] = {}
    specs: dict[torch.Tensor, dict[int, Any]] = {}
    for tensor, dim, size in varying:
        if isinstance(size, str) and example_sizes.setdefault(size, tensor.shape[dim]) != tensor.shape[dim]:
            raise GraphError(
                f"from_torch: the size {size!r} is both {example_sizes[size]} and {tensor.shape[dim]} in the "
                "example; give sizes that can differ different names"
            )
        specs.setdefault(tensor, {})[dim] = Dim.DYNAMIC if isinstance(size, str) else size
    collection = ShapesCollection()
    for tensor, spec in specs.items():
        collection[tensor] = spec
    return collection


def _traced(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    try:
        # Under no_grad, torch would not record where the module itself turns gradients off.
        with torch.enable_grad(), naming_all_keywords(module, kwargs), writing_rebound_buffers(module):
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except GraphError:
        raise
    except Exception as error:  # The module's own code runs here, and can raise anything.
        place = line_of_failure(error)
        cause = "\n  ".join([line for line in str(error).splitlines() if line.strip()][:_MAX_LINES_OF_CAUSE])
        raise GraphError(
            f"torch.export cannot trace {type(module).__name__}{f' at {place}' if place else ''}:\n"
            f"  {type(error).__name__}: {cause}\n{_remedy(error)}"
        ) from error


def _remedy(error: Exception) -> str:
    if "data-dependent" in str(error):
        return "A graph cannot follow Python that branches or loops on a tensor's values; use torch.where or torch.cond"
    if "Cache" in str(error):
        return "A graph takes and gives only tensors, and a KV cache is an object; pass use_cache=False"
    if "specialized" in str(error):
        return "The module fixes a size that dynamic_shapes lets vary; take that size out of dynamic_shapes"
    return "Check that the module runs on these arguments, and that torch.export.export takes it"
