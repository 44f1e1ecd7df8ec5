"""Answering the recorded ranks' messages until all of them have ended, and then collecting their graphs."""

import collections
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphsdk.capturing.exchange import Exchange, StartedCall
from graphsdk.capturing.hangs import find_hangs
from graphsdk.capturing.schedule import ReturnedWait, graph_plans
from graphsdk.checker.findings import Finding
from graphsdk.errors import RunError, name_ranks
from graphsdk.formats import wire
from graphsdk.formats.torch.distributed.messages import (
    Checksum,
    RecordedCall,
    RecordedGroup,
    RecordingSettings,
    Report,
    WeightHistory,
)
from graphsdk.ir.graph import Graph
from graphsdk.runtime.launch.job import Job, describe_exit
from graphsdk.support.garbage import collector_paused

# After the deadline, a rank stops by itself. It cannot while it is inside a call that holds Python's lock.
_GRACE_SECONDS = 5.0
# A rank that has asked this often whether a call is done, while nothing else happened, is taken to wait for it.
_MAX_POLLS = 1000


class RankGraph(NamedTuple):
    """A rank's graph, and what the rank has seen beside it."""

    graph: Graph
    feeds: dict[str, Any]
    checksums: Mapping[str, Checksum]  # of the inputs and variables, by name
    histories: Mapping[str, WeightHistory]  # of the parameters, by name
    baked_in: list[str]  # where data reached Python
    is_whole: bool  # It has all that the rank computed.


class Conductor:
    """Stands in for the network between the ranks.

    Attributes:
        exchange: All calls so far.
        reports: How each rank ended.
        hangs: The findings about the ranks that could not go on.
        left_waiting: The call at which each such rank stood.
    """

    def __init__(self, job: Job, settings: RecordingSettings, *, goes_on_after_hang: bool) -> None:
        """With `goes_on_after_hang`, a rank that would wait for ever runs to its end alone, on false values."""
        self.exchange = Exchange(len(job.ranks))
        self.reports: dict[int, Report] = {}
        self.hangs: list[Finding] = []
        self.left_waiting: dict[int, StartedCall] = {}
        self._job = job
        self._deadline = settings.deadline
        self._goes_on_after_hang = goes_on_after_hang
        self._waiting: dict[int, StartedCall] = {}
        self._polling: set[int] = set()  # those of the waiting ranks that only ask whether their call is done
        self._poll_counts = collections.Counter[int]()
        self._waits: list[list[ReturnedWait]] = [[] for _ in job.ranks]
        self._lost: set[int] = set()  # the ranks that can send no graph
        self._is_over = False

    def run(self) -> None:
        """Return when every rank has ended, or has been stopped."""
        ranks = self._job.ranks
        while len(self.reports) < len(ranks):
            for rank, message in self._job.messages():
                self._handle(rank, message)
            is_late = time.monotonic() > self._deadline
            if is_late or len(self._waiting) + len(self.reports) == len(ranks):
                self._end_waits(is_late=is_late)
            if time.monotonic() > self._deadline + _GRACE_SECONDS:
                for rank in set(ranks) - self.reports.keys():
                    self._lose(rank, Report("time limit", "a call that does not return"))
        if not self._is_over:
            self.hangs = find_hangs(self.exchange, {}, self.reports)

    def _handle(self, rank: int, message: dict[str, Any]) -> None:
        match message:
            case {"group": fields}:
                group = RecordedGroup(*fields)
                self.exchange.groups[rank][group.key] = group
            case {"start": fields, "array": array}:
                self._poll_counts.clear()
                self.exchange.start(rank, RecordedCall(*fields), array)
                for side in self.exchange.calls[rank][-1].sides:
                    self._answer_if_done(side.rank)
            case {"wait": number, "polls": polls}:
                self._waiting[rank] = self.exchange.calls[rank][number]
                if polls and self._poll_counts[rank] < _MAX_POLLS:
                    self._polling.add(rank)
                self._answer_if_done(rank)
            case {"report": fields}:
                self.reports[rank] = Report.from_json(fields)
            case {"exit_code": code} if rank not in self.reports:
                problem = f"its process {describe_exit(code)}"
                self._lose(rank, Report("raised", problem=problem) if code else Report("finished"))

    def _lose(self, rank: int, report: Report) -> None:
        self.reports[rank] = report
        self._lost.add(rank)
        self._waiting.pop(rank, None)
        self._polling.discard(rank)

    def _answer(self, rank: int, answer: dict[str, Any]) -> None:
        del self._waiting[rank]
        self._polling.discard(rank)
        self._job.try_send(rank, answer)

    def _answer_if_done(self, rank: int) -> None:
        started = self._waiting.get(rank)
        if started is not None and started.is_done:
            self._waits[rank].append(ReturnedWait(started, len(self.exchange.calls[rank])))
            sender = started.group.ranks.index(started.sides[0].rank)
            self._answer(rank, {"result": started.array, "sender": sender})
            started.array = None

    def _end_waits(self, *, is_late: bool) -> None:
        """Answer the waiting ranks, as no rank can help them any more."""
        if self._polling and not is_late:
            self._poll_counts.update(self._polling)
            for rank in list(self._polling):
                self._answer(rank, {"not_yet": True})
            return
        if self._waiting and not self._is_over:
            self._is_over = True
            blocked = {rank: own for rank, own in self._waiting.items() if rank not in self._polling}
            self.hangs = find_hangs(self.exchange, blocked, self.reports)
        self.left_waiting |= self._waiting
        for rank in list(self._waiting):
            self._answer(rank, {"goes_on_alone": self._goes_on_after_hang and not is_late})

    @property
    def has_all_ranks(self) -> bool:
        return not self._lost

    def graphs(self, *, with_unmatched_calls: bool) -> list[RankGraph]:
        """Have each rank make its graph. They all end at the same collectives, unless the unmatched ones are wanted."""
        if self._lost:
            raise RunError(f"{name_ranks(self._lost)} ended abruptly, and left no graph")
        taped = [self.reports[rank].taped_calls for rank in self._job.ranks]
        for rank, plan in enumerate(graph_plans(self.exchange, self._waits, None if with_unmatched_calls else taped)):
            self._job.send(rank, plan)
        answers = self._job.collect(self._job.ranks)
        with collector_paused():
            return [_decoded(answers[rank]) for rank in self._job.ranks]


def _decoded(answer: dict[str, Any]) -> RankGraph:
    histories = {name: WeightHistory(*fields) for name, fields in answer["histories"].items()}
    checksums = {name: Checksum(*fields) for name, fields in answer["checksums"].items()}
    return RankGraph(
        wire.decode(answer["graph"]), answer["feeds"], checksums, histories, answer["baked_in"], answer["is_whole"]
    )
