"""`capture`, which gives the graphs of a function that uses torch.distributed."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from graphsdk.capturing.conductor import Conductor
from graphsdk.capturing.endings import errors_of
from graphsdk.capturing.entries import enter_function, start_ranks
from graphsdk.capturing.notes import opaque_operators
from graphsdk.checker.findings import CheckWarning, Finding, Findings
from graphsdk.errors import ConfigError, RunError, name_ranks
from graphsdk.formats.torch.distributed.messages import RecordingSettings
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.support.user_warnings import warn_user
from graphsdk.topology import RankTable
from graphsdk.topology.place import Timeouts


@dataclasses.dataclass(frozen=True)
class Capture:
    """What `capture` has recorded. Printing it gives a summary.

    Args:
        graphs: Each rank's graph. Its inputs are the function's tensors, and its outputs those that it returns.
        feeds: For each rank, the values that its inputs had. With `shapes_only`, these dicts are empty.
        findings: The errors that the ranks met: a hang, a mismatch, a result that is read before its wait, or a
            collective on a strided view. `check` finds wrong numbers in the graphs.
        baked_in: Each place where values reached Python or random numbers were drawn. The graphs hold what followed
            from those in this run, so on other feeds they may not compute what the function would.
        opaque: Each operator that graphsdk does not know, with its line. A graph that has one cannot run.
    """

    graphs: list[Graph]
    feeds: list[dict[str, Array]]
    findings: list[Finding]
    baked_in: list[str]
    opaque: list[str]

    def __str__(self) -> str:
        lines = [f"rank {rank}: {graph!r}" for rank, graph in enumerate(self.graphs)]
        lines += [f"baked in: {place}" for place in self.baked_in]
        lines += [f"opaque: {operator}" for operator in self.opaque]
        return "\n".join([*lines, *map(str, self.findings)])

    __repr__ = __str__


def capture(
    build: Callable[[], tuple[Callable[..., Any], Sequence[Any]]],
    nproc: int,
    shapes_only: bool = False,
    *,
    timeout: float = 600,
) -> Capture:
    """Record one call of a function that uses torch.distributed, as a graph for each rank.

    Each rank is a forked copy of this process, in which the default group is ready. Collectives give their true
    results. If the ranks would hang, each goes on alone, so that `check` finds the cause in the graphs too.

    Args:
        build: Each rank calls it with no arguments. It returns `(function, args)`, and `function(*args)` is recorded.
            The function can be a module, and may run a backward pass and an optimiser's step.
        nproc: The number of ranks.
        shapes_only: Use fake tensors, which take no memory. The graphs can then be checked and saved, but not run.
        timeout: The number of seconds after which the ranks are stopped.

    Returns:
        The graphs, their feeds, and what to know about them. Each of its findings is also issued as a `CheckWarning`.

    Raises:
        ConfigError: `build` is no function, or `nproc` or `timeout` is not valid.
        RunError: A rank raised an error, needed data with `shapes_only`, or ran out of time.
    """
    if not callable(build):
        raise ConfigError(f"build must be a function that returns (function, args); got {build!r:.60}")
    table, timeouts = RankTable.of_size(nproc), Timeouts.choose(timeout)
    settings = RecordingSettings(
        bool(shapes_only), True, max_collectives=None, deadline=time.monotonic() + timeouts.execute
    )
    job = start_ranks(table, enter_function, settings, build)
    try:
        conductor = Conductor(job, settings, goes_on_after_hang=True)
        conductor.run()
        _raise_failures(conductor, timeouts.execute)
        ranks = conductor.graphs(with_unmatched_calls=True)
    finally:
        job.stop()
    # After a hang, the ranks have computed with false values, so what they raised then means nothing.
    findings = Findings(own for own in errors_of(conductor) if own.code not in ("rank-raised", "needs-data"))
    for found in findings:
        warn_user(str(found), CheckWarning)
    graphs = [rank.graph for rank in ranks]
    baked_in = list(dict.fromkeys(place for rank in ranks for place in rank.baked_in))
    return Capture(graphs, [rank.feeds for rank in ranks], findings, baked_in, opaque_operators(graphs))


def _raise_failures(conductor: Conductor, seconds: float) -> None:
    reports = {rank: own for rank, own in sorted(conductor.reports.items()) if rank not in conductor.left_waiting}
    for rank, report in reports.items():
        if report.ending == "raised":
            raise RunError(f"rank {rank} failed: {report.problem}")
        if report.ending == "needs data":
            raise RunError(
                f"rank {rank} needs a tensor's values at {report.place}, and shapes_only=True has none; leave that "
                "part out, or capture a smaller model with its values"
            )
    late = [rank for rank, report in conductor.reports.items() if report.ending in ("time limit", "stopped")]
    if late and not conductor.hangs:
        raise RunError(
            f"{name_ranks(late)} did not finish within {seconds:g} s, and rank {late[0]} was at "
            f"{conductor.reports[late[0]].place}; pass a larger timeout"
        )
