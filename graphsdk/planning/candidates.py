"""The splits that a search can try: the meshes of a number of cards, and the settings that are one step apart."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from graphsdk.errors import ConfigError
from graphsdk.transforms.shard.schemes.settings import ZERO_STAGES, Scheme

_AXES = ("tp", "pp", "dp", "ep")
_MAX_CHUNKS = 4
# From the fastest to the one that takes the least memory.
_SAVINGS: list[dict[str, Any]] = [
    {"zero": 1},
    {"zero": 1, "recompute": "full"},
    {"zero": 2, "recompute": "full"},
    {"zero": 3, "recompute": "full"},
]


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The splits of one job.

    Attributes:
        pinned: The keywords that the user has chosen.
        layer_count: The most stages or chunks that are worth trying.
        expert_count: 1 for a dense model.
        has_microbatches: Whether the graph can run in micro-batches, which one with a KV cache cannot.
    """

    cards: int
    cards_per_server: int
    pinned: Mapping[str, Any]
    batch: int
    layer_count: int
    expert_count: int
    is_training: bool
    has_microbatches: bool

    def meshes(self) -> list[dict[str, int]]:
        """Return the sizes of the axes. `tp` stays within two servers, unless nothing else uses all cards."""
        found = []
        for tp, pp, ep in itertools.product(_divisors(self.cards), repeat=3):
            dp, left_over = divmod(self.cards, tp * pp * ep)
            mesh = dict(zip(_AXES, (tp, pp, dp, ep), strict=True))
            if left_over or any(self.pinned.get(axis, size) != size for axis, size in mesh.items()):
                continue
            divides = self.batch % (dp * ep * self.pinned.get("microbatches", 1)) == 0 and self.expert_count % ep == 0
            if divides and (pp <= self.layer_count or "pp" in self.pinned):
                found.append(mesh)
        if not found:
            raise ConfigError(
                f"no split uses {self.cards} cards: tp * pp * dp * ep must give that number, and dp * ep * "
                f"microbatches must divide the batch of {self.batch}; change --cards or --batch, or pin fewer flags"
            )
        largest_tp = max(2 * self.cards_per_server, min(mesh["tp"] for mesh in found))
        return [mesh for mesh in found if mesh["tp"] <= largest_tp]

    def first_tries(self, mesh: Mapping[str, int]) -> list[Scheme]:
        """Return a mesh with the smallest micro-batches, and with ever more of the settings that save memory."""
        settings = {
            **mesh,
            "microbatches": self._microbatch_counts(mesh["dp"] * mesh["ep"])[-1],
            "sequence_parallel": self.is_training and mesh["tp"] > 1,
        }
        schemes = (self._valid(settings | saving) for saving in (_SAVINGS if self.is_training else [{}]))
        return list(dict.fromkeys(filter(None, schemes)))

    def neighbours(self, scheme: Scheme) -> Iterator[Scheme]:
        """Yield the splits of the same mesh that differ in one setting."""
        counts = self._microbatch_counts(scheme.batch_ranks)
        fewer = [count for count in counts if count < scheme.microbatches]
        more = [count for count in counts if count > scheme.microbatches]
        options: dict[str, list[Any]] = {
            "microbatches": [*fewer[-1:], *more[:1], 1],
            "chunks": list(range(1, _MAX_CHUNKS + 1)) if scheme.microbatches > 1 else [],
        }
        if self.is_training:
            options["zero"] = list(ZERO_STAGES)
            options["recompute"] = [None, "attention", "full"]
            options["sequence_parallel"] = [False, scheme.tp > 1]
        for name, values in options.items():
            for value in values:
                other = self._valid(dataclasses.asdict(scheme) | {name: value})
                if other is not None and other != scheme:
                    yield other

    def _microbatch_counts(self, batch_ranks: int) -> list[int]:
        return _divisors(self.batch // batch_ranks) if self.has_microbatches else [1]

    def _valid(self, settings: Mapping[str, Any]) -> Scheme | None:
        settings = dict(settings)
        if settings["dp"] * settings["ep"] == 1:
            settings["zero"] = 0
        if settings.get("chunks", 1) > 1 and settings["pp"] * settings["chunks"] > self.layer_count:
            return None
        try:
            return Scheme(**{**settings, **self.pinned})
        except ConfigError:  # Not every number of chunks suits the micro-batches.
            return None


def _divisors(number: int) -> list[int]:
    return [own for own in range(1, number + 1) if number % own == 0]
