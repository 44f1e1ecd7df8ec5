"""Layouts: how the values that the ranks of a group hold make up one value of the single-device program."""

from typing import Any, Literal, NamedTuple

from graphsdk.errors import RuleError, require
from graphsdk.ir.dims import Dim, Shape

# A layout as users write it: the dimension that is split, or a word.
DeclaredLayout = int | Literal["replicated", "partial"]
# What a user declared for one value, as pairs of a group and its layout.
Declaration = tuple[tuple[str, DeclaredLayout], ...]


class Layout(NamedTuple):
    """The layout of one value along one set of ranks.

    A split need not be of the outermost part of a dimension. When [batch, tokens] is split by tokens and then
    flattened, each rank holds `batch` separate runs of the one dimension that is left. `runs` counts those.
    """

    kind: Literal["replicated", "split", "partial", "unknown"]
    dim: int = 0
    runs: Dim = 1
    # The ranks' parts are known to be consecutive within each run. Those of a fused weight need not be.
    is_ordered: bool = False
    reduction: str = "sum"  # what joins the ranks' values, if they are partial

    @property
    def is_split(self) -> bool:
        return self.kind == "split"

    @property
    def is_partial(self) -> bool:
        return self.kind == "partial"

    def __str__(self) -> str:
        if self.is_split:
            return f"split along dimension {self.dim}"
        if self.is_partial:
            return "a partial " + {"max": "maximum", "min": "minimum"}.get(self.reduction, self.reduction)
        return self.kind


REPLICATED = Layout("replicated")
PARTIAL_SUM = Layout("partial")
UNKNOWN = Layout("unknown")


def split(dim: int, runs: Dim = 1, *, is_ordered: bool = False) -> Layout:
    return Layout("split", dim, runs, is_ordered)


def to_declared_layout(layout: Any) -> DeclaredLayout:
    """Check one layout as a user or a file gives it."""
    if type(layout) is int:
        return layout
    if isinstance(layout, str) and layout in ("replicated", "partial"):
        return "replicated" if layout == "replicated" else "partial"
    raise RuleError(f"must be a dimension, 'replicated' or 'partial'; got {layout!r:.60}")


def fitted_to_shape(declaration: Declaration, shape: Shape | None) -> Declaration:
    """Return the declaration with its dimensions counted from 0, after checking that the shape has them."""
    fitted = []
    for group, layout in declaration:
        if isinstance(layout, int):
            if shape is None:
                raise RuleError("layout names a dimension, so the value needs a shape; give it one")
            count = len(shape)
            require(-count <= layout < count, f"layout names dimension {layout}, but the value has only {count}")
            layout %= count
        fitted.append((group, layout))
    return tuple(fitted)


def transposed(declaration: Declaration) -> Declaration:
    """Return the declaration of the transpose of a matrix."""
    return tuple((group, 1 - layout if isinstance(layout, int) else layout) for group, layout in declaration)
