"""A quick guess at a split's time and memory, which only decides which splits a search estimates in full.

The short model is split as asked, but with a stage for each of its blocks. That gives the costs of each kind of block
from `shard`'s own graphs, and the closed form of a pipeline puts them together.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.planning.figures import servers_in_order
from graphsdk.planning.hardware import Hardware
from graphsdk.planning.jobs import Workload
from graphsdk.planning.short_models import ShortModel
from graphsdk.planning.timeline import Track, tracks_of
from graphsdk.planning.world import World
from graphsdk.transforms.shard.schemes.settings import Scheme


class Score(NamedTuple):
    seconds: float
    memory_bytes: float


class _Block(NamedTuple):
    """The costs of one block on one rank."""

    microbatch_seconds: float  # without the transfers between stages
    transfer_seconds: float  # those, for one micro-batch
    final_seconds: float
    held_bytes: int  # the weights and the state
    gradient_bytes: int
    kept_bytes: int  # what a micro-batch's forward pass leaves for its backward pass
    passing_bytes: int  # what is in use only while the block runs


class Screen:
    """Guesses for the splits of one job."""

    def __init__(self, job: Workload, model: ShortModel, hardware: Hardware) -> None:
        self._graph = job._replace(forward=model.graph).graph()
        self._model = model
        self._hardware = hardware
        self._blocks: dict[Scheme, list[_Block]] = {}

    def score(self, scheme: Scheme) -> Score:
        by_blocks = dataclasses.replace(scheme, pp=len(self._model.repeats), chunks=1, cuts=tuple(self._model.cuts))
        if by_blocks not in self._blocks:
            world = World.of_scheme(self._graph, by_blocks, {}, is_exact=False)
            tracks = tracks_of(world, self._hardware, self._servers(scheme, by_blocks))
            self._blocks[by_blocks] = [_block_of(track, scheme.microbatches) for track in tracks.values()]
        blocks = self._blocks[by_blocks]
        return Score(self._seconds(scheme, blocks), self._memory_bytes(scheme, blocks))

    def _servers(self, scheme: Scheme, by_blocks: Scheme) -> list[int]:
        """The blocks take turns at the places of the real stages, so that they use the same kinds of links."""
        real = servers_in_order(scheme.rank_count, self._hardware)
        return [real[rank % len(real)] for rank in range(by_blocks.rank_count)]

    def _total(self, amounts: Sequence[float]) -> float:
        return sum(amount * count for amount, count in zip(amounts, self._model.repeats, strict=True))

    def _seconds(self, scheme: Scheme, blocks: Sequence[_Block]) -> float:
        commonest = blocks[self._model.repeats.index(max(self._model.repeats))]
        stage_seconds = self._total([block.microbatch_seconds for block in blocks]) / scheme.pp
        if scheme.pp > 1:
            half_layer = commonest.microbatch_seconds / 2  # A cut falls before attention or before an MLP.
            rounded_up = math.ceil(stage_seconds / half_layer - 0.1) * half_layer
            stage_seconds = rounded_up + scheme.chunks * commonest.transfer_seconds
        turns = scheme.microbatches + (scheme.pp - 1) / scheme.chunks
        return turns * stage_seconds + self._total([block.final_seconds for block in blocks]) / scheme.pp

    def _memory_bytes(self, scheme: Scheme, blocks: Sequence[_Block]) -> float:
        """The first stage holds the most micro-batches, and the last has the logits."""
        layers = [count / scheme.pp for count in self._model.repeats[1:-1]]
        has_both_ends = float(scheme.pp == 1)
        extra_for_chunks = (scheme.pp - 1) / scheme.chunks if scheme.chunks > 1 else 0
        in_flight = min(scheme.microbatches, scheme.pp + extra_for_chunks)
        first = _stage_bytes(blocks, [1, *layers, has_both_ends], in_flight, scheme.microbatches)
        return max(first, _stage_bytes(blocks, [has_both_ends, *layers, 1], 1, scheme.microbatches))


def _stage_bytes(blocks: Sequence[_Block], counts: Sequence[float], in_flight: float, microbatches: int) -> float:
    present = [(block, count) for block, count in zip(blocks, counts, strict=True) if count]
    held = sum(block.held_bytes * count for block, count in present)
    gradients = sum(block.gradient_bytes * count for block, count in present)
    activations = in_flight * sum(block.kept_bytes * count for block, count in present)
    passing = max(block.passing_bytes for block, _ in present)
    # In a single backward pass, the gradients take the place of the activations.
    return held + passing + (gradients + activations if microbatches > 1 else max(gradients, activations))


def _block_of(track: Track, microbatches: int) -> _Block:
    work = track.work
    *passes, final = (work.sections[own.section] for own in work.order)
    seconds = sum(track.seconds_in(section) * count for section, count in work.repeats.items() if section is not final)
    transfers = sum(timed.message_seconds * count for timed, count in track.counted() if timed.meeting)
    final_transfers = sum(timed.message_seconds for timed in track.timed[final] if timed.meeting)
    transfers -= final_transfers
    forward_passes = [work.sections[own.section] for own in work.order if own.label.startswith("forward")]
    kept = max(forward_passes[len(forward_passes) // 2].kept_bytes, 0)
    return _Block(
        microbatch_seconds=(seconds - transfers) / microbatches,
        transfer_seconds=transfers / microbatches,
        final_seconds=track.seconds_in(final) - final_transfers,
        held_bytes=work.weights_bytes + work.state_bytes,
        gradient_bytes=sum(section.kept_bytes for section in passes),
        kept_bytes=kept,
        passing_bytes=max(section.peak_bytes - max(section.kept_bytes, 0) for section in work.repeats),
    )
