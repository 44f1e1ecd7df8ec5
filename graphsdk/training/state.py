"""Reading and writing the ranks' variables as whole tensors. Both are done by running graphs made for the purpose."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphsdk import ops
from graphsdk.builder import GraphBuilder, TensorHolder, draft_of, fresh_scope, with_provenance
from graphsdk.errors import ConfigError
from graphsdk.ir import Weight, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graphs
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.placement import Block
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.ops.state import Variable
from graphsdk.runtime.executor import Executor
from graphsdk.runtime.session import Session
from graphsdk.training.locations import VariableLocation, VariablePart, locate_variables, split_remedy
from graphsdk.training.manual_splits import ManualSplits

Locations = Mapping[str, VariableLocation]
_PartKey = tuple[str, int]  # a variable's name, and a rank that holds a part of it


def locate(runner: Session | Executor, graphs: Graphs, split: ManualSplits | None) -> dict[str, VariableLocation]:
    """Check the runner, and return where each of the graphs' variables lies on its ranks."""
    if not isinstance(runner, Session | Executor):
        raise ConfigError(f"the first argument is the Session or Executor that holds the variables; got {runner!r:.60}")
    return locate_variables(graphs, runner.world_size, split)


def read_variables(
    runner: Session | Executor, graphs: Graphs, *, split: ManualSplits | None = None, check_replicas: bool = True
) -> dict[str, Array]:
    """Read the current value of each of the graphs' variables, whole. With Sessions, all ranks must call it.

    Args:
        runner: The Session or Executor that holds the variables.
        graphs: A Graph, a list with one for each rank, or a Program. Every variable in them needs a name.
        split: For each variable that you split by hand, its dimension, or a dimension and the group whose members
            hold the parts, as in {"up": 1, "down": (0, "tp")}. For a fused weight, add the sizes of its whole
            segments, as in {"qkv": (1, "tp", [512, 128, 128])}. The parts that `shard` made are known.
        check_replicas: Whether to check that ranks with the same part have the same bits. If not, the part of the
            lowest rank is taken and the others are not read.

    Returns:
        An array for each variable, by name. A variable in fixed point comes as float64.

    Raises:
        ConfigError: Replicas differ, or `split` does not fit the variables.
        GraphError: A variable has no name, or the graphs hold only a part of it.
    """
    locations = locate(runner, graphs, split)
    # One replica of the model is read at a time, so that memory does not grow with the number of replicas.
    by_replica: dict[int, list[_PartKey]] = collections.defaultdict(list)
    for name, location in locations.items():
        for rank, replica in location.replica_numbers():
            if check_replicas or replica == 0:
                by_replica[replica].append((name, rank))

    arrays = {name: np.empty(location.shape, location.dtype.numpy) for name, location in locations.items()}
    for replica, wanted in sorted(by_replica.items()):
        for (name, rank), held in _read_parts(runner, locations, wanted).items():
            for in_whole, in_part in locations[name].parts[rank].placement.blocks(held.shape):
                target = _view(arrays[name], in_whole)
                if replica == 0:
                    target[...] = _view(held, in_part)
                elif target.tobytes() != _view(held, in_part).tobytes():
                    raise _replicas_differ(name, locations[name], rank)
    for name, location in locations.items():
        if location.frac_bits:
            arrays[name] = np.asarray(arrays[name] / 2**location.frac_bits)
    return arrays


def write_variables(runner: Session | Executor, locations: Locations, weights: Mapping[str, Weight]) -> None:
    """Set the variables to these whole weights. Each rank is given only its own parts."""
    with fresh_scope():
        builders = [GraphBuilder("write_variables") for _ in range(runner.world_size)]
        for name, location in locations.items():
            for rank, part in location.parts.items():
                weight = part.placement.part_of(weights[name])
                ops.Assign(_add_variable(builders[rank], part, weight), builders[rank].create_const(weight))
        build_and_run(runner, builders, [()] * len(builders))


def build_and_run(
    runner: Session | Executor, builders: Sequence[GraphBuilder], outputs: Sequence[Sequence[TensorHolder]]
) -> list[list[Array]]:
    """Run one graph on each rank, and return the results of the ranks that this runner has."""
    # A graph needs an output, so each gets a dummy one.
    graphs = [
        builder.build_and_reset([*own, builder.create_const(0)]) for builder, own in zip(builders, outputs, strict=True)
    ]
    results = [runner.run(graphs)] if isinstance(runner, Session) else runner.run(graphs)
    return [own[:-1] for own in results if own]


def _view(array: Array, block: Block) -> Array:
    # The Ellipsis makes the result a view for a scalar too.
    index: Any = (*(slice(start, stop) for start, stop in block), Ellipsis)
    view: Array = array[index]
    return view


def _add_variable(builder: GraphBuilder, part: VariablePart, first_value: Weight | None = None) -> TensorHolder:
    """Add a node that stands for one rank's part. It promises nothing about other ranks."""
    node = part.node
    value = node.attrs["value"] if first_value is None else first_value
    attrs = {"value": value, "shared_name": node.attrs["shared_name"]}
    draft = draft_of(builder)
    with with_provenance(state_of=part.optimizer):
        return draft.add(Variable, (), attrs, name=draft.fresh_name(node.name), placement=node.placement)[0]


def _read_parts(runner: Session | Executor, locations: Locations, wanted: Sequence[_PartKey]) -> dict[_PartKey, Array]:
    """Read these parts. If some ranks belong to another runner, each part is broadcast so that all runners get it."""
    wanted = sorted(wanted, key=lambda key: key[1])
    local_rank_count = len(runner.ranks) if isinstance(runner, Executor) else 1
    has_all_ranks = local_rank_count == runner.world_size
    with fresh_scope():
        builders = [GraphBuilder("read_variables") for _ in range(runner.world_size)]
        outputs: list[list[TensorHolder]] = [[] for _ in builders]
        for name, holder in wanted:
            part = locations[name].parts[holder]
            if has_all_ranks:
                outputs[holder].append(_add_variable(builders[holder], part))
            else:
                for rank, builder in enumerate(builders):
                    outputs[rank] += _add_broadcast(builder, part, rank=rank, holder=holder)
        results = build_and_run(runner, builders, outputs)
    arrays = [array for own in results for array in own] if has_all_ranks else results[0]
    return dict(zip(wanted, arrays, strict=True))


def _add_broadcast(builder: GraphBuilder, part: VariablePart, *, rank: int, holder: int) -> list[TensorHolder]:
    """Add one rank's side of the broadcast of a part from the rank that holds it."""
    type = part.node.type
    own = _add_variable(builder, part) if rank == holder else ops.Fill(type.sizes, builder.create_const(0))
    sent_dtype = dtypes.UINT8 if type.dtype is dtypes.BOOL else type.dtype
    return ops.HcomBroadcast([as_dtype(own, sent_dtype)], 1, holder, WORLD_GROUP)


def _replicas_differ(name: str, location: VariableLocation, rank: int) -> ConfigError:
    part = location.parts[rank]
    first = next(other for other, own in location.parts.items() if own.region == part.region)
    problem = f"the ranks hold different values of {name!r}, as {first} and {rank} do"
    if not part.is_declared_replicated:
        return ConfigError(
            f"{problem}; {split_remedy(name)}. If it is one weight that they share, create it with replicated=True, "
            "so that its gradient is summed"
        )
    return ConfigError(
        f"{problem}, though it is declared replicated. If other groups hold other parts, say so with split=. If not, "
        f"its first values or its updates differ; to take those of rank {first} anyway, pass check_replicas=False"
    )
