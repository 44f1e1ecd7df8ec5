"""Running the sample that was saved with an export, and comparing the results with graphsdk's."""

from typing import NamedTuple

import numpy as np
import torch

from graphsdk.errors import ConfigError
from graphsdk.formats.torch.standalone.collectives import RankGroup
from graphsdk.formats.torch.standalone.feeds import to_numpy
from graphsdk.formats.torch.standalone.manifest import sample_file
from graphsdk.formats.torch.standalone.npz_files import Array, read_npz
from graphsdk.formats.torch.standalone.rank import ExportedRank

# An output that is all near zero is often a difference of larger numbers, whose rounding it then consists of.
_SMALLEST_SCALE = 0.01


class OutputVerdict(NamedTuple):
    """How one output compares."""

    agrees: bool
    description: str


def verify(rank: ExportedRank) -> tuple[bool, list[str]]:
    """Run the sample on a fresh model. Return whether all ranks agree, and a line for each of this rank's outputs."""
    sample, world = rank.manifest.sample, rank.world
    if sample is None:
        raise ConfigError("the export has no sample to verify with; its README.md says why")
    communicates = bool(rank.spec.groups)
    if communicates and sample.world_size != world.size:
        raise ConfigError(
            f"the sample is for {sample.world_size} ranks, not {world.size}; start that many, or export with "
            f"nproc={world.size}"
        )

    sample_rank = world.rank % sample.world_size
    lines = []
    agrees = True
    for step in range(sample.steps):
        inputs = read_npz(str(rank.folder / sample_file("inputs", step, sample_rank)))
        outputs = rank.run({spec.name: array for spec, array in zip(rank.spec.inputs, inputs.values(), strict=False)})
        expected = read_npz(str(rank.folder / sample_file("outputs", step, sample_rank)))
        for number, (name, output) in enumerate(outputs.items()):
            verdict = compare(to_numpy(output), expected.get(str(number)), sample.tolerance)
            agrees &= verdict.agrees
            where = f"step {step + 1}, " if sample.steps > 1 else ""
            lines.append(f"{where}{name!r}: {verdict.description}")

    if world.size > 1:
        flag = torch.tensor([int(agrees)], dtype=torch.int32, device=world.device)
        agrees = bool(RankGroup(range(world.size), None).all_reduce(flag, "min").item())
    return agrees, lines


def compare(got: Array, expected: Array | None, tolerance: float) -> OutputVerdict:
    """Compare floats relative to the largest expected magnitude, and everything else exactly."""
    if expected is None:
        return OutputVerdict(False, "DIFFERS: the sample lacks this output")
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        types = f"{got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
        return OutputVerdict(False, f"DIFFERS: it is {types}")
    if got.dtype.kind != "f":
        count = np.count_nonzero(got != expected)
        return OutputVerdict(not count, f"DIFFERS in {count} of {got.size} elements" if count else "equal")

    is_finite = np.isfinite(expected)
    if not np.array_equal(got[~is_finite], expected[~is_finite], equal_nan=True):
        return OutputVerdict(False, "DIFFERS where graphsdk gives inf or NaN")
    wanted = expected[is_finite].astype(np.float64)
    scale = np.abs(wanted).max(initial=_SMALLEST_SCALE)
    error = np.abs(got[is_finite] - wanted).max(initial=0) / scale
    if error <= tolerance:
        return OutputVerdict(True, f"agrees, with a relative error of {error:.1e}")
    return OutputVerdict(False, f"DIFFERS by a relative error of {error:.1e}, where {tolerance:.0e} is allowed")
