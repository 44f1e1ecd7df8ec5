"""Compiling a graph: decomposing, running the passes and fixing the shapes. The result is the same for every rank."""

import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from graphsdk.analysis.communication import CommunicationTrace, trace_of
from graphsdk.formats.pbtxt import dump_stage
from graphsdk.formats.pbtxt.dumps import FIRST_STAGE, LAST_STAGE, is_dumped
from graphsdk.ir import Node, Weight
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.graph import Graph
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.engines.native import engine as native
from graphsdk.runtime.feeds import Shapes, with_shapes
from graphsdk.runtime.fetches import with_fetches
from graphsdk.support.log import logger
from graphsdk.support.lru_cache import LRUCache
from graphsdk.transforms.decompose import decompose
from graphsdk.transforms.optimize import FOLD_CONSTANTS, PASS_NAMES, REUSE_BUFFERS, buffers, general_passes
from graphsdk.transforms.optimize.basic import fold_constants

if TYPE_CHECKING:
    from torch import Tensor

    from graphsdk.runtime.engines.onnxruntime.engine import Engine

_MAX_OPTIMIZED_VERSIONS = 4  # of one graph, which differ in their options


class CompileOptions(NamedTuple):
    """What a run asks of the compiler, beside the graph and the shapes of its feeds."""

    fetch: tuple[str, ...] = ()  # the names of inner values to return too
    as_written: bool = False  # Run no passes, so that every node runs as the user wrote it.


class Compiled(NamedTuple):
    """A graph that is ready to be lowered, for feeds of given shapes.

    Attributes:
        graph: The graph after the passes.
        trace: The collectives of the graph as the user wrote it.
        onnxruntime: The onnxruntime engine, if the graph runs on it.
        native: The native engine, if the graph runs on it.
        is_all_native: Whether that has a kernel for every node.
        reusable_inputs: For each node that may overwrite one of its inputs, the position of that input.
    """

    graph: Graph
    trace: CommunicationTrace
    onnxruntime: "Engine | None"
    native: native.NativeEngine | None
    is_all_native: bool
    reusable_inputs: Mapping[Node, int]


class _Optimized(NamedTuple):
    """A graph after the passes that need no shapes. It serves feeds of every shape."""

    graph: Graph
    engine: "Engine | None"


class _GraphCache(NamedTuple):
    """What has been compiled from one graph."""

    optimized: LRUCache[_Optimized]
    compiled: LRUCache[Compiled]


class Compiler:
    """Compiles graphs and loads their weights. It keeps each result for as long as the graph or the weight lives."""

    def __init__(self, backend: Backend, thread_count: int | None = None) -> None:
        """`thread_count` is for the native engine, which by default chooses as torch does."""
        self._backend = backend
        self.native = native.NativeEngine(thread_count) if backend.engine == "native" else None
        self._caches: weakref.WeakKeyDictionary[Graph, _GraphCache] = weakref.WeakKeyDictionary()
        self._tensors: weakref.WeakKeyDictionary[Weight, Tensor] = weakref.WeakKeyDictionary()

    def tensor(self, weight: Weight) -> "Tensor":
        """Return a weight as a tensor, which is read only once."""
        if weight not in self._tensors:
            from graphsdk.runtime.engines.tensors import to_tensor  # imports torch

            self._tensors[weight] = to_tensor(weight.read())
        return self._tensors[weight]

    def compile(self, graph: Graph, options: CompileOptions, shapes: Shapes) -> Compiled:
        """Return the graph compiled for feeds of these shapes, from the cache if possible."""
        cache = self._caches.setdefault(graph, _GraphCache(LRUCache(_MAX_OPTIMIZED_VERSIONS), LRUCache()))
        return cache.compiled.get((options, shapes), lambda: self._compile(graph, options, shapes, cache))

    def _compile(self, graph: Graph, options: CompileOptions, shapes: Shapes, cache: _GraphCache) -> Compiled:
        start = time.monotonic()
        skipped_passes = PASS_NAMES if options.as_written else self._backend.disable_passes
        requested = with_fetches(graph, options.fetch)
        # Shapes are checked before the passes, so that errors and traces name the user's own nodes.
        checked = with_shapes(requested, shapes)
        optimized, engine = cache.optimized.get(options, lambda: self._optimize(requested, options, skipped_passes))
        final = checked if optimized is requested else with_shapes(optimized, shapes)

        reusable_inputs: Mapping[Node, int] = {}
        native_engine = None if options.as_written else self.native
        is_all_native = native_engine is not None and native.has_kernels_for(final)
        if engine is None and not is_all_native:
            if final is not optimized and FOLD_CONSTANTS not in skipped_passes:
                final = fold_constants(final, _evaluate_on_arrays)  # What was computed from shapes is constant now.
            if REUSE_BUFFERS not in skipped_passes:
                reusable_inputs = buffers.reusable_inputs(final)
                stage = f"After{REUSE_BUFFERS}"
                if is_dumped(stage):
                    dump_stage(buffers.mark_reuse(final), stage)
        elif engine and any(node.type.shape is None for node in optimized.inputs):
            # ONNX needs the number of dimensions of each input, so this engine serves only these shapes.
            engine = type(engine)(final)
        dump_stage(final, LAST_STAGE)
        elapsed = (time.monotonic() - start) * 1e3
        logger.info("compiled %s in %.1f ms: %d nodes of %d", graph.name, elapsed, len(final.nodes), len(graph.nodes))
        return Compiled(final, trace_of(checked), engine, native_engine, is_all_native, reusable_inputs)

    def _optimize(self, graph: Graph, options: CompileOptions, skipped_passes: Sequence[str]) -> _Optimized:
        """Replace the nodes that have no kernel by their decompositions, and run the passes that need no shapes."""
        dump_stage(graph, FIRST_STAGE)
        if not options.as_written:
            graph = decompose(graph, self._lacks_kernel, where_possible=True)
        slow_dtypes: Collection[DataType] = ()
        if self.native:
            skipped_passes = (*skipped_passes, *native.NEEDLESS_PASSES)
        else:
            from graphsdk.runtime.engines.processor import slow_matmul_dtypes  # imports torch

            slow_dtypes = slow_matmul_dtypes()
        for name, run_pass in general_passes(_evaluate_on_arrays, slow_dtypes).items():
            if name not in skipped_passes:
                graph = run_pass(graph)
                logger.debug("after %s: %d nodes", name, len(graph.nodes))
                dump_stage(graph, f"After{name}")
        if self._backend.engine != "onnxruntime" or options.as_written:
            return _Optimized(graph, None)
        from graphsdk.runtime.engines.onnxruntime.engine import Engine  # imports onnxruntime

        return _Optimized(graph, Engine(graph))

    def _lacks_kernel(self, node: Node) -> bool:
        if self.native and native.knows_operator_of(node):  # torch has a kernel for each of those too.
            return False
        return _lacks_torch_kernel(node)


def _evaluate_on_arrays(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    from graphsdk.runtime.engines.evaluation import evaluate_on_arrays  # imports torch

    return evaluate_on_arrays(node, arrays)


def _lacks_torch_kernel(node: Node) -> bool:
    from graphsdk.runtime.engines.evaluation import lacks_kernel  # imports torch

    return lacks_kernel(node)
