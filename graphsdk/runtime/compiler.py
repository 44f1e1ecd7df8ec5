"""From a user's graph to the graph that is lowered, with what can be shared among shapes and ranks kept."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from graphsdk.analysis.trace import Trace, trace_of
from graphsdk.dtypes import Array
from graphsdk.dump import dump_stage
from graphsdk.dump.naming import FIRST_STAGE, LAST_STAGE
from graphsdk.errors import RuleError
from graphsdk.graph import Graph
from graphsdk.ir import Node, Weight
from graphsdk.log import logger
from graphsdk.request import Recent, Shapes, with_fetches, with_shapes
from graphsdk.runtime.kernels import KERNELS
from graphsdk.runtime.plan import NodeError, kernel_inputs, outputs_of, resolved
from graphsdk.runtime.tensors import slow_matmul_dtypes, to_array, to_tensor
from graphsdk.transforms import optimize


class Recipe(NamedTuple):
    fetch: tuple[str, ...] = ()
    as_written: bool = False  # no passes, so that every node runs as the user wrote it


class Compiled(NamedTuple):
    graph: Graph
    trace: Trace


class Compiler:
    def __init__(self) -> None:
        self._graphs: weakref.WeakKeyDictionary[Graph, tuple[Recent[Graph], Recent[Compiled]]] = (
            weakref.WeakKeyDictionary()
        )
        self._tensors: weakref.WeakKeyDictionary[Weight, torch.Tensor] = weakref.WeakKeyDictionary()

    def tensor(self, weight: Weight) -> torch.Tensor:
        if weight not in self._tensors:
            self._tensors[weight] = to_tensor(weight.read())
        return self._tensors[weight]

    def compile(self, graph: Graph, recipe: Recipe, shapes: Shapes) -> Compiled:
        optimized, compiled = self._graphs.setdefault(graph, (Recent(4), Recent()))

        def specialize() -> Compiled:
            start = time.monotonic()
            asked = with_fetches(graph, recipe.fetch)
            checked = with_shapes(asked, shapes)  # Errors and traces speak of the user's nodes, so this comes first.
            general = optimized.get(recipe, lambda: _optimize(asked, recipe))
            final = checked if general is asked else with_shapes(general, shapes)
            if final is not general and not recipe.as_written:  # What was read from shapes is constant now.
                final = optimize.fold_constants(final, _evaluate)
            dump_stage(final, LAST_STAGE)
            elapsed = (time.monotonic() - start) * 1e3
            logger.info(
                "compiled %s in %.1f ms: %d nodes of %d", graph.name, elapsed, len(final.nodes), len(graph.nodes)
            )
            return Compiled(final, trace_of(checked))

        return compiled.get((recipe, shapes), specialize)


_PASSES: dict[str, Callable[[Graph], Graph]] = {
    "RemoveDeadNodes": optimize.remove_dead_nodes,
    "WidenMatmuls": lambda graph: optimize.widen_matmuls(graph, slow_matmul_dtypes()),
    "FoldConstants": lambda graph: optimize.fold_constants(graph, _evaluate),
}


def _optimize(graph: Graph, recipe: Recipe) -> Graph:
    dump_stage(graph, FIRST_STAGE)
    for name, run in _PASSES.items() if not recipe.as_written else ():
        graph = run(graph)
        logger.debug("after %s: %d nodes", name, len(graph.nodes))
        dump_stage(graph, f"After{name}")
    return graph


def _evaluate(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    tensors = [None if array is None else to_tensor(array) for array in arrays]
    concrete = resolved(node, tensors)
    try:
        results = KERNELS[node.op.name](concrete)(*kernel_inputs(node, tensors))
    except RuleError as error:
        raise NodeError(node.explain(error)) from None
    return [to_array(tensor.contiguous()) for tensor in outputs_of(results)]
