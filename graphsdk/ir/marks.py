"""Marks: the annotations that graphsdk's own transforms put on nodes. Their names are part of the file format."""

from collections.abc import Collection, Mapping
from typing import Any

from graphsdk.ir.node import Node

# On a rank's part of a weight. Parts are different values, even where their numbers agree.
SPLIT_MARK = "_split"
# From `shard` to `fixed_point`: this node only moves a value to another layout or a wider float type.
MOVE_MARK = "_moves"
# From `shard` to `fixed_point`: this Mul weights a rank's mean by its fraction of the elements.
SHARE_MARK = "_share"
# On the nodes that `grad` adds, with the name of the forward node.
BACKWARD_MARK = "_gradient_of"
# On the nodes that `minimize` adds, with the optimiser's name.
UPDATE_MARK = "_update"
# On a dropout mask whose stream the user chose, which must therefore not be numbered anew.
CHOSEN_STREAM_MARK = "_chosen_stream"
# On a variable that `grad` differentiated across ranks, with the groups whose ranks get the same gradient.
SHARED_GRADIENT_MARK = "_gradient_shared_in"
# On the all-reduce that sums a gradient over the stages of a pipeline, with the name of its variable.
TIED_MARK = "_tied"
# On an optimiser's state in the graphs that read and write a checkpoint, with the identity of that optimiser.
OWNER_MARK = "_state_of"

_MARKS = frozenset(value for name, value in dict(globals()).items() if name.endswith("_MARK"))
_USER_PREFIX = "user."


def is_forward(node: Node) -> bool:
    """Whether the node belongs to neither a backward pass nor an optimiser's update."""
    return BACKWARD_MARK not in node.annotations and UPDATE_MARK not in node.annotations


def without_clashes(annotations: Mapping[str, Any], taken: Collection[str] = _MARKS) -> Mapping[str, Any]:
    """The annotations, with the prefix "user." on each name that is taken: by default, on those of marks."""
    if not any(name in taken for name in annotations):
        return annotations
    return {_USER_PREFIX + name if name in taken else name: value for name, value in annotations.items()}
