"""What a recorded rank and its launcher tell each other. Each of these travels as a JSON list of its fields."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Kind = Literal[
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "gather",
    "reduce_scatter",
    "scatter",
    "all_to_all",
    "barrier",
    "send",
    "receive",
]
Ending = Literal["finished", "raised", "needs data", "collective limit", "time limit", "stopped"]


class RecordingSettings(NamedTuple):
    """How the ranks are recorded."""

    shapes_only: bool
    wants_graphs: bool  # Otherwise they serve only the check, and a large weight is known only by its checksum.
    max_collectives: int | None
    deadline: float  # by time.monotonic, which is one clock for all processes


class RecordedGroup(NamedTuple):
    """A process group."""

    key: str  # torch's name for it, which counts the groups that the rank has made
    ranks: Sequence[int]
    name: str  # what messages and graphs call it
    place: str  # where the rank made it
    is_gloo: bool


class RecordedCall(NamedTuple):
    """One collective, send or receive of one rank. Its data travel beside it, as one flat array.

    Ranks count within the group. A field that does not apply is None.
    """

    kind: Kind
    group: str  # its key
    function: str  # of torch.distributed, such as "all_gather_object"
    place: str
    dtype: str = ""
    shape: Sequence[int] | None = None  # of the tensor, or of one rank's block if the blocks are all alike
    send_counts: Sequence[int] | None = None  # the number of elements for each rank
    recv_counts: Sequence[int] | None = None
    reduction: str | None = None
    root: int | None = None
    peer: int | None = None  # None for a receive from any rank
    tag: int | None = None

    @property
    def label(self) -> str:
        return f"{self.function} ({self.place})"

    @property
    def is_point_to_point(self) -> bool:
        return self.kind in ("send", "receive")


class Misuse(NamedTuple):
    """A mistake that one rank can see by itself, such as reading a result before its wait."""

    code: str
    message: str
    place: str


class Report(NamedTuple):
    """How a rank ended."""

    ending: Ending
    place: str = ""  # where it was
    problem: str = ""  # the error that it raised, or the operator that needs data
    misuses: Sequence[Misuse] = ()
    taped_calls: int = 0  # the number of its first calls whose computations were recorded

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Report":
        report = cls(*fields)
        return report._replace(misuses=[Misuse(*own) for own in report.misuses])


class CallSlot(NamedTuple):
    """What all sides of a call must agree on in their graphs."""

    order: int  # If each rank makes its calls in this order, they can all block.
    shape: Sequence[int] | None  # One side may have flattened its tensor.
    peer: int | None
    tag: int | None


class Checksum(NamedTuple):
    """A summary of an input or a weight, by which the launcher sees on which ranks it is equal."""

    crc32: str
    is_uniform: bool  # All its elements are the same, as in a bias of zeros.


class WeightHistory(NamedTuple):
    """Checksums of a parameter, by which the launcher sees whether equal copies stay equal."""

    first: str
    updated: str | None = None  # after its first update
    gradient: str | None = None  # at the end, if it was never updated
