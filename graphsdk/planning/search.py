"""Finding the fastest splits of a job that fit a number of cards.

Each mesh is first guessed with settings that let it fit. The settings of the best meshes are then improved step by
step. Only the last few splits are estimated in full, and only such figures are shown.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from graphsdk.analysis.labels import shape
from graphsdk.errors import GraphError, GraphSDKError
from graphsdk.planning.candidates import Candidates
from graphsdk.planning.entry import figures_of_scheme
from graphsdk.planning.figures import Figures
from graphsdk.planning.hardware import Hardware
from graphsdk.planning.jobs import Workload
from graphsdk.planning.screening import Score, Screen
from graphsdk.planning.short_models import ShortModel, shortened
from graphsdk.support.garbage import collector_paused
from graphsdk.transforms.shard.schemes.batch_inputs import batch_inputs
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.settings import Scheme

_MESHES_IMPROVED = 5
_PICKS = 3
_MOST_FULL_ESTIMATES = 5
_LEAST_REPEATS_TO_SCREEN = 3  # A model with fewer layers is hardly larger than its short form.
_LEAST_GAIN = 0.995  # A setting must save more than noise, or the flags would be longer for nothing.
_DOUBT = 0.05  # the share of the memory by which a guess may be too high

Progress = Callable[[str], None]


class Pick(NamedTuple):
    scheme: Scheme
    figures: Figures


class SearchResult(NamedTuple):
    picks: list[Pick]  # the fastest that fit, or else the one that comes nearest
    tried: int


def search(
    job: Workload, cards: int, hardware: Hardware, pinned: Mapping[str, Any], progress: Progress
) -> SearchResult:
    """`pinned` has the keywords of `shard` that every split must have. `progress` is told of each stage."""
    with collector_paused():
        return _Search(job, cards, hardware, pinned, progress).run()


def _screen_of(job: Workload, short: ShortModel, hardware: Hardware) -> Screen | None:
    """Return None if the short model would save little, or cannot be cut between its blocks."""
    has_both_ends = len(short.repeats) > 2
    if max(short.repeats) < _LEAST_REPEATS_TO_SCREEN or not has_both_ends:
        return None
    try:
        screen = Screen(job, short, hardware)
        screen.score(Scheme())
    except GraphError:
        return None
    return screen


class _Search:
    def __init__(
        self, job: Workload, cards: int, hardware: Hardware, pinned: Mapping[str, Any], progress: Progress
    ) -> None:
        self._hardware = hardware
        self._progress = progress
        self._graph = graph = job.graph()
        self._scores: dict[Scheme, Score | None] = {}  # None if `shard` refuses the split
        self._estimates: dict[Scheme, Figures] = {}
        self._refusal: GraphSDKError | None = None
        phases = Phases(graph)
        self._screen = None
        layer_count = len(graph.nodes)
        if job.is_trained or not phases.backward:  # No layer can be taken out of a backward pass.
            short = shortened(job.forward)
            layer_count = sum(short.repeats)
            self._screen = _screen_of(job, short, hardware)
        expert_counts = [node.input("group_list").type.sizes[0] for node in graph.nodes if node.traits.grouped]
        self._candidates = Candidates(
            cards=cards,
            cards_per_server=hardware.cards_per_server,
            pinned=pinned,
            batch=self._batch_size(),
            layer_count=layer_count,
            expert_count=math.gcd(*expert_counts) or 1,
            is_training=bool(phases.backward),
            has_microbatches=not any(phases.is_forward(own) for assigns in phases.assigns.values() for own in assigns),
        )

    def _batch_size(self) -> int:
        try:
            value, dim = next(iter(batch_inputs(self._graph, {}, "dp").items()))
        except GraphError:
            return 1
        return int(shape(value)[dim])

    def run(self) -> SearchResult:
        meshes = self._candidates.meshes()
        starts = []
        for number, mesh in enumerate(meshes, start=1):
            self._progress(f"trying mesh {number} of {len(meshes)}")
            starts += self._first_that_fits(mesh)
        if not starts:
            raise self._nothing_applies()
        best = sorted(starts, key=self._cost)[:_MESHES_IMPROVED]
        for number, scheme in enumerate(best, start=1):
            self._progress(f"improving the settings of mesh {number} of {len(best)}")
            self._improve(scheme)
        picks = self._estimate_the_best()
        return SearchResult(picks, len(self._scores))

    def _nothing_applies(self) -> GraphError:
        cause = "the flags that you gave exclude each other" if self._refusal is None else self._refusal
        return GraphError(f"no split of {self._candidates.cards} cards can be applied: {cause}")

    def _first_that_fits(self, mesh: Mapping[str, int]) -> list[Scheme]:
        """Return the first split of a mesh that fits, or else the last, or nothing if all are refused."""
        found = []
        for scheme in self._candidates.first_tries(mesh):
            if self._score(scheme) is None:
                plainer = {"sequence_parallel": False, "microbatches": 1}
                scheme = dataclasses.replace(scheme, **{**plainer, **self._candidates.pinned})
            if self._score(scheme) is None:
                break
            found = [scheme]
            if self._cost(scheme)[0] == 0:
                break
        return found

    def _improve(self, scheme: Scheme) -> None:
        while True:
            best = min(self._candidates.neighbours(scheme), key=self._cost, default=scheme)
            (lacking, seconds), (new_lacking, new_seconds) = self._cost(scheme), self._cost(best)
            if (new_lacking, new_seconds) >= (lacking, seconds * _LEAST_GAIN):
                return
            scheme = best

    def _cost(self, scheme: Scheme, memory_factor: float = 1) -> tuple[float, float]:
        """Return the memory that a split lacks, which counts first, and its time."""
        score = self._score(scheme)
        if score is None:
            return math.inf, math.inf
        return max(score.memory_bytes * memory_factor - self._hardware.memory_bytes, 0), score.seconds

    def _score(self, scheme: Scheme) -> Score | None:
        if scheme not in self._scores:
            try:
                if self._screen is not None:
                    self._scores[scheme] = self._screen.score(scheme)
                else:
                    figures = self._estimate(scheme)
                    self._scores[scheme] = Score(figures.seconds or 0, figures.memory_bytes)
            except GraphError as error:
                self._scores[scheme], self._refusal = None, error
        return self._scores[scheme]

    def _estimate(self, scheme: Scheme) -> Figures:
        if scheme not in self._estimates:
            self._estimates[scheme] = figures_of_scheme(self._graph, scheme, {}, self._hardware, None)
        return self._estimates[scheme]

    def _estimate_the_best(self) -> list[Pick]:
        """Estimate the best guess of several meshes. A guess that was too low raises the bar for the next."""
        remaining = [scheme for scheme, score in self._scores.items() if score is not None]
        picks: list[Pick] = []
        memory_factor = 1.0
        while remaining and len(picks) < _MOST_FULL_ESTIMATES and sum(bool(own.figures.fits) for own in picks) < _PICKS:
            scheme = min(remaining, key=lambda own: self._cost(own, memory_factor))
            if picks and self._cost(scheme)[0] > _DOUBT * self._hardware.memory_bytes:
                break
            self._progress(f"estimating split {len(picks) + 1} in full")
            remaining.remove(scheme)
            try:
                figures = self._estimate(scheme)
            except GraphError as error:
                self._refusal = error
                continue
            picks.append(Pick(scheme, figures))
            if figures.fits:
                remaining = [own for own in remaining if own.mesh != scheme.mesh]
            elif (guess := self._scores[scheme]) is not None:
                memory_factor = max(memory_factor, figures.memory_bytes / guess.memory_bytes)
        if not picks:
            raise self._nothing_applies()
        fitting = sorted((pick for pick in picks if pick.figures.fits), key=lambda pick: pick.figures.seconds or 0)
        return fitting or [min(picks, key=lambda pick: pick.figures.memory_bytes)]
