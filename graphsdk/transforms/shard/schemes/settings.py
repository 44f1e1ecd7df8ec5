"""The keywords of `shard` that choose the schemes, and the mesh that follows from them."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Literal, get_args

from graphsdk.errors import ConfigError
from graphsdk.topology.table import checked_nproc

Recompute = Literal["full", "attention"]

_COUNTS = ("tp", "pp", "dp", "ep", "microbatches", "chunks")
_SWITCHES = ("sequence_parallel", "fp16_sums")
ZERO_STAGES = (0, 1, 2, 3)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The checked keywords. `shard` describes them."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    sequence_parallel: bool = False
    zero: int = 0
    microbatches: int = 1
    recompute: Recompute | None = None
    chunks: int = 1
    cuts: Sequence[str] | None = None
    fp16_sums: bool = False

    def __post_init__(self) -> None:
        for name in _COUNTS:
            count = getattr(self, name)
            if not _is_integer(count) or count < 1:
                raise ConfigError(f"{name} must be a whole number of at least 1; got {count!r:.60}")
            object.__setattr__(self, name, int(count))  # It may be one of numpy's.
        checked_nproc(self.rank_count)
        if not _is_integer(self.zero) or self.zero not in ZERO_STAGES:
            raise ConfigError(f"zero must be 0, 1, 2 or 3; got {self.zero!r:.60}")
        for name in _SWITCHES:
            if getattr(self, name) not in (False, True):
                raise ConfigError(f"{name} must be True or False; got {getattr(self, name)!r:.60}")
        if self.recompute not in (None, *get_args(Recompute)):
            raise ConfigError(f"recompute must be 'full', 'attention' or None; got {self.recompute!r:.60}")
        self._check_pipeline()

    def _check_pipeline(self) -> None:
        if self.chunks > 1 and self.pp == 1:
            raise ConfigError(f"chunks={self.chunks} interleaves the stages of a pipeline; give a pp above 1")
        if self.chunks > 1 and self.microbatches > self.pp and self.microbatches % self.pp:
            raise ConfigError(
                f"with chunks={self.chunks}, the micro-batches run in groups of pp={self.pp}, so microbatches must be "
                f"a multiple of {self.pp}, or fewer; got {self.microbatches}"
            )
        if self.cuts is None:
            return
        if not isinstance(self.cuts, list | tuple) or not all(isinstance(name, str) for name in self.cuts):
            raise ConfigError(f"cuts must be a list of the names of nodes; got {self.cuts!r:.60}")
        if len(self.cuts) != self.chunk_count - 1:
            raise ConfigError(
                f"pp={self.pp} with chunks={self.chunks} needs {self.chunk_count - 1} cuts, but got {len(self.cuts)}"
            )

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis. Those that send the most come last, and so lie on neighbouring ranks."""
        return {"pp": self.pp, "dp": self.dp, "ep": self.ep, "tp": self.tp}

    @property
    def rank_count(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def batch_ranks(self) -> int:
        """The number of ranks over which a micro-batch is split."""
        return self.dp * self.ep

    @property
    def chunk_count(self) -> int:
        """The number of pieces into which the model is cut. Piece c runs on stage c % pp."""
        return self.pp * self.chunks

    def keywords(self) -> dict[str, object]:
        """Return the settings that are not at their defaults."""
        fields = dataclasses.fields(self)
        return {own.name: getattr(self, own.name) for own in fields if getattr(self, own.name) != own.default}


KEYWORDS = tuple(field.name for field in dataclasses.fields(Scheme))


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
