"""The one interface behind Session, Executor and simulate.

Every run takes the same four steps, in `Runner._run`: check the options, bind the feeds, execute, and deliver the
diagnostics. A subclass decides only where the ranks compute: in this process (Session), in one process each
(Executor), or in threads (simulate).
"""

import abc
import os
import threading
from collections.abc import Sequence

from graphsdk.checker import CheckWarning
from graphsdk.errors import ConfigError, FeedError, RunError
from graphsdk.ir.graph import Graphs, Program, graph_per_rank, plan_of
from graphsdk.ir.plan import rule_for_sizes
from graphsdk.runtime.feeds import Feeds
from graphsdk.runtime.fetches import fetch_names
from graphsdk.runtime.overflow import OverflowReport, OverflowWarner
from graphsdk.runtime.preflight import Preflight
from graphsdk.runtime.profile import Profile
from graphsdk.runtime.request import RunOptions, RunRequest, RunResult
from graphsdk.support.user_warnings import warn_user

_DEFAULT_OPTIONS = RunOptions()


class Runner(abc.ABC):
    """Runs graphs on some or all ranks of a world, one run at a time."""

    def __init__(self, world_size: int, *, fork_error: str | None = None) -> None:
        """`fork_error` is the message for a forked child that tries to run a graph. With None, a child may."""
        self.world_size = world_size
        self._fork_error = fork_error
        self._pid = os.getpid()
        self._why_closed: str | None = None
        self._lock = threading.Lock()
        self._preflight = Preflight()
        self._overflow_warner = OverflowWarner()

    def _run(
        self,
        graphs: Graphs,
        feeds: Feeds,
        *,
        fetch: Sequence[str] = (),
        check_finite: bool = False,
        profile: Profile | None = None,
        overflows: OverflowReport | None = None,
        prepare_only: bool = False,
    ) -> list[RunResult]:
        """Carry out one run from a user's unchecked arguments, and return a result for each request of `_bind`."""
        options = _DEFAULT_OPTIONS  # Making new options would add a microsecond to every plain run.
        if fetch or check_finite or prepare_only or profile is not None or overflows is not None:
            _check_collectors(profile, overflows)
            options = RunOptions(
                fetch=fetch_names(fetch) if fetch else (),
                check_finite=bool(check_finite),
                profile=profile is not None,
                prepare_only=prepare_only,
            )
        # This comes before the lock, which a thread that did not survive the fork may be holding.
        if self._fork_error is not None and os.getpid() != self._pid:
            raise RunError(self._fork_error)
        with self._lock:
            if self._why_closed is not None:
                raise self._closed_error()
            results = self._execute(self._bind(graphs, feeds, options))
        for result in results:
            if result.diagnostics is not None:
                self._deliver(results, profile, overflows)
                break
        return results

    def _bind(self, graphs: Graphs, feeds: Feeds, options: RunOptions) -> list[RunRequest]:
        """Return a request for each rank of the world, after checking that the ranks fit together."""
        rank_graphs = graph_per_rank(graphs, self.world_size)
        plan = plan_of(graphs) if isinstance(graphs, Program) else None
        try:
            rank_arrays = self._preflight.bind(rank_graphs, feeds, options.fetch, is_from_shard=plan is not None)
        except FeedError as error:
            rule = rule_for_sizes(plan.keywords or {}) if plan else ""
            if not rule:
                raise
            raise FeedError(f"{error}\n  in this Program, {rule}") from None
        return [RunRequest(graph, arrays, options) for graph, arrays in zip(rank_graphs, rank_arrays, strict=True)]

    @abc.abstractmethod
    def _execute(self, requests: list[RunRequest]) -> list[RunResult]:
        """Have the ranks carry out these requests, and return a result for each."""

    def _deliver(self, results: list[RunResult], profile: Profile | None, report: OverflowReport | None) -> None:
        """Hand the ranks' diagnostics to the user's profile and report, and issue the warnings."""
        diagnostics = [result.diagnostics for result in results if result.diagnostics is not None]
        if profile is not None:
            profile._add(span for of_rank in diagnostics for span in of_rank.spans)

        # Each rank that holds a variable reports the same finding, and the preflight check may have done so too.
        warned = set(self._preflight.warned)
        for of_rank in diagnostics:
            for finding in of_rank.findings:
                if (finding.code, finding.message) not in warned:
                    warned.add((finding.code, finding.message))
                    warn_user(str(finding), CheckWarning)

        overflows = [overflow for of_rank in diagnostics for overflow in of_rank.overflows]
        if report is None:
            self._overflow_warner.warn(overflows)
        else:
            report._add(overflows)

    def _closed_error(self) -> RunError:
        return RunError(f"this {type(self).__name__} is closed, because {self._why_closed}; make a new one")


def _check_collectors(profile: object, overflows: object) -> None:
    if overflows is not None and not isinstance(overflows, OverflowReport):
        raise ConfigError(f"overflows takes a graphsdk.OverflowReport; got {overflows!r:.60}")
    if profile is not None and not isinstance(profile, Profile):
        raise ConfigError(f"profile takes a graphsdk.Profile(), which you then save or print; got {profile!r:.60}")
