"""The state that a rank keeps between runs."""

import weakref
from collections.abc import Sequence

import torch

from graphsdk.errors import GraphError, RunError
from graphsdk.graph import Graph
from graphsdk.ir import Node
from graphsdk.ir.marks import SPLIT_MARK
from graphsdk.runtime.tensors import TORCH, address_of, to_tensor


class Variables:
    """Named variables are shared by all graphs; the others belong to the graph that has them."""

    def __init__(self) -> None:
        self._named: dict[str, torch.Tensor | None] = {}
        self._unnamed: weakref.WeakKeyDictionary[Graph, dict[str, torch.Tensor | None]] = weakref.WeakKeyDictionary()
        self._parts: dict[str, str] = {}  # what `shard` said of each named one
        self._last: tuple[Sequence[Node], list[torch.Tensor]] | None = None  # until something is written
        self.addresses: set[int] = set()  # of the tensors that were read last

    def _home(self, graph: Graph, node: Node) -> tuple[dict[str, torch.Tensor | None], str]:
        if node.attrs["shared_name"]:
            return self._named, node.attrs["shared_name"]
        return self._unnamed.setdefault(graph, {}), node.name

    def read(self, graph: Graph, nodes: Sequence[Node]) -> list[torch.Tensor]:
        if self._last is not None and self._last[0] is nodes:
            return self._last[1]
        tensors = []
        for node in nodes:
            home, name = self._home(graph, node)
            if name not in home:
                home[name] = to_tensor(node.attrs["value"].read().copy())
            if (tensor := home[name]) is None:
                raise RunError(
                    f"{node.label} was being updated in place when a run failed, so it is lost; make a new Session"
                )
            if node.attrs["shared_name"]:
                self._check_split(node, tensor)
            if tensor.shape != node.type.shape or tensor.dtype is not TORCH[node.type.dtype]:
                held = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
                raise GraphError(f"{node.label} is {node.type}, but another graph made {name!r} {held}; rename one")
            tensors.append(tensor)
        self._last, self.addresses = (nodes, tensors), set(map(address_of, tensors))
        return tensors

    def _check_split(self, node: Node, tensor: torch.Tensor) -> None:
        """A graph that was not sharded may well be written for the part that this rank holds."""
        name, own = node.attrs["shared_name"], node.annotations.get(SPLIT_MARK)
        held = self._parts.get(name)
        if own != held and ((own and held) or tensor.shape != node.type.shape):
            raise GraphError(
                f"{node.label} is held as another graph split it ({held or 'whole'}), not as this one does "
                f"({own or 'whole'}); shard this graph with like= the other Program, or rename one"
            )
        if own:
            self._parts[name] = own

    def write(self, graph: Graph, node: Node, tensor: torch.Tensor | None) -> None:
        """None marks the variable as lost."""
        home, name = self._home(graph, node)
        home[name], self._last = tensor, None
