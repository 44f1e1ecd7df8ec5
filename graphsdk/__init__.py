"""Build, view, check and run tensor-parallel graphs with NPU collectives, on CPUs.

Build a graph with `GraphBuilder` and the operators in `ops`. Split it with `shard`, or write each rank's graph by hand
and `check` them. Run it with `Executor`, `Session` or `simulate`. docs/api.md describes all that is exported here.
"""

import os

from graphsdk import models, ops, training
from graphsdk.builder import GraphBuilder, TensorHolder, attr_scope, control_dependency_scope
from graphsdk.capturing import Capture, capture
from graphsdk.checker import CheckWarning, Finding, check, ignore_findings, infer_layouts
from graphsdk.comparison import Comparison, compare
from graphsdk.errors import (
    CheckError,
    ConfigError,
    FeedError,
    FileError,
    GraphError,
    GraphSDKError,
    ModelError,
    RunError,
)
from graphsdk.exporting import export_torch
from graphsdk.formats import load, load_safetensors
from graphsdk.formats.onnx import export_onnx, import_onnx
from graphsdk.formats.torch import from_torch
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph, Program
from graphsdk.planning import Estimate, RankEstimate, estimate
from graphsdk.runtime.executor import Executor
from graphsdk.runtime.overflow import OverflowReport, OverflowWarning
from graphsdk.runtime.profile import Profile
from graphsdk.runtime.session import Session
from graphsdk.runtime.simulation import simulate
from graphsdk.transforms.fixed_point import fixed_point
from graphsdk.transforms.grad import grad
from graphsdk.transforms.quantize import quantize
from graphsdk.transforms.shard import shard
from graphsdk.version import __version__

# onnxruntime sends telemetry and keeps a device id unless this is set when it is imported. No module above imports it,
# and ranks inherit the variable. ORT_DISABLE_TELEMETRY=0 is the user's own choice, and stays.
if not os.environ.get("ORT_DISABLE_TELEMETRY"):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = [
    "Capture",
    "CheckError",
    "CheckWarning",
    "Comparison",
    "ConfigError",
    "DataType",
    "Estimate",
    "Executor",
    "FeedError",
    "FileError",
    "Finding",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "GraphSDKError",
    "ModelError",
    "OverflowReport",
    "OverflowWarning",
    "Profile",
    "Program",
    "RankEstimate",
    "RunError",
    "Session",
    "TensorHolder",
    "__version__",
    "attr_scope",
    "capture",
    "check",
    "compare",
    "control_dependency_scope",
    "estimate",
    "export_onnx",
    "export_torch",
    "fixed_point",
    "from_torch",
    "grad",
    "ignore_findings",
    "import_onnx",
    "infer_layouts",
    "load",
    "load_safetensors",
    "models",
    "ops",
    "quantize",
    "shard",
    "simulate",
    "training",
]
