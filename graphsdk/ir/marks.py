"""Marks: the annotations that graphsdk's own transforms put on nodes. Their names are part of the file format."""

from collections.abc import Collection, Mapping
from typing import Any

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

_MARKS = frozenset({SPLIT_MARK, MOVE_MARK, SHARE_MARK, BACKWARD_MARK, UPDATE_MARK, CHOSEN_STREAM_MARK})
_USER_PREFIX = "user."


def without_clashes(annotations: Mapping[str, Any], taken: Collection[str] = _MARKS) -> Mapping[str, Any]:
    """The annotations, with the prefix "user." on each name that is taken: by default, on those of marks."""
    if not any(name in taken for name in annotations):
        return annotations
    return {_USER_PREFIX + name if name in taken else name: value for name, value in annotations.items()}
