"""What the recorder needs to know of a torch operator. It is worked out once for each."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphsdk.formats.torch import internals
from graphsdk.formats.torch.internals import OpOverload

aten = torch.ops.aten

# For each product, the position of the argument that is usually a weight.
WEIGHT_POSITIONS = {
    aten.mm.default: 1,
    aten.bmm.default: 1,
    aten.addmm.default: 2,
    aten.mv.default: 0,
    aten.embedding.default: 0,
    aten.convolution.default: 1,
}
COPIES = (aten.clone.default, aten._to_copy.default)
# These give views although their schemas do not say so.
_UNDECLARED_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
_MOVES = ("clone", "_to_copy", "copy_", "cat", "stack", "_foreach_copy_", "constant_pad_nd", "_chunk_cat")
_FACTORIES = ("empty", "zeros", "ones", "full")


class OperatorFacts(NamedTuple):
    recorded_as: OpOverload | None  # None if the step is left out, because the result's geometry says it all
    is_view: bool
    is_random: bool
    reads_elements: bool
    computes: bool  # It does more than move elements.
    has_data_dependent_shape: bool
    gives_number: bool  # that it has read from a tensor
    written: Sequence[tuple[int, str]]  # the position and the name of each argument that it writes to


@functools.cache
def facts_of(op: OpOverload) -> OperatorFacts:
    schema = internals.schema_of(op)
    name = schema.name.partition("::")[2]
    changes_view = torch.Tag.inplace_view in op.tags or name in ("set_", "resize_", "resize_as_")
    is_view = op.is_view or op in _UNDECLARED_VIEWS or changes_view
    is_factory = name.removeprefix("new_").removesuffix("_like").removesuffix("_strided") in _FACTORIES
    # Attention has the tag for the sake of its dropout, which on the CPU is a step of its own.
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name
    reads_elements = not is_view and not is_factory and not (is_random and name.endswith("_like"))
    written = [
        (position, own.name)
        for position, own in enumerate(schema.arguments)
        if own.alias_info and own.alias_info.is_write and not changes_view
    ]
    if name == "native_batch_norm":  # Its schema does not say that it updates the running statistics.
        written = [(3, "running_mean"), (4, "running_var")]
    return OperatorFacts(
        recorded_as=None if changes_view or name == "as_strided" else _UNDECLARED_VIEWS.get(op, op),
        is_view=is_view,
        is_random=is_random,
        reads_elements=reads_elements,
        computes=reads_elements and name not in _MOVES and op.namespace != "fsdp",
        has_data_dependent_shape=torch.Tag.dynamic_output_shape in op.tags,
        gives_number=torch.Tag.data_dependent_output in op.tags,
        written=written,
    )


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def written_tensors(facts: OperatorFacts, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return list(tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in facts.written))


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = (own.name for own in internals.schema_of(op).arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)
