"""Finding which part of each whole variable each rank holds."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphsdk.analysis.incomplete import refuse_incomplete
from graphsdk.analysis.optimizers import state_owners
from graphsdk.errors import ConfigError, GraphError
from graphsdk.ir import Node, Placement, dtypes
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.ir.placement import WHOLE, Block
from graphsdk.training.manual_splits import ManualSplits, read_splits
from graphsdk.training.optimizers import SLOTS
from graphsdk.transforms.fixed_point.numbers import parse_state_name


class VariablePart(NamedTuple):
    """What one rank holds of a variable."""

    node: Node
    placement: Placement
    optimizer: str | None  # the identity of the optimiser whose state it is

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.placement.whole_shape(self.node.type.sizes)

    @property
    def region(self) -> frozenset[Block]:
        """The blocks of the whole variable that the rank holds. Ranks with equal regions are replicas."""
        return frozenset(in_whole for in_whole, _ in self.placement.blocks(self.node.type.sizes))

    @property
    def is_declared_replicated(self) -> bool:
        """Whether the rank's graph says that this part is equal on all ranks that hold it."""
        attrs = self.node.attrs
        return bool(attrs["replicated"] or attrs["replicated_in"]) or self.node.placement is not None


@dataclasses.dataclass
class VariableLocation:
    """Where one variable of the single-device program lies."""

    parts: dict[int, VariablePart]  # by rank

    @property
    def _any_part(self) -> VariablePart:
        return next(iter(self.parts.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._any_part.whole_shape

    @property
    def dtype(self) -> dtypes.DataType:
        return self._any_part.node.type.dtype

    @property
    def is_optimizer_state(self) -> bool:
        return self._any_part.optimizer is not None

    @property
    def frac_bits(self) -> int | None:
        """The number of fractional bits, if the variable is in fixed point."""
        _, frac_bits = parse_state_name(self._any_part.node.attrs["shared_name"])
        return frac_bits

    def replica_numbers(self) -> Iterator[tuple[int, int]]:
        """Yield each rank that holds a part, with the number of earlier ranks that hold the same part."""
        seen: collections.Counter[frozenset[Block]] = collections.Counter()
        for rank, part in self.parts.items():
            yield rank, seen[part.region]
            seen[part.region] += 1


def locate_variables(graphs: Graphs, world_size: int, split: ManualSplits | None) -> dict[str, VariableLocation]:
    """Return the location of each variable by name, after checking that the ranks' parts make up all of it."""
    per_rank = graph_per_rank(graphs, world_size)
    refuse_incomplete(per_rank, "read or write the variables of")
    return locate_parts(per_rank, split)


def locate_parts(per_rank: Sequence[Graph], split: ManualSplits | None) -> dict[str, VariableLocation]:
    """Do the work of `locate_variables`, also for graphs that have no weights."""
    holders = _holders_by_name(per_rank)
    manual_splits = read_splits(split or {}, holders)
    owners = {graph: state_owners(graph) for graph in set(per_rank)}
    locations = {}
    for name, nodes in holders.items():
        variable_name, _, slot = name.rpartition("/")
        manual_split = manual_splits.get(name)
        if manual_split is None and slot in SLOTS:  # An optimiser's state is split as its variable is.
            manual_split = manual_splits.get(variable_name)
        parts = {}
        for rank, node in nodes.items():
            placement = node.placement or WHOLE
            if manual_split is not None:
                placement = manual_split.placement(name, rank, nodes, per_rank[rank])
            parts[rank] = VariablePart(node, placement, owners[per_rank[rank]].get(node.name))
        _check_parts(name, list(parts.values()))
        locations[name] = VariableLocation(parts)
        if name in manual_splits and len({part.region for part in parts.values()}) > 1:
            rank, node = next(iter(nodes.items()))
            manual_splits[name].warn_if_fused(name, node, per_rank[rank])
    return locations


def split_remedy(name: str) -> str:
    return f"if each has a part, name the dimension, as in split={{{name!r}: 0}}"


def _holders_by_name(per_rank: Sequence[Graph]) -> dict[str, dict[int, Node]]:
    """Return each variable's node on each rank that has it."""
    holders: dict[str, dict[int, Node]] = {}
    for rank, graph in enumerate(per_rank):
        for node in (node for node in graph.nodes if node.is_variable):
            if not node.attrs["shared_name"]:
                raise GraphError(f"{node.label} has no name to be found by; pass name= to create_variable")
            name, _ = parse_state_name(node.attrs["shared_name"])
            holders.setdefault(name, {})[rank] = node
    return holders


def _check_parts(name: str, parts: Sequence[VariablePart]) -> None:
    if len({(part.whole_shape, part.node.type.dtype) for part in parts}) > 1:
        raise ConfigError(f"the ranks disagree on the type of {name!r}; {split_remedy(name)}")
    blocks = {block for part in parts for block in part.region}
    held_elements = sum(math.prod(stop - start for start, stop in block) for block in blocks)
    if held_elements < math.prod(parts[0].whole_shape):
        raise GraphError(f"these graphs hold only a part of {name!r}; pass the whole Program")
