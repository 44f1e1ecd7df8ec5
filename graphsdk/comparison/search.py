"""Comparing outputs, and walking back from a wrong one to the node where it went wrong."""

import dataclasses
import difflib
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from graphsdk.checker import CheckWarning
from graphsdk.comparison.matching import SUMMED, WHOLE, Form, Target, forms, matches, resemblance, rms
from graphsdk.errors import CheckError, ConfigError, GraphError, name_ranks
from graphsdk.ir import Node, Value
from graphsdk.ir.dtypes import BLOCKS, Array
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.runtime.request import Feed, Feeds, bind, feed_per_rank
from graphsdk.runtime.simulation import simulate
from graphsdk.topology.table import checked_nproc
from graphsdk.transforms.precision import in_float64

# In float64 the ranks may differ from the reference only through constants that were rounded beforehand.
# In their own dtypes they round more often than one device does.
_SLACK_IN_FLOAT64, _SLACK_AS_WRITTEN = 3, 32

Values = Mapping[Value, Array]


@dataclasses.dataclass(frozen=True)
class Comparison:
    ok: bool
    message: str
    node: str | None = None  # the first of the ranks' nodes that is wrong

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


def compare(
    graph: Graph, graphs: Graphs, feeds: Feed | None, rank_feeds: Feeds = None, nproc: int | None = None
) -> Comparison:
    """Run `graph` on `feeds` and `graphs` on `rank_feeds` (by default the same), all in this process.

    The ranks are right if each output is the reference's, whole on each rank or concatenated over them.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"compare takes the single-device Graph first; got {graph!r:.60}")
    size = len(rank_feeds) if isinstance(rank_feeds, list | tuple) and isinstance(graphs, Graph) else None
    if isinstance(graphs, Graph) and nproc is None and size is None:
        raise ConfigError("one graph can run on any number of ranks; say how many with nproc=")
    ranks = graph_per_rank(graphs, size if nproc is None else checked_nproc(nproc))
    if not any(g.outputs for g in ranks) or any(len(g.outputs) not in (0, len(graph.outputs)) for g in ranks):
        raise GraphError(
            f"the reference has {len(graph.outputs)} outputs; give each rank's graph the same ones, or none"
        )
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", CheckWarning)
        try:
            return _compare(_Runs([graph], feeds), _Runs(ranks, feeds if rank_feeds is None else rank_feeds))
        except CheckError as error:
            return Comparison(False, str(error))


class _Runs:
    def __init__(self, graphs: Sequence[Graph], feeds: Feeds) -> None:
        self.graphs = graphs
        # Bound first, so that the float64 run sees the feeds as the graph's own dtypes round them.
        pairs = zip(graphs, feed_per_rank(feeds, len(graphs)), strict=True)
        self._feeds = [dict(zip(graph.input_names, bind(graph, feed), strict=True)) for graph, feed in pairs]

    def values(self, is_exact: bool, everything: bool) -> list[Values]:
        wanted = {
            g: _comparable(v for node in g.nodes for v in node.outputs) if everything else g.outputs
            for g in self.graphs
        }
        probes = {
            g: Graph(g.name, g.nodes, own, list(map(str, range(len(own)))), g.groups) for g, own in wanted.items()
        }
        probes = {g: in_float64(probe) if is_exact else probe for g, probe in probes.items()}
        results = simulate([probes[g] for g in self.graphs], self._feeds)
        return [dict(zip(wanted[g], arrays, strict=True)) for g, arrays in zip(self.graphs, results, strict=True)]

    def targets(self, everything: bool) -> dict[Value, Target]:
        (rounded,), (exact,) = (self.values(is_exact, everything) for is_exact in (False, True))
        return {value: Target.of(value, rounded[value], exact[value], value.type.dtype) for value in rounded}


def _compare(reference: _Runs, ranks: _Runs) -> Comparison:
    graph, targets = reference.graphs[0], reference.targets(everything=False)
    lines = []
    for is_exact, slack in ((True, _SLACK_IN_FLOAT64), (False, _SLACK_AS_WRITTEN)):
        values = ranks.values(is_exact, everything=False)
        for index, (name, output) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
            target = targets[output]
            own = {rank: g.outputs[index] for rank, g in enumerate(ranks.graphs) if g.outputs}
            candidates = forms({rank: values[rank][value] for rank, value in own.items()}, ())
            form = next((form for form in candidates if form.kind != SUMMED and matches(form, target, slack)), None)
            if form is None:
                search = _Search(reference.targets(everything=True), ranks.graphs, ranks.values(is_exact, True), slack)
                node, seen = search.explain(own, target)
                cause = "" if is_exact else "\n  in float64 the two agree, so the cause is rounding or overflow"
                headline = f"the output {name!r} is wrong. The ranks first leave the reference at {node.label}"
                return Comparison(False, f"{headline}:\n  {seen}{cause}", node.name)
            if not is_exact:
                error = max(rms(target.error(array)) for array in form.arrays)
                lines.append(f"  {name}: {form.kind}; rms error {error:.1e}, against {target.noise:.1e} on one device")
    return Comparison(True, "\n".join([f"the {len(ranks.graphs)} ranks give the reference's results", *lines]))


class _Search:
    def __init__(
        self, targets: Mapping[Value, Target], graphs: Sequence[Graph], values: Sequence[Values], slack: float
    ) -> None:
        self.graphs, self.values, self.slack = graphs, values, slack
        self.by_shape: dict[tuple[int, ...], list[Target]] = {}
        # Latest first: an addend that counts too often is measured against the value that already holds it once.
        for target in reversed(list(targets.values())):
            self.by_shape.setdefault(target.exact.shape, []).append(target)
        self.groups = list(dict.fromkeys(sets for graph in graphs for sets in graph.groups.values()))
        self.summed: set[Value] = set()  # what goes into an all-reduce
        self.twins: dict[Node, dict[int, Node]] = {}
        self.found: dict[Value, tuple[Form, Target] | None] = {}

    def align(self, anchor: Graph) -> None:
        """Pair up the ranks' nodes by operator and source line. Names shift where one rank has a node more."""
        for node in reversed(anchor.nodes):
            is_passed_on = node.op.name in ("Cast", "Reshape", "Identity", "Add") and node.outputs[0] in self.summed
            if node.op.name == "HcomAllReduce" or is_passed_on:
                self.summed.update(node.operands)
        for rank, graph in enumerate(self.graphs):
            keys = [[(node.op, node.source, len(node.types)) for node in g.nodes] for g in (anchor, graph)]
            blocks = (
                [(0, 0, len(keys[0]))]
                if keys[0] == keys[1]
                else difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_matching_blocks()
            )
            for a, b, count in blocks:
                for node, twin in zip(anchor.nodes[a : a + count], graph.nodes[b : b + count], strict=True):
                    self.twins.setdefault(node, {})[rank] = twin

    def arrays(self, value: Value) -> dict[int, Array]:
        return {rank: self.values[rank][twin.outputs[value.index]] for rank, twin in self.twins[value.node].items()}

    def pairs(self, arrays: Mapping[int, Array]) -> list[tuple[Form, Target]]:
        return [
            (form, target)
            for form in forms(arrays, self.groups)
            for target in self.by_shape.get(form.arrays[0].shape, ())
        ]

    def match(self, value: Value) -> tuple[Form, Target] | None:
        if value.type.dtype in BLOCKS:
            return None
        if value not in self.found:
            self.found[value] = next(
                (pair for pair in self.pairs(self.arrays(value)) if matches(*pair, self.slack)), None
            )
        return self.found[value]

    def explain(self, outputs: Mapping[int, Value], target: Target) -> tuple[Node, str]:
        arrays = {rank: self.values[rank][value].astype(np.float64) for rank, value in outputs.items()}
        wrong = [r for r, array in arrays.items() if not matches(Form(WHOLE, [array]), target, self.slack)] or list(
            arrays
        )
        anchor, output = self.graphs[wrong[0]], outputs[wrong[0]]
        found = next((pair for pair in self.pairs(arrays) if matches(*pair, self.slack)), None)
        if found and found[0].kind == SUMMED:
            cause = f"it is only a partial sum of the reference's {found[1].value.node.label}; an all-reduce is missing"
            if not output.node.provenance.is_forward:
                cause += ". If it is the gradient of a variable that the ranks share, create that with replicated=True"
            return output.node, cause
        self.align(anchor)
        suspects, pending = set(), [output]
        while pending:  # Whatever leads only to values that are right is not to blame.
            if (value := pending.pop()) not in suspects and not self.match(value):
                suspects.add(value)
                pending += _comparable(value.node.operands)
        fed = set(anchor.inputs)
        for node in anchor.nodes:
            if any(value.node in fed for value in node.operands):
                fed.add(node)
            for value in (value for value in node.outputs if value in suspects):
                is_central = len(self.twins[node]) == len(outputs) and any(
                    v.node in fed and self.match(v) for v in node.operands
                )
                if (seen := self.resemblance(value, is_central)) or is_central:
                    return node, seen or self.nearest(value, self.pairs(self.arrays(value)))
        return output.node, self.nearest(output, [(form, target) for form in forms(arrays, ())])

    def resemblance(self, value: Value, is_central: bool) -> str | None:
        """Of helpers, such as a bias that is scaled on purpose, only swapped shards are worth a word."""
        operands = {operand: found for operand in value.node.operands if (found := self.match(operand))}
        addends = {
            _origin(operand).name: form.arrays[0] for operand, (form, _) in operands.items() if form.kind == WHOLE
        }
        seen = [
            text
            for form, target in self.pairs(self.arrays(value))
            if (text := resemblance(form, target, self.slack, addends))
        ]
        seen = [text for text in seen if is_central or "swapped" in text]
        for operand, (form, target) in operands.items():
            if form.kind == SUMMED and is_central and value not in self.summed:
                partial = (
                    f"its input {operand.node.label} is only a partial sum of the reference's {target.value.node.name}"
                )
                return f"{partial}; an all-reduce is missing before this node"
        return seen[0] if seen else None

    def nearest(self, value: Value, pairs: Sequence[tuple[Form, Target]]) -> str:
        arrays = self.arrays(value)
        if broken := [rank for rank, array in arrays.items() if not np.isfinite(array).all()]:
            return f"it holds inf or NaN on {name_ranks(broken)}"
        scored = [
            (max(rms(target.error(array)) for array in form.arrays), form, target)
            for form, target in pairs
            if form.arrays[0].shape == target.exact.shape
        ]
        if not scored:
            return f"its shape {list(next(iter(arrays.values())).shape)} fits no value of the reference"
        error, form, target = min(scored, key=lambda entry: entry[0] / (rms(entry[2].exact) or 1))
        return (
            f"{form.kind}, it is nearest to the reference's {target.value.node.label}, "
            f"with an rms error of {error:.1e} where rounding explains {target.noise:.1e}"
        )


def _comparable(values: Iterable[Value]) -> list[Value]:
    """A run cannot give a weight in a block format."""
    return [value for value in values if value.type.dtype not in BLOCKS]


def _origin(value: Value) -> Node:
    while value.node.op.name in ("Cast", "Identity"):
        value = value.node.operands[0]
    return value.node
