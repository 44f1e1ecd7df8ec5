"""From a user's graph to the graph that is lowered, with what can be shared among shapes and ranks kept."""

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from graphsdk.analysis.communication import Trace, trace_of
from graphsdk.errors import RuleError
from graphsdk.formats.pbtxt import dump_stage
from graphsdk.formats.pbtxt.dumps import FIRST_STAGE, LAST_STAGE, is_dumped
from graphsdk.ir import Node, Weight
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.engines.evaluation import evaluate, lacks_kernel
from graphsdk.runtime.engines.plan import NodeError
from graphsdk.runtime.engines.tensors import slow_matmul_dtypes, to_array, to_tensor
from graphsdk.runtime.feeds import Shapes, with_shapes
from graphsdk.runtime.fetches import with_fetches
from graphsdk.support.log import logger
from graphsdk.support.lru_cache import LRUCache
from graphsdk.transforms.decompose import decompose
from graphsdk.transforms.optimize import FOLD_CONSTANTS, PASS_NAMES, REUSE_BUFFERS, buffers, general_passes
from graphsdk.transforms.optimize.basic import fold_constants

if TYPE_CHECKING:
    from graphsdk.runtime.engines.onnxruntime.engine import Engine


class Recipe(NamedTuple):
    fetch: tuple[str, ...] = ()
    as_written: bool = False  # no passes, so that every node runs as the user wrote it


class Compiled(NamedTuple):
    graph: Graph
    trace: Trace
    engine: "Engine | None"  # None is torch
    reuse: Mapping[Node, int]


class _General(NamedTuple):
    graph: Graph
    engine: "Engine | None"


class Compiler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._graphs: weakref.WeakKeyDictionary[Graph, tuple[LRUCache[_General], LRUCache[Compiled]]] = (
            weakref.WeakKeyDictionary()
        )
        self._tensors: weakref.WeakKeyDictionary[Weight, torch.Tensor] = weakref.WeakKeyDictionary()

    def tensor(self, weight: Weight) -> torch.Tensor:
        if weight not in self._tensors:
            self._tensors[weight] = to_tensor(weight.read())
        return self._tensors[weight]

    def compile(self, graph: Graph, recipe: Recipe, shapes: Shapes) -> Compiled:
        generals, compiled = self._graphs.setdefault(graph, (LRUCache(4), LRUCache()))
        return compiled.get((recipe, shapes), lambda: self._compile(graph, recipe, shapes, generals))

    def _compile(self, graph: Graph, recipe: Recipe, shapes: Shapes, generals: LRUCache[_General]) -> Compiled:
        start, skipped = time.monotonic(), PASS_NAMES if recipe.as_written else self._backend.disable_passes
        asked = with_fetches(graph, recipe.fetch)
        checked = with_shapes(asked, shapes)  # Errors and traces speak of the user's nodes, so this comes first.
        general, engine = generals.get(recipe, lambda: self._optimize(asked, recipe, skipped))
        final, reuse = checked if general is asked else with_shapes(general, shapes), {}
        if engine is not None and any(node.type.shape is None for node in general.inputs):
            engine = type(engine)(final)  # ONNX needs ranks, so these sessions serve only this shape.
        if engine is None and final is not general and FOLD_CONSTANTS not in skipped:
            final = fold_constants(final, _evaluate)  # What was read from shapes is constant now.
        if engine is None and REUSE_BUFFERS not in skipped:
            reuse = buffers.reusable_inputs(final)
            if is_dumped(stage := f"After{REUSE_BUFFERS}"):
                dump_stage(buffers.mark_reuse(final), stage)
        dump_stage(final, LAST_STAGE)
        elapsed = (time.monotonic() - start) * 1e3
        logger.info("compiled %s in %.1f ms: %d nodes of %d", graph.name, elapsed, len(final.nodes), len(graph.nodes))
        return Compiled(final, trace_of(checked), engine, reuse)

    def _optimize(self, graph: Graph, recipe: Recipe, skipped: Sequence[str]) -> _General:
        dump_stage(graph, FIRST_STAGE)
        if not recipe.as_written:
            graph = decompose(graph, lacks_kernel, where_possible=True)
        for name, run in general_passes(_evaluate, slow_matmul_dtypes()).items():
            if name not in skipped:
                graph = run(graph)
                logger.debug("after %s: %d nodes", name, len(graph.nodes))
                dump_stage(graph, f"After{name}")
        if self._backend.engine == "torch" or recipe.as_written:
            return _General(graph, None)
        from graphsdk.runtime.engines.onnxruntime.engine import Engine  # imports onnxruntime

        return _General(graph, Engine(graph))


def _evaluate(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    tensors = [None if array is None else to_tensor(array) for array in arrays]
    try:
        results = evaluate(node, tensors)
    except RuleError as error:
        raise NodeError(node.explain(error)) from None
    return [to_array(tensor.contiguous()) for tensor in results]
