"""Finding a transformer's layers by its residual stream.

A layer starts at the value that goes both into an attention and around it, and ends with its last residual sum. The
widths of the gaps, by which `shard` cuts a single-device graph, would mislead here: a rank's tensors are split, and a
stage of a pipeline has neither an embedding before its first layer nor a head after its last.
"""

from collections.abc import Iterator, Sequence

from graphsdk.analysis.linearity import first_input, is_product
from graphsdk.ir import Node, dtypes


class ResidualStream:
    """The layers among the nodes of a forward pass, which are given in their order."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._position_of = {node: position for position, node in enumerate(nodes)}

    def layers(self) -> list[list[Node]]:
        """Return the nodes of each layer. There are none if no attention has a residual connection."""
        starts = set(self._attention_starts())
        # A pipeline can be cut between attention and the MLP, and the next stage then starts with half a layer.
        receives = {node for node in self._nodes if node.direction == "receive"} - starts
        ordered = sorted(starts | receives, key=self._position_of.__getitem__)
        layers = []
        for start, followers in zip(ordered, self._followers(ordered), strict=True):
            sums = _residual_sums(start, followers)
            if start in receives and not sums:
                continue
            if starts.isdisjoint(followers) and sums:
                followers = _up_to(_last_node(sums, followers), followers)
            layers.append([start, *followers] if start.direction == "receive" else followers)
        return layers

    def _attention_starts(self) -> Iterator[Node]:
        """Yield the node that gives each attention's layer its input."""
        attentions = [node for node in self._nodes if node.traits.attention]
        earliest = 0
        for attention in attentions or filter(self._multiplies_activations, self._nodes):
            if self._position_of[attention] < earliest:  # It is a further part of the same layer's attention.
                continue
            if found := self._bypass(attention, self._ancestors(attention, earliest)):
                start, residual_sum = found
                earliest = self._position_of[residual_sum]
                yield start

    def _multiplies_activations(self, node: Node) -> bool:
        """Return whether a node is a product such as those of an attention that is spelled out."""
        return node.traits.matmul and all(node.input(port).node in self._position_of for port in ("x1", "x2"))

    def _ancestors(self, node: Node, earliest: int) -> set[Node]:
        found = {node}
        for own in reversed(self._nodes[earliest : self._position_of[node] + 1]):
            if own in found:
                found.update(source for source in _sources(own) if source in self._position_of)
        return found - {node}

    def _bypass(self, attention: Node, ancestors: set[Node]) -> tuple[Node, Node] | None:
        """Return the node whose value goes around an attention, and the sum in which the two meet."""
        after = {attention}
        for node in self._nodes[self._position_of[attention] + 1 :]:
            if after.isdisjoint(_sources(node)):
                continue
            after.add(node)
            for term in _terms(node):
                # On its way around, the value may be cast, or sliced for sequence parallelism.
                while term not in ancestors and term not in after and term.traits.copies_input:
                    term = first_input(term).node
                if term in ancestors:
                    return term, node
        return None

    def _followers(self, starts: Sequence[Node]) -> list[list[Node]]:
        """Return, for each start, the nodes that depend on it and on no later one."""
        followers: list[list[Node]] = [[] for _ in starts]
        handed_on = {start: number for number, start in enumerate(starts)}
        for node in self._nodes:
            numbers = [handed_on[source] for source in _sources(node) if source in handed_on]
            if numbers:
                followers[max(numbers)].append(node)
                handed_on.setdefault(node, max(numbers))
        return followers


def _sources(node: Node) -> list[Node]:
    return [value.node for value in node.operands]


def _terms(node: Node) -> list[Node]:
    """Return the nodes whose floats a node adds up."""
    ports = [port for own in node.traits.addends.values() for port in own]
    return [value.node for port in ports for value in node.input_list(port) if value.type.dtype in dtypes.FLOATS]


def _residual_sums(start: Node, followers: Sequence[Node]) -> list[Node]:
    """Return the sums that join the stream with a branch that left it and has gone through a product."""
    sums = []
    stream = {start}
    branch: set[Node] = set()
    for node in followers:
        sources = _sources(node)
        if not stream.isdisjoint(_terms(node)) and not branch.isdisjoint(sources):
            sums.append(node)
            stream = {node}
        elif is_product(node) or not branch.isdisjoint(sources):
            branch.add(node)
        elif not stream.isdisjoint(sources):
            stream.add(node)
    return sums


def _last_node(sums: Sequence[Node], followers: Sequence[Node]) -> Node:
    """Return the last sum, or the norm after it in a model such as BERT, which has one after each sum."""
    first_readers, last_readers = ([node for node in followers if own in _sources(node)] for own in (sums[0], sums[-1]))
    has_norm_after_each = len(sums) > 1 and len(first_readers) == len(last_readers) == 1
    if has_norm_after_each and first_readers[0].op is last_readers[0].op:
        return last_readers[0]
    return sums[-1]


def _up_to(last: Node, followers: Sequence[Node]) -> list[Node]:
    """Return the nodes without those that go on from the last, such as the head. A send to the next stage stays."""
    beyond: set[Node] = set()
    for node in followers:
        sources = _sources(node)
        if not beyond.isdisjoint(sources) or (last in sources and node.direction != "send"):
            beyond.add(node)
    return [node for node in followers if node not in beyond]
