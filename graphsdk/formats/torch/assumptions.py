"""What a traced program assumes of its inputs. A run checks it, since other inputs could take another path in torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.builder import GraphDraft, control_dependency_scope, node_of
from graphsdk.formats.torch.sizes import Sizes
from graphsdk.ir import dtypes
from graphsdk.ops.creation import RequireSize
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype

# torch traces as if every varying size were at least this, but lets its programs run at 0 and 1.
_ASSUMED_MINIMUM = 2
_REMEDY = "import it again with an example of such sizes, or with wider ranges in dynamic_shapes"


class Assumptions:
    """Adds the checks to one graph, and makes its outputs wait for them."""

    def __init__(self, draft: GraphDraft, sizes: Sizes) -> None:
        self._draft = draft
        self._sizes = sizes
        self._checks: list[Tensor] = []

    def require(self, condition: Tensor, message: str) -> None:
        """Make a run fail with the message unless the condition, a tensor of one element, is true."""
        as_number = as_dtype(as_dtype(condition, dtypes.BOOL), dtypes.INT64)
        self._checks.append(RequireSize(as_number, minimum=1, message=message))

    def require_of_sizes(self, shape_env: Any, names: Mapping[Any, str], equalities: Sequence[Any]) -> None:
        """Check the ranges that torch found for the inputs' sizes, and its other conditions on them.

        Args:
            shape_env: torch's record of the symbols.
            names: The name of each symbol of the inputs.
            equalities: More conditions, as sympy expressions.
        """
        first_new = len(self._draft.nodes)
        for symbol, name in names.items():
            self._require_range(symbol, name, shape_env.var_to_range[symbol])
        renamed = {symbol: type(symbol)(name) for symbol, name in names.items()}
        for condition in dict.fromkeys([*equalities, *shape_env.get_nontrivial_guards()]):
            if condition.free_symbols and condition.free_symbols <= names.keys():
                message = f"the model was traced for sizes with {_as_text(condition.xreplace(renamed))}; {_REMEDY}"
                self.require(self._sizes.scalar(condition), message)
        self._move_to_front(first_new)

    def _require_range(self, symbol: Any, name: str, bounds: Any) -> None:
        minimum = int(bounds.lower) if bounds.lower.is_Integer and bounds.lower > _ASSUMED_MINIMUM else None
        maximum = int(bounds.upper) if bounds.upper.is_Integer else None
        limits = [f"{word} {limit}" for word, limit in (("least", minimum), ("most", maximum)) if limit is not None]
        if limits:
            message = f"the model was traced for a size {name} of at {' and at '.join(limits)}; {_REMEDY}"
            size = self._sizes.scalar(symbol)
            self._checks.append(RequireSize(size, minimum=minimum, maximum=maximum, message=message))

    def _move_to_front(self, first_new: int) -> None:
        """Put the newest nodes and what they read first, so that their message comes before any other error."""
        nodes = self._draft.nodes
        early = {*nodes[first_new:], *self._draft.inputs.values()}
        for node in reversed(nodes):
            if node in early:
                early.update(value.node for value in node.operands)
        nodes.sort(key=lambda node: node not in early)

    def after_checks(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs with control edges from the checks, which would otherwise be dropped as unused."""
        if not self._checks:
            return list(outputs)
        checked = []
        for output in outputs:
            with self._draft.located_at(node_of(output).source), control_dependency_scope(self._checks):
                checked.append(ops.Identity(output))
        return checked


def _as_text(condition: Any) -> str:
    if condition.is_Relational:
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    return str(condition)
