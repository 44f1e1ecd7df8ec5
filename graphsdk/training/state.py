"""Reading and writing the ranks' variables as whole tensors. Both are done by running graphs of their own."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphsdk import ops
from graphsdk.analysis.optimizers import state_owners
from graphsdk.builder import GraphBuilder, TensorHolder, draft_of, fresh_scope, with_provenance
from graphsdk.errors import ConfigError, GraphError, suggestion
from graphsdk.ir import Node, Weight, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.ops.state import Variable
from graphsdk.runtime.executor import Executor
from graphsdk.runtime.session import Session
from graphsdk.training.optimizers import SLOTS
from graphsdk.transforms.fixed_point.numbers import parse_state_name

Runner = Session | Executor
Split = Mapping[str, int | tuple[int, str]]
Block = tuple[tuple[int, int], ...]


@dataclasses.dataclass
class Spread:
    """Where one variable of the single-device program lies."""

    shape: tuple[int, ...]
    parts: dict[int, tuple[Node, Block]]  # by rank
    owners: dict[int, str | None]  # by rank, the optimiser whose state it is

    @property
    def dtype(self) -> dtypes.DataType:
        return next(iter(self.parts.values()))[0].type.dtype

    @property
    def frac_bits(self) -> int | None:
        """Those of a variable in fixed point."""
        return parse_state_name(next(iter(self.parts.values()))[0].attrs["shared_name"])[1]

    def copies(self) -> Iterator[tuple[int, int]]:
        """Each rank that holds a part, and how many earlier ranks hold the same part."""
        seen: collections.Counter[Block] = collections.Counter()
        for rank, (_, block) in self.parts.items():
            yield rank, seen[block]
            seen[block] += 1

    def is_declared_equal(self, rank: int) -> bool:
        """Whether this rank's graph says that its part is the same as on other ranks."""
        node = self.parts[rank][0]
        return bool(node.attrs["replicated"] or node.attrs["replicated_in"]) or node.placement is not None


def locate(runner: Runner, graphs: Graphs, split: Split | None) -> dict[str, Spread]:
    if not isinstance(runner, Runner):
        raise ConfigError(f"the first argument is the Session or Executor that holds the variables; got {runner!r:.60}")
    per_rank, holders = graph_per_rank(graphs, runner.world_size), dict[str, dict[int, Node]]()
    for rank, graph in enumerate(per_rank):
        for node in (node for node in graph.nodes if node.is_variable):
            if not node.attrs["shared_name"]:
                raise GraphError(f"{node.label} has no name to be found by; pass name= to create_variable")
            holders.setdefault(parse_state_name(node.attrs["shared_name"])[0], {})[rank] = node
    if not isinstance(split := split or {}, Mapping):
        raise ConfigError(f"split must be a dict from names to dimensions, such as {{'w': 1}}; got {split!r:.60}")
    for name in split:
        if name not in holders:
            raise ConfigError(f"split names {name!r}, but there is no such variable{suggestion(name, holders)}")
    owners = {graph: state_owners(graph) for graph in set(per_rank)}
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
        found[name] = Spread(
            shape,
            parts={rank: (nodes[rank], block) for rank, (_, block) in places.items()},
            owners={rank: owners[per_rank[rank]].get(node.name) for rank, node in nodes.items()},
        )
        blocks = {block for _, block in places.values()}
        if sum(math.prod(stop - start for start, stop in block) for block in blocks) < math.prod(shape):
            raise GraphError(f"these graphs hold only a part of {name!r}; pass the whole Program")
    return found


def _how_to_split(name: str) -> str:
    return f"if each has a part, name the dimension, as in split={{{name!r}: 0}}"


def _marked(node: Node) -> tuple[tuple[int, ...], Block]:
    shape, block = list(node.type.sizes), [(0, size) for size in node.type.sizes]
    for split in node.placement.splits if node.placement else ():
        shape[split.dim] = split.whole_size
        (block[split.dim],) = split.segments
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


def _variable(builder: GraphBuilder, spread: Spread, rank: int, first: Weight | None = None) -> TensorHolder:
    """A node that stands for this rank's part. It promises nothing about other ranks."""
    node = spread.parts[rank][0]
    attrs = {"value": node.attrs["value"] if first is None else first, "shared_name": node.attrs["shared_name"]}
    draft = draft_of(builder)
    with with_provenance(state_of=spread.owners[rank]):
        return draft.add(Variable, (), attrs, name=draft.fresh_name(node.name), placement=node.placement)[0]


def run_each(
    runner: Runner, builders: Sequence[GraphBuilder], outputs: Sequence[Sequence[TensorHolder]]
) -> list[list[Array]]:
    """The results of the ranks that are here."""
    graphs = [b.build_and_reset([*own, b.create_const(0)]) for b, own in zip(builders, outputs, strict=True)]
    results = [runner.run(graphs)] if isinstance(runner, Session) else runner.run(graphs)
    return [own[:-1] for own in results if own]


def read_variables(
    runner: Runner, graphs: Graphs, *, split: Split | None = None, check_replicas: bool = True
) -> dict[str, Array]:
    """The current value of each of the graphs' variables, whole. With Sessions, all ranks must call it.

    Fixed-point values come as doubles. The parts that `gs.shard` made are known. For graphs that were split
    by hand, `split` gives the dimension of each variable that is, or a dimension and the group whose members hold
    the parts. Ranks that hold the same part must have the same bits; with `check_replicas=False`, that of the lowest
    rank is taken and the others are not read.
    """
    spreads = locate(runner, graphs, split)
    # One copy of the model is read at a time, so that memory does not grow with the number of replicas.
    rounds: dict[int, list[tuple[str, int]]] = collections.defaultdict(list)
    for name, spread in spreads.items():
        for rank, earlier_copies in spread.copies():
            if check_replicas or not earlier_copies:
                rounds[earlier_copies].append((name, rank))
    whole = {name: np.empty(spread.shape, spread.dtype.numpy) for name, spread in spreads.items()}
    for earlier_copies, wanted in sorted(rounds.items()):
        for (name, rank), part in _read_parts(runner, spreads, wanted).items():
            block = spreads[name].parts[rank][1]
            place = whole[name][tuple(slice(*bounds) for bounds in block)] if block else whole[name]
            if not earlier_copies:
                place[...] = part
            elif place.tobytes() != part.tobytes():
                raise _copies_differ(name, spreads[name], rank)
    for name, spread in spreads.items():
        if spread.frac_bits:
            whole[name] = np.asarray(whole[name] / 2**spread.frac_bits)
    return whole


def _read_parts(
    runner: Runner, spreads: Mapping[str, Spread], wanted: Sequence[tuple[str, int]]
) -> dict[tuple[str, int], Array]:
    """The parts that these ranks hold of these variables."""
    wanted = sorted(wanted, key=lambda pair: pair[1])
    are_all_here = runner.world_size == 1 or (isinstance(runner, Executor) and len(runner.ranks) == runner.world_size)
    with fresh_scope():
        builders = [GraphBuilder("read_variables") for _ in range(runner.world_size)]
        outputs: list[list[TensorHolder]] = [[] for _ in builders]
        for name, holder in wanted:
            spread = spreads[name]
            if are_all_here:
                outputs[holder].append(_variable(builders[holder], spread, holder))
                continue
            sent = dtypes.UINT8 if spread.dtype is dtypes.BOOL else spread.dtype
            for rank, builder in enumerate(builders):
                if rank == holder:
                    own = _variable(builder, spread, holder)
                else:
                    own = ops.Fill(spread.parts[holder][0].type.sizes, builder.create_const(0))
                outputs[rank] += ops.HcomBroadcast([as_dtype(own, sent)], 1, holder, WORLD_GROUP)
        results = run_each(runner, builders, outputs)
    parts = [part for own in results for part in own] if are_all_here else results[0]
    return dict(zip(wanted, parts, strict=True))


def _copies_differ(name: str, spread: Spread, rank: int) -> ConfigError:
    block = spread.parts[rank][1]
    first = next(other for other, (_, own) in spread.parts.items() if own == block)
    problem = f"the ranks hold different values of {name!r}, as {first} and {rank} do"
    if not spread.is_declared_equal(rank):
        return ConfigError(
            f"{problem}; {_how_to_split(name)}. If it is one weight that they share, create it with replicated=True, "
            "so that its gradient is summed"
        )
    return ConfigError(
        f"{problem}, though it is declared replicated. If other groups hold other parts, say so with split=. If not, "
        f"its first values or its updates differ; to take those of rank {first} anyway, pass check_replicas=False"
    )


def write_variables(runner: Runner, spreads: Mapping[str, Spread], weights: Mapping[str, Weight]) -> None:
    """Each rank reads only its own parts."""
    with fresh_scope():
        builders = [GraphBuilder("write_variables") for _ in range(runner.world_size)]
        for name, spread in spreads.items():
            for rank, (_, block) in spread.parts.items():
                weight = weights[name]
                for dim, bounds in enumerate(block):
                    weight = weight.part(dim, *bounds)
                ops.Assign(_variable(builders[rank], spread, rank, weight), builders[rank].create_const(weight))
        run_each(runner, builders, [()] * len(builders))
