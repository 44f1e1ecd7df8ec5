"""`compare`: running the reference and the ranks, and comparing their outputs."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphsdk.analysis.incomplete import refuse_incomplete
from graphsdk.checker import CheckWarning, check
from graphsdk.comparison.combinations import Combination, combinations
from graphsdk.comparison.diagnosis import diagnose, harmless_near_tie
from graphsdk.comparison.expected import TOLERANCE_AS_WRITTEN, Expected
from graphsdk.comparison.fed_graphs import FedGraphs
from graphsdk.comparison.matches import Results
from graphsdk.comparison.references import GraphReference, ModuleReference, NoInnerValues, Reference, is_torch_module
from graphsdk.errors import CheckError, ConfigError, GraphError
from graphsdk.ir import Value
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.ir.opdef import Effect
from graphsdk.runtime.feeds import Feed, Feeds
from graphsdk.support import notebook
from graphsdk.topology.table import checked_nproc


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It is true if the ranks are right, and it prints as its message.

    Args:
        ok: Whether the ranks give the reference's results.
        message: The error of each output if they do. Otherwise, where they first go wrong and how.
        node: The name of the first of the ranks' nodes that is wrong. It is None if they are right, if the checker
            refused to run them, or if the reference is a module that cannot be imported.
        code: The kind of cause, such as "wrong-kv-head" or the code of a `Finding`. docs/comparing.md lists them. If
            the ranks are right it is None, or "near-tie" where rounding has changed a choice.
        remedy: What to change, or None if that is not known.
    """

    ok: bool
    message: str
    node: str | None = None
    code: str | None = None
    remedy: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        verdict = "The ranks match the reference." if self.ok else "The ranks do not match the reference."
        return notebook.heading(verdict) + notebook.paragraph(self.message)


def compare(
    graph: Graph | Any, graphs: Graphs, feeds: Feed | None, rank_feeds: Feeds = None, nproc: int | None = None
) -> Comparison:
    """Run a single-device model and its multi-rank version in this process, and find where they begin to differ.

    The ranks are right if each output is the reference's, either whole on each rank or concatenated over the ranks.
    They may differ from it by a small multiple of its own rounding error, which is measured by a run in float64.

    Args:
        graph: The reference, which is a Graph for one device or a `torch.nn.Module`. A module is run eagerly, and is
            left unchanged. It is imported only if the ranks are wrong, to find the first node that is.
        graphs: One Graph that every rank runs, a Program, or a list with a Graph for each rank. Each has the same
            outputs as the reference, or none.
        feeds: The reference's inputs by name. For a module, those are the names of forward's parameters.
        rank_feeds: The ranks' inputs: one dict for all, or a list with one for each rank. The default is `feeds`.
        nproc: The number of ranks. It is needed only with a single Graph, unless `rank_feeds` is a list. Beside a
            module, a Graph with no collectives runs on one rank.

    Returns:
        A Comparison. Errors that the checker finds in the ranks' graphs are reported in it, and are not raised.

    Raises:
        GraphError: `graph` is neither a Graph nor a module, the ranks' graphs have another number of outputs, weights
            are missing, or the module draws random numbers.
        ConfigError: Nothing says how many ranks there are.
        FeedError: The feeds do not fit the graphs' inputs.
        RunError: The module or a node failed.
    """
    is_module = is_torch_module(graph)
    if not is_module and not isinstance(graph, Graph):
        raise GraphError(f"compare takes the single-device Graph or a torch module first; got {graph!r:.60}")
    rank_graphs = graph_per_rank(graphs, _world_size(graphs, rank_feeds, nproc, beside_module=is_module))
    refuse_incomplete(rank_graphs if is_module else [graph, *rank_graphs], "compare")
    if not is_module:
        _check_output_counts(rank_graphs, len(graph.outputs))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", CheckWarning)
        ranks = FedGraphs(rank_graphs, feeds if rank_feeds is None else rank_feeds)
        try:
            if not is_module:
                return _compare_outputs(GraphReference(graph, feeds), ranks, graph.output_names)
            reference = ModuleReference(graph, feeds, rank_graphs[0])
            _check_output_counts(rank_graphs, len(reference.outputs))
            return _compare_outputs(reference, ranks, next(own.output_names for own in rank_graphs if own.outputs))
        except CheckError as error:
            # Sizes that depend on data are compared only in the run, so the checker may have nothing to show.
            first = next((own for own in check(ranks.graphs) if own.severity == "error"), None)
            code, remedy = (first.code, first.remedy) if first else ("unexplained", None)
            return Comparison(ok=False, message=str(error), code=code, remedy=remedy)


def _world_size(graphs: Graphs, rank_feeds: Feeds, nproc: int | None, *, beside_module: bool) -> int | None:
    """Return the number of ranks, or None where the graphs themselves tell it."""
    if nproc is not None:
        return checked_nproc(nproc)
    if not isinstance(graphs, Graph):
        return None
    if isinstance(rank_feeds, list | tuple):
        return len(rank_feeds)
    if beside_module and Effect.COMMUNICATION not in graphs.effect:
        return 1
    raise ConfigError("one graph can run on any number of ranks; say how many with nproc=")


def _check_output_counts(rank_graphs: Sequence[Graph], count: int) -> None:
    if {len(graph.outputs) for graph in rank_graphs} - {0} != {count}:
        raise GraphError(f"the reference has {count} outputs; give each rank's graph the same ones, or none")


def _compare_outputs(reference: Reference, ranks: FedGraphs, names: Sequence[str]) -> Comparison:
    """Compare in float64 first, where a fault stands out from rounding, and then in the graphs' own dtypes."""
    subject = f"the {len(ranks.graphs)} ranks give" if len(ranks.graphs) > 1 else "the graph gives"
    lines = [f"{subject} the reference's results"]
    in_float64, as_written = (ranks.run(use_float64=use_float64, all_values=False) for use_float64 in (True, False))
    for use_float64, tolerance in ((True, reference.tolerance_in_float64), (False, TOLERANCE_AS_WRITTEN)):
        # A model may rely on rounding, as where fp16's lowest number swallows a masked score. So the tight bound may
        # also be met as written.
        runs = [in_float64, as_written] if use_float64 else [as_written]
        for index, (name, expected) in enumerate(zip(names, reference.outputs, strict=True)):
            outputs = {rank: own.outputs[index] for rank, own in enumerate(ranks.graphs) if own.outputs}
            match = next((own for own in _whole_values(runs, outputs) if own.matches(expected, tolerance)), None)
            if match is None:
                failure = _Failure(index, name, _whole_values(runs, outputs), use_float64, tolerance)
                return _report_failure(reference, ranks, failure)
            if not use_float64:
                lines.append(
                    f"  {name}: {match.how.value}; rms error {match.rms_error(expected):.1e}, "
                    f"against {expected.rms_rounding:.1e} on one device"
                )
    tie = harmless_near_tie(reference.as_graph(), ranks) if isinstance(reference, GraphReference) else None
    if tie is not None:
        lines.append(f"but they part from one device at {tie.node.label}:\n  {tie}")
        return Comparison(ok=True, message="\n".join(lines), code=tie.code, remedy=tie.remedy)
    return Comparison(ok=True, message="\n".join(lines))


class _Failure(NamedTuple):
    """An output that is wrong, and the comparison that showed it."""

    position: int
    name: str
    whole_values: Iterable[Combination]
    use_float64: bool
    tolerance: float


def _report_failure(reference: Reference, ranks: FedGraphs, failure: _Failure) -> Comparison:
    opening = f"the output {failure.name!r} is wrong"
    ending = "" if failure.use_float64 else "\n  in float64 the two agree, so the cause is rounding or overflow"
    try:
        graph = reference.as_graph()
    except NoInnerValues as reason:
        error = _describe_error(failure.whole_values, reference.outputs[failure.position])
        message = f"{opening}. {error}.\n  No node can be named, because {reason}{ending}"
        return Comparison(ok=False, message=message, code="unexplained")
    cause = diagnose(graph, ranks, failure.position, use_float64=failure.use_float64, tolerance=failure.tolerance)
    message = f"{opening}. The ranks first leave the reference at {cause.node.label}:\n  {cause}{ending}"
    return Comparison(ok=False, message=message, node=cause.node.name, code=cause.code, remedy=cause.remedy)


def _whole_values(runs: Sequence[Sequence[Results]], outputs: dict[int, Value]) -> Iterator[Combination]:
    """Yield the ways in which the ranks' outputs make up a value. A sum is none, since it lacks an all-reduce."""
    for results in runs:
        arrays = {rank: results[rank][value] for rank, value in outputs.items()}
        yield from (own for own in combinations(arrays) if not own.how.is_partial)


def _describe_error(candidates: Iterable[Combination], expected: Expected) -> str:
    errors = [candidate.rms_error(expected) for candidate in candidates if candidate.shape == expected.exact.shape]
    if not errors:
        return f"It does not have the reference's shape, {list(expected.exact.shape)}"
    return f"Its rms error is {min(errors):.1e}, where rounding explains {expected.rms_rounding:.1e}"
