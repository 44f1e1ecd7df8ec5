"""Following the blocks of an all-gather, to see whether they end up where they belong.

HcomAllGather stacks the ranks' blocks along dimension 0. If they were split along another dimension, they must be
moved there. That need not happen at once, or at all: work on each token is right in any order of the tokens, and a
reduce-scatter then hands each rank its own block back.
"""

import dataclasses
from typing import NamedTuple

from graphsdk.analysis.layouts import reshapes
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.layouts.reshapes import CutPosition
from graphsdk.analysis.layouts.uncovered import dims_needed_whole
from graphsdk.analysis.linearity import linear_inputs
from graphsdk.ir import dims
from graphsdk.ir.layout import Layout, split

_MAX_VALUES_FOLLOWED = 300


class _Blocks(NamedTuple):
    """A value in which the ranks' blocks are not yet in their place."""

    joint: JointValue
    ranks: CutPosition  # where the shape counts the ranks
    home: CutPosition  # where the split was, and so where it should count them
    suspect: JointValue | None = None  # a reshape that gave the whole value's shape, as if the blocks had been moved


@dataclasses.dataclass
class Fate:
    """What becomes of the blocks.

    Attributes:
        wrong_at: The value that treats them as joined although they are not. It is None if none is known to.
        joined_dim: The dimension along which they are in fact joined there.
        scatters: The reduce-scatters that hand the blocks back, with the layout that each restores.
        is_lost: Whether the blocks went on out of order, to where they cannot be followed.
    """

    wrong_at: JointValue | None = None
    joined_dim: int = 0
    scatters: dict[JointValue, Layout] = dataclasses.field(default_factory=dict)
    is_lost: bool = False


def is_concatenation(joint: JointValue) -> bool:
    """Return whether a node joins a list of several tensors, and does nothing else with them."""
    if joint.pairing is not Pairing.ALIKE or not joint.node.op.has_lists or len(joint.operands()) < 2:
        return False
    return linear_inputs(joint.value) == [tuple(joint.operands())]


def fate_of_blocks(gather: JointValue, layout: Layout, facts: Facts) -> Fate:
    """Follow the result of an all-gather whose input has this split."""
    return _Tracer(gather, layout, facts).fate


class _Tracer:
    def __init__(self, gather: JointValue, layout: Layout, facts: Facts) -> None:
        self.fate = Fate()
        self._facts = facts
        self._count = len(facts.axis.ranks)
        self._gather = gather
        self._is_restored = False
        self._suspect: JointValue | None = None
        runs = dims.product((self._count, layout.runs)) if layout.dim == 0 else layout.runs
        self._pending = [_Blocks(gather, CutPosition(0, 1), CutPosition(layout.dim, runs))]
        seen: set[JointValue] = set()
        while self._pending and self.fate.wrong_at is None:
            blocks = self._pending.pop()
            if len(seen) > _MAX_VALUES_FOLLOWED:
                self._lose(blocks)
            elif blocks.joint not in seen:
                seen.add(blocks.joint)
                self._visit(blocks)
        if self.fate.wrong_at is None and not self._is_restored:
            self.fate.wrong_at = self._suspect

    def _is_in_place(self, blocks: _Blocks) -> bool:
        shape = blocks.joint.shape
        start = blocks.ranks.outside(shape)
        is_adjacent = blocks.home.outside(shape) in (start, dims.product((start, self._count)))
        same_dim = blocks.ranks.dim == blocks.home.dim
        return (is_adjacent and start != dims.UNKNOWN) or (same_dim and blocks.home.runs == self._count)

    def _visit(self, blocks: _Blocks) -> None:
        joint = blocks.joint
        is_in_place = self._is_in_place(blocks)
        if is_in_place and joint is not self._gather:
            self._is_restored = True
            return
        is_stacked = joint.shape[blocks.ranks.dim] == self._count and blocks.suspect is None
        if joint.output_index is not None and not is_in_place and not is_stacked:
            self.fate.wrong_at = blocks.suspect or joint
            self.fate.joined_dim = 0 if blocks.suspect else blocks.ranks.dim
        if joint.is_sent and not is_in_place:
            self._lose(blocks)
        for reader in joint.readers:
            if self._takes_a_block(reader, blocks):
                self._follow_block(reader, blocks)
            elif is_in_place:
                self._is_restored = True
            else:
                self._step(reader, blocks)

    def _step(self, reader: JointValue, blocks: _Blocks) -> None:
        facts = self._facts
        if reader.pairing is not Pairing.ALIKE:
            self._lose(blocks)
        elif reader.node.traits.collective:
            self._step_through_collective(reader, blocks)
        elif reader.node.traits.reshapes:
            self._step_through_reshape(reader, blocks)
        else:
            index = reader.inputs.index(blocks.joint)
            ranks_dim = facts.output_dim(reader, index, blocks.ranks.dim)
            home_dim = facts.output_dim(reader, index, blocks.home.dim)
            needed_whole = dims_needed_whole(reader, index, facts)
            has_own_dim = blocks.joint.shape[blocks.ranks.dim] == self._count
            misses_blocks = blocks.home.dim in needed_whole and blocks.ranks.dim not in needed_whole
            mixes_blocks = blocks.ranks.dim in needed_whole and blocks.home.dim not in needed_whole and not has_own_dim
            if misses_blocks or mixes_blocks:
                self.fate.joined_dim = 0 if blocks.suspect else blocks.ranks.dim
                self.fate.wrong_at = blocks.suspect or reader
            elif ranks_dim is None or home_dim is None:
                self._lose(blocks)
            else:
                ranks, home = blocks.ranks._replace(dim=ranks_dim), blocks.home._replace(dim=home_dim)
                self._pending.append(_Blocks(reader, ranks, home, blocks.suspect))

    def _step_through_collective(self, reader: JointValue, blocks: _Blocks) -> None:
        collective = reader.node.traits.collective
        assert collective is not None
        if collective.scatters and self._facts.joins_axis(reader) and blocks.ranks == CutPosition(0, 1):
            runs = reshapes.exact_quotient(blocks.home.runs, self._count) if blocks.home.dim == 0 else blocks.home.runs
            self.fate.scatters[reader] = split(blocks.home.dim, runs or 1)
            self._is_restored = True
        elif collective.can_batch:
            self._pending.append(blocks._replace(joint=reader))
        else:
            self._lose(blocks)

    def _step_through_reshape(self, reader: JointValue, blocks: _Blocks) -> None:
        old, new = blocks.joint.shape, reader.shape
        if dims.UNKNOWN in (*old, *new):
            self._lose(blocks)
            return
        rank_places = [
            place
            for place in reshapes.places_after(blocks.ranks, old, new)
            if reshapes.exact_quotient(new[place.dim], dims.product((place.runs, self._count)))
        ]
        homes = reshapes.places_after(blocks.home, old, new)
        if not rank_places or not homes:
            looks_whole = any(home.runs == self._count for home in homes)
            is_certain = looks_whole or all(map(dims.is_static, old))
            self._lose(blocks._replace(suspect=blocks.suspect or (reader if is_certain else None)))
            return
        ranks = rank_places[0]
        of_size_one = [home for home in homes if new[home.dim] == 1 == old[blocks.home.dim]]
        home = (of_size_one or homes)[-1]
        looks_whole = home.dim != ranks.dim and home.runs == self._count
        self._pending.append(_Blocks(reader, ranks, home, blocks.suspect or (reader if looks_whole else None)))

    def _takes_a_block(self, reader: JointValue, blocks: _Blocks) -> bool:
        """Return whether a reader cuts one rank's block out of the stack."""
        if reader.pairing is not Pairing.ALIKE or reader.node.op.rules.slicing is None or blocks.ranks.runs != 1:
            return False
        return reshapes.rescaled_dim(reader.shape, blocks.joint.shape, self._count) == blocks.ranks.dim

    def _follow_block(self, block: JointValue, blocks: _Blocks) -> None:
        """Find where a block is concatenated with the others, perhaps after its padding is sliced off."""
        pieces = [block, *(own for own in block.readers if own.node.op.rules.slicing and own.pairing is Pairing.ALIKE)]
        for piece in pieces:
            for join in piece.readers:
                if is_concatenation(join) and all(map(self._is_piece, join.operands().values())):
                    self._judge_concatenation(join, blocks)

    def _is_piece(self, joint: JointValue) -> bool:
        while joint is not self._gather and joint.pairing is Pairing.ALIKE and len(joint.operands()) == 1:
            if not joint.node.op.rules.slicing and not joint.node.traits.copies_input:
                return False
            (joint,) = joint.operands().values()
        return joint is self._gather

    def _judge_concatenation(self, join: JointValue, blocks: _Blocks) -> None:
        joined_dims = self._facts.unlabelled_dims(join.node, 0)
        if joined_dims == [blocks.home.dim]:
            self._is_restored = True
        elif len(joined_dims) == 1:
            self.fate.wrong_at = join
            self.fate.joined_dim = joined_dims[0]

    def _lose(self, blocks: _Blocks) -> None:
        self.fate.is_lost = True
        self._suspect = self._suspect or blocks.suspect
