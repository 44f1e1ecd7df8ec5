"""Which sends and receives a call of `grad` takes gradients back through.

Each such exchange is *answered* by one in the other direction, so both its sides must make the same choice, and
neither sees the other's graph. Unless the user names them, a call takes:

- The exchanges that no call has taken yet. If y is a send that is followed by more to the same rank, those after y
  belong to later micro-batches, and are left.
- All that an earlier call took and added, if y depends on any of that. This gives a second gradient of one loss, and
  second derivatives.

A receive that nothing depends on may be unused, or may belong to a later micro-batch. It is answered with zeros, and
that answer is withdrawn if a later call turns out to be for it.

Where two stages choose differently all the same, the checker sees it, because it knows what each answer is for.
"""

import dataclasses
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from graphsdk.builder import GraphDraft
from graphsdk.ir import Node, dtypes


class _EarlierCall(NamedTuple):
    """The nodes of a call of `grad`, by name."""

    y: str
    exchanges: frozenset[str]  # those that it took, and their answers
    gradients: frozenset[str]


@dataclasses.dataclass
class _History:
    """What `grad` has done in one draft. It holds names, since nodes would keep a finished graph's weights alive."""

    calls: list[_EarlierCall] = dataclasses.field(default_factory=list)
    unclaimed: set[str] = dataclasses.field(default_factory=set)  # the receives that have only had zeros so far


_histories: weakref.WeakKeyDictionary[GraphDraft, _History] = weakref.WeakKeyDictionary()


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


class Exchanges:
    """The choice of one call. The draft stays as it is until `commit`.

    Attributes:
        is_pipeline: Whether the draft has any exchange, taken or not.
        taken: The exchanges that this call answers.
    """

    def __init__(self, draft: GraphDraft, y: Node, through: Sequence[Node] | None) -> None:
        self._draft = draft
        self._y = y
        self._history = _histories.get(draft, _History())
        exchanges = list(filter(is_exchange, draft.nodes))
        self.is_pipeline = bool(exchanges)
        self.taken: set[Node] = set()
        self._claimed: set[str] = set()  # the unclaimed receives that this call needs
        self._unneeded: set[str] = set()  # the receives that it is the first to take, although it does not need them
        self._withdrawn: set[str] = set()  # the receives that were taken too early, and the answers that they got
        if exchanges:
            self._choose(exchanges, through)

    def _choose(self, exchanges: Sequence[Node], through: Sequence[Node] | None) -> None:
        history = self._history
        new = self._new_exchanges() if through is None else []
        roots = [self._y, *(through or ()), *(node for node in new if node.direction == "send")]
        needed = {node.name for node in needed_for(self._draft.nodes, roots)}
        repeated = _exchanges_of(call for call in history.calls if not call.gradients.isdisjoint(needed))
        self._claimed = needed & history.unclaimed
        if through is None:
            repeated = self._with_calls_that_share(repeated | (needed - history.unclaimed))
            if not (repeated or new or self._claimed):  # Nothing tells which exchanges y is for.
                repeated = _exchanges_of(history.calls[-1:])
        self._withdrawn = _with_answers(self._claimed - repeated, exchanges)
        self._unneeded = {node.name for node in new} - needed
        names = needed | repeated | self._unneeded
        self.taken = {node for node in exchanges if node.name in names}

    def _new_exchanges(self) -> list[Node]:
        """Return the exchanges that no call has taken or added, without those of micro-batches after y's."""
        nodes, y = self._draft.nodes, self._y
        end = nodes.index(y) + 1
        earlier = _exchanges_of(self._history.calls)
        is_followed = y.direction == "send" and any(
            _sends_floats_like(node, y) and node.provenance.gradient_of is None for node in nodes[end:]
        )
        candidates = nodes[:end] if is_followed else nodes
        return [node for node in candidates if is_exchange(node) and node.name not in earlier]

    def _with_calls_that_share(self, names: Collection[str]) -> set[str]:
        """Return the exchanges of the earlier calls that had the same y, or one of these nodes among theirs."""
        calls = self._history.calls
        return _exchanges_of(call for call in calls if call.y == self._y.name or not call.exchanges.isdisjoint(names))

    def commit(self, added: Sequence[Node], gradients: Iterable[Node]) -> None:
        """Record the call, once it has added its nodes, and remove the zeros that it has replaced."""
        if not self.is_pipeline:
            return
        history = _histories.setdefault(self._draft, self._history)
        exchanges = frozenset(node.name for node in (*self.taken, *filter(is_exchange, added)))
        history.unclaimed = (history.unclaimed - self._claimed) | self._unneeded
        if self._withdrawn:
            self._remove_withdrawn()
        history.calls.append(_EarlierCall(self._y.name, exchanges, frozenset(node.name for node in gradients)))

    def _remove_withdrawn(self) -> None:
        """Nothing reads these answers, and nothing else reads the zeros that they send."""
        nodes, history = self._draft.nodes, self._history
        answers = [node for node in nodes if node.name in self._withdrawn and node not in self.taken]
        removed = set(needed_for(nodes, answers))
        nodes[:] = [node for node in nodes if node not in removed]
        history.calls = [call._replace(exchanges=call.exchanges - self._withdrawn) for call in history.calls]


def _exchanges_of(calls: Iterable[_EarlierCall]) -> set[str]:
    return {name for call in calls for name in call.exchanges}


def _sends_floats_like(node: Node, send: Node) -> bool:
    """Whether the node sends floats to the rank that `send` goes to."""
    is_float_send = node.direction == "send" and is_exchange(node)
    return is_float_send and all(node.attrs[name] == send.attrs[name] for name in ("group", "dest_rank"))


def _with_answers(names: Collection[str], exchanges: Sequence[Node]) -> set[str]:
    """Return the names of some exchanges, of their answers, and of the answers to those."""
    found = set(names)
    for node in exchanges:
        if node.provenance.gradient_of in found:
            found.add(node.name)
    return found
