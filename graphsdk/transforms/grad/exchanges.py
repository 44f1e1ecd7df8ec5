"""The calls of `grad` in one stage of a pipeline, and the sends and receives that each of them goes back through.

Each exchange that a call takes is *answered* by one in the other direction, so both its sides must make the same
choice, and neither sees the other's graph. The choice that is always right is to take every exchange so far, with the
answers of earlier calls, which second derivatives need. But that doubles the transfers with each call. So where the
calls are for separate micro-batches, each takes only the exchanges of its own.

Only the finished stage shows whether they are. So a call adds a provisional backward pass, and returns its gradients
through Identity nodes. If there are several calls, their passes are made again when the graph is built.

Where two stages choose differently all the same, the checker sees it, because it knows what each answer is for.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

from graphsdk import ops
from graphsdk.builder import GraphDraft, TensorHolder, node_of, scopes, value_of, with_provenance
from graphsdk.ir import Node, dtypes
from graphsdk.transforms.grad.micro_batches import CallOutline, choose_exchanges

# It adds a backward pass through these exchanges to the end of the draft, and returns the gradients.
AddPass = Callable[[Collection[Node]], list[TensorHolder]]


def is_exchange(node: Node) -> bool:
    """Whether the node sends floats to another rank, or receives them."""
    if node.direction is None:
        return False
    (payload,) = node.operands or node.outputs
    return payload.type.dtype in dtypes.FLOATS


def needed_for(nodes: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    """Return the roots and the nodes that they are computed from, in order."""
    live = set(roots)
    for node in reversed(nodes):
        if node in live:
            live.update(value.node for value in node.operands)
    return [node for node in nodes if node in live]


@dataclasses.dataclass
class _GradCall:
    """One call of `grad`, with all that it takes to make its backward pass again."""

    y: Node
    through: Sequence[Node] | None
    add_pass: AddPass
    scope: scopes.Scope
    span: slice  # where its backward pass is among the draft's nodes
    taken: set[Node]
    answers: set[Node]
    gradients: list[Node]  # the Identity nodes, which are all that the user's nodes can read of it


class StageCalls:
    """The calls of `grad` in a draft that has exchanges."""

    def __init__(self, draft: GraphDraft) -> None:
        self._draft = draft
        self._calls: list[_GradCall] = []

    @classmethod
    def of(cls, draft: GraphDraft) -> "StageCalls":
        """Return the draft's calls, which it will finish when its graph is built."""
        if not isinstance(draft.unfinished, cls):
            draft.unfinished = cls(draft)
        return draft.unfinished

    def candidates(self, y: Node, through: Sequence[Node] | None) -> set[Node]:
        """Return all exchanges that a call at the end of the draft may take."""
        nodes = self._draft.nodes
        if through is None:
            return set(filter(is_exchange, nodes))
        needed = set(needed_for(nodes, [y, *through]))
        repeated = [call for call in self._calls if not needed.isdisjoint(call.gradients)]
        return set(filter(is_exchange, needed)).union(*(call.taken | call.answers for call in repeated))

    def add_call(
        self, y: Node, through: Sequence[Node] | None, xs: Sequence[TensorHolder], add_pass: AddPass
    ) -> list[TensorHolder]:
        """Add a provisional backward pass, and return gradients that stay valid if it is made again."""
        nodes = self._draft.nodes
        start = len(nodes)
        # The first call may be the only one. Any other is sure to be made again, so it takes as little as it can.
        taken = self.candidates(y, [] if self._calls else through)
        dxs = add_pass(taken)
        span = slice(start, len(nodes))
        answers = set(filter(is_exchange, nodes[span]))
        gradients = []
        for x, dx in zip(xs, dxs, strict=True):
            with with_provenance(gradient_of=node_of(x).name):
                gradients.append(ops.Identity(dx))
        outlets = list(map(node_of, gradients))
        self._calls.append(_GradCall(y, through, add_pass, scopes.current.get(), span, taken, answers, outlets))
        return gradients

    def finish(self) -> None:
        """Make the backward passes again, each in its place, now that all calls are known."""
        if len(self._calls) < 2:
            return
        draft, provisional = self._draft, self._draft.nodes
        exchanges = self._users_exchanges()
        outlines = [self._outline(call, exchanges) for call in self._calls]
        choices = choose_exchanges(exchanges, outlines)
        answers_by_batch: dict[int, set[Node]] = collections.defaultdict(set)
        calls, self._calls = self._calls, []
        draft.nodes = []
        copied = 0
        try:
            for call, choice in zip(calls, choices, strict=True):
                draft.nodes += provisional[copied : call.span.start]
                copied = call.span.stop
                answers = answers_by_batch[choice.micro_batch]
                final = self._made_again(call, choice.exchanges | answers)
                answers.update(final.answers)
                self._calls.append(final)
        except BaseException:
            draft.nodes, self._calls = provisional, calls
            raise
        draft.nodes += provisional[copied:]

    def _users_exchanges(self) -> list[Node]:
        answers = {node for call in self._calls for node in call.answers}
        return [node for node in self._draft.nodes if is_exchange(node) and node not in answers]

    def _outline(self, call: _GradCall, exchanges: Iterable[Node]) -> CallOutline:
        before = set(self._draft.nodes[: call.span.start]).intersection(exchanges)
        return CallOutline(call.y, call.through or (), before, call.gradients)

    def _made_again(self, call: _GradCall, by_default: set[Node]) -> _GradCall:
        """Add a call's backward pass to the end of the draft, and connect its gradients to that."""
        nodes = self._draft.nodes
        start = len(nodes)
        taken = by_default if call.through is None else self.candidates(call.y, call.through)
        with scopes.entered(call.scope):
            dxs = call.add_pass(taken)
        for outlet, dx in zip(call.gradients, dxs, strict=True):
            outlet.connect((value_of(dx),))
        answers = set(filter(is_exchange, nodes[start:]))
        return dataclasses.replace(call, span=slice(start, len(nodes)), taken=taken, answers=answers)
