"""Running the graphs here, so that `run.py --verify` has results to compare with on a card."""

import math
import warnings
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.analysis.incomplete import refuse_incomplete
from graphsdk.errors import CheckError, FeedError, GraphError, RunError
from graphsdk.exporting.folder import ExportFolder
from graphsdk.formats.torch.standalone.manifest import SampleSpec, sample_file
from graphsdk.formats.torch.standalone.npz_files import write_npz
from graphsdk.ir import Effect, Graph, Node, dims, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graphs, graph_per_rank
from graphsdk.runtime.feeds import Feeds, bind, feed_per_rank
from graphsdk.runtime.simulation import Simulator
from graphsdk.support.text import format_bytes
from graphsdk.support.user_warnings import warn_user

_MAX_WEIGHT_BYTES = 1 << 30
# By the least exact float type in the graphs.
_TOLERANCES = {dtypes.BF16: 5e-2, dtypes.FP16: 1e-2, dtypes.FP32: 2e-4, dtypes.FP64: 1e-9}
# Nothing tells which inputs a graph takes, so these are tried in turn.
_SIZES = (4, 1, 16, 64)
_INTEGER_RANGES = ((0, 16), (0, 2), (1, 2), (0, 1))

ByRank = list[list[Array]]


class Sample(NamedTuple):
    """The inputs and outputs of each step on each rank."""

    inputs: list[ByRank]
    outputs: list[ByRank]
    tolerance: float

    def write(self, folder: ExportFolder) -> SampleSpec:
        """Write a file of inputs and one of outputs for each step and rank."""
        for step, (inputs, outputs) in enumerate(zip(self.inputs, self.outputs, strict=True)):
            for rank in range(len(inputs)):
                _write_arrays(folder, sample_file("inputs", step, rank), inputs[rank])
                _write_arrays(folder, sample_file("outputs", step, rank), outputs[rank])
        return SampleSpec(len(self.inputs[0]), len(self.inputs), self.tolerance)

    @property
    def has_nan(self) -> bool:
        arrays = (array for step in self.outputs for of_rank in step for array in of_rank)
        return any(np.isnan(array).any() for array in arrays)


def _write_arrays(folder: ExportFolder, name: str, arrays: Sequence[Array]) -> None:
    """Write the arrays under their positions, since not every name can be that of a file in an archive."""
    with folder.open(name) as file:
        write_npz(file, {str(position): array for position, array in enumerate(arrays)})


def make_sample(graphs: Graphs, feeds: Feeds, *, is_wanted: bool | None) -> Sample | str:
    """Return the sample, or why there is none. `is_wanted` is None if the user has not said."""
    per_rank = graph_per_rank(graphs, None)
    if is_wanted is False:
        return "it was exported with sample=False or --no-sample."
    if feeds is not None or is_wanted:
        refuse_incomplete(per_rank, "make a sample of")
    if feeds is not None:
        return _run(graphs, feeds)
    if any(graph.missing_weights for graph in per_rank):
        return "the graph has no weights."

    weight_bytes = sum(
        node.type.nbytes for graph in per_rank for node in graph.walk() if node.is_constant or node.is_variable
    )
    if not is_wanted and weight_bytes > _MAX_WEIGHT_BYTES:
        reason = (
            f"running it takes over {format_bytes(weight_bytes)} of memory; to do so, pass sample=True or --sample."
        )
    else:
        try:
            return _on_random_feeds(graphs)
        except (FeedError, CheckError, GraphError, RunError) as error:
            if is_wanted:
                raise
            reason = f"random inputs do not suit the graph; pass feeds= or --input. They gave:\n{error}"
    warn_user(f"the export has no sample for --verify, because {reason}", UserWarning)
    return reason


def _run(graphs: Graphs, feeds: Feeds) -> Sample:
    """Run one step, and a second one if the first changes variables, so that their updates are verified too."""
    per_rank = graph_per_rank(graphs, None)
    steps = 2 if any(Effect.STATE in graph.effect for graph in per_rank) else 1
    simulator = Simulator(len(per_rank))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The checker has warned already, and an overflow in random data is no news.
        outputs = [simulator.run(graphs, feeds) for _ in range(steps)]
    inputs = list(map(bind, per_rank, feed_per_rank(feeds, len(per_rank))))
    used = {type.dtype for graph in per_rank for node in graph.walk() for type in node.types}
    tolerance = next((tolerance for dtype, tolerance in _TOLERANCES.items() if dtype in used), 0.0)
    return Sample([inputs] * steps, outputs, tolerance)


def _on_random_feeds(graphs: Graphs) -> Sample:
    """Try sizes until the graphs take the shapes, and ranges of numbers until they run and give no NaN."""
    per_rank = graph_per_rank(graphs, None)
    multiple = _common_denominator(per_rank)
    errors: list[Exception] = []
    for size in _SIZES:
        for integers in _INTEGER_RANGES:
            try:
                sample = _run(graphs, _RandomFeeds(size * multiple, integers, is_positive=False).of(per_rank))
                if not sample.has_nan:
                    return sample
                return _run(graphs, _RandomFeeds(size * multiple, integers, is_positive=True).of(per_rank))
            except RunError as error:
                errors.append(error)
            except (FeedError, CheckError, GraphError) as error:
                errors.append(error)
                break
    raise errors[0]


def _common_denominator(graphs: Sequence[Graph]) -> int:
    """Return the number that named sizes must divide by, as "batch/4" asks for 4."""
    types = {type for graph in graphs for node in graph.walk() for type in node.types}
    sizes = {size for type in types for size in (*(type.shape or ()), *(type.known or ())) if isinstance(size, str)}
    return math.lcm(*(coefficient.denominator for size in sizes for coefficient in dims.terms(size).values()))


class _RandomFeeds(NamedTuple):
    """Seeded inputs in which every named size is `size`. Each rank gets its own, unless they must be the same."""

    size: int
    integers: tuple[int, int]  # from the first, to below the second
    is_positive: bool

    def of(self, graphs: Sequence[Graph]) -> list[dict[str, Array]]:
        return [{node.name: self._array(node, rank) for node in graph.inputs} for rank, graph in enumerate(graphs)]

    def _array(self, node: Node, rank: int) -> Array:
        is_shared = node.attrs["replicated"] or node.attrs["replicated_in"]
        generator = np.random.default_rng([zlib.crc32(node.name.encode()), 0 if is_shared else rank])
        declared = (dims.UNKNOWN, dims.UNKNOWN) if node.type.shape is None else node.type.shape
        shape = list(map(self._value_of, declared))
        dtype = node.type.dtype
        numbers: Array
        if dtype is dtypes.BOOL:
            numbers = generator.integers(0, 2, shape)
        elif dtype in dtypes.INTEGERS:
            numbers = generator.integers(*self.integers, shape)
        elif self.is_positive:
            numbers = generator.uniform(0.25, 0.75, shape)
        else:
            numbers = generator.standard_normal(shape)
        return np.asarray(numbers).astype(dtype.numpy)

    def _value_of(self, size: dims.Dim) -> int:
        if size == dims.UNKNOWN:
            return self.size
        return max(int(sum(factor * self.size ** len(names) for names, factor in dims.terms(size).items())), 0)
