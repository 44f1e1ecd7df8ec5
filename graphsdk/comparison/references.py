"""What the ranks are compared with: a graph for one device, or a torch module."""

import abc
import sys
from typing import Any

from graphsdk.builder.constants import view_as_array
from graphsdk.comparison.combinations import Combination, Combined
from graphsdk.comparison.expected import TOLERANCE_AS_WRITTEN, TOLERANCE_IN_FLOAT64, Expected
from graphsdk.comparison.fed_graphs import FedGraphs
from graphsdk.errors import FeedError, GraphSDKError, RuleError
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.runtime.feeds import Feed, feed_per_rank


class NoInnerValues(Exception):
    """The reference has no graph in which to look for a fault. The message says why."""


class Reference(abc.ABC):
    """The results that the ranks should give.

    Attributes:
        outputs: What each output should be.
        tolerance_in_float64: How many times the outputs' rounding error the ranks may be off in float64.
    """

    outputs: list[Expected]
    tolerance_in_float64: float = TOLERANCE_IN_FLOAT64

    @abc.abstractmethod
    def as_graph(self) -> FedGraphs:
        """Return a graph that computes the outputs, or raise NoInnerValues."""


class GraphReference(Reference):
    def __init__(self, graph: Graph, feeds: Feed | None) -> None:
        self._fed = FedGraphs([graph], feeds)
        expected = self._fed.expected_values(all_values=False)
        self.outputs = [expected[value] for value in self._fed.graphs[0].outputs]

    def as_graph(self) -> FedGraphs:
        return self._fed


def is_torch_module(value: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever has a module has imported torch.
    return torch is not None and isinstance(value, torch.nn.Module)


class ModuleReference(Reference):
    """A torch module. Its eager results decide, so that a mistake of the importer cannot hide itself."""

    def __init__(self, module: Any, feeds: Feed | None, rank_graph: Graph) -> None:
        from graphsdk.formats.torch.reference import results_as_written, results_in_float64  # imports torch

        self._module = module
        self._feeds = _module_feeds(feeds, rank_graph)
        rounded = results_as_written(module, self._feeds)
        exact = results_in_float64(module, self._feeds)
        if exact is None or [array.shape for array in exact] != [array.shape for array in rounded]:
            # The error cannot be measured then. One rounding stands for it, which is too little for a tight bound.
            exact = rounded
            self.tolerance_in_float64 = TOLERANCE_AS_WRITTEN
        self.outputs = [
            Expected.of(f"output {index}", own, exact[index], dtypes.from_numpy(own.dtype))
            for index, own in enumerate(rounded)
        ]

    def as_graph(self) -> FedGraphs:
        from graphsdk.formats.torch import import_for_feeds

        try:
            fed = FedGraphs([import_for_feeds(self._module, self._feeds)], self._feeds)
            is_faithful = any(self._is_matched_by(fed, use_float64=use_float64) for use_float64 in (True, False))
        except GraphSDKError as error:
            raise NoInnerValues(f"the module cannot be imported: {error}") from None
        if not is_faithful:
            raise NoInnerValues("the graph that from_torch makes of the module does not give its eager results either")
        return fed

    def _is_matched_by(self, fed: FedGraphs, *, use_float64: bool) -> bool:
        (results,) = fed.run(use_float64=use_float64, all_values=False)
        arrays = [results[value].astype(dtypes.FP64.numpy) for value in fed.graphs[0].outputs]
        return len(arrays) == len(self.outputs) and all(
            Combination(Combined.WHOLE, [array]).matches(expected, self.tolerance_in_float64)
            for array, expected in zip(arrays, self.outputs, strict=True)
        )


def _module_feeds(feeds: Feed | None, rank_graph: Graph) -> dict[str, Array]:
    """Return the feeds as arrays. A module declares no dtypes, so lists and numpy arrays get those of the graph."""
    (feed,) = feed_per_rank(feeds, 1)
    input_dtypes = {node.name: node.type.dtype for node in rank_graph.inputs}
    # The order matters for a module that takes its inputs by position.
    names = input_dtypes.keys() if input_dtypes.keys() == feed.keys() else feed.keys()
    arrays = {}
    for name in names:
        try:
            arrays[name] = view_as_array(feed[name])
            is_torch_tensor = hasattr(feed[name], "detach")
            if name in input_dtypes and not is_torch_tensor:
                arrays[name] = dtypes.convert(arrays[name], input_dtypes[name])
        except RuleError as error:
            raise FeedError(f"the module cannot take the feed {name!r}: {error}") from None
    return arrays
