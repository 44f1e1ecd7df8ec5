"""The JSON files that describe an export: export.json for the whole, and rank<r>.json for each rank."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

from graphsdk.errors import FileError

VERSION = 1
MANIFEST_NAME = "export.json"

Segments = list[list[int]]  # ranges of one dimension, each as a start and a stop


@dataclasses.dataclass
class InputSpec:
    """One input. A size is a number, a name or expression such as "batch", or -1 if it can be anything."""

    name: str
    dtype: str
    shape: list[int | str] | None


@dataclasses.dataclass
class TensorSpec:
    """A constant or a variable of one rank.

    Attributes:
        dtype: Its type, by the name that torch has for it.
        shape: The shape of the rank's part.
        whole_shape: The shape before it was split over the ranks.
        segments: For each dimension, the ranges of the whole that the rank holds, laid end to end.
        source: Where its first value comes from: the rank's weight file, zeros, or a file that the user supplies.
        checksum: The CRC-32 of its bytes in the rank's weight file.
        variable: For a variable, its name in a checkpoint.
        frac_bits: For a variable in fixed point, its bits of fraction.
        master_of: For an optimiser's fp32 copy of a variable in half precision, that variable's name.
    """

    dtype: str
    shape: list[int]
    whole_shape: list[int]
    segments: list[Segments]
    source: Literal["stored", "zeros", "supplied"]
    checksum: int | None = None
    variable: str | None = None
    frac_bits: int | None = None
    master_of: str | None = None


@dataclasses.dataclass
class RankSpec:
    """What one rank runs. `groups` holds the members of its groups by name, with None for all ranks."""

    model: str
    inputs: list[InputSpec]
    outputs: list[str]
    groups: dict[str, list[int] | None]
    tensors: dict[str, TensorSpec]


@dataclasses.dataclass
class SampleSpec:
    """The runs that graphsdk made for `--verify`. `tolerance` is relative to the largest element of an output."""

    world_size: int
    steps: int
    tolerance: float


@dataclasses.dataclass
class Manifest:
    """What concerns all ranks.

    Attributes:
        name: The graph's name.
        world_size: The number of ranks, or None if any number can run the files of rank 0.
        groups: The ranks of each process group, in the order in which they are made.
        has_varying_shapes: Whether the inputs decide the shape of something that the ranks exchange.
        uses_float64: Whether any tensor is a double.
        checkpoint_problem: Why the variables cannot be saved or loaded, if they cannot.
        sample: The sample, if there is one.
        files: The CRC-32 of each text file, and None for the other files. A later export tells edits by them.
    """

    name: str
    world_size: int | None
    groups: list[list[int]]
    has_varying_shapes: bool
    uses_float64: bool
    checkpoint_problem: str | None
    sample: SampleSpec | None
    files: dict[str, int | None]
    version: int = VERSION


def sample_file(kind: Literal["inputs", "outputs"], step: int, rank: int) -> str:
    """Return the path within the export of a rank's inputs or outputs in one step of the sample."""
    return f"sample/step{step}.rank{rank}.{kind}.npz"


def to_json(spec: Manifest | RankSpec) -> str:
    """Return the text of a file, with a line for each of its entries and for each of theirs."""
    lines = []
    for key, value in dataclasses.asdict(spec).items():
        text = json.dumps(value)
        if value and key in ("tensors", "files"):
            entries = ",\n".join(f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items())
            text = f"{{\n{entries}\n  }}"
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_manifest(folder: Path) -> Manifest:
    """Read export.json."""
    path = folder / MANIFEST_NAME
    fields = _read_object(path)
    if fields.get("version") != VERSION:
        raise FileError(f"{path} has the version {fields.get('version')!r:.40}, not {VERSION}; export the graph again")
    try:
        fields["sample"] = fields["sample"] and SampleSpec(**fields["sample"])
        fields["files"] = dict(fields["files"])
        return Manifest(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None


def read_rank(folder: Path, rank: int) -> RankSpec:
    """Read rank<r>.json."""
    path = folder / f"rank{rank}.json"
    fields = _read_object(path)
    try:
        fields["inputs"] = [InputSpec(**own) for own in fields["inputs"]]
        fields["tensors"] = {name: TensorSpec(**own) for name, own in fields["tensors"].items()}
        return RankSpec(**fields)
    except (KeyError, TypeError, AttributeError) as error:
        raise _damaged(path, error) from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}; copy the whole folder of the export") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> FileError:
    return FileError(f"{path} is damaged ({error!r:.100}); copy it again, or export the graph again")
