"""The argument `layout=` of the builder's methods, with which users tell the checker how a value lies on the ranks."""

import contextlib
from collections.abc import Callable, Mapping

from graphsdk.builder.draft import GraphDraft, Replicated
from graphsdk.builder.tensor import TensorHolder, node_of
from graphsdk.errors import RuleError, require
from graphsdk.ir.layout import Declaration, DeclaredLayout, fitted_to_shape, to_declared_layout
from graphsdk.ir.node import WORLD_GROUP

LayoutArgument = DeclaredLayout | Mapping[str, DeclaredLayout] | None


class Declaring:
    """Checks the `layout=` of one call, and puts it on the node that the call adds.

    Attributes:
        replicated: The call's `replicated=`, with the groups added in which the layout is "replicated".
    """

    def __init__(self, draft: GraphDraft, layout: LayoutArgument, replicated: Replicated = False) -> None:
        self._draft = draft
        self._declaration = () if layout is None else _as_declaration(draft, layout)
        self.replicated = replicated
        if self._declaration:
            self._combine_with_replicated()

    def _combine_with_replicated(self) -> None:
        given = self.replicated
        groups = self._draft.check_groups([WORLD_GROUP] if given is True else given or [])
        equal_in = [*groups, *(group for group, layout in self._declaration if layout == "replicated")]
        for group, layout in self._declaration:
            overlaps = group in equal_in or WORLD_GROUP in equal_in or (group == WORLD_GROUP and bool(equal_in))
            require(
                layout == "replicated" or not overlaps,
                f"the layout for {group!r} is {layout!r}, but the value is also said to be replicated on those ranks; "
                "give each group one layout",
            )
        self.replicated = list(dict.fromkeys(equal_in)) or False

    def add(self, add_node: Callable[[], TensorHolder]) -> TensorHolder:
        """Call a function that adds the node. If the layout does not fit its shape, the node is taken back."""
        with self._draft.undoing_on_error() if self._declaration else contextlib.nullcontext():
            tensor = add_node()
            if self._declaration:
                node = node_of(tensor)
                fitted = fitted_to_shape(self._declaration, tensor.shape)
                node.provenance = node.provenance._replace(declared_layouts=fitted)
        return tensor


def _as_declaration(draft: GraphDraft, layout: DeclaredLayout | Mapping[str, DeclaredLayout]) -> Declaration:
    by_group = layout if isinstance(layout, Mapping) else {WORLD_GROUP: layout}
    draft.check_groups(list(by_group))
    require(
        WORLD_GROUP not in by_group or len(by_group) == 1,
        f"a layout for {WORLD_GROUP} holds for every group; give it alone, or name only the smaller groups",
    )
    try:
        return tuple((group, to_declared_layout(own)) for group, own in by_group.items())
    except RuleError as error:
        raise RuleError(f"layout {error}") from None
