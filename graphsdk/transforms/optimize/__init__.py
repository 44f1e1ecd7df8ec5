"""The optimisation passes. A pass that finds nothing to do returns the very graph that it was given."""

from collections.abc import Callable, Collection

from graphsdk.builder import remove_dead_nodes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.transforms.optimize import attention_fusion, basic, convolution_fusion, fusion

FOLD_CONSTANTS = "FoldConstants"
REUSE_BUFFERS = "ReuseBuffers"  # It needs the feeds' shapes, so it runs last, once for each set of shapes.


def general_passes(evaluate: basic.Evaluator, slow_dtypes: Collection[DataType]) -> dict[str, Callable[[Graph], Graph]]:
    """Return the passes that need no shapes and so run once for each graph, by name and in order.

    Args:
        evaluate: Computes a node whose inputs are constants.
        slow_dtypes: The half types in which this processor multiplies matrices slowly.
    """
    return {
        "RemoveDeadNodes": remove_dead_nodes,
        "FoldTransposes": basic.fold_transposes,
        "WidenMatmuls": lambda graph: basic.widen_matmuls(graph, slow_dtypes),
        "SimplifyCasts": basic.simplify_casts,
        "MergeCommonSubexpressions": basic.merge_common_subexpressions,
        FOLD_CONSTANTS: lambda graph: basic.fold_constants(graph, evaluate),
        "FuseBias": fusion.fuse_bias,
        "MergeMatmuls": fusion.merge_matmuls,
        "FuseActivation": fusion.fuse_activation,
        "FuseConvolution": convolution_fusion.fuse_convolution,
        "FuseSquares": fusion.fuse_squares,
        "FuseAddNorm": fusion.fuse_add_norm,
        "FuseCachedAttention": attention_fusion.fuse_cached_attention,
    }


PASS_NAMES = (*general_passes(evaluate=lambda *_: (), slow_dtypes=()), REUSE_BUFFERS)
