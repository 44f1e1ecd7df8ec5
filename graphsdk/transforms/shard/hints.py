"""Checking the user's hints, and sorting them by the axis of the mesh."""

from collections.abc import Mapping
from typing import Any, Literal

from graphsdk.errors import ConfigError, GraphError, suggestion
from graphsdk.ir import Graph, Value

Hint = int | Literal["replicated"]
Hints = Mapping[str, Hint | Mapping[str, Hint]]
AxisHints = Mapping[Value, int | None]  # the dimension of each hinted value, or None for replicated


def hinted_value(graph: Graph, name: str) -> Value:
    values = graph.values_by_name
    if name not in values:
        raise GraphError(
            f"there is a hint for {name!r}, but the graph has no such value in use{suggestion(name, values)}"
        )
    return values[name]


def hints_by_axis(graph: Graph, hints: Hints, sizes: Mapping[str, int]) -> dict[str, dict[Value, int | None]]:
    """Check the hints, and return for each axis the dimension of each hinted value, or None for replicated."""
    by_axis: dict[str, dict[Value, int | None]] = {axis: {} for axis in sizes}
    for name, hint in hints.items():
        value = hinted_value(graph, name)
        dim_count = len(value.type.shape or ())
        if not isinstance(hint, Mapping) and hint != "replicated" and len(sizes) > 1:
            raise ConfigError(
                f"values are split along {' and '.join(map(repr, sizes))}, so the hint for {name!r} must name its "
                f"axis, as {{{next(iter(sizes))!r}: {hint!r}}} does"
            )
        entries: Mapping[str, Any] = hint if isinstance(hint, Mapping) else dict.fromkeys(sizes, hint)
        for axis, dim in entries.items():
            if axis not in sizes:
                raise ConfigError(f"the hint for {name!r} names the axis {axis!r}, which the mesh lacks")
            is_dimension = type(dim) is int and -dim_count <= dim < dim_count
            if not is_dimension and dim != "replicated":
                raise ConfigError(f"the hint for {name!r} is {dim!r}; give 'replicated' or a dimension of {value.type}")
            by_axis[axis][value] = dim % dim_count if is_dimension else None
        split_dims = [own[value] for own in by_axis.values() if own.get(value) is not None]
        if len(set(split_dims)) < len(split_dims):
            raise ConfigError(f"the hint for {name!r} splits one dimension along two axes of the mesh; use one")
    return by_axis
