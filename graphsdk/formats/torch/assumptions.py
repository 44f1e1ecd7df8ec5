"""What a traced program assumes of its inputs. A run checks it, since other inputs could take another path in torch."""

import contextlib
from collections.abc import Iterator, Sequence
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
_REMEDY = "if torch can run it on these feeds, import it again with them as the example"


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

    def require_of_sizes(self, condition: Tensor, text: str) -> None:
        """Check a condition on the inputs' sizes, which `text` spells out."""
        self.require(condition, f"the model was traced for sizes with {text}; {_REMEDY}")

    def require_range(self, symbol: Any, name: str, bounds: Any) -> None:
        """Check the range that torch has for a symbol."""
        minimum = int(bounds.lower) if bounds.lower.is_Integer and bounds.lower > _ASSUMED_MINIMUM else None
        maximum = int(bounds.upper) if bounds.upper.is_Integer else None
        limits = [f"{word} {limit}" for word, limit in (("least", minimum), ("most", maximum)) if limit is not None]
        if limits:
            message = f"the model was traced for a size {name} of at {' and at '.join(limits)}; {_REMEDY}"
            size = self._sizes.scalar(symbol)
            self._checks.append(RequireSize(size, minimum=minimum, maximum=maximum, message=message))

    @contextlib.contextmanager
    def before_all_else(self) -> Iterator[None]:
        """Move the checks of the `with` block to the front of the graph, so that no other error comes before theirs."""
        nodes = self._draft.nodes
        first_new = len(nodes)
        yield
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
