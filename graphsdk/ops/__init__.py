"""GE's operators, under GE's names, and a few of graphsdk's own. docs/operators.md describes them.

Each module here is one family, in which an operator stands together with all its rules. scripts/generate.py writes this
file from their declarations.
"""

from graphsdk.ops import fixed  # noqa: F401  (graph files hold these operators)
from graphsdk.ops.activations import Gelu, GeluV2, Mish, Relu, Sigmoid, Softplus, Swish, Tanh
from graphsdk.ops.arithmetic import Abs, Add, Div, Maximum, Minimum, Mul, Neg, Pow, RealDiv, Round, Sub
from graphsdk.ops.attention import IncreFlashAttention, PromptFlashAttention
from graphsdk.ops.attention_training import DropoutAttention
from graphsdk.ops.control import If
from graphsdk.ops.copies import Cast, Identity, StopGradient
from graphsdk.ops.creation import BroadcastTo, Fill, Range, Shape, ZerosLike
from graphsdk.ops.dropout import Dropout
from graphsdk.ops.functions import Cos, Erf, Exp, Log, Rsqrt, Sin, Sqrt
from graphsdk.ops.hcom import (
    HcomAllGather,
    HcomAllReduce,
    HcomAllToAll,
    HcomAllToAllV,
    HcomBroadcast,
    HcomRankId,
    HcomRankSize,
    HcomReceive,
    HcomReduce,
    HcomReduceScatter,
    HcomSend,
    MatmulAllReduce,
)
from graphsdk.ops.indexing import GatherElements, GatherV2, Scatter, ScatterElements, UnsortedSegmentSum
from graphsdk.ops.joining import ConcatV2, Split, SplitV
from graphsdk.ops.linalg import BatchMatMul, BatchMatMulV2, MatMul, MatMulV2
from graphsdk.ops.logic import (
    Equal,
    Greater,
    GreaterEqual,
    Less,
    LessEqual,
    LogicalAnd,
    LogicalNot,
    LogicalOr,
    MaskedFill,
    NotEqual,
    Select,
    SelectV2,
)
from graphsdk.ops.loss import MseLoss, SparseSoftmaxCrossEntropyWithLogits
from graphsdk.ops.moe import DynamicQuant, GroupedMatmulFinalizeRouting, MoeGatingTopKSoftmax
from graphsdk.ops.nn import AddRmsNorm, LayerNorm, RmsNorm, RotaryMul, SoftmaxV2
from graphsdk.ops.optimizers import ApplyAdam, ApplyAdamW
from graphsdk.ops.reduce import Cumsum, ReduceMax, ReduceMean, ReduceMin, ReduceSum
from graphsdk.ops.search import ArgMax, ArgMaxV2, TopKV2
from graphsdk.ops.shape import Reshape, Squeeze, Transpose, Unsqueeze
from graphsdk.ops.slicing import Slice, StridedSlice
from graphsdk.ops.state import Assign

__all__ = [
    "Abs",
    "Add",
    "AddRmsNorm",
    "ApplyAdam",
    "ApplyAdamW",
    "ArgMax",
    "ArgMaxV2",
    "Assign",
    "BatchMatMul",
    "BatchMatMulV2",
    "BroadcastTo",
    "Cast",
    "ConcatV2",
    "Cos",
    "Cumsum",
    "Div",
    "Dropout",
    "DropoutAttention",
    "DynamicQuant",
    "Equal",
    "Erf",
    "Exp",
    "Fill",
    "GatherElements",
    "GatherV2",
    "Gelu",
    "GeluV2",
    "Greater",
    "GreaterEqual",
    "GroupedMatmulFinalizeRouting",
    "HcomAllGather",
    "HcomAllReduce",
    "HcomAllToAll",
    "HcomAllToAllV",
    "HcomBroadcast",
    "HcomRankId",
    "HcomRankSize",
    "HcomReceive",
    "HcomReduce",
    "HcomReduceScatter",
    "HcomSend",
    "Identity",
    "If",
    "IncreFlashAttention",
    "LayerNorm",
    "Less",
    "LessEqual",
    "Log",
    "LogicalAnd",
    "LogicalNot",
    "LogicalOr",
    "MaskedFill",
    "MatMul",
    "MatMulV2",
    "MatmulAllReduce",
    "Maximum",
    "Minimum",
    "Mish",
    "MoeGatingTopKSoftmax",
    "MseLoss",
    "Mul",
    "Neg",
    "NotEqual",
    "Pow",
    "PromptFlashAttention",
    "Range",
    "RealDiv",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceSum",
    "Relu",
    "Reshape",
    "RmsNorm",
    "RotaryMul",
    "Round",
    "Rsqrt",
    "Scatter",
    "ScatterElements",
    "Select",
    "SelectV2",
    "Shape",
    "Sigmoid",
    "Sin",
    "Slice",
    "SoftmaxV2",
    "Softplus",
    "SparseSoftmaxCrossEntropyWithLogits",
    "Split",
    "SplitV",
    "Sqrt",
    "Squeeze",
    "StopGradient",
    "StridedSlice",
    "Sub",
    "Swish",
    "Tanh",
    "TopKV2",
    "Transpose",
    "UnsortedSegmentSum",
    "Unsqueeze",
    "ZerosLike",
]
