"""What graphsdk itself records about a node. Users' annotations are kept apart from this."""

from typing import NamedTuple

from graphsdk.ir.layout import Declaration

# The `gradient_of` of a backward pass that was recorded from torch. Its collectives are placed by the user.
CAPTURED_BACKWARD = "torch.autograd"


class Provenance(NamedTuple):
    """Which transform added a node and why, and what the checker is told of it. The fields are in the file format."""

    # The name of the forward node, on the nodes that `grad` adds.
    gradient_of: str | None = None
    # The optimiser's name, on the nodes that `minimize` adds.
    update_of: str | None = None
    # On a variable that `grad` differentiated across ranks: the groups whose ranks get the same gradient.
    gradient_groups: tuple[str, ...] | None = None
    # On the all-reduce that sums a gradient over the stages of a pipeline: the name of its variable.
    tied_variable: str | None = None
    # On an optimiser's state, in the graphs that read and write a checkpoint: the identity of that optimiser.
    state_of: str | None = None
    # `shard` added this node only to move a value to another layout, or to a wider float type.
    only_moves: bool = False
    # `shard` added this Mul to weight a rank's mean by its share of the elements: a numerator and a denominator.
    mean_share: tuple[int, int] | None = None
    # `shard` made this Add of the ranks' parts of several sums, which then share one collective.
    adds_parts: bool = False
    # The user chose the stream of this dropout mask, so it must not be renumbered.
    has_chosen_stream: bool = False
    # `from_torch` made this weight of a module's parameter, so it can be trained whatever its shape and values.
    is_parameter: bool = False
    # The input whose memory the node's kernel overwrites. It is only shown in dumps; a run works it out anew.
    reuses_input: int | None = None
    # What the user's `layout=` says of an input, a weight, or the Identity that gives an output.
    declared_layouts: Declaration = ()
    # The codes of the warnings that `ignore_findings` silences at this node.
    ignored_findings: tuple[str, ...] = ()

    @property
    def is_forward(self) -> bool:
        """Whether the node belongs to neither a backward pass nor an optimiser's update."""
        return self.gradient_of is None and self.update_of is None

    def handed_on(self) -> "Provenance":
        """Return the provenance of a node that a transform adds for this one, without what is true of it alone."""
        if not (self.only_moves or self.mean_share or self.adds_parts or self.declared_layouts):
            return self
        return self._replace(only_moves=False, mean_share=None, adds_parts=False, declared_layouts=())


FROM_USER = Provenance()
