"""GE's operators, under GE's names, and a few of graphsdk's own. docs/operators.md describes them.

Each module here is one family, in which an operator stands together with all its rules. scripts/generate.py writes this
file from their declarations.
"""

from graphsdk.ops import fixed, opaque  # noqa: F401  (graph files hold these operators)
from graphsdk.ops.activations import (
    Elu,
    Gelu,
    GeluV2,
    LeakyRelu,
    LogSoftmaxV2,
    Mish,
    Relu,
    Sigmoid,
    Softplus,
    SwiGlu,
    Swish,
    Tanh,
)
from graphsdk.ops.arithmetic import Abs, Add, ClipByValue, Div, Maximum, Minimum, Mul, Neg, Pow, RealDiv, Sign, Sub
from graphsdk.ops.attention import IncreFlashAttention, PromptFlashAttention
from graphsdk.ops.attention_training import DropoutAttention
from graphsdk.ops.bitwise import BitwiseAnd, BitwiseOr, BitwiseXor, Invert, LeftShift, RightShift
from graphsdk.ops.channel_norms import BNInfer, GroupNorm
from graphsdk.ops.control import If
from graphsdk.ops.convolution import Conv2D, Conv2DTranspose
from graphsdk.ops.copies import Cast, Identity, StopGradient
from graphsdk.ops.creation import BroadcastTo, Fill, Range, Shape, ZerosLike
from graphsdk.ops.dropout import Dropout
from graphsdk.ops.functions import Erf, Erfc, Exp, Expm1, Log, Log1p, Reciprocal, Rsqrt, Sqrt
from graphsdk.ops.grouped_matmul import GroupedMatmul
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
)
from graphsdk.ops.hcom_matmul import AllGatherMatmul, MatmulAllReduce, MatmulReduceScatter
from graphsdk.ops.indexing import GatherElements, GatherV2, Scatter, ScatterElements, UnsortedSegmentSum
from graphsdk.ops.indexing_nd import GatherNd, ScatterNdUpdate
from graphsdk.ops.joining import ConcatV2, Split, SplitV
from graphsdk.ops.linalg import BatchMatMul, BatchMatMulV2, MatMul, MatMulV2
from graphsdk.ops.logic import (
    Equal,
    Greater,
    GreaterEqual,
    IsInf,
    IsNan,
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
from graphsdk.ops.loss import CrossEntropyLoss, MseLoss, SparseSoftmaxCrossEntropyWithLogits
from graphsdk.ops.moe import DynamicQuant, GroupedMatmulFinalizeRouting, MoeGatingTopKSoftmax, MoeInitRouting
from graphsdk.ops.nn import AddRmsNorm, LayerNorm, RmsNorm, RotaryMul, SoftmaxV2
from graphsdk.ops.optimizers import ApplyAdam, ApplyAdamW
from graphsdk.ops.padding import PadV3
from graphsdk.ops.patterns import OneHot, Tile, Tril, Triu
from graphsdk.ops.pooling import AdaptiveAvgPool2d, AvgPoolV2, MaxPoolV3
from graphsdk.ops.products import Cumprod, ReduceProd
from graphsdk.ops.reduce import Cumsum, ReduceAll, ReduceAny, ReduceMax, ReduceMean, ReduceMin, ReduceSum
from graphsdk.ops.resizing import Resize
from graphsdk.ops.rounding import Ceil, Floor, FloorDiv, FloorMod, Mod, Round
from graphsdk.ops.search import ArgMax, ArgMaxV2, ArgMin, NonZero, Sort, TopKV2
from graphsdk.ops.shape import Reshape, Squeeze, Transpose, Unsqueeze
from graphsdk.ops.slicing import Slice, StridedSlice
from graphsdk.ops.state import Assign
from graphsdk.ops.trigonometry import Acos, Acosh, Asin, Asinh, Atan, Atan2, Atanh, Cos, Cosh, Sin, Sinh, Tan

__all__ = [
    "Abs",
    "Acos",
    "Acosh",
    "AdaptiveAvgPool2d",
    "Add",
    "AddRmsNorm",
    "AllGatherMatmul",
    "ApplyAdam",
    "ApplyAdamW",
    "ArgMax",
    "ArgMaxV2",
    "ArgMin",
    "Asin",
    "Asinh",
    "Assign",
    "Atan",
    "Atan2",
    "Atanh",
    "AvgPoolV2",
    "BNInfer",
    "BatchMatMul",
    "BatchMatMulV2",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "BroadcastTo",
    "Cast",
    "Ceil",
    "ClipByValue",
    "ConcatV2",
    "Conv2D",
    "Conv2DTranspose",
    "Cos",
    "Cosh",
    "CrossEntropyLoss",
    "Cumprod",
    "Cumsum",
    "Div",
    "Dropout",
    "DropoutAttention",
    "DynamicQuant",
    "Elu",
    "Equal",
    "Erf",
    "Erfc",
    "Exp",
    "Expm1",
    "Fill",
    "Floor",
    "FloorDiv",
    "FloorMod",
    "GatherElements",
    "GatherNd",
    "GatherV2",
    "Gelu",
    "GeluV2",
    "Greater",
    "GreaterEqual",
    "GroupNorm",
    "GroupedMatmul",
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
    "Invert",
    "IsInf",
    "IsNan",
    "LayerNorm",
    "LeakyRelu",
    "LeftShift",
    "Less",
    "LessEqual",
    "Log",
    "Log1p",
    "LogSoftmaxV2",
    "LogicalAnd",
    "LogicalNot",
    "LogicalOr",
    "MaskedFill",
    "MatMul",
    "MatMulV2",
    "MatmulAllReduce",
    "MatmulReduceScatter",
    "MaxPoolV3",
    "Maximum",
    "Minimum",
    "Mish",
    "Mod",
    "MoeGatingTopKSoftmax",
    "MoeInitRouting",
    "MseLoss",
    "Mul",
    "Neg",
    "NonZero",
    "NotEqual",
    "OneHot",
    "PadV3",
    "Pow",
    "PromptFlashAttention",
    "Range",
    "RealDiv",
    "Reciprocal",
    "ReduceAll",
    "ReduceAny",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSum",
    "Relu",
    "Reshape",
    "Resize",
    "RightShift",
    "RmsNorm",
    "RotaryMul",
    "Round",
    "Rsqrt",
    "Scatter",
    "ScatterElements",
    "ScatterNdUpdate",
    "Select",
    "SelectV2",
    "Shape",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sinh",
    "Slice",
    "SoftmaxV2",
    "Softplus",
    "Sort",
    "SparseSoftmaxCrossEntropyWithLogits",
    "Split",
    "SplitV",
    "Sqrt",
    "Squeeze",
    "StopGradient",
    "StridedSlice",
    "Sub",
    "SwiGlu",
    "Swish",
    "Tan",
    "Tanh",
    "Tile",
    "TopKV2",
    "Transpose",
    "Tril",
    "Triu",
    "UnsortedSegmentSum",
    "Unsqueeze",
    "ZerosLike",
]
