"""Which nodes the onnxruntime engine takes, and how it translates them.

The engine uses the rules of the ONNX export, so a new operator that has one runs on onnxruntime with no change here.
This module states the two kinds of exception: the nodes that are left to torch, and the operators for which
onnxruntime has something faster than standard ONNX.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.formats.onnx.emitter import RULES, Outputs, Unsupported, rank_of, shape_of
from graphsdk.formats.onnx.rules import activations, linalg, nn
from graphsdk.formats.onnx.rules.limits import is_beyond_rule
from graphsdk.ir import Node, OpDef, OpTable, Value, dtypes
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.grouped_matmul import GroupedOuterProduct
from graphsdk.ops.indexing_nd import RavelIndices
from graphsdk.ops.linalg import MATMULS, FusedMatMul
from graphsdk.ops.products import LinearRecurrence
from graphsdk.ops.reduce import SumToShape, is_long_sum
from graphsdk.runtime.engines.onnxruntime import attention, packed
from graphsdk.runtime.engines.onnxruntime.emitter import CONTRIB_DOMAIN, EngineEmitter, EngineRule
from graphsdk.transforms.optimize.basic import reads_blocks


class _Exclusion(NamedTuple):
    reason: str
    when: Callable[[Node], bool] | None  # None stands for every node of the operator.


_EXCLUSIONS: OpTable[_Exclusion] = OpTable("reason to run on torch")


def _leave_to_torch(*operators: OpDef, reason: str, when: Callable[[Node], bool] | None = None) -> None:
    _EXCLUSIONS.register(*operators)(_Exclusion(reason, when))


def _has_integers(node: Node) -> bool:
    first_input = next(iter(node.operands))
    return node.type.dtype not in dtypes.FLOATS or first_input.type.dtype not in dtypes.FLOATS


_leave_to_torch(
    ops.GatherV2,
    ops.GatherElements,
    ops.ScatterElements,
    ops.Scatter,
    RavelIndices,
    ops.DynamicQuant,
    ops.GroupedMatmul,
    GroupedOuterProduct,
    ops.GroupedMatmulFinalizeRouting,
    reason="torch's kernel refuses a bad index by name",
)
_leave_to_torch(
    ops.ReduceMax,
    ops.ReduceMin,
    ops.MaxPoolV3,
    ops.ArgMax,
    ops.ArgMaxV2,
    ops.ArgMin,
    ops.TopKV2,
    ops.MoeGatingTopKSoftmax,
    reason="ONNX needs extra steps to order NaN",
)
_leave_to_torch(
    ops.PromptFlashAttention,
    ops.IncreFlashAttention,
    reason="torch's kernel refuses bad lengths by name, and does not hold all the scores at once",
)
_leave_to_torch(ops.If, ops.Assign, ops.Shape, reason="a rank handles branches, state and shapes by itself")
_leave_to_torch(
    ops.Round,
    ops.Erfc,
    SumToShape,
    ops.ReduceProd,
    ops.Cumprod,
    LinearRecurrence,
    reason="ONNX needs extra steps in double",
)
_leave_to_torch(
    ops.Div,
    ops.RealDiv,
    ops.FloorDiv,
    ops.FloorMod,
    ops.Mod,
    when=_has_integers,
    reason="torch's kernel refuses a division by zero by name",
)
_leave_to_torch(
    ops.Pow,
    ops.ReduceSum,
    ops.Maximum,
    ops.Minimum,
    when=_has_integers,
    reason="ONNX needs extra steps to keep integers exact",
)
_leave_to_torch(
    ops.Sin,
    ops.Cos,
    when=lambda node: node.type.dtype is dtypes.FP64,
    reason="in double, onnxruntime's result has no correct digit near a zero of the function",
)
_leave_to_torch(
    ops.Conv2D,
    when=lambda node: node.type.dtype is dtypes.FP64,
    reason="onnxruntime has no convolution in double",
)


def check_supported(node: Node) -> None:
    """Raise Unsupported if this module leaves the node to torch. A rule may still do so for a node that passes."""
    exclusion = _EXCLUSIONS.get(node.op)
    if exclusion is not None and (exclusion.when is None or exclusion.when(node)):
        raise Unsupported(exclusion.reason)
    if node.op not in ENGINE_RULES or is_beyond_rule(node):
        raise Unsupported("it has no rule for ONNX")
    if reads_blocks(node) and not packed.fits_matmul_nbits(node):
        raise Unsupported("onnxruntime reads a block format only as the transposed x2 of a product in at most fp32")


_OWN_RULES: OpTable[EngineRule] = OpTable("rule for the onnxruntime engine")
_OWN_RULES.register(CachedAttention)(attention.cached_attention)
_OWN_RULES.register(ops.Reshape)(attention.reshape)


def _product_plus_bias(emitter: EngineEmitter, node: Node) -> str:
    product = packed.product(emitter, node) if reads_blocks(node) else linalg.product(emitter, node)
    return linalg.add_bias(emitter, node, product)


@_OWN_RULES.register(*MATMULS)
def _matmul(emitter: EngineEmitter, node: Node) -> str:
    return _product_plus_bias(emitter, node)


@_OWN_RULES.register(FusedMatMul)
def _fused_matmul(emitter: EngineEmitter, node: Node) -> str:
    return activations.activate(emitter, _product_plus_bias(emitter, node), node.attrs["activation"])


def _fits_fused_rms_norm(emitter: EngineEmitter, node: Node, addends: Sequence[Value]) -> bool:
    """Whether onnxruntime's own RMS norms can compute the node, and do so accurately."""
    shape = shape_of(addends[0])
    is_plain_fp32 = node.type.dtype is dtypes.FP32 and all(value.type == node.type for value in addends)
    is_over_short_rows = len(shape) in (2, 3) and rank_of(node.input("gamma")) == 1 and not is_long_sum(shape, [-1])
    needs_statistics = emitter.is_used(node.outputs[1])
    return is_plain_fp32 and is_over_short_rows and not needs_statistics


@_OWN_RULES.register(ops.RmsNorm)
def _rms_norm(emitter: EngineEmitter, node: Node) -> Outputs:
    if not _fits_fused_rms_norm(emitter, node, [node.input("x")]):
        return nn.rms_norm(emitter, node)
    inputs = [emitter.get(node.input(port), dtypes.FP32) for port in ("x", "gamma")]
    return emitter.op("SimplifiedLayerNormalization", *inputs, axis=-1, epsilon=node.attrs["epsilon"])


@_OWN_RULES.register(ops.AddRmsNorm)
def _add_rms_norm(emitter: EngineEmitter, node: Node) -> Outputs:
    if not _fits_fused_rms_norm(emitter, node, [node.input("x1"), node.input("x2")]):
        return nn.add_rms_norm(emitter, node)
    y, _, _, total = emitter.multi_output_op(
        "SkipSimplifiedLayerNormalization",
        [emitter.get(node.input(port), dtypes.FP32) for port in ("x1", "x2", "gamma")],
        [dtypes.FP32, None, None, dtypes.FP32],
        domain=CONTRIB_DOMAIN,
        epsilon=node.attrs["epsilon"],
    )
    return [y, None, total]


def _is_always_on_torch(op: OpDef) -> bool:
    return op in _EXCLUSIONS and _EXCLUSIONS[op].when is None


# The rule of each operator that can run on onnxruntime.
ENGINE_RULES: dict[OpDef, EngineRule] = {
    op: rule for op, rule in {**RULES, **_OWN_RULES}.items() if not _is_always_on_torch(op)
}
