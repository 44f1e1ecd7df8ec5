"""The passes of compilation. Each returns the very graph that it was given when it finds nothing to do."""

from collections.abc import Callable, Collection

from graphsdk.builder import remove_dead_nodes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.transforms.optimize import basic, fusion

FOLD_CONSTANTS = "FoldConstants"
REUSE_BUFFERS = "ReuseBuffers"  # It needs the feeds' shapes, so it runs last, and again for each.


def general_passes(evaluate: basic.Evaluator, slow: Collection[DataType]) -> dict[str, Callable[[Graph], Graph]]:
    """Those that run once for each graph, in order."""
    return {
        "RemoveDeadNodes": remove_dead_nodes,
        "FoldTransposes": basic.fold_transposes,
        "WidenMatmuls": lambda graph: basic.widen_matmuls(graph, slow),
        "SimplifyCasts": basic.simplify_casts,
        "MergeCommonSubexpressions": basic.merge_common_subexpressions,
        FOLD_CONSTANTS: lambda graph: basic.fold_constants(graph, evaluate),
        "FuseBias": fusion.fuse_bias,
        "MergeMatmuls": fusion.merge_matmuls,
        "FuseActivation": fusion.fuse_activation,
        "FuseSquares": fusion.fuse_squares,
        "FuseAddNorm": fusion.fuse_add_norm,
        "FuseCachedAttention": fusion.fuse_cached_attention,
    }


PASS_NAMES = (*general_passes(lambda *_: (), ()), REUSE_BUFFERS)
