"""Naming the mistake at a node that has no option left. Where it is none of the known ones, nothing is said."""

import contextlib
import enum
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from graphsdk.analysis.layouts import intent, lookups, own_statistics, reshapes
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.evidence import is_from_layer, likeliest_split, partial_origin, split_lineage
from graphsdk.analysis.layouts.facts import ONLY_REPLICATED, ONLY_UNKNOWN, Facts, any_layout
from graphsdk.analysis.layouts.gathers import Fate, is_concatenation
from graphsdk.analysis.layouts.node_options import NodeOptions
from graphsdk.analysis.layouts.solver import Layouts
from graphsdk.analysis.layouts.sources import declared_layout
from graphsdk.analysis.layouts.uncovered import dims_needed_whole
from graphsdk.analysis.linearity import is_product, linear_inputs
from graphsdk.ir.layout import PARTIAL_SUM, REPLICATED, UNKNOWN, Layout


class Kind(enum.Enum):
    PARTIAL_NOT_LINEAR = enum.auto()
    PARTIAL_PLUS_WHOLE = enum.auto()  # `other` is the whole value
    PARTIAL_SLICED = enum.auto()
    PARTIAL_OUTPUT = enum.auto()
    ALONG_SPLIT = enum.auto()
    SPLIT_SUMMED = enum.auto()
    SUMMED_BEFORE_MASK = enum.auto()  # `at` sums a lookup, and `other` masks it afterwards
    WRONG_JOIN = enum.auto()  # `at` is the all-gather, and `other` treats its blocks as joined along `dim`
    WRONG_RESHAPE = enum.auto()
    WRONG_SCATTER = enum.auto()  # `at` takes a reduce-scatter's block for a part of `dim`
    NOT_GATHERED = enum.auto()
    SPLITS_DIFFER = enum.auto()  # `other` is the second operand
    CONTRADICTION = enum.auto()  # `other` has the declaration


class Mistake(NamedTuple):
    """A node that cannot be right. `at` is its value, and `operand` the input that has the wrong `layout` for it."""

    kind: Kind
    at: JointValue
    operand: JointValue
    layout: Layout
    other: JointValue | None = None
    dim: int = 0


@contextlib.contextmanager
def supposing(facts: Facts, layouts: Mapping[JointValue, Layouts]) -> Iterator[None]:
    """Give some values other layouts for the `with` block."""
    actual = {joint: facts.possible[joint] for joint in layouts}
    facts.possible.update(layouts)
    try:
        yield
    finally:
        facts.possible.update(actual)


def partial_layout(joint: JointValue, facts: Facts) -> Layout | None:
    """Return the partial layout of a value that cannot be replicated, if it may have one."""
    partials = [] if facts.is_open(joint) else [layout for layout in facts.possible[joint] if layout.is_partial]
    return min(partials, default=None)


def partial_mistake(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the mistake of a node that computes, if a partial sum is why it has no option."""
    operands = joint.operands()
    for option in NodeOptions(joint, facts, any_terms=True).all():
        if PARTIAL_SUM in option.outputs:
            terms = [operands[i] for own in linear_inputs(joint.value) for i in own if i not in option.inputs]
            wrong = [own for own in terms if not partial_layout(own, facts) and not facts.may_be_added_by_all(own)]
            partial = next((own for own in operands.values() if partial_layout(own, facts)), joint)
            if wrong and (REPLICATED in facts.possible[wrong[0]] or partial is not joint):
                return Mistake(Kind.PARTIAL_PLUS_WHOLE, joint, partial, PARTIAL_SUM, other=wrong[0])
    for operand in operands.values():
        if layout := partial_layout(operand, facts):
            return Mistake(Kind.PARTIAL_NOT_LINEAR, joint, operand, layout)
    return None


def overcounting_sum(mistake: Mistake, facts: Facts) -> JointValue | None:
    """Return the collective that sums a replicated term over the ranks, if that is what the mistake comes to."""
    has_whole_term = (
        mistake.kind is Kind.PARTIAL_PLUS_WHOLE and REPLICATED in facts.possible[mistake.other or mistake.at]
    )
    return intent.sum_downstream(mistake.at, facts) if has_whole_term else None


def may_be_repeating_bias(mistake: Mistake, facts: Facts) -> bool:
    """Return whether a bias that is equal on all ranks may as well be added to a split value as to a partial sum.

    That is so after a product with an undeclared input, unless a sum over the ranks shows which of the two it is.
    """
    is_bias = mistake.kind is Kind.PARTIAL_PLUS_WHOLE and mistake.other in facts.from_weights
    may_be_split = any(PARTIAL_SUM not in option.outputs for option in NodeOptions(mistake.at, facts, tiles=True).all())
    return is_bias and may_be_split and overcounting_sum(mistake, facts) is None


def is_intended_partial(mistake: Mistake, facts: Facts) -> bool:
    if mistake.operand is mistake.at and mistake.kind is not Kind.PARTIAL_OUTPUT:
        return False
    origin = partial_origin(mistake.operand, facts)
    if is_product(origin.node):
        return intent.may_be_scores_of_own_head(origin, facts)
    if is_from_layer(origin, facts):
        return False
    return own_statistics.is_exchanged(origin, facts) or own_statistics.is_scale_that_is_undone(origin)


def split_dimension_mistake(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the mistake of a node that normalizes or ranks along a dimension that is split."""
    for index, operand in joint.operands().items():
        needed_whole = dims_needed_whole(joint, index, facts)
        layout = likeliest_split(operand, facts)
        # An undeclared input times a weight may be partial too. But such an input is more often replicated than split.
        others = [own for own in facts.possible[operand] if not own.is_partial]
        if layout is not None and all(own.is_split and own.dim in needed_whole for own in others):
            return _reshape_behind(operand, facts) or Mistake(Kind.ALONG_SPLIT, joint, operand, layout)
    return None


def is_intended_along_split(mistake: Mistake, facts: Facts) -> bool:
    joint, operand = mistake.at, mistake.operand
    if mistake.kind is not Kind.ALONG_SPLIT:
        return False
    return own_statistics.is_combined_later(joint, operand, facts) or intent.shares_norm_weights(joint, operand, facts)


def _reshape_behind(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the reshape that made a value's split look like another, which is harmless until the split matters."""
    lineage = split_lineage(joint, facts)
    if len(lineage) > 1 and (mistake := _reshape_after_scatter(lineage[-2], facts)):
        is_flattened_again = any(len(own.shape) != len(lineage[-2].shape) for own in lineage[:-2])
        return None if is_flattened_again else mistake
    for later, earlier in itertools.pairwise(lineage):
        if any(own.runs == 1 and own.is_ordered for own in facts.possible[later]):
            return None
        is_in_the_middle = any(own.runs != 1 for own in facts.possible[later])
        layout = likeliest_split(earlier, facts)
        if later.node.traits.reshapes and is_in_the_middle and layout and layout.runs == 1:
            is_flattened = len(later.shape) < len(earlier.shape)
            return None if is_flattened else Mistake(Kind.WRONG_RESHAPE, later, earlier, layout)
    return None


def mismatch(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the mistake of a reshape that cuts across the ranks' parts, or of a node whose inputs' splits differ."""
    splits = {own: likeliest_split(own, facts) for own in joint.operands().values() if not facts.is_open(own)}
    if joint.node.traits.reshapes:
        return next((Mistake(Kind.WRONG_RESHAPE, joint, own, layout) for own, layout in splits.items() if layout), None)
    if is_product(joint.node):  # It needs no more evidence that a weight which differs by rank is a part.
        splits |= {
            own: likeliest_split(own, facts) for own in joint.operands().values() if facts.is_differing_weight(own)
        }
    split_operands = [(own, layout) for own, layout in splits.items() if layout]
    if len(split_operands) < 2 or facts.exchanges_directly:
        return None
    (first, layout), (second, _) = split_operands[:2]
    behind = _reshape_behind(first, facts) or _reshape_behind(second, facts)
    return behind or Mistake(Kind.SPLITS_DIFFER, joint, first, layout, other=second)


def contradiction_at_reader(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the contradiction of a node that would be right if a declared input had another layout."""
    for operand in reversed(joint.operands().values()):
        declared = operand.before_copies()
        if declared_layout(declared.node, facts.axis):
            with supposing(facts, {operand: any_layout(operand) - ONLY_UNKNOWN}):
                options = [own for own in NodeOptions(joint, facts).all() if own.outputs.isdisjoint(ONLY_UNKNOWN)]
            index = joint.inputs.index(operand)
            needed = [layout for option in options for layout in option.inputs.get(index, ())]
            if needed:
                return Mistake(Kind.CONTRADICTION, joint, operand, max(needed, key=str), other=declared)
    return None


def collective_mistake(joint: JointValue, facts: Facts, fates: Mapping[Layout, Fate]) -> Mistake | None:
    """Return the mistake of a reduction or an all-gather that cannot take its input."""
    (operand,) = joint.operands().values()
    layout = likeliest_split(operand, facts)
    if layout is None:
        partial = partial_layout(operand, facts)
        return partial and Mistake(Kind.PARTIAL_NOT_LINEAR, joint, operand, partial)
    if layout not in fates:
        return Mistake(Kind.SPLIT_SUMMED, joint, operand, layout)
    fate = fates[layout]
    behind = _reshape_behind(operand, facts)
    return behind or Mistake(Kind.WRONG_JOIN, joint, operand, layout, other=fate.wrong_at, dim=fate.joined_dim)


def reshape_after_gather(joint: JointValue, facts: Facts, fates: Mapping[Layout, Fate]) -> Mistake | None:
    """Return the mistake of an all-gather whose result is reshaped to the whole value's shape, with no transpose.

    That shows along which dimension the input was meant to be split, even if nothing else does.
    """
    (operand,) = joint.operands().values()
    for reader in joint.readers:
        dim = reshapes.rescaled_dim(operand.shape, reader.shape, len(facts.axis.ranks))
        for layout, fate in fates.items():
            if layout.dim == dim and fate.wrong_at is reader and facts.possible[operand] != ONLY_REPLICATED:
                return Mistake(Kind.WRONG_JOIN, joint, operand, layout, other=reader)
    return None


def misplaced_step(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the mistake of a node that has options, but is a step of a collective's usual form in the wrong place."""
    total = lookups.masked_value(joint, facts)
    if total is not None and intent.is_sum(total, facts):
        rows = total.operands()[0].before_copies()
        if lookups.is_lookup_in_own_rows(rows, facts):
            return Mistake(Kind.SUMMED_BEFORE_MASK, total, rows, UNKNOWN, other=joint)
    return _join_without_gather(joint, facts) if is_concatenation(joint) else None


def _join_without_gather(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the mistake of a concatenation that puts an all-gather's blocks in place, where there is no all-gather.

    It joins one block for each rank, cut from dimension 0, along the dimension that is split.
    """
    pieces = joint.operands().values()
    blocks = [own if len(own.node.types) > 1 else own.operands().get(0, own) for own in pieces]  # before any trimming
    count, first = len(facts.axis.ranks), blocks[0]
    are_from_one_split = all(own.node is first.node for own in blocks) and first.node.op.rules.slicing is not None
    if len(set(blocks)) != count or not are_from_one_split or first.pairing is not Pairing.ALIKE:
        return None
    (operand,) = first.operands().values()
    if (collective := operand.node.traits.collective) and collective.gathers:  # The blocks are those of another axis.
        return None
    layout = None if facts.is_open(operand) else likeliest_split(operand, facts)
    if layout is None or not layout.dim or reshapes.rescaled_dim(first.shape, operand.shape, count) != 0:
        return None
    joins_split_dim = facts.unlabelled_dims(joint.node, 0) == [layout.dim]
    return Mistake(Kind.NOT_GATHERED, joint, operand, layout) if joins_split_dim else None


def _reshape_after_scatter(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the mistake of a reshape that gives a reduce-scatter's block the shape of a part of another dimension."""
    scatter = joint.operands().get(0) if joint.node.traits.reshapes else None
    collective = scatter and scatter.node.traits.collective
    if scatter is None or not collective or not collective.scatters or not facts.joins_axis(scatter):
        return None
    (layout, *others) = facts.possible[scatter]
    whole = scatter.operands()[0]
    while whole.node.traits.reshapes and len(whole.shape) != len(joint.shape) and 0 in whole.operands():
        whole = whole.operands()[0]
    dim = reshapes.rescaled_dim(joint.shape, whole.shape, len(facts.axis.ranks))
    if others or not layout.is_ordered or dim is None or set(whole.shape[:dim]) <= {1}:
        return None
    return Mistake(Kind.WRONG_SCATTER, joint, scatter, layout, dim=dim)


def output_mistake(joint: JointValue, facts: Facts) -> Mistake | None:
    """Return the mistake of an output that is partial, or is a part of another dimension than its shape says."""
    if facts.is_open(joint) or declared_layout(joint.node, facts.axis):
        return None
    layout = partial_layout(joint, facts)
    if layout is None:
        misshapen = _reshape_behind(joint, facts)
        return misshapen if misshapen and misshapen.kind is Kind.WRONG_SCATTER else None
    mistake = Mistake(Kind.PARTIAL_OUTPUT, joint, joint, layout)
    total = intent.sum_downstream(joint, facts)
    is_also_summed = total is not None and (bool(total.readers) or total.output_index is not None)
    is_certain = len(facts.possible[joint]) == 1
    return mistake if is_certain and not is_also_summed and not is_intended_partial(mistake, facts) else None
