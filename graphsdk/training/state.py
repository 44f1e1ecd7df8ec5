"""Reading and writing the ranks' variables as whole tensors. Both are done by running graphs of their own."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from graphsdk import dtypes, ops
from graphsdk.builder import GraphBuilder, TensorHolder, scopes
from graphsdk.dtypes import Array
from graphsdk.errors import ConfigError, GraphError, suggestion
from graphsdk.executor import Executor
from graphsdk.graph import Graph, Graphs, graph_per_rank
from graphsdk.ir import REGISTRY, Node, Weight
from graphsdk.ir.marks import SPLIT_MARK
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ops.elementwise import as_dtype
from graphsdk.session import Session
from graphsdk.training.optimizers import SLOTS
from graphsdk.transforms.fixed.numbers import parse_state_name

Runner = Session | Executor
Split = Mapping[str, int | tuple[int, str]]
Block = tuple[tuple[int, int], ...]


@dataclasses.dataclass
class Spread:
    """Where one variable of the single-device program lies."""

    shape: tuple[int, ...]
    parts: dict[int, tuple[Node, Block]]  # by rank

    @property
    def dtype(self) -> dtypes.DataType:
        return next(iter(self.parts.values()))[0].type.dtype

    @property
    def frac_bits(self) -> int | None:
        """Those of a variable in fixed point."""
        return parse_state_name(next(iter(self.parts.values()))[0].attrs["shared_name"])[1]

    def sources(self) -> list[int]:
        """The ranks to read. Copies are read too, and compared, unless they are known to be equal."""
        first_with: dict[Block, int] = {}
        for rank, (_, block) in self.parts.items():
            first_with.setdefault(block, rank)
        return [
            rank
            for rank, (node, block) in self.parts.items()
            if first_with[block] == rank or not (node.attrs["replicated"] or SPLIT_MARK in node.annotations)
        ]


def locate(runner: Runner, graphs: Graphs, split: Split | None) -> dict[str, Spread]:
    if not isinstance(runner, Runner):
        raise ConfigError(f"the first argument is the Session or Executor that holds the variables; got {runner!r:.60}")
    per_rank, holders = graph_per_rank(graphs, runner.world_size), dict[str, dict[int, Node]]()
    for rank, graph in enumerate(per_rank):
        for node in (node for node in graph.nodes if node.op.name == "Variable"):
            if not node.attrs["shared_name"]:
                raise GraphError(f"{node.label} has no name to be found by; pass name= to create_variable")
            holders.setdefault(parse_state_name(node.attrs["shared_name"])[0], {})[rank] = node
    if not isinstance(split := split or {}, Mapping):
        raise ConfigError(f"split must be a dict from names to dimensions, such as {{'w': 1}}; got {split!r:.60}")
    for name in split:
        if name not in holders:
            raise ConfigError(f"split names {name!r}, but there is no such variable{suggestion(name, holders)}")
    found = {}
    for name, nodes in holders.items():
        owner, _, slot = name.rpartition("/")
        how = split.get(name, split.get(owner) if slot in SLOTS else None)
        places = {
            rank: _marked(node) if how is None else _dealt(name, rank, nodes, per_rank, how)
            for rank, node in nodes.items()
        }
        if len({(shape, nodes[rank].type.dtype) for rank, (shape, _) in places.items()}) > 1:
            raise ConfigError(f"the ranks disagree on the type of {name!r}; {_how_to_split(name)}")
        shape = next(iter(places.values()))[0]
        found[name] = Spread(shape, {rank: (nodes[rank], block) for rank, (_, block) in places.items()})
        blocks = {block for _, block in places.values()}
        if sum(math.prod(stop - start for start, stop in block) for block in blocks) < math.prod(shape):
            raise GraphError(f"these graphs hold only a part of {name!r}; pass the whole Program")
    return found


def _how_to_split(name: str) -> str:
    return f"if each has a part, name the dimension, as in split={{{name!r}: 0}}"


def _marked(node: Node) -> tuple[tuple[int, ...], Block]:
    shape, block = list(node.type.sizes), [(0, size) for size in node.type.sizes]
    for numbers in re.findall(r"dimension (\d+), (\d+):(\d+) of (\d+)", node.annotations.get(SPLIT_MARK, "")):
        dim, start, stop, shape[int(numbers[0])] = map(int, numbers)
        block[dim] = start, stop
    return tuple(shape), tuple(block)


def _dealt(
    name: str, rank: int, nodes: Mapping[int, Node], graphs: Sequence[Graph], how: int | tuple[int, str]
) -> tuple[tuple[int, ...], Block]:
    """The place of a part, where the members of a group hold the parts in their order."""
    dim, group = how if isinstance(how, tuple) and len(how) == 2 else (how, WORLD_GROUP)
    sizes = nodes[rank].type.sizes
    sets = [tuple(nodes)] if group == WORLD_GROUP else graphs[rank].groups.get(group, ())
    members = next((ranks for ranks in sets if rank in ranks), ())
    if (
        type(dim) is not int
        or not members
        or any(m not in nodes or not -(n := len(nodes[m].type.sizes)) <= dim < n for m in members)
    ):
        raise ConfigError(f"split gives {how!r} for {name!r}; give one of its dimensions, or a dimension and a group")
    lengths, dim = [nodes[member].type.sizes[dim] for member in members], dim % len(sizes)
    start = sum(lengths[: members.index(rank)])
    block = tuple((start, start + size) if at == dim else (0, size) for at, size in enumerate(sizes))
    return (*sizes[:dim], sum(lengths), *sizes[dim + 1 :]), block


def _variable(builder: GraphBuilder, node: Node, first: Weight | None = None) -> TensorHolder:
    attrs = node.attrs if first is None else {**node.attrs, "value": first}
    with scopes.entered(scopes.Scope(node.annotations)):
        return builder._call(REGISTRY["Variable"], (), attrs, builder._fresh_name(node.name))[0]


def run_each(
    runner: Runner, builders: Sequence[GraphBuilder], outputs: Sequence[Sequence[TensorHolder]]
) -> list[list[Array]]:
    """The results of the ranks that are here."""
    graphs = [b.build_and_reset([*own, b.create_const(0)]) for b, own in zip(builders, outputs, strict=True)]
    results = [runner.run(graphs)] if isinstance(runner, Session) else runner.run(graphs)
    return [own[:-1] for own in results if own]


def read_variables(runner: Runner, graphs: Graphs, *, split: Split | None = None) -> dict[str, Array]:
    """The current value of each of the graphs' variables, whole. With Sessions, all ranks must call it.

    Fixed-point values come as doubles. The parts that `gs.shard` made are known. For graphs that were split
    by hand, `split` gives the dimension of each variable that is, or a dimension and the group whose members hold
    the parts.
    """
    spreads, ranks = locate(runner, graphs, split), range(runner.world_size)
    wanted = [(name, rank) for rank in ranks for name, spread in spreads.items() if rank in spread.sources()]
    are_all_here = runner.world_size == 1 or (isinstance(runner, Executor) and len(runner.ranks) == runner.world_size)
    with scopes.entered():
        builders, outputs = [GraphBuilder("read_variables") for _ in ranks], [list[TensorHolder]() for _ in ranks]
        for name, holder in wanted:
            node = spreads[name].parts[holder][0]
            if are_all_here:
                outputs[holder].append(_variable(builders[holder], node))
                continue
            sent = dtypes.UINT8 if node.type.dtype is dtypes.BOOL else node.type.dtype
            for rank, builder in enumerate(builders):
                own = _variable(builder, node) if rank == holder else ops.Fill(node.type.sizes, builder.create_const(0))
                outputs[rank] += ops.HcomBroadcast([as_dtype(own, sent)], 1, holder, WORLD_GROUP)
        results = run_each(runner, builders, outputs)
    parts = [part for own in results for part in own] if are_all_here else results[0]
    whole = {name: np.empty(spread.shape, spread.dtype.numpy) for name, spread in spreads.items()}
    filled: set[tuple[str, Block]] = set()
    for (name, rank), part in zip(wanted, parts, strict=True):
        block = spreads[name].parts[rank][1]
        place = whole[name][tuple(slice(*bounds) for bounds in block)] if block else whole[name]
        if (name, block) in filled and place.tobytes() != part.tobytes():
            raise ConfigError(f"the ranks hold different values of {name!r}; {_how_to_split(name)}")
        place[...] = part
        filled.add((name, block))
    for name, spread in spreads.items():
        if spread.frac_bits:
            whole[name] = np.asarray(whole[name] / 2**spread.frac_bits)
    return whole


def write_variables(runner: Runner, spreads: Mapping[str, Spread], weights: Mapping[str, Weight]) -> None:
    """Each rank reads only its own parts."""
    with scopes.entered():
        builders = [GraphBuilder("write_variables") for _ in range(runner.world_size)]
        for name, spread in spreads.items():
            for rank, (node, block) in spread.parts.items():
                weight = weights[name]
                for dim, bounds in enumerate(block):
                    weight = weight.part(dim, *bounds)
                ops.Assign(_variable(builders[rank], node, weight), builders[rank].create_const(weight))
        run_each(runner, builders, [()] * len(builders))
